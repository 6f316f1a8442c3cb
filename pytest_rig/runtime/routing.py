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
from pytest_rig.llama.client import Client, Disconnected, Refused
from pytest_rig.llama.router_log import ChildLog
from pytest_rig.plan.launch import BUILTIN
from pytest_rig.runtime.deployment import Deployment


def place_preset(deployment: Deployment) -> str:
    """Returns the path of the preset that this boot's router is to read, or "" if it needs none.

    That is the user's own file if the router runs on this machine and nothing in it had to change; else a copy.
    """
    launch = deployment.launch
    router = launch.router
    if router is None:
        return ""
    builtin_paths = {}
    for spec in launch.server.builtin_models:
        builtin_paths[f"{BUILTIN}:{spec}"] = str(provision.builtin_model(spec, make=False))
    if launch.builtin_model:
        # The launch may have put a stand-in in place of the model under test.
        builtin_paths[str(router.models[router.served].value("-m"))] = launch.model
    data = router.preset_for(deployment.endpoints, builtin_paths).encode()
    if not data:
        return router.preset
    host = launch.server.host
    if not host and router.preset and Path(router.preset).read_bytes() == data:
        return router.preset
    return deployment.hosts.links[host].upload(f"preset-{deployment.number}.ini", data)


def name_the_model(deployment: Deployment) -> None:
    """Tells the client of an attached server which model to ask for, in case that server is a router or a proxy."""
    client = deployment.client
    rig = deployment.launch.rig
    client.has_upstream = _is_llama_swap(client)
    client.model = expand(rig, "served_model", rig.served_model or "") or _only_model(deployment)
    try:
        client.call("/props")
    except Refused as refusal:
        is_unknown_model = refusal.status in (400, 404) if client.has_upstream else refusal.status == 400
        # Another proxy may have llama-swap's routes for a model, and none of its own.
        client.has_upstream = client.has_upstream or (refusal.status == 404 and client.model is not None)
        if is_unknown_model and client.model:
            raise unfit(Cause.RIG_UNFIT, f"{rig.where('served_model')}: {refusal}", SERVER) from None
    except Disconnected:
        pass  # the next request reports it


def _is_llama_swap(client: Client) -> bool:
    """Whether the server is llama-swap, which has most of a model's own endpoints only under /upstream/NAME.

    Its /props does not tell: from v234 on, that answers as a router's does.
    """
    with contextlib.suppress(Refused, Disconnected, TypeError):
        return "running" in client.call("/running")
    return False


def _only_model(deployment: Deployment) -> str | None:
    """The one model of an attached router or llama-swap, or None for a plain server. Raises if it has more, or none."""
    client = deployment.client
    names = None
    # A server that does not answer as a router does is taken for none. Whatever else is wrong shows later.
    with contextlib.suppress(Refused, Disconnected, LookupError, TypeError, AttributeError):
        if client.has_upstream:
            names = [str(model["id"]) for model in client.call("/v1/models")["data"]]
        elif client.call("/props").get("role") == "router":
            names = [str(model["id"]) for model in client.call("/models")["data"]]
    if names is None:
        return None
    if len(names) != 1:
        kind = "llama-swap" if client.has_upstream else "a router"
        problem = f"{deployment.launch.rig.where('served_model')} is missing, and the server is {kind}"
        raise unfit(Cause.RIG_UNFIT, problem, SERVER, fix=f"name one of its models: {', '.join(names)}")
    return names[0]


def child_of(deployment: Deployment, name: str) -> ChildLog | None:
    """The log of the latest child that the router has started for this model, or None if it has started none."""
    if SERVER not in deployment.logs:
        return None
    for child in reversed(deployment.logs[SERVER].router.children):
        if child.name == name:
            return child
    return None


def as_it_serves(deployment: Deployment) -> Process | None:
    """The server's process, as a diagnosis should see it. None if it is attached or not started yet.

    If a router lives but its child for the model under test has crashed, this is a copy with the child's exit code.
    """
    server = deployment.server
    router = deployment.launch.router
    if server is None or router is None or server.exited.is_set():
        return server
    child = deployment.logs[SERVER].router.child_to_judge(router.served)
    if child is None or not child.has_crashed:
        return server
    ended = copy.copy(server)
    ended.exit_code = child.exit_code
    ended.exited = threading.Event()
    ended.exited.set()
    return ended
