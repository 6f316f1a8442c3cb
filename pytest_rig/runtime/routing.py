"""A server behind a router or a proxy: getting the model under test loaded, and noticing its child's end."""

from __future__ import annotations

import contextlib
import copy
import threading
from pathlib import Path

from pytest_rig import provision
from pytest_rig.config.rig import SERVER
from pytest_rig.config.variables import expand
from pytest_rig.core.outcomes import Cause, unfit
from pytest_rig.hosts.processes import Process
from pytest_rig.llama.client import Disconnected, Refused
from pytest_rig.llama.router_log import ChildLog
from pytest_rig.plan.launch import BUILTIN
from pytest_rig.runtime.deployment import Deployment


def place_preset(deployment: Deployment) -> str:
    """The user's own file, wherever the router can read it as it is. Else a copy."""
    launch = deployment.launch
    if not (router := launch.router):
        return ""
    specs = launch.server.builtin_models
    builtins = {f"{BUILTIN}:{spec}": str(provision.builtin_model(spec, make=False)) for spec in specs}
    builtins |= {str(router.models[router.served].value("-m")): launch.model} if launch.builtin_model else {}
    data, host = router.preset_for(deployment.endpoints, builtins).encode(), launch.server.host
    if not data or (not host and router.preset and Path(router.preset).read_bytes() == data):
        return router.preset
    return deployment.hosts.links[host].upload(f"preset-{deployment.number}.ini", data)


def name_the_model(deployment: Deployment) -> None:
    """Of an attached server. llama-swap has a model's own endpoints under /upstream/NAME."""
    client, rig = deployment.client, deployment.launch.rig
    client.model = expand(rig, "served_model", rig.served_model or "") or None
    with contextlib.suppress(Refused, Disconnected, LookupError, TypeError, AttributeError):
        if client.model is None and client.call("/props").get("role") == "router":
            names = [each["id"] for each in client.call("/models")["data"]]
            if len(names) != 1:
                problem = f"{rig.where('served_model')} is missing, and the server is a router"
                raise unfit(Cause.RIG_UNFIT, problem, SERVER, fix=f"name one of its models: {', '.join(names)}")
            client.model = names[0]
    try:
        client.call("/props")
    except Refused as refusal:
        client.has_upstream = refusal.status == 404 and client.model is not None
        if refusal.status == 400 and client.model:
            raise unfit(Cause.RIG_UNFIT, f"{rig.where('served_model')}: {refusal}", SERVER) from None
    except Disconnected:
        pass  # the next request says so


def child_of(deployment: Deployment, name: str) -> ChildLog | None:
    """The latest that the router has started for that model."""
    children = deployment.logs[SERVER].router.children if SERVER in deployment.logs else []
    return next((child for child in reversed(children) if child.name == name), None)


def as_it_serves(deployment: Deployment) -> Process | None:
    """The server, for a diagnosis. Under a router, it has died when the child of the model under test has."""
    server, router = deployment.server, deployment.launch.router
    child = deployment.logs[SERVER].router.child_to_judge(router.served) if server and router else None
    if not (server and child and child.has_crashed) or server.exited.is_set():
        return server
    ended = copy.copy(server)
    ended.exit_code, ended.exited = child.exit_code, threading.Event()
    ended.exited.set()
    return ended
