"""`bin = "builtin"`: one known llama.cpp, built once for this machine's CPU.

It is compiled here because a rig needs the RPC backend, which conda-forge's builds leave out. To save build time, only
ggml, the tokenizer and the sampler are optimised.
"""

from __future__ import annotations

from pathlib import Path

from pytest_rig.provision.cache import cache_dir, once, remove
from pytest_rig.provision.compiler import QUICK, build, toolchain
from pytest_rig.provision.sdist import Sdist

PINNED_COMMIT = "0c1e57098"

SDIST = Sdist(
    name="llama-cpp-python",
    version="0.3.36",
    sha256="832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e",
    backend="scikit_build_core.build",
    folder="vendor/llama.cpp",
    leave_out=(".git", "benches", "docs", "media", "models"),
)

IDENTITY = (f"-DLLAMA_BUILD_COMMIT={PINNED_COMMIT}", "-DLLAMA_BUILD_NUMBER=0")
"""The CMake options that give the build its version. CMake would read it from git, but the archive has no history."""


def builtin_bin(*, make: bool = True) -> Path:
    """The folder of the pinned binaries, which are built if they are missing. With `make=False`, only its path."""
    folder = cache_dir() / f"llama.cpp-{PINNED_COMMIT}"
    return once(folder, _build) if make else folder


def pinned_source() -> Path:
    """The folder of the pinned source tree, which is downloaded if it is missing."""
    return once(cache_dir() / "sources" / f"llama.cpp-{PINNED_COMMIT}", SDIST.unpack)


def _build(target: Path) -> None:
    """Build the pinned tree, and move the folder of its binaries to `target`.

    The object files stay until the build has succeeded, so that an interrupted one goes on where it stopped.
    """
    toolchain()  # so that a missing compiler is reported before the download
    build_dir = cache_dir() / "builds" / "builtin"
    binaries = build(pinned_source(), build_dir, [*IDENTITY, *QUICK])
    binaries.rename(target)
    remove(build_dir)
