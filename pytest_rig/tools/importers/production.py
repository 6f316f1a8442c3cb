"""The `production` table that follows from a service's file, and the link that production starts from.

A unit or a quadlet is stopped by `systemctl --user` or `sudo -n systemctl`, a compose file by `docker compose -f`, a
named `docker run` that outlasts its script by `docker stop`, a launchd job by `launchctl bootout`, and a Deployment or
a StatefulSet by `kubectl scale`. llama-swap's config alone gives no commands. There is no table for a container whose
port is not published, nor for a Windows service, whose host the file does not name.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from pytest_rig.tools.importers.process import Keys, Process
from pytest_rig.tools.importers.statement import Service
from pytest_rig.tools.importers.words import ALL_INTERFACES, OPEN, SCRIPT_FOLDER, host_and_port, with_defaults

_ADDRESS_AND_PORT = re.compile(r"([\w.-]+|\[[\w:]+\]):[0-9]{1,5}")
_PROGRAMS_BELOW_A_LINK = re.compile(r"(/(build[^/]*/)?bin)?")
_SHARED_FOLDER = re.compile(r"/[^/]+|/usr/(local|s?bin|local/s?bin)|.*/(\.local|\.local/bin|\.nix-profile|sw)")
"""Some systems make these a link, and they hold much more than llama.cpp."""
_OF_A_PACKAGE_MANAGER = re.compile(r"^/(usr/(?!local/)|etc/alternatives/|nix/store/|snap/)|/Cellar/")


def production_table(server: Process, workers: Sequence[tuple[Process, str | None]], is_router: bool) -> Keys:
    """Return the table's keys; empty if no service runs the server. `workers` come each with its host."""
    program = server.program
    if not program.service and not program.proxy:
        return {}
    url = _base_url(server)
    if not url or (program.service and OPEN in with_defaults(program.service.name)):
        server.note("no `production` is proposed: the service's name or its port on the host is not known")
        return {}

    api_keys = server.flags.value("--api-key") or server.env.get("LLAMA_API_KEY", "")
    table: Keys = {"health": f"{url}/health", "host": program.host, "api_key": api_keys.partition(",")[0]}
    if program.proxy:
        table["url"] = f"{url}/upstream/{quote(program.proxy.model)}"
    if program.proxy or is_router:
        table["holds_memory"] = False  # these load a model only when it is asked for
    if not program.service:
        server.note("`production` has llama-swap's usual port; add its `stop` and `start`, or give its unit file too")
        return table

    services = [program.service, *_worker_services(workers, program.host)]
    server.note("a run stops this service and starts it again, as `production` says; read its commands first")
    # The server stops first and starts last, since it needs its workers.
    stop = _grouped_commands((service.stop, service.name) for service in services)
    start = _grouped_commands((service.start, service.name) for service in reversed(services))
    return {"stop": "; ".join(stop), "start": " && ".join(start), **table}


def upgrade_table(server: Process, build: str, model: str | None) -> Keys:
    """Return the table with its `link`; empty unless the server's folder, `build`, is reached through a symbolic link.

    Only this machine's files can be seen.
    """
    program = server.program
    if program.host or program.container:
        return {}
    folder = _path_here(build)
    link = _link_to_build(folder)
    if link is None or _OF_A_PACKAGE_MANAGER.search(os.path.realpath(link)):
        return {}
    if model and _path_here(model).startswith(f"{link}/"):
        server.note(
            f"{link} is a symbolic link, but the model lies behind it too, so `upgrade --switch` cannot move it"
        )
        return {}
    server.note(f"production starts from the symbolic link {link}, which `pytest-rig upgrade --switch` moves")
    # In the build's own spelling where it can be, so that both go on naming one place if a variable changes.
    build = build.rstrip("/")
    if link.startswith(f"{folder}/"):
        return {"link": build + link.removeprefix(folder)}
    rest = folder.removeprefix(link)
    return {"link": build.removesuffix(rest) if build.endswith(rest) else link}


def _path_here(text: str) -> str:
    """Return the whole path that a rigs.toml in the current folder means by this text."""
    path = with_defaults(text).replace(SCRIPT_FOLDER, ".").replace(OPEN, "$")
    return os.path.abspath(os.path.expanduser(os.path.expandvars(path)))


def _link_to_build(folder: str) -> str | None:
    """Return the link that chooses the build: the programs' folder, one just above it, or the server's program."""
    place = folder
    while _PROGRAMS_BELOW_A_LINK.fullmatch(folder.removeprefix(place)):
        is_shared = _SHARED_FOLDER.fullmatch(place) or place in (os.path.expanduser("~"), os.path.expanduser("~/bin"))
        if os.path.islink(place) and not is_shared:
            return place
        if place == "/":
            break
        place = os.path.dirname(place)
    program = os.path.join(folder, "llama-server")
    # A link to a file beside it, such as llama-server to llama, is part of the build.
    if os.path.islink(program) and os.path.dirname(os.path.realpath(program)) != os.path.realpath(folder):
        return program
    return None


def _worker_services(workers: Sequence[tuple[Process, str | None]], server_host: str | None) -> list[Service]:
    """Return the services of the workers on the server's host, and note those on other hosts."""
    services = []
    for worker, host in workers:
        if not worker.program.service:
            continue
        if host == server_host:
            services.append(worker.program.service)
        else:
            worker.note("this worker's service is on another host; add its stop and start to `production`, over ssh")
    return services


def _grouped_commands(commands_and_names: Iterable[tuple[str, str]]) -> list[str]:
    """Return each different command once, followed by the names of all the services that it applies to."""
    names_by_command: dict[str, list[str]] = {}
    for command, name in commands_and_names:
        names = names_by_command.setdefault(command, [])
        if with_defaults(name) not in names:
            names.append(with_defaults(name))
    return [f"{command} {shlex.join(names)}" for command, names in names_by_command.items()]


def _base_url(server: Process) -> str | None:
    """Return the URL at which production answers on its own host, or None if it has no known TCP port there."""
    address, port = _public_address_and_port(server)
    if address in ("", *ALL_INTERFACES):
        address = "127.0.0.1"
    if ":" in with_defaults(address) and not address.startswith("["):
        address = f"[{address}]"
    endpoint = f"{address}:{port}"
    is_valid = OPEN in endpoint or _ADDRESS_AND_PORT.fullmatch(endpoint)
    if not port or address.endswith(".sock") or not is_valid:
        return None
    if server.program.proxy:
        return f"http://{endpoint}"
    scheme = "https" if "--ssl-cert-file" in server.flags else "http"
    return f"{scheme}://{endpoint}{server.flags.value('--api-prefix') or ''}"


def _public_address_and_port(server: Process) -> tuple[str, str]:
    """Return where clients connect: to the server or to llama-swap, through the container's published port if any."""
    program = server.program
    address = server.listen_address or ""
    port = server.listen_port
    container = program.container
    if program.proxy:
        address, port = host_and_port(program.proxy.listen)
        if container and "llama-swap" not in container.image:
            container = None  # llama-swap starts this container, and is itself outside it
    if container and container.network != "host":
        return container.ports.get(with_defaults(port), ("", ""))
    return address, port
