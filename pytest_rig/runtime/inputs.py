"""The files that a launch reads, on the server's host."""

from __future__ import annotations

import posixpath

from pytest_rig.config.rig import ServerProcess
from pytest_rig.config.variables import has_drive
from pytest_rig.hosts import Hosts
from pytest_rig.llama import paths
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.plan.outputs import scratch_name

_LONGEST_KEY_FILE = 1 << 20


def path_of(hosts: Hosts, host: str | None, path: str) -> str:
    """The whole path of a file that an argument names on a host. A process starts in the folder of rigs.toml."""
    path = hosts.links[host].path(path)
    return path if has_drive(path) else posixpath.join(hosts.rig.file.parent, path)


def files_of(hosts: Hosts, launch: Launch) -> dict[str, str]:
    """Every file that the server needs, as {whole path: the flag that names it}. The model comes first."""
    named = [("-m", launch.model), *paths.named(launch.server.settings, (*paths.MODELS, *paths.TEXTS))]
    if launch.router and not launch.server.host:
        named.append(("--models-preset", launch.router.preset))
    files = {}
    for flag, path in named:
        if path:
            for shard in paths.shards(path_of(hosts, launch.server.host, path)):
                files[shard] = flag
    return files


def copy_updated_files(hosts: Hosts, launch: Launch) -> None:
    """Copy the files that the server both reads and writes to the scratch folder, where its command names them."""
    host = launch.server.host
    command_lines = [launch.server.flags]
    if launch.router:
        command_lines += launch.router.models.values()
    originals = {path for flags in command_lines for _, path in paths.named(flags, paths.READ_AND_WRITTEN)}
    for path in originals:
        hosts.links[host].agent.copy_to_scratch(path_of(hosts, host, path), scratch_name(path))


def api_key(hosts: Hosts, server: ProcessPlan) -> str:
    """The key that our requests carry: the rig's `api_key`, or else the first that the launch gives.

    All keys of the launch, those of a key file too, are masked from here on.
    """
    assert isinstance(server.config, ServerProcess)
    keys = (server.settings.value("--api-key") or "").split(",")
    if file := server.settings.value("--api-key-file"):
        text = hosts.links[server.host].agent.read_text(path=path_of(hosts, server.host, file), limit=_LONGEST_KEY_FILE)
        keys += [line for line in text.splitlines() if not line.startswith("#")]
    keys = [key for key in keys if key]
    for key in keys:
        hosts.secrets.add(key)
    if server.config.api_key:
        return server.config.api_key
    return keys[0] if keys else ""
