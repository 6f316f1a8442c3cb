"""Growth under the requests that other checks send anyway, on the candidate against the baseline.

Two builds may fill buffers and pools of different sizes. So growth beyond the baseline's is only a suspicion. It is a
leak if it goes on while one request is repeated, which fills nothing after its first few times.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.comparison import compare
from pytest_rig.checks.soak.leaks import COUNTED, COUNTS_ALLOWED, Resource
from pytest_rig.checks.soak.usage import UsageMeter, empty_slots
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.visits import Position, RepeatedComparison, Visit

measures(extra_growth=Measure(), least_leak_seen=Measure())

_NOISE = {"memory": 16, "files": 8, "threads": 8}
"""By how much two healthy boots may differ in their growth, in MiB or as a count."""
_NOISE_OF_A_CARD = 64
_ROUNDS = 3
_REQUESTS_A_ROUND = 12
_PROMPT_TOKENS = 64
_REPLY_TOKENS = 6
_SHARE_THAT_GOES_ON = 1 / 8
"""Of the suspected growth for each request. A leak may go by tokens, and the repeated request is a short one."""


@dataclass
class Gain:
    """What one boot has gained between its start and the end of all comparisons."""

    requests: int
    """How many it has served in between. 0 if its log does not show that."""
    amounts: dict[Resource, float]
    allowed_mib: float
    """The memory that a process may gain in a thousand requests."""
    shared_cards: set[str] = field(default_factory=set)
    """The cards that another process used too."""
    rounds: list[dict[Resource, float]] = field(default_factory=list)
    """What it went on to gain for each request, in rounds of one repeated request. Only a suspect is sent those."""

    def allowed(self, resource: Resource) -> float:
        """How much of the resource a request may leave behind."""
        return (COUNTS_ALLOWED if resource.kind in COUNTED else self.allowed_mib) / 1000

    def threshold(self, resource: Resource) -> float:
        """The growth beyond the baseline's from which a leak is suspected."""
        return max(_NOISE.get(resource.kind, _NOISE_OF_A_CARD), self.allowed(resource) * self.requests)


def growth_on_shared_boots(rig: Rig) -> Result:
    """Reads each process and card before and after all other comparisons, and fails growth that the baseline lacks."""
    meters: dict[Deployment, UsageMeter] = {}

    def read_first(visit: Visit[dict[str, float]]) -> dict[str, float]:
        visit.server.require_text()
        meter = meters[visit.server.deployment] = UsageMeter(visit.server)
        return meter.read(_requests_served(visit.server))

    def read_last(visit: Visit[Gain]) -> Gain:
        meter = meters.get(visit.server.deployment)
        if meter is None:  # another check has ended the boot that was read first
            return Gain(0, {}, 0)
        gain = _read_gain(visit.server, meter)
        if not visit.is_reference and visit.reference[0].amounts:
            _repeat_a_request(visit, meter, gain)
        return gain

    first = RepeatedComparison(read_first, _describe_start, position=Position.FRESH, weight=0.5)
    last = RepeatedComparison(read_last, _compare_first_boots, position=Position.LAST, weight=1.5)
    return compare(rig, first, last)[1]


def _requests_served(server: Server) -> int:
    server.log.catch_up()
    return server.log.text.count("processing task")


def _read_gain(server: Server, meter: UsageMeter) -> Gain:
    """Takes a reading, and returns the gain since the one before."""
    empty_slots(server)
    meter.read(_requests_served(server))
    usage = meter.usage
    amounts = {resource: values[-1] - values[-2] for resource, values in usage.values.items()}
    return Gain(usage.requests[-1] - usage.requests[-2], amounts, usage.allowed_mib, usage.shared_cards)


def _repeat_a_request(visit: Visit[Gain], meter: UsageMeter, gain: Gain) -> None:
    """Adds rounds to the candidate's gain, for as long as something that is suspected goes on growing."""
    server = visit.server
    old = visit.reference[0]
    if not _still_growing(old, gain):
        return
    server.test.say(f"{server.launch} has grown more than the baseline; looking for a leak")
    prompt = prose.prompt(server, visit.random, min(_PROMPT_TOKENS, server.slot_context // 2))
    for number in itertools.count():
        for _ in range(_REQUESTS_A_ROUND):
            server.complete(prompt, _REPLY_TOKENS, id_slot=0, cache_prompt=False, ignore_eos=True)
        amounts = _read_gain(server, meter).amounts
        if number > 0:  # the first round only warms up
            gain.rounds.append({resource: amount / _REQUESTS_A_ROUND for resource, amount in amounts.items()})
        if len(gain.rounds) == _ROUNDS or not _still_growing(old, gain):
            return


def _extra_growth(old: Gain, new: Gain) -> dict[Resource, float]:
    """What the candidate has gained beyond the baseline, for each resource that can be compared."""
    shared_cards = old.shared_cards | new.shared_cards
    extra = {}
    for resource, amount in new.amounts.items():
        if resource.kind not in shared_cards:
            extra[resource] = amount - max(0.0, old.amounts.get(resource, 0.0))
    return extra


def _still_growing(old: Gain, new: Gain) -> list[Resource]:
    """The resources that are suspected, and have grown in every round so far."""
    growing = []
    for resource, extra in _extra_growth(old, new).items():
        if extra <= new.threshold(resource):
            continue
        least_rate = new.allowed(resource)
        if new.requests:
            least_rate = max(least_rate, _SHARE_THAT_GOES_ON * extra / new.requests)
        if all(rates[resource] > least_rate for rates in new.rounds):
            growing.append(resource)
    return growing


def _describe_start(reference: Sequence[dict[str, float]], candidate: Sequence[dict[str, float]]) -> Result:
    result = Result("Memory, files and threads after the boot")
    rows = [{"of": name, "baseline": reference[0].get(name), "candidate": now} for name, now in candidate[0].items()]
    result.tables["after the boot"] = rows
    return result


def _compare_first_boots(reference: Sequence[Gain], candidate: Sequence[Gain]) -> Result:
    return compare_gains(reference[0], candidate[0])


def compare_gains(old: Gain, new: Gain) -> Result:
    """Fails each resource of which the candidate (`new`) has gained more than the baseline, and goes on gaining."""
    result = Result("Growth against the baseline's")
    if not old.amounts or not new.amounts:
        result.find(None, "a boot ended before it was read for the second time", key="growth-not-read", cut_short=True)
        return result
    result.measure("requests", new.requests or None)
    leaking = _still_growing(old, new)
    unseen = {}
    for resource, extra in _extra_growth(old, new).items():
        unit = resource.unit
        result.measure("extra_growth", extra, unit, of=resource)
        threshold = new.threshold(resource)
        if new.requests:
            result.measure("least_leak_seen", threshold / new.requests, f"{unit} a request".strip(), of=resource)
        if unit:
            unseen["a process" if resource.kind == "memory" else "a card"] = threshold
        if extra <= threshold:
            continue
        figures = f"{resource} grew by {f'{extra:.0f} {unit}'.strip()} more than the baseline's under the same requests"
        if resource in leaking:
            rate = 1000 * min(rates[resource] for rates in new.rounds)
            message = f"{figures}, and goes on growing by {f'{rate:.0f} {unit}'.strip()} a thousand requests"
            process = resource.process.split()[0]
            result.find(Cause.MEMORY_GROWTH, message, process, key=f"growth[{resource}]", size=rate)
        else:
            result.changes.append(f"{figures}, and then no further")

    for where, mib in unseen.items():
        size = f"{1024 * mib / new.requests:,.0f} KiB a request" if new.requests else f"{mib:.0f} MiB in all"
        result.notes.append(f"on this launch, a leak in {where} of under {size} could not have been seen")
    for card in sorted(old.shared_cards | new.shared_cards):
        result.notes.append(f"not compared, as another process used the card: {card}")
    return result
