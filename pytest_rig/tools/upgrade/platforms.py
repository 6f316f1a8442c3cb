"""The names of upstream's archives, and which of them suits a build that runs now. Pure functions.

A platform is what follows "-bin-" in an archive's name: ubuntu-x64, ubuntu-cuda-12.8-x64, win-vulkan-x64.

ROCm's version is not matched, and a SYCL build needs `upgrade.platform`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_PROCESSORS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64", "s390x": "s390x"}
_CUDA_RUNTIMES = {
    **{f"libcudart.so.{major}": major for major in range(11, 20)},
    **{f"libcublas.so.{major}": major for major in range(11, 20)},
    **{f"cublas64_{major}.dll": major for major in range(11, 20)},
    **{f"cudart64_{major}.dll": major for major in range(11, 20)},
}
_BACKEND_BY_DEPENDENCY = {
    **dict.fromkeys([*_CUDA_RUNTIMES, "libcuda.so.1", "nvcuda.dll"], "cuda"),
    **dict.fromkeys(["libvulkan.so", "vulkan-1.dll"], "vulkan"),
    **dict.fromkeys(["libamdhip64.so", "amdhip64"], "rocm"),
    **dict.fromkeys(["libsycl.so"], "sycl"),
    **dict.fromkeys(["libmusart.so"], "musa"),
    **dict.fromkeys(["libOpenCL.so"], "opencl"),
}
"""The libraries that a backend needs. They show it even where it is linked into the program."""
_MUSL = "/ld-musl-"
DEPENDENCIES = [*_BACKEND_BY_DEPENDENCY, _MUSL]
"""The texts to look for in a build's programs and libraries."""
_NOT_A_GPU = ("base", "cpu", "rpc", "blas", "amx")
_FORMER_NAMES = {"win-avx2-x64": "win-cpu-x64", "win-hip-radeon-x64": "win-rocm-x64"}
_KNOWN_VERSIONS = {"cuda": ("13.5", "13.4", "13.1", "12.8", "12.4"), "rocm": ("10.0", "7.2"), "openvino": ("2026.4.1",)}
"""Those that upstream has published. They matter only for a mirror, whose files cannot be listed."""
_VERSION = re.compile(r"-(?:cu)?(\d+(?:\.\d+)*)(?=-)")


class CannotTell(Exception):
    """No one platform suits this build. The message says why."""


@dataclass(frozen=True)
class Traits:
    """What the files of a build show of it."""

    is_windows: bool
    machine: str
    names: Iterable[str]
    """Of its files."""
    dependencies: Iterable[str]
    """Those of DEPENDENCIES that it names."""

    @property
    def backends(self) -> list[str]:
        """Its GPU backends, as archives' names spell them."""
        backends = set()
        for name in self.names:
            library = re.match(r"(?:lib)?ggml-([a-z0-9]+)[\w-]*\.(so|dll)", name)
            if library and library[1] not in _NOT_A_GPU:
                backends.add("rocm" if library[1] == "hip" else library[1])
        if not backends:
            backends = {_BACKEND_BY_DEPENDENCY[text] for text in self.dependencies if text in _BACKEND_BY_DEPENDENCY}
        return sorted(backends)


def platform_of(build: Traits) -> str:
    """The platform whose archives can take this build's place. Raises CannotTell."""
    processor = _PROCESSORS.get(build.machine.lower())
    backends = build.backends
    if processor is None:
        raise CannotTell(f"upstream has no archives for the processor {build.machine}")
    if _MUSL in build.dependencies:
        raise CannotTell("it uses musl, and upstream's archives need glibc")
    if len(backends) > 1:
        raise CannotTell(f"it has the backends {' and '.join(backends)}, and an archive has only one")
    if not backends:
        return f"win-cpu-{processor}" if build.is_windows else f"ubuntu-{processor}"
    backend = backends[0]
    if backend == "cuda":
        majors = {_CUDA_RUNTIMES[text] for text in build.dependencies if text in _CUDA_RUNTIMES}
        if len(majors) != 1:
            raise CannotTell("it uses CUDA, but its files do not show which version")
        backend = f"cuda-{majors.pop()}"
    return f"{'win' if build.is_windows else 'ubuntu'}-{backend}-{processor}"


def archive_platform(file_name: str) -> str | None:
    """The platform in the name of a build's archive. None for any other file, such as the CUDA runtime's archive."""
    match = re.fullmatch(r"(?!cudart-).+?-bin-(.+)\.(?:tar\.gz|zip)", file_name)
    return match[1] if match else None


def suits(wanted: str, offered: str) -> bool:
    """Whether an archive's platform is the wanted one, which may give less of a version: cuda-12 takes cuda-12.8."""
    wanted_family, wanted_version = _split(wanted)
    offered_family, offered_version = _split(offered)
    return wanted_family == offered_family and offered_version[: len(wanted_version)] == wanted_version


def best_of(wanted: str, offered: Iterable[str]) -> str | None:
    """The offered platform that suits. Of several, it is the oldest version, which asks least of the host's driver."""
    suitable = [platform for platform in offered if suits(wanted, platform)]
    return min(suitable, key=lambda platform: (platform != wanted, _split(platform)[1]), default=None)


def with_any_minor_version(platform: str) -> str:
    """The platform of later archives of the same kind: upstream moves from CUDA 13.4 to 13.5, and renames the file."""
    if not _split(platform)[1]:
        return platform
    return _VERSION.sub(lambda version: "-" + version[1].partition(".")[0], platform)


def likely_archives(tag: str, wanted: str) -> list[str]:
    """The names that a release's archive for this platform may have, for a mirror that cannot list its files."""
    family, version = _split(wanted)
    platforms = [wanted]
    for backend, versions in _KNOWN_VERSIONS.items():
        if f"-{backend}-" in family and len(version) < 2:
            platforms += [family.replace(f"-{backend}-", f"-{backend}-{known}-") for known in versions]
    endings = [".zip"] if wanted.startswith("win-") else [".tar.gz", ".zip"]  # older releases have zips for Linux too
    suitable = [platform for platform in platforms if suits(wanted, platform)]
    return [f"llama-{tag}-bin-{platform}{ending}" for ending in endings for platform in suitable]


def runtime_archives(archive: str) -> list[str]:
    """The names that the CUDA runtime's archive for this archive may have. Empty if it needs none."""
    platform = archive_platform(archive) or ""
    if "-cuda-" not in platform:
        return []
    return [f"cudart-{archive}", f"cudart-llama-bin-{platform}.zip"]  # on Windows it has no tag in its name


def _split(platform: str) -> tuple[str, list[int]]:
    """A platform without its version, and the numbers of that version."""
    platform = _FORMER_NAMES.get(platform, platform)
    version = _VERSION.search(platform)
    if version is None or platform[: version.start()] == "ubuntu":  # ubuntu-26.04-s390x is a platform of its own
        return platform, []
    return _VERSION.sub("", platform, count=1), [int(number) for number in version[1].split(".")]
