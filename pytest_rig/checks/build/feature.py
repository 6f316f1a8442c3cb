"""Log evidence that what was switched on is really at work."""

from __future__ import annotations

import math

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.overrides import moved_tensors, rules_in
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server, Worker

measures(feature_active=Measure(cause=Cause.FEATURE_INACTIVE), tensors_moved=Measure(cause=Cause.FEATURE_INACTIVE))

_SAME = 0.001
"""The share by which the weights on a device may differ between two builds that place them alike."""


def feature_evidence(server: Server, *, expected: bool = True) -> Result:
    """Checks that each process which should run the rig's feature logs its line, after one request.

    With `expected=False`, for the control, none may: a line that appears with the feature off is no evidence.
    An attached process has no log, so the test is then skipped, unless another process fails it.
    """
    feature = server.launch.rig.feature
    if feature is None:
        raise NotApplicable("the rig has no [feature]")
    server.require_ownership()
    processes: list[Server | Worker] = [server, *server.workers]
    chosen = [process for process in processes if not feature.processes or process.name in feature.processes]
    owned = [process for process in chosen if not process.attached]
    result = _search_logs(server, owned, expected=expected)

    if left_out := [process.name for process in processes if process not in chosen]:
        result.notes.append(
            f"`feature.processes` leaves out {', '.join(left_out)}, so {feature.name} was not sought there"
        )
    if not chosen:
        result.find(Cause.NOT_MEASURED, f"this launch has none of the processes that run {feature.name}")
    attached = [process.name for process in chosen if process.attached]
    if attached and not result.findings:
        raise NotApplicable(f"{feature.name} cannot be seen in {', '.join(attached)}: an attached worker has no log")
    return result


@scenario
def _search_logs(server: Server, processes: list[Server | Worker], *, expected: bool) -> Result:
    """Sends one request, and then looks for the feature's line in the log of each of the processes."""
    feature = server.launch.rig.feature
    assert feature is not None
    length = min(server.sizes.prompt, server.slot_context // 2)
    server.complete(prose.prompt(server, server.test.random("feature"), length), 8, ignore_eos=True)

    result = Result(f"Evidence of {feature.name}")
    for process in processes:
        line = process.log.search(feature.evidence)
        result.measure("feature_active", line is not None, of=process.name)
        if line:
            result.texts[f"evidence in {process.name}"] = line
        if expected and not line:
            message = f"{process.name} shows no sign of {feature.name}: no log line matches {feature.evidence!r}"
            result.find(Cause.FEATURE_INACTIVE, message, process.name, key="no-evidence-in-the-log")
        elif line and not expected:
            variant = server.launch.variant
            message = f"{variant} logs the evidence too: {feature.name} is not off, or the pattern is too loose"
            result.find(Cause.NOT_MEASURED, message, process.name, [line])
    return result


def tensor_overrides(server: Server | Rig) -> Result:
    """Checks that each `-ot` rule moved a tensor. A server must have been launched with `-lv 5`.

    Given the rig, it boots such a one. Where time is short, it does not if the weights lie as the baseline's do.
    """
    if isinstance(server, Server):
        return _moved_by_each_rule(server)
    rig = server
    if rig.test.allowance.is_limited and _has_the_baselines_rules(rig):
        old, new = (_weights(rig.session.any_boot(rig.plan(side), rig.test)) for side in (BASELINE, CANDIDATE))
        if old and old.keys() == new.keys() and all(math.isclose(old[at], new[at], rel_tol=_SAME) for at in old):
            result = Result("Tensor overrides", launch=rig.plan())
            result.notes.append("each device holds as much of the model as on the baseline; the rules were not traced")
            for place, mib in new.items():
                result.measure("model_mib", mib, of=place)
            rig.test.add(result)
            return result
    return _moved_by_each_rule(rig.serve(rig.plan(args="-lv 5")))


def _has_the_baselines_rules(rig: Rig) -> bool:
    """Whether both sides have the same rules and model. A new rule that matches nothing would move no weights."""
    if not rig.has_variant(BASELINE):
        return False
    old, new = rig.plan(BASELINE), rig.plan(CANDIDATE)
    return old.model == new.model and old.server.settings.all("-ot") == new.server.settings.all("-ot")


def _weights(boot: Deployment) -> dict[str, float]:
    """The MiB of weights on each device that has any. A worker goes by its name, as its port is new on each boot."""
    names = {endpoint: name for name, endpoint in boot.endpoints.items()}
    placement = boot.logs[SERVER].reading.placement
    return {names.get(place, place): buffers.model_mib for place, buffers in placement.items() if buffers.model_mib}


@scenario
def _moved_by_each_rule(server: Server) -> Result:
    # Flags such as --n-cpu-moe are shorthands for rules. They can take tensors away, but are not judged themselves.
    rules = rules_in(server.flags)
    if all(rule.is_shorthand for rule in rules):
        raise NotApplicable("the launch has no -ot rule")
    result = Result("Tensor overrides")
    moved = moved_tensors(server.log.lines(), server.log.reading.devices, rules)
    if moved is None:
        if not server.abilities.has_trace_level:
            raise NotApplicable("this build's log does not say which device each layer went to")
        result.find(Cause.NOT_MEASURED, "the log does not say where the layers went; launch with -lv 5")
        return result

    judged = [(rule, tensors) for rule, tensors in zip(rules, moved, strict=True) if not rule.is_shorthand]
    lines = []
    for number, (rule, tensors) in enumerate(judged, 1):
        result.measure("tensors_moved", len(tensors), of=f"rule {number}")
        lines += [f"{tensor} -> {place}" for tensor, place in tensors.items()]
        if not tensors:
            why = "it matches none, another rule or a flag like --n-cpu-moe takes them, or they were there already"
            message = f"the rule {rule} moved no tensor: {why}"
            result.find(Cause.FEATURE_INACTIVE, message, key=f"moved-no-tensor[rule {number}]")
    result.texts["moved tensors"] = "\n".join(lines)
    return result
