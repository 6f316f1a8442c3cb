"""Where a rig says that production listens. A launch under test never listens there, or production's clients could
reach an untested build.

`port`, the server's `address`, `--host`, `--port` and their variables are all read as describing production, since
they are usually copied from its launch.
"""

from __future__ import annotations

import contextlib

from pytest_rig.agent.health import port_of
from pytest_rig.config.rig import EVERY_INTERFACE, WorkerProcess
from pytest_rig.plan.launch import Launch, ProcessPlan

# `--connect` opens a tunnel to the server, which production's remote clients find by the code.
LISTENING_FLAGS = ("--host", "--port", "--connect", "--connect-code")
LISTENING_VARIABLES = ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT", "LLAMA_ARG_CONNECT", "LLAMA_ARG_CONNECT_CODE")


def production_address(process: ProcessPlan) -> str | None:
    """The address at which production's counterpart of this process listens, if the rig says."""
    if isinstance(process.config, WorkerProcess) and process.config.all_interfaces:
        return process.settings.value("--host") or "0.0.0.0"
    return process.settings.value("--host") or process.config.address


def production_port(process: ProcessPlan) -> int | None:
    """The port on which production's counterpart of this process listens, if the rig says."""
    return process.settings.number("--port") or process.config.port


def production_ports(launch: Launch, host: str | None) -> set[int]:
    """Every port of this host that is known to be production's. It may be free only because production is stopped."""
    ports = {process.port for process in launch.rig.owned_on(host)}
    ports |= {production_port(process) for process in launch.owned if process.host == host}
    production = launch.rig.production
    if production and production.host == host:
        for url in (production.health, production.url):
            with contextlib.suppress(ValueError):  # a variable in the URL may have given no valid port
                ports.add(port_of(url) if url else None)
    return {port for port in ports if port}


def may_listen_everywhere(worker: ProcessPlan) -> bool:
    """Whether the rig allows 0.0.0.0 for a worker whose own host cannot bind the address at which it is reached."""
    return worker.is_away_from_server and production_address(worker) in EVERY_INTERFACE
