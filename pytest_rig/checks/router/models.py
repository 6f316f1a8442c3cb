"""Loads, unloads and asks the models of a running router."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable
from pytest_rig.llama.client import GREEDY
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.launch import Launch
from pytest_rig.plan.router import RouterPlan
from pytest_rig.runtime import routing, watch
from pytest_rig.runtime.inputs import path_of
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server


@dataclass(frozen=True)
class ListedModel:
    """A model that the router lists."""

    flags: Flags
    """Those that the router says it gives to the model's child."""
    path: str
    """Of its file on the server's host. Empty if its flags name none."""
    size: int | None
    """Of its file, in bytes. None if it names none, or the file is missing."""

    @property
    def workers(self) -> set[str]:
        """The endpoints of the RPC workers that it uses."""
        endpoints = (self.flags.value("--rpc") or "").split(",")
        return {endpoint for endpoint in endpoints if endpoint}

    @property
    def ranks(self) -> bool:
        return "--rerank" in self.flags or self.flags.value("--pooling") == "rank"

    @property
    def generates(self) -> bool:
        """False for a model that only embeds or reranks."""
        return not self.ranks and "--embedding" not in self.flags


def router_of(launch: Launch) -> RouterPlan:
    """The launch's router. Skips the test if it has none, or if the router is attached."""
    if launch.router is None:
        raise NotApplicable("the launch has no router of ours")
    return launch.router


def statuses_of(server: Server) -> dict[str, dict[str, Any]]:
    """What the router says of each model, by name: its state as `value`, and its child's command line as `args`."""
    return watch.supervise(server.deployment, server.deployment.client.models)


def arguments_in(status: dict[str, Any]) -> list[str]:
    """The command line in a model's status, without the program and any subcommand before the first flag."""
    words = [str(word) for word in status.get("args") or ()]
    for index, word in enumerate(words):
        if word.startswith("-"):
            return words[index:]
    return []


@contextlib.contextmanager
def boot_router(rig: Rig, variant: str | None = None, args: Sequence[str] = ()) -> Iterator[Router]:
    """A router that one check may unload and kill children of, and that is stopped afterwards.

    It is booted for that check, unless time is short and the same launch is running.
    """
    launch = rig.plan(variant, args=args) if args else rig.plan(variant)
    router_of(launch)
    server = rig.serve(launch, fresh=not rig.test.allowance.is_limited)
    try:
        yield Router(server)
    finally:
        if rig.session.live is server.deployment:
            rig.session.stop_live(rig.test)


class Router:
    """A running router of ours."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.plan = router_of(server.launch)
        self.process = server.deployment.processes[SERVER]
        self.served = self.plan.served
        """The name of the model under test."""
        self.models = {name: self._inspect(status) for name, status in statuses_of(server).items()}

    def _inspect(self, status: dict[str, Any]) -> ListedModel:
        """A model's flags from its status, and the size of its file from the server's host."""
        flags = Flags.parse(arguments_in(status))
        file = flags.value("-m")
        if not file:
            return ListedModel(flags, "", None)
        path = path_of(self.server.deployment.hosts, self.server.launch.server.host, file)
        (facts,) = self.process.link.agent.inspect([path])
        return ListedModel(flags, path, facts["size"] if facts else None)

    def foreign_workers(self, name: str) -> set[str]:
        """The workers that a model uses and that are not the rig's. They may be production's, so it is never loaded."""
        return self.models[name].workers - set(self.server.deployment.endpoints.values())

    def smallest_others(self) -> list[str]:
        """The names of the models besides the one under test that are files and may be loaded, the smallest first."""
        sizes = {}
        for name, model in self.models.items():
            is_other = name != self.served and name in self.plan.models
            if is_other and model.size is not None and not self.foreign_workers(name):
                sizes[name] = model.size
        return sorted(sizes, key=lambda name: (sizes[name], name))

    def state(self, name: str) -> str:
        """One of "unloaded", "loading", "loaded" and "sleeping"."""
        return str(statuses_of(self.server)[name]["value"])

    def running(self) -> list[str]:
        """The names of the models that have a child now."""
        return [name for name, status in statuses_of(self.server).items() if status["value"] != "unloaded"]

    def load(self, name: str) -> None:
        """Has the router load a model, and waits for it. Raises if its child ends instead."""
        deployment = self.server.deployment
        self.server.test.say(f"loading {name}")
        watch.supervise(deployment, lambda: deployment.client.load(name))
        self._wait_for(name, "loaded", "sleeping", "unloaded")
        if self.state(name) == "unloaded":
            raise self.server.launch.fault(self._why_not_loaded(name))

    def _why_not_loaded(self, name: str) -> Finding:
        """A finding for a model whose child ended while loading, with the cause that the child's log shows."""
        watch.sync(self.server.deployment)
        child = routing.child_of(self.server.deployment, name)
        cause = Cause.SERVER_DIED
        lines: tuple[str, ...] = ()
        if child and child.reading.signs:
            first_sign = next(iter(child.reading.signs))
            cause = first_sign.cause
            lines = first_sign.lines
        elif child:
            lines = tuple(child.reading.tail)[-3:]
        return Finding(cause, f"model {name} does not load", SERVER, lines, key=f"model-does-not-load[{name}]")

    def unload_all(self, but: str | None = None) -> None:
        """Unloads every model except the one named `but`, and waits until the router lists them as unloaded."""
        for name in self.running():
            if name != but:
                self.server.call("/models/unload", {"model": name})
                self._wait_for(name, "unloaded")

    def _wait_for(self, name: str, *states: str) -> None:
        """Waits until the model is in one of the states. The first one names the wait in messages."""
        watch.wait_for(self.server.deployment, SERVER, f"{name} to be {states[0]}", lambda: self.state(name) in states)

    def cache_types(self, name: str) -> set[str]:
        """The types of a loaded model's K and V caches, such as "f16". Empty if its child's log does not show them."""
        watch.sync(self.server.deployment)
        child = routing.child_of(self.server.deployment, name)
        settings = child.reading.settings if child else {}
        return {settings[key] for key in ("type_k", "type_v") if key in settings}

    def file_of(self, name: str) -> str:
        """The path of the file that answers requests for this model, as its child reports it."""
        return str(self.server.call(f"/props?model={quote(name, safe='')}").get("model_path", ""))

    def complete(self, name: str, prompt: str | Sequence[int], n_predict: int, **options: Any) -> Reply:
        """A greedy completion by this model. Unlike `Server.complete`, it works if the model under test only embeds."""
        deployment = self.server.deployment
        body = {"model": name, "prompt": prompt, "n_predict": n_predict, **GREEDY, **options}
        return watch.supervise(deployment, lambda: deployment.client.stream(body))

    def ask(self, name: str) -> tuple[str, str]:
        """The file that answers for this model, and a few greedy tokens: no text, if the model does not generate."""
        file = self.file_of(name)
        if not self.models[name].generates:
            return file, ""
        body = {"model": name, "prompt": "Once upon a time", "n_predict": 4, "temperature": 0, "cache_prompt": False}
        return file, self.server.call("/completion", body).get("content", "")
