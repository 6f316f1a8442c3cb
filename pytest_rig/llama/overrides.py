"""The rules that place tensors against the split (`-ot` and its shorthands), and which tensors each of them moved."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pytest_rig.llama.flags import Flags
from pytest_rig.llama.placement import HOST, device_of
from pytest_rig.llama.reading import LoggedDevice

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_SHORTHANDS = {"--cpu-moe": _EXPERTS, "--n-cpu-moe": _EXPERTS, "--n-cpu-ffn": r"\.ffn_(up|down|gate)\."}
"""Each keeps these tensors on the CPU: of all layers, or of the first N."""
PLACING = ("--override-tensor", *_SHORTHANDS)


@dataclass(frozen=True)
class Rule:
    """Tensors whose names match `pattern` go to the buffer type `buffer`."""

    pattern: str
    buffer: str
    is_shorthand: bool = False

    def __str__(self) -> str:
        return f"{self.pattern}={self.buffer}"


def rules_in(flags: Flags) -> list[Rule]:
    """The rules that these flags give, in the order in which llama.cpp tries them. The first match takes a tensor."""
    rules = []
    for flag in flags:
        if flag.name == "--override-tensor":
            for text in flag.value.split(","):
                pattern, _, buffer = text.partition("=")
                rules.append(Rule(pattern, buffer))
        elif flag.name == "--cpu-moe":
            rules.append(Rule(_EXPERTS, "CPU", is_shorthand=True))
        elif flag.name in _SHORTHANDS and flag.value.isdigit() and int(flag.value):
            layers = "|".join(str(layer) for layer in range(int(flag.value)))
            rules.append(Rule(rf"blk\.({layers}){_SHORTHANDS[flag.name]}", "CPU", is_shorthand=True))
    return rules


def moved_tensors(
    lines: Iterable[str], devices: Mapping[str, LoggedDevice], rules: Sequence[Rule]
) -> list[dict[str, str]] | None:
    """For each rule, the tensors that would lie elsewhere without it, each with its place, from a server's log.

    None if the log does not show where the layers went, as none below level 5 does.
    """
    layer_places: dict[int, str] = {}
    overridden: dict[str, str] = {}
    for line in lines:
        if match := re.search(r"layer +(\d+) assigned to device ([^\s,]+)", line):
            device = match[2]
            layer_places[int(match[1])] = devices[device].place if device in devices else device_of(device)
        elif match := re.search(r"[Tt]ensor (\S+) .*buffer type overrid+en to (\S+)", line):
            overridden[match[1]] = device_of(match[2])
    if not layer_places:
        return None

    moved: list[dict[str, str]] = [{} for _ in rules]
    for tensor, place in overridden.items():
        matching = [number for number, rule in enumerate(rules) if re.search(rule.pattern, tensor)]
        if not matching:
            continue
        winner = matching[0]
        later_rules = [rules[number] for number in matching[1:]]
        if place != _place_without(rules[winner], later_rules, tensor, layer_places):
            moved[winner][tensor] = place
    return moved


def _place_without(rule: Rule, later_rules: Sequence[Rule], tensor: str, layer_places: Mapping[int, str]) -> str | None:
    """Where a tensor would lie if `rule` were not given. `later_rules` are the others that match it."""
    for later in later_rules:
        # Of two `-ot` rules that agree, the first gets the credit.
        if later.is_shorthand or later.buffer != rule.buffer:
            return device_of(later.buffer)
    if match := re.match(r"blk\.(\d+)\.", tensor):
        return layer_places.get(int(match[1]))
    if tensor.startswith("output"):
        return layer_places[max(layer_places)]
    return HOST
