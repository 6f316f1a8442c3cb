"""What only a router gets wrong: its children's arguments, their memory, its routing, and a child's crash."""

from __future__ import annotations

import contextlib
import ntpath
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from pytest_rig.agent.threads import side_by_side, wait_until
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RequestFailed, RigFault
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.plan.launch import BUILTIN
from pytest_rig.plan.router import OF_THE_ROUTER, RouterPlan
from pytest_rig.runtime import routing, watch
from pytest_rig.runtime.inputs import path_of
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(models_checked=Measure(), swaps=Measure())

_MOST_OTHERS = 2
_KEPT_ON_A_HOST, _KEPT_ON_A_CARD = 32 * MIB, 256 * MIB
_SET_BY_THE_ROUTER = (*OF_THE_ROUTER, "--alias", "--tags", "--rpc")
_ASKS = 3


def _router(server: Server) -> RouterPlan:
    if server.launch.router is None:
        raise NotApplicable("the launch has no router of ours")
    return server.launch.router


def _statuses(server: Server) -> dict[str, dict[str, Any]]:
    return watch.supervise(server.deployment, server.deployment.client.models)


def _meanings(flags: Flags) -> dict[str, object]:
    """Of the stock flags. A built-in model or a worker's name is filled in by us, and any value will do."""
    found: dict[str, object] = {}
    for flag in flags.without(_SET_BY_THE_ROUTER):
        if stock := stock_flags().get(flag.spelling):
            found[flag.name] = flag.value if stock.takes_value else flags.switch(flag.name)
    return found


def router_arguments(server: Server) -> Result:
    """Each child's arguments are those of its section, under the router's own."""
    router, result = _router(server), Result("The children's arguments", launch=server.launch)
    own = Flags.parse(next(each for each in server.deployment.commands if each.process == SERVER).argv[1:])
    statuses, secrets = _statuses(server), server.deployment.hosts.secrets
    for name, flags in router.models.items():
        if name not in statuses:
            result.find(Cause.CONFIG_DRIFT, f"the router does not list the model {name}")
            continue
        args = [str(word) for word in statuses[name].get("args") or ()]
        words = secrets.masked_argv(args)[next((n for n, word in enumerate(args) if word[:1] == "-"), 0) :]
        wanted, got = _meanings(Flags.parse(secrets.masked_argv(flags.argv)).then(own)), _meanings(Flags.parse(words))
        for flag in sorted(wanted.keys() | got.keys()):
            is_ours = any(mark in str(wanted.get(flag)) for mark in (f"{BUILTIN}:", "{")) and flag in got
            if wanted.get(flag) != got.get(flag) and not is_ours:
                said = (repr(side[flag]) if flag in side else "not given" for side in (got, wanted))
                result.find(Cause.CONFIG_DRIFT, "model {}: {} is {}, and should be {}".format(name, flag, *said))
    result.measure("models_checked", len(router.models))
    return result


class _Models:
    """A router of its own for one check, with the models that it can load here."""

    def __init__(self, server: Server) -> None:
        self.server, self.router, self.process = server, _router(server), server.deployment.processes[SERVER]
        self.served, self.sizes = self.router.served, dict[str, int]()
        hosts, ours = server.deployment.hosts, set(server.deployment.endpoints.values())
        self.files: dict[str, str] = {}
        self.workers: dict[str, set[str]] = {}
        for name, status in _statuses(server).items():
            flags = Flags.parse([str(word) for word in status.get("args") or ()][1:])
            self.workers[name] = set(filter(None, (flags.value("--rpc") or "").split(",")))
            path = path_of(hosts, server.launch.server.host, flags.value("-m") or "")
            (facts,) = self.process.link.agent.inspect([path])
            if facts and name in self.router.models and (self.workers[name] <= ours or name == self.served):
                self.files[name], self.sizes[name] = path, facts["size"]
        self.others = sorted(self.files.keys() - {self.served}, key=lambda name: self.sizes[name])[:_MOST_OTHERS]

    def state(self, name: str) -> object:
        return _statuses(self.server)[name]["value"]

    def _until(self, name: str, *states: str) -> None:
        watch.wait_for(self.server.deployment, SERVER, f"{name} to be {states[0]}", lambda: self.state(name) in states)

    def load(self, name: str) -> None:
        self.server.test.say(f"loading {name}")
        watch.supervise(self.server.deployment, lambda: self.server.deployment.client.load(name))
        self._until(name, "loaded", "sleeping", "unloaded")
        if self.state(name) == "unloaded":
            watch.sync(self.server.deployment)
            child = routing.child_of(self.server.deployment, name)
            sign = next(iter(child.reading.signs), None) if child else None
            lines = sign.lines if sign else tuple(child.reading.tail)[-3:] if child else ()
            finding = Finding(sign.cause if sign else Cause.SERVER_DIED, f"model {name} does not load", SERVER, lines)
            raise self.server.launch.fault(finding)

    def unload_all(self) -> None:
        for name, status in _statuses(self.server).items():
            if status["value"] != "unloaded":
                self.server.call("/models/unload", {"model": name})
                self._until(name, "unloaded")

    def ask(self, name: str) -> tuple[str, str]:
        """The file that answers, and its greedy text. A model that only embeds has none."""
        file = self.server.call(f"/props?model={quote(name, safe='')}").get("model_path", "")
        body = {"model": name, "prompt": "Once upon a time", "n_predict": 4, "temperature": 0, "cache_prompt": False}
        is_generating = not {"--embedding", "--rerank"} & {flag.name for flag in self.router.models[name]}
        reply = self.server.call("/completion", body) if is_generating else {}
        return ntpath.basename(file), reply.get("content", "")

    def held(self) -> tuple[int, dict[str, int]]:
        """The router's processes; and bytes, of those processes and on each card."""
        hosts, family = self.server.deployment.hosts, self.process.link.agent.family(self.process.key)
        hosts.sample()
        cards = {name: each for name, each in hosts.telemetry.latest.items() if not name.startswith("host")}
        used = {name: each["total"] - each["free"] for name, each in cards.items() if not each.get("foreign")}
        return family["processes"], {"the router": family["private"], **used}


@contextlib.contextmanager
def _models(rig: Rig, *args: str) -> Iterator[_Models]:
    if rig.plan().router is None:
        raise NotApplicable("the launch has no router of ours")
    with rig.launch(args=args) if args else rig.launch() as server:
        yield _Models(server)


def router_memory(rig: Rig) -> Result:
    """Loading and unloading each model leaves no process, and gives its memory back."""
    with _models(rig) as models:
        result = Result("Loading and unloading", launch=models.server.launch)
        loaded = sum(status["value"] != "unloaded" for status in _statuses(models.server).values())
        alone, idle = models.held()[0] - loaded, None
        for name in [None, *models.others, models.served]:
            if name:
                models.load(name)
                models.ask(name)
            models.unload_all()
            if problem := _left_behind(models, alone, idle):
                result.find(Cause.MEMORY_GROWTH, f"after model {name or models.served} was unloaded, {problem}")
                break
            idle = idle or models.held()[1]
        result.measure("models_checked", 1 + len(models.others))
    return result


def _left_behind(models: _Models, alone: int, idle: dict[str, int] | None) -> str | None:
    def problem() -> str | None:
        count, now = models.held()
        if count > alone:
            return f"{count - alone} more process(es) are left than the router's own"
        for place in now.keys() & (idle or {}).keys():
            if (more := now[place] - (idle or {})[place]) > (
                _KEPT_ON_A_HOST if place == "the router" else _KEPT_ON_A_CARD
            ):
                return f"{place} holds {show_size(more)} more than before"
        return None

    wait_until(lambda: not problem(), models.server.launch.rig.timeouts.stop, step=0.1)
    return problem()


def router_routing(rig: Rig) -> Result:
    """A request reaches the model that it names, also while requests for another force one swap after the other."""
    with _models(rig, "--models-max", "1", "--models-autoload") as models:
        if not models.others:
            raise NotApplicable("the router has no second model here")
        result, names = Result("Routing", launch=models.server.launch), [models.others[0], models.served]
        alone = {name: models.ask(name) for name in names}

        def ask_often(name: str) -> list[tuple[str, str]]:
            answers = []
            for _ in range(_ASKS):
                with contextlib.suppress(RequestFailed):  # older routers unload a model under its request
                    answers.append(models.ask(name))
            return answers

        for name, answers in zip(names, side_by_side(ask_often, names), strict=True):
            if (file := alone[name][0]) != ntpath.basename(models.files[name]):
                result.find(Cause.API_BROKEN, f"a request for model {name} was answered from {file}")
            elif odd := [answer for answer in answers if answer != alone[name]]:
                result.find(Cause.API_BROKEN, f"during a swap, model {name} answered {odd[0]}, and not {alone[name]}")
            elif not answers:
                result.find(Cause.REQUEST_FAILED, f"during the swaps, no request for model {name} was answered")
            elif len(answers) < _ASKS:
                result.notes.append(
                    f"during the swaps, {_ASKS - len(answers)} request(s) for model {name} got an error"
                )
        result.measure("swaps", len(models.server.log.router.children) - 1)
    return result


def router_isolation(rig: Rig) -> Result:
    """One child is killed. The other goes on serving, and the dead one can be loaded again."""
    with _models(rig) as models:
        server, served = models.server, models.served
        apart = [name for name in models.others if not models.workers[name] & models.workers[served]]
        if server.flags.number("--models-max") == 1 or not apart:
            raise NotApplicable("the router never has two of these models loaded at once")
        victim, hosts = apart[0], server.deployment.hosts
        hosts.sample()
        room = min(each["free"] - each["floor"] for each in hosts.telemetry.latest.values())
        if models.state(victim) == "unloaded" and room < 2 * models.sizes[victim] + 1024 * MIB:
            raise NotApplicable(f"there may be no room for {victim} beside {served}")
        result, before = Result("A child's crash", launch=server.launch), models.ask(served)
        models.load(victim)
        watch.sync(server.deployment)
        child = routing.child_of(server.deployment, victim)
        if child is None:
            raise RigFault.of(Cause.NOT_MEASURED, f"the router's log does not show the child of {victim}", SERVER)
        end = time.monotonic() + server.launch.rig.timeouts.stall
        models.process.link.agent.kill_listener(models.process.key, child.port)
        while models.state(victim) != "unloaded" and time.monotonic() < end:
            time.sleep(0.02)
        if models.state(victim) != "unloaded":
            result.find(Cause.API_BROKEN, f"the router still lists model {victim} as loaded, after its child's death")
        elif models.state(served) == "unloaded" or models.ask(served) != before:
            result.find(Cause.SERVER_DIED, f"the death of model {victim}'s child took model {served} with it")
        else:
            models.load(victim)
            models.ask(victim)
        result.measure("models_checked", 2)
    return result
