"""Where a launch with `-hf` or the like keeps its downloads, as variables that say so on the host."""

from __future__ import annotations

from pytest_rig.llama import model_cache
from pytest_rig.tools.importers.process import Process
from pytest_rig.tools.importers.statement import Container
from pytest_rig.tools.importers.words import open_variable, path_from

_HOME_IN_AN_IMAGE = "/root"


def name_the_cache(server: Process) -> None:
    """Set the server's variables so that a run, as another user or outside its container, finds production's cache."""
    program = server.program
    if program.container:
        _name_mounted_cache(server, program.container)
        return
    for name in model_cache.VARIABLES:
        if server.env.get(name):
            server.env[name] = path_from(program.folder, server.env[name])
    # Only a script of the user's own gets its variables from the user's shell, as a run does.
    has_own_environment = program.user or program.service
    if has_own_environment and not server.env.get("XDG_CACHE_HOME") and not server.env.get("LLAMA_CACHE"):
        home = server.env.get("HOME") or f"~{program.user or ''}"
        server.env["XDG_CACHE_HOME"] = f"{home}/.cache"


def _name_mounted_cache(server: Process, container: Container) -> None:
    """Replace the container's variables with those that name the host's side of the mount that holds the cache."""
    inside = {"HOME": _HOME_IN_AN_IMAGE, **server.program.env}
    for name in model_cache.VARIABLES:
        server.env.pop(name, None)
    hub = _on_host(server, container, model_cache.hub_folder(inside))
    flat = _on_host(server, container, model_cache.flat_folder(inside))
    if hub and hub != flat:
        server.env["HF_HUB_CACHE"] = hub
        if flat and flat.endswith("/llama.cpp"):
            server.env["XDG_CACHE_HOME"] = flat.removesuffix("/llama.cpp")
    elif flat:
        server.env["LLAMA_CACHE"] = flat
    else:
        server.note("llama.cpp's cache is in none of the container's mounts; copy it out, and export LLAMA_CACHE")
        server.env["LLAMA_CACHE"] = open_variable("LLAMA_CACHE")


def _on_host(server: Process, container: Container, folder: str) -> str | None:
    """Return the host's path of a folder in the container. None if it is not mounted."""
    folder = path_from(server.program.folder, folder)
    return server.word_on_host(folder, needs_mount=False) if container.mounts_in(folder) else None
