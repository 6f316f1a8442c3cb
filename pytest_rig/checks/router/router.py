"""What only a router gets wrong: its children's arguments, their memory, its routing, and a child's crash."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_rig.agent.threads import side_by_side, wait_until
from pytest_rig.checks.common import prose
from pytest_rig.checks.router.models import Router, arguments_in, boot_router, router_of, statuses_of
from pytest_rig.checks.router.outputs import Sample, collect_outputs, compare_outputs, finding_of_model, wrong_file
from pytest_rig.config.layers import Variant
from pytest_rig.config.rig import BASELINE, SERVER
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RequestFailed, RigFault
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.plan.launch import BUILTIN, Launch
from pytest_rig.plan.router import OF_THE_ROUTER
from pytest_rig.runtime import routing, watch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(models_checked=Measure(), swaps=Measure())

_SET_BY_THE_ROUTER = (*OF_THE_ROUTER, "--alias", "--tags", "--rpc")

_OTHERS_TO_UNLOAD = 2
"""How many models besides the one under test `router_memory` loads and unloads."""
_THE_ROUTER = "the router"
_MOST_KEPT_BY_THE_ROUTER = 32 * MIB
_MOST_KEPT_ON_A_CARD = 256 * MIB

_ONE_AT_A_TIME = ("--models-max", "1", "--models-autoload", "--offline")
_SENTENCES = 6
_ASKS_DURING_SWAPS = 3
_FEWEST_ASKS = 2
"""An older router may fail one request in a swap, and one answer is needed."""


def router_arguments(server: Server) -> Result:
    """Checks that each child's arguments are those of its section, overridden by the router's own."""
    plan = router_of(server.launch)
    secrets = server.deployment.hosts.secrets
    command = next(command for command in server.deployment.commands if command.process == SERVER)
    routers_flags = Flags.parse(command.arguments)  # in which secrets are masked, so they are on both sides
    statuses = statuses_of(server)

    result = Result("The children's arguments", launch=server.launch)
    for name, section in plan.models.items():
        if name in statuses:
            expected = Flags.parse(secrets.masked_argv(section.argv)).then(routers_flags)
            found = Flags.parse(secrets.masked_argv(arguments_in(statuses[name])))
            _compare_arguments(result, name, _settings_of(expected), _settings_of(found))
        else:
            message = f"the router does not list the model {name}"
            result.find(Cause.CONFIG_DRIFT, message, key=f"model-not-listed[{name}]")
    result.measure("models_checked", len(plan.models))
    return result


def _settings_of(flags: Flags) -> dict[str, object]:
    """Each flag's value, or a switch's state, by name. Leaves out a fork's flags, and those that a router sets."""
    settings: dict[str, object] = {}
    for flag in flags.without(_SET_BY_THE_ROUTER):
        if stock := stock_flags().get(flag.spelling):
            settings[flag.name] = flag.value if stock.takes_value else flags.switch(flag.name)
    return settings


def _compare_arguments(result: Result, model: str, expected: Mapping[str, object], found: Mapping[str, object]) -> None:
    """Adds a finding for each flag that the child of this model has, or lacks, against what is expected."""
    for flag in sorted(expected.keys() | found.keys()):
        if expected.get(flag) == found.get(flag):
            continue
        if flag in found and _is_filled_in(str(expected.get(flag)), str(found[flag])):
            continue
        has = repr(found[flag]) if flag in found else "not given"
        should_have = repr(expected[flag]) if flag in expected else "not given"
        message = f"model {model}: {flag} is {has}, and should be {should_have}"
        fault = "wrong-argument" if flag in found else "missing-argument"
        result.find(Cause.CONFIG_DRIFT, message, key=f"{fault}[{model}: {flag}]")


def _is_filled_in(in_preset: str, given: str) -> bool:
    """Whether a child's value is the preset's, with each `builtin:NAME` and `{WORKER}` in that filled in."""
    pattern = ""
    for number, part in enumerate(re.split(rf"({BUILTIN}:[^\s;#]+|\{{[\w.+-]+\}})", in_preset)):
        if number % 2 == 0:
            pattern += re.escape(part)
        elif part.startswith(BUILTIN):
            pattern += ".+"
        else:
            pattern += rf"(\S+:\d+|{re.escape(part)})"  # the braces may also be a regular expression's
    return re.fullmatch(pattern, given) is not None


@dataclass(frozen=True)
class _Usage:
    """What a router and its children use at one moment."""

    processes: int
    memory: dict[str, int]
    """Bytes, of those processes together and on each card."""


def router_memory(rig: Rig) -> Result:
    """Checks that loading and unloading a model leaves no process behind, and gives its memory back."""
    with boot_router(rig) as router:
        result = Result("Loading and unloading", launch=router.server.launch)
        children = len(router.running())
        own_processes = _usage(router).processes - children
        others = router.smallest_others()[:_OTHERS_TO_UNLOAD]
        names = [*others, router.served]
        if others and _loads_slowly(router):
            names = others  # the model under test is unloaded below in any case
        result.measure("models_checked", len(names))

        # The idle router's memory is known only once the models from its boot are gone.
        router.unload_all()
        result.findings += _left_behind(router, router.served, _Usage(own_processes, {}))
        idle = _usage(router)
        for name in names:
            router.load(name)
            router.ask(name)
            router.unload_all()
            if findings := _left_behind(router, name, idle):
                result.findings += findings
                idle = _usage(router)  # so that the next model is not blamed for it too
    return result


def _loads_slowly(router: Router) -> bool:
    """Whether to load the model under test once more would take longer than the check's allowance."""
    return router.server.deployment.seconds > router.server.allowance.seconds


def _usage(router: Router) -> _Usage:
    """Measures the router and its children now. Leaves out a card on which a process that is not ours runs."""
    hosts = router.server.deployment.hosts
    family = router.process.link.agent.family(router.process.key)
    memory = {_THE_ROUTER: family["private"]}
    hosts.sample()
    for device, reading in hosts.telemetry.latest.items():
        if not device.startswith("host") and not reading.get("foreign"):
            memory[device] = reading["total"] - reading["free"]
    return _Usage(family["processes"], memory)


def _left_behind(router: Router, name: str, idle: _Usage) -> list[Finding]:
    """Findings for what the router still uses beyond `idle`, once the unloaded model has had time to end."""
    wait_until(lambda: not _excess(name, idle, _usage(router)), router.server.launch.rig.timeouts.stop, step=0.1)
    return _excess(name, idle, _usage(router))


def _excess(name: str, idle: _Usage, now: _Usage) -> list[Finding]:
    """A finding for more processes than when idle, and one for each place that holds clearly more memory."""
    after = f"after model {name} was unloaded"
    findings = []
    processes = now.processes - idle.processes
    if processes > 0:
        message = f"{after}, {processes} more process(es) are left than the router's own"
        findings.append(Finding(Cause.MEMORY_GROWTH, message, SERVER, key=f"processes-left[{name}]", size=processes))
    for place in sorted(now.memory.keys() & idle.memory.keys()):
        growth = now.memory[place] - idle.memory[place]
        limit = _MOST_KEPT_BY_THE_ROUTER if place == _THE_ROUTER else _MOST_KEPT_ON_A_CARD
        if growth > limit:
            message = f"{after}, {place} holds {show_size(growth)} more than before"
            key = f"memory-kept[{name}: {place}]"
            findings.append(Finding(Cause.MEMORY_GROWTH, message, SERVER, key=key, size=growth))
    return findings


def router_routing(rig: Rig) -> Result:
    """Checks that a request reaches the model that it names.

    Every model that the router lists must answer from its own file, and as it does on the baseline. Two of them must
    also go on doing so while requests for the other force one swap after another. Only one is ever loaded at a time.
    """
    rng = rig.test.random("router")
    sentences = [prose.sentence(rng) for _ in range(_SENTENCES)]
    with boot_router(rig, args=_ONE_AT_A_TIME) as router:
        launch = router.server.launch
        if len(router.models.keys() | router.plan.models.keys()) == 1:
            raise NotApplicable("the router has no second model here")
        result = Result("Routing", launch=launch)
        rig.test.add(result)
        samples = collect_outputs(router, sentences)
        result.findings += [sample.wrong_file for sample in samples.values() if sample.wrong_file]
        with _faults_as_findings(result):
            _check_swaps(result, router, samples)
    with _faults_as_findings(result):
        _compare_with_the_baseline(rig, result, launch, samples, sentences)
    result.measure("models_checked", sum(sample.problem is None for sample in samples.values()))
    return result


@contextlib.contextmanager
def _faults_as_findings(result: Result) -> Iterator[None]:
    """Turns a fault that ends one part of a check into findings of the result, so that its other parts still count."""
    try:
        yield
    except RigFault as fault:
        result.findings += [dataclasses.replace(finding, cut_short=True) for finding in fault.findings]


def _compare_with_the_baseline(
    rig: Rig, result: Result, launch: Launch, samples: Mapping[str, Sample], sentences: Sequence[str]
) -> None:
    """Samples the baseline's router, and adds the comparison with the `samples` of `launch` as a part of the result."""
    if not rig.has_variant(BASELINE) or launch.variant == BASELINE:
        result.notes.append(f"there is no baseline with which to compare the outputs of {', '.join(samples)}")
        result.findings += [
            finding_of_model(name, sample.problem) for name, sample in samples.items() if sample.problem
        ]
        return
    baseline = rig.plan(BASELINE, args=_ONE_AT_A_TIME)
    baseline_samples = {}
    if baseline.router:  # it has none if its variant names another model
        with boot_router(rig, BASELINE, _ONE_AT_A_TIME) as router:
            baseline_samples = collect_outputs(router, sentences)

    variant = rig.config.variants.get(launch.variant, Variant())
    is_changed_on_purpose = not variant.exact and launch.server.settings.argv != baseline.server.settings.argv
    tolerance = variant.tolerances.logprob if is_changed_on_purpose else 0.0
    comparison = compare_outputs(baseline_samples, samples, tolerance=tolerance)
    comparison.launch = launch
    rig.test.add(comparison)
    result.parts.append(comparison)


def _check_swaps(result: Result, router: Router, samples: Mapping[str, Sample]) -> None:
    """Has two clients ask for two models at once, on a router that holds only one, and checks every answer."""
    others = [name for name in router.smallest_others() if samples[name].problem is None]
    if not others:
        result.notes.append("no swaps were tried, since no second model could be loaded from a file")
        return
    names = [others[0], router.served]
    asks = _ASKS_DURING_SWAPS
    if _loads_slowly(router):
        names = [*others, router.served][:2]
        asks = _FEWEST_ASKS
    children_before = len(router.server.log.router.children)
    undisturbed = {name: router.ask(name) for name in names}

    def ask_repeatedly(name: str) -> list[tuple[str, str]]:
        answers = []
        for _ in range(asks):
            with contextlib.suppress(RequestFailed):  # older routers unload a model in the middle of its request
                answers.append(router.ask(name))
        return answers

    for name, answers in zip(names, side_by_side(ask_repeatedly, names), strict=True):
        expected = undisturbed[name]
        file, _ = expected
        misrouted = wrong_file(name, router.models[name].path, file)
        if misrouted and misrouted not in result.findings:
            result.findings.append(misrouted)
        wrong = [answer for answer in answers if answer != expected]
        errors = asks - len(answers)
        if wrong:
            message = f"during a swap, model {name} answered {wrong[0]}, and not {expected}"
            result.find(Cause.API_BROKEN, message, key=f"wrong-answer-during-a-swap[{name}]", size=len(wrong))
        elif not answers:
            message = f"during the swaps, no request for model {name} was answered"
            result.find(Cause.REQUEST_FAILED, message, key=f"no-answer-during-swaps[{name}]")
        elif errors:
            result.notes.append(f"during the swaps, {errors} request(s) for model {name} got an error")
    result.measure("swaps", len(router.server.log.router.children) - children_before)


def router_isolation(rig: Rig) -> Result:
    """Kills one child, and checks that the model under test goes on serving and the dead one can be loaded again."""
    with boot_router(rig) as router:
        served = router.served
        victim = _model_to_kill(router)
        result = Result("A child's crash", launch=router.server.launch)
        result.measure("models_checked", 2)
        answer_before = router.ask(served)
        router.load(victim)
        _kill_child(router, victim)

        wait_until(lambda: router.state(victim) == "unloaded", router.server.launch.rig.timeouts.stall, step=0.02)
        has_noticed = router.state(victim) == "unloaded"
        if not has_noticed:
            message = f"the router still lists model {victim} as loaded, after its child's death"
            result.find(Cause.API_BROKEN, message, key="dead-child-listed-as-loaded", cut_short=True)
        elif router.state(served) == "unloaded" or router.ask(served) != answer_before:
            message = f"the death of model {victim}'s child took model {served} with it"
            result.find(Cause.SERVER_DIED, message, key="crash-took-another-child", cut_short=True)
        else:
            router.load(victim)
            router.ask(victim)
    return result


def _model_to_kill(router: Router) -> str:
    """The smallest model that the launch could have loaded beside the one under test. Skips the test if none could."""
    served = router.served
    # A worker serves one client at a time.
    busy_workers = router.models[served].workers
    candidates = [name for name in router.smallest_others() if not router.models[name].workers & busy_workers]
    if router.server.launch.server.settings.number("--models-max") == 1 or not candidates:
        raise NotApplicable("the router never has two of these models loaded at once")
    victim = candidates[0]

    hosts = router.server.deployment.hosts
    hosts.sample()
    room = min(reading["free"] - reading["floor"] for reading in hosts.telemetry.latest.values())
    needed = 2 * (router.models[victim].size or 0) + 1024 * MIB  # a generous guess, for its cache and buffers too
    if router.state(victim) == "unloaded" and room < needed:
        raise NotApplicable(f"there may be no room for {victim} beside {served}")
    return victim


def _kill_child(router: Router, name: str) -> None:
    """Kills the process that serves this model. The router's log gives its port."""
    watch.sync(router.server.deployment)
    child = routing.child_of(router.server.deployment, name)
    if child is None:
        raise RigFault.of(Cause.NOT_MEASURED, f"the router's log does not show the child of {name}", SERVER)
    router.process.link.agent.kill_listener(router.process.key, child.port)
