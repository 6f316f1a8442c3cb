"""The options in a build's CMakeCache.txt."""

from __future__ import annotations

import re

_CACHE_ENTRY = re.compile(r"^(\w+):(BOOL|STRING|UNINITIALIZED|PATH|FILEPATH)=(.*?)\r?$", re.MULTILINE)
_TAKEN = re.compile(
    r"(GGML|LLAMA)_\w+|BUILD_SHARED_LIBS|(AMD)?GPU_TARGETS|CMAKE_(CUDA|HIP)_ARCHITECTURES|CMAKE_(C|CXX|CUDA|HIP)_FLAGS"
    r"|CMAKE_(EXE|SHARED)_LINKER_FLAGS|CMAKE_INTERPROCEDURAL_OPTIMIZATION"
)
_TOOLS = re.compile(r"CMAKE_(C|CXX|CUDA|HIP|CUDA_HOST)_COMPILER|CUDAToolkit_ROOT|CMAKE_PREFIX_PATH")
"""Paths, which mean something only on the host that they come from."""
_NOT_TAKEN = re.compile(
    r"(GGML|LLAMA)_(BUILD_(TESTS|EXAMPLES|COMMIT|NUMBER|COMMON|TOOLS|SERVER)|SANITIZE_\w+|FATAL_WARNINGS|GPROF)"
    r"|GGML_BACKEND_DIR|LLAMA_USE_SYSTEM_GGML"
)
"""These belong to one commit, to debugging, or to files outside the build's folder."""


def options_in(cmake_cache: str, *, with_tools: bool) -> dict[str, str]:
    """The options of a CMakeCache.txt that a new build takes over. `with_tools` adds the paths of the compilers."""
    options = {}
    for name, kind, value in _CACHE_ENTRY.findall(cmake_cache):
        if not value or value.endswith("NOTFOUND"):
            continue
        is_setting = _TAKEN.fullmatch(name) and not _NOT_TAKEN.fullmatch(name) and not kind.endswith("PATH")
        if name.endswith("_FLAGS"):  # the build type chooses the optimisation
            value = re.sub(r"(?<!\S)(-O[0g]|-fsanitize\S*|-pg|--coverage)(?!\S)", "", value).strip()
        if is_setting or (with_tools and _TOOLS.fullmatch(name)):
            options[name] = value
    return options
