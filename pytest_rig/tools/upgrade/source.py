"""Builds a commit so that it can take the running build's place: optimised, relocatable, and with the same options.

The options come from the CMakeCache.txt above the running build's folder, or else are the backend's defaults. The web
UI, HTTPS and the further programs follow what its files show. GGML_NATIVE is kept only for this machine; another host
gets every CPU variant, as in upstream's archives.
"""

from __future__ import annotations

import platform
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import LIMIT
from pytest_rig.plan.launch import fingerprint
from pytest_rig.provision import build, cache_dir
from pytest_rig.provision.cache import locked
from pytest_rig.provision.cmake_cache import options_in
from pytest_rig.provision.compiler import toolchain
from pytest_rig.provision.git import Clone
from pytest_rig.tools.upgrade.platforms import CannotTell
from pytest_rig.tools.upgrade.running import HTTPS, WEB_UI, Running

_BACKEND_OPTIONS = {"rocm": "GGML_HIP"}
_FOR_ANY_PROCESSOR = {
    "GGML_NATIVE": "OFF",
    "GGML_BACKEND_DL": "ON",
    "GGML_CPU_ALL_VARIANTS": "ON",
    "BUILD_SHARED_LIBS": "ON",
}


@dataclass(frozen=True)
class Recipe:
    """How to build for one host."""

    options: dict[str, str]
    """CMake's variables."""
    programs: list[str]
    """The running build's, which the new one is to have too."""
    has_web_ui: bool
    basis: str
    """Where the options come from, for the user."""


def recipe_like(running: Running) -> Recipe:
    """How this machine builds a replacement for a host's build. Raises InputError if it cannot."""
    about = running.link.facts["about"]
    if running.is_windows or about["machine"] != platform.machine():
        raise InputError(
            f"a source build is compiled on this machine, and would not run on {running.link.name} "
            f"({about['system']}, {about['machine']}); build it there, and name its folder"
        )
    found = running.found or {"names": [], "texts": []}
    has_web_ui = any(text in found["texts"] for text in WEB_UI)
    options, basis = _known_options(running)
    options.setdefault("LLAMA_USE_PREBUILT_UI", "ON" if has_web_ui else "OFF")
    options.setdefault("LLAMA_OPENSSL", "ON" if HTTPS in found["texts"] else "OFF")
    if "llama" in found["names"]:
        options["LLAMA_BUILD_APP"] = "ON"
    if running.rig.workers:
        options["GGML_RPC"] = "ON"
    if running.link.host and options.get("GGML_NATIVE") != "OFF":
        options |= _FOR_ANY_PROCESSOR  # "native" would mean this machine's processor and cards
    programs = [name for name in found["names"] if re.fullmatch(r"llama-[a-z0-9-]+", name)]
    return Recipe(options, programs, has_web_ui, basis)


def build_archive(url: str, commit: str, recipe: Recipe, archive: Path) -> None:
    """Build a commit that `Clone` has fetched, and pack its binaries. A later commit compiles only what differs."""
    options = [f"-D{name}={value}" for name, value in recipe.options.items()]
    toolchain(options)
    work_dir = cache_dir() / "builds" / f"upgrade-{fingerprint([url, options])}"
    with locked(work_dir):
        Clone(url).check_out(commit, work_dir / "source")
        binaries = build(
            work_dir / "source", work_dir / "build", options, optional_targets=[*recipe.programs, "llama-app"]
        )
        if recipe.has_web_ui and not _has_web_ui(binaries):
            raise InputError(
                "the running build has the web UI, and the new one came out without it, as when CMake cannot "
                f"download it; see {work_dir / 'build' / 'build.log'}"
            )
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            tar.add(binaries, "bin")


def _known_options(running: Running) -> tuple[dict[str, str], str]:
    """The running build's options, as far as they can be read, and where from."""
    if "cmake_options" in running.origin:
        return dict(running.origin["cmake_options"]), "the running build's options"
    if running.found and running.found["cmake_cache"]:
        path = running.found["cmake_cache"]
        text = running.link.agent.read_text(path, LIMIT)
        return options_in(text, with_tools=running.link.host is None), f"the options in {path}"
    backends = _backends_of(running)
    options = {_BACKEND_OPTIONS.get(backend, f"GGML_{backend.upper()}"): "ON" for backend in backends}
    return (
        options,
        f"default options for {' and '.join(backends) or 'the CPU'}, as the running build has no CMakeCache.txt",
    )


def _backends_of(running: Running) -> list[str]:
    """The backends that `upgrade.platform` names, or else those that the running build's files show."""
    if running.named_platform:
        return re.findall(r"cuda|vulkan|rocm|sycl|openvino|opencl|zdnn", running.named_platform)
    try:
        running.require_known_backend()
    except CannotTell as reason:
        raise running.cannot_tell("backend", reason) from None
    has_blas = any(name.startswith("libggml-blas") for name in running.traits.names)
    return [*running.traits.backends, "blas"] if has_blas else running.traits.backends


def _has_web_ui(binaries: Path) -> bool:
    for path in binaries.glob("*llama-server*"):
        content = path.read_bytes()
        if any(text.encode() in content for text in WEB_UI):
            return True
    return False
