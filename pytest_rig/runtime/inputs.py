"""The files that a launch reads, on the server's host."""

from __future__ import annotations

import posixpath

from pytest_rig.config.rig import ServerProcess
from pytest_rig.config.variables import has_drive
from pytest_rig.hosts import Hosts
from pytest_rig.llama import paths
from pytest_rig.plan.launch import Launch, ProcessPlan

_LONGEST_KEY_FILE = 1 << 20


def path_of(hosts: Hosts, host: str | None, path: str) -> str:
    """A process starts in the folder of rigs.toml."""
    path = hosts.links[host].path(path)
    return path if has_drive(path) else posixpath.join(hosts.rig.file.parent, path)


def files_of(hosts: Hosts, launch: Launch) -> dict[str, str]:
    """The flag that names each, by path. The model comes first."""
    named = [("-m", launch.model), *paths.named(launch.server.settings, (*paths.MODELS, *paths.TEXTS))]
    named += [("--models-preset", launch.router.preset)] if launch.router and not launch.server.host else []
    return {
        each: flag for flag, path in named if path for each in paths.shards(path_of(hosts, launch.server.host, path))
    }


def api_key(hosts: Hosts, server: ProcessPlan) -> str:
    """The first that the launch gives. All those of a key file are masked from here on."""
    assert isinstance(server.config, ServerProcess)
    keys = (server.settings.value("--api-key") or "").split(",")
    if file := server.settings.value("--api-key-file"):
        text = hosts.links[server.host].agent.read_text(path=path_of(hosts, server.host, file), limit=_LONGEST_KEY_FILE)
        keys += [line for line in text.splitlines() if not line.startswith("#")]
    for key in keys:
        hosts.secrets.add(key)
    return server.config.api_key or next(filter(None, keys), "")
