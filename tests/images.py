"""Container images of the built-in binaries, made here. Nothing is pulled.

The engine is podman, unless TEST_ENGINE names another, such as docker.
"""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from pytest_rig import provision

ENGINE = os.environ.get("TEST_ENGINE", "podman")
HAS_ENGINE = bool(shutil.which(ENGINE))
# As in the `server` stage of llama.cpp's own Dockerfiles.
SETTINGS = (
    'ENTRYPOINT ["/app/llama-server"]',
    "ENV LLAMA_ARG_HOST=0.0.0.0",
    "ENV LLAMA_ARG_PORT=8080",
    "WORKDIR /app",
)


def engine(*words, check=True):
    return subprocess.run([ENGINE, *words], capture_output=True, text=True, check=check).stdout


def image(tag="pinned", binaries=None):
    """Laid out as llama.cpp's own are: the programs in /app, and the server as the entry point. It has no shell."""
    binaries = binaries or provision.builtin_bin()
    name = f"localhost/pytest-rig-tests:{tag}-2-{(binaries / 'llama-server').stat().st_mtime_ns}"
    with FileLock(provision.cache_dir() / "test-image.lock"), tempfile.TemporaryDirectory() as folder:
        if not engine("images", "--quiet", name, check=False):
            linked = subprocess.run(["ldd", *binaries.iterdir()], capture_output=True, text=True).stdout
            libraries = {path for path in re.findall(r"\s(/\S+) \(0x", linked) if not path.startswith(str(binaries))}
            with tarfile.open(archive := Path(folder, "image.tar"), "w") as tar:
                tar.add(binaries, "app")
                for path in libraries:
                    tar.add(Path(path).resolve(), path)
            changes = [f"--change={setting}" for setting in SETTINGS]
            engine("import", *changes, "--message", tag, archive, name)
    return name


def server_only(folder, binaries=None):
    """A build as llama.cpp's server images have it: no worker and no tools, and a `--rpc` that is only listed."""
    shutil.copytree(binaries or provision.builtin_bin(), folder, symlinks=True)
    for path in folder.iterdir():
        if path.name != "llama-server" and not path.name.startswith("lib"):
            path.unlink()
    (library,) = {path.resolve() for path in folder.glob("libggml-rpc.so*")}
    no_backend = "void *ggml_backend_rpc_reg(void) { return 0; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=no_backend, text=True, check=True)
    return folder


def containers_under(folder):
    """Those, running or not, that were given a path below this folder."""
    listed = engine("ps", "--all", "--no-trunc", "--format", "{{.Names}} {{.Mounts}}")
    return [line for line in listed.splitlines() if str(folder) in line]
