"""The unified `llama` program, linked from its own source against the built-in build's libraries."""

import subprocess

from pytest_rig import provision
from pytest_rig.provision.pinned import pinned_source

NOT_BUILT = ("cli", "completion", "batched_bench", "quantize", "download")
LIBRARIES = ("server-impl", "bench-impl", "fit-params-impl", "perplexity-impl", "common")


def unified_bin(folder):
    """A build that holds `llama` and no other program."""
    source = pinned_source()
    for library in provision.builtin_bin().glob("lib*"):
        (folder / library.name).symlink_to(library)
    stubs = "".join(f"int llama_{name}(int, char **) {{ return 1; }}\n" for name in NOT_BUILT)
    (folder / "stubs.cpp").write_text(f"const char * LICENSES[] = {{nullptr}};\n{stubs}")
    argv = ["c++", "-std=c++17", "-o", "llama", source / "app/llama.cpp", "stubs.cpp", "-L.", "-Wl,-rpath,$ORIGIN"]
    argv += [f"-I{source / name}" for name in ("common", "include", "ggml/include")]
    subprocess.run([*argv, *(f"-lllama-{name}" for name in LIBRARIES), "-lllama"], cwd=folder, check=True)
    return folder
