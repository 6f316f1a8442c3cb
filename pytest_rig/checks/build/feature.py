"""Log evidence that what was switched on is really at work."""

from __future__ import annotations

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.overrides import moved_tensors, rules_in
from pytest_rig.runtime.server import Server

measures(feature_active=Measure(cause=Cause.FEATURE_INACTIVE), tensors_moved=Measure(cause=Cause.FEATURE_INACTIVE))


@scenario
def feature_evidence(server: Server, *, expected: bool = True) -> Result:
    """Each process that should run the feature logs its line.

    With `expected=False`, for the control, none may: a line that appears with the feature off is no evidence.
    """
    feature = server.launch.rig.feature
    if feature is None:
        raise NotApplicable("the rig has no [feature]")
    length = min(server.sizes.prompt, server.slot_context // 2)
    server.complete(prose.prompt(server, server.test.random("feature"), length), 8, ignore_eos=True)
    result, views = Result(f"Evidence of {feature.name}"), [server, *server.workers]
    if left_out := [view.name for view in views if feature.processes and view.name not in feature.processes]:
        result.notes.append(f"restricted shape: {feature.name} is not expected in {', '.join(left_out)}")
    views = [view for view in views if view.name not in left_out]
    if not views:
        result.find(Cause.NOT_MEASURED, f"this launch has none of the processes that run {feature.name}")
    for view in views:
        if view.attached:
            result.find(None, f"{view.name} is attached, so its log cannot show {feature.name}")
            continue
        line = view.log.search(feature.evidence)
        result.measure("feature_active", line is not None, of=view.name)
        if line:
            result.texts[f"evidence in {view.name}"] = line
        if expected and not line:
            message = f"{view.name} shows no sign of {feature.name}: no log line matches {feature.evidence!r}"
            result.find(Cause.FEATURE_INACTIVE, message, view.name)
        elif line and not expected:
            message = (
                f"{server.launch.variant} logs the evidence too: {feature.name} is not off, or the pattern is loose"
            )
            result.find(Cause.NOT_MEASURED, message, view.name, [line])
    return result


@scenario
def tensor_overrides(server: Server) -> Result:
    """Each `-ot` rule moved a tensor. The server must have been launched with `-lv 5`."""
    rules = rules_in(server.flags)
    if all(rule.is_shorthand for rule in rules):
        raise NotApplicable("the launch has no -ot rule")
    result = Result("Tensor overrides")
    moved = moved_tensors(server.log.lines(), server.log.reading.devices, rules)
    if moved is None and not server.abilities.has_trace_level:
        raise NotApplicable("this build's log does not say which device each layer went to")
    if moved is None:
        result.find(Cause.NOT_MEASURED, "the log does not say where the layers went; launch with -lv 5")
        return result
    own = [(rule, tensors) for rule, tensors in zip(rules, moved, strict=True) if not rule.is_shorthand]
    for number, (rule, tensors) in enumerate(own, 1):
        result.measure("tensors_moved", len(tensors), of=f"rule {number}")
        if not tensors:
            why = "it matches none, another rule or a flag like --n-cpu-moe takes them, or they were there already"
            result.find(Cause.FEATURE_INACTIVE, f"the rule {rule} moved no tensor: {why}")
    lines = (f"{tensor} -> {place}" for _, tensors in own for tensor, place in tensors.items())
    result.texts["moved tensors"] = "\n".join(lines)
    return result
