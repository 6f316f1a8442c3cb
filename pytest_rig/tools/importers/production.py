"""The `production` table that a service's file implies."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from pytest_rig.tools.importers.process import Process
from pytest_rig.tools.importers.statement import Service
from pytest_rig.tools.importers.words import EVERYWHERE, LIVE, host_and_port, settled


def _commands(services: Sequence[Service], verb: str) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for service in services:
        names.setdefault(getattr(service, verb), {})[settled(service.name)] = None
    return [f"{command} {shlex.join(each)}" for command, each in names.items()]


def _url(server: Process) -> str | None:
    """As its host sees it."""
    program = server.program
    address, port = server.listen or "", server.own_port
    container = program.container
    if program.proxy:
        address, port = host_and_port(program.proxy.listen)
        container = container if container and "llama-swap" in container.image else None
    if container and container.network != "host":
        address, port = container.ports.get(settled(port), ("", ""))
    address = "127.0.0.1" if address in ("", *EVERYWHERE) else address
    address = f"[{address}]" if ":" in settled(address) and not address.startswith("[") else address
    if (
        not port
        or address.endswith(".sock")
        or not re.fullmatch(r"[\w.-]+:[0-9]{1,5}|\[[\w:]+\]:[0-9]{1,5}|.*\0.*", f"{address}:{port}")
    ):
        return None
    scheme = "https" if "--ssl-cert-file" in server.flags and not program.proxy else "http"
    return f"{scheme}://{address}:{port}{'' if program.proxy else server.flags.value('--api-prefix') or ''}"


def production(server: Process, workers: Sequence[tuple[Process, str | None]], is_router: bool) -> dict[str, Any]:
    """`workers` come with their hosts."""
    program = server.program
    if not (program.service or program.proxy):
        return {}
    if not (url := _url(server)) or LIVE in settled(program.service.name if program.service else ""):
        server.note("no `production` is proposed: the service's name or its port on the host is not known")
        return {}
    key = server.flags.value("--api-key") or server.env.get("LLAMA_API_KEY", "")
    table: dict[str, Any] = {"health": f"{url}/health", "host": program.host, "api_key": key.partition(",")[0]}
    if program.proxy:
        table["url"] = f"{url}/upstream/{quote(program.proxy.model)}"
    if program.proxy or is_router:
        table["holds_memory"] = False
    if not program.service:
        server.note("`production` has llama-swap's usual port; add its `stop` and `start`, or give its unit file too")
        return table
    services = [program.service]
    for worker, host in workers:
        if worker.program.service and host == program.host:
            services.append(worker.program.service)
        elif worker.program.service:
            worker.note("this worker's service is on another host; add its stop and start to `production`, over ssh")
    server.note("a run stops this service and starts it again, as `production` says; read its commands first")
    stop, start = "; ".join(_commands(services, "stop")), " && ".join(_commands(services[::-1], "start"))
    return {"stop": stop, "start": start, **table}
