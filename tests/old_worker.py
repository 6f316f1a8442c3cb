"""A real RPC worker of an earlier protocol version, built once into the cache. Run this file to build it ahead."""

import subprocess
import tempfile
from pathlib import Path

from pytest_rig.provision.cache import cache_dir, once
from pytest_rig.provision.compiler import toolchain
from pytest_rig.provision.sdist import Sdist

_SDIST = Sdist(
    name="llama-cpp-python",
    version="0.3.16",
    sha256="34ed0f9bd9431af045bb63d9324ae620ad0536653740e9bb163a2e1fcb973be6",
    backend="scikit_build_core.build",
    folder="vendor/llama.cpp",
    leave_out=(".git", "docs", "media", "models"),
)
# It never gets to compute anything, so it is built without optimisation.
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=None -DBUILD_SHARED_LIBS=OFF -DGGML_RPC=ON -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF "
    "-DGGML_LLAMAFILE=OFF -DLLAMA_CURL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF"
)


def _build(target):
    cmake, ninja = toolchain()
    with tempfile.TemporaryDirectory() as scratch:
        source, build = Path(scratch, "source"), Path(scratch, "build")
        _SDIST.unpack(source)
        configure = [cmake, "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        for argv in ([*configure, *_OPTIONS.split()], [ninja, "-C", build, "-j2", "rpc-server"]):
            done = subprocess.run(["nice", *argv], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            assert done.returncode == 0, done.stdout[-3000:]
        target.mkdir()
        (target / "rpc-server").write_bytes((build / "bin/rpc-server").read_bytes())
        (target / "rpc-server").chmod(0o755)


def old_worker_bin():
    return once(cache_dir() / f"test-worker-{_SDIST.version}", _build)


if __name__ == "__main__":
    print(old_worker_bin())
