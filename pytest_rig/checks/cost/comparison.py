"""The candidate's costs against the baseline's, from one boot of each."""

from __future__ import annotations

import random

from pytest_rig.checks.common import prose
from pytest_rig.checks.cost.counters import ON_THE_WIRE, PHASES, Counter, Counts, count
from pytest_rig.config.checks import Network
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.plan.launch import Launch
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.rig import Rig

measures(
    round_trips=Measure("a token", Cause.COSTLIER),
    bytes_sent=Measure("B a token", Cause.COSTLIER),
    bytes_received=Measure("B a token", Cause.COSTLIER),
    graphs_built=Measure("a token", Cause.COSTLIER),
    graph_splits=Measure("", Cause.COSTLIER),
    peak_rss_mib=Measure("MiB", Cause.COSTLIER),
    peak_gpu_mib=Measure("MiB", Cause.COSTLIER),
    predicted_loss=Measure("share", Cause.COSTLIER),
)

_SLACK: dict[str, float] = {
    "round_trips": 2,
    "graphs_built": 1,
    "graph_splits": 0,
    "peak_rss_mib": 16,
    "peak_gpu_mib": 64,
}
_SLACK |= {"bytes_sent": 1024, "bytes_received": 1024, "model_mib": 0.1, "kv_mib": 0.1, "compute_mib": 0.1}
"""A rise that is too small to mean anything, whatever its share. Of a phase, it is for all its tokens."""
_BY_TOKEN = (*ON_THE_WIRE, "graphs_built")
_BUFFERS = ("model_mib", "kv_mib", "compute_mib")


def cost(rig: Rig, reference: str | Launch = BASELINE, candidate: str | Launch = CANDIDATE) -> Result:
    """Each side is a variant's name or a `rig.plan(...)`. The rig's `cost` table says which rises may be."""
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    launches = [rig.plan(side) if isinstance(side, str) else side for side in (reference, candidate)]
    sides, prompts, seed = [], {}, rig.test.random("cost").random()
    for launch in launches:  # fresh, since a peak and a cache remember earlier requests
        server = rig.serve(launch, fresh=True)
        if launch.model not in prompts:
            prompts[launch.model] = prose.prompt(server, random.Random(seed), launches[1].sizes.prompt)
        sides.append(count(server, prompts[launch.model]))
    result = Result(f"Costs of {launches[1]} against {launches[0]}", launch=launches[1])
    rig.test.add(result)
    old, new = sides
    _settle_round_trips(old, new)
    _compare(result, launches[1], old, new, _predict(result, old, new, rig.config.cost.link))
    if not result.findings:
        _name_the_unknown(result, launches[1], old, new)
    return result


def _compare(result: Result, launch: Launch, old: Counts, new: Counts, losses: dict[str, str]) -> None:
    settings, rows = launch.rig.cost, []
    workers = [worker.name for worker in launch.workers]
    has_buffers = any(counter.kind in _BUFFERS for counter in old.values)
    for counter, value in new.values.items():
        tokens = new.tokens[counter.phase] if counter.kind in _BY_TOKEN else 1
        result.measure(counter.kind, value / tokens, of=f"{counter.place} {counter.phase}".strip())
        is_new = (has_buffers and counter.kind in _BUFFERS) or (counter.kind in ON_THE_WIRE and not old.links)
        before = old.values.get(counter, 0.0 if is_new else None)
        if before is None or (counter.kind in _BY_TOKEN and counter.phase == "decode" and old.drafted != new.drafted):
            continue
        rows.append({"counter": str(counter), "baseline": before / tokens, "candidate": value / tokens})
        allowed = settings.accept.get(str(counter), settings.accept.get(counter.kind, settings.tolerance))
        if value - before <= max(_SLACK[counter.kind], min(allowed, settings.tolerance) * before):
            continue
        unit, rise = result.metrics[str(counter)].unit, f" (+{value / before - 1:.0%})" if before else ""
        message = f"{counter} rose from {before / tokens:.4g} to {value / tokens:.4g} {unit}".strip() + rise
        if value <= (1 + allowed) * before or (not before and allowed > settings.tolerance):
            result.notes.append(f"accepted: {message}")
        else:
            lines = [losses[counter.phase]] if counter.kind in ON_THE_WIRE and counter.phase in losses else []
            result.find(Cause.COSTLIER, message, counter.place if counter.place in workers else SERVER, lines)
    result.tables["costs"] = rows
    if result.findings:
        result.notes.append(f"to accept a rise that is meant, give it in `cost.accept` of [rigs.{launch.rig.name}]")


def _settle_round_trips(old: Counts, new: Counts) -> None:
    """The same bytes each way are the same requests, however the network cut them into segments."""
    for counter in (each for each in old.values if each.kind == "round_trips" and each in new.values):
        moved = [Counter(kind, counter.place, counter.phase) for kind in ON_THE_WIRE[1:]]
        if all(old.values[each] == new.values[each] for each in moved):
            old.values[counter] = new.values[counter] = min(old.values[counter], new.values[counter])


def _name_the_unknown(result: Result, launch: Launch, old: Counts, new: Counts) -> None:
    """What a build does not log is a note. What the kernel should have counted and did not is no pass."""
    for worker in launch.workers:
        has_weights = new.values.get(Counter("model_mib", worker.name)) != 0
        if has_weights and not new.values.get(Counter("bytes_sent", worker.name, "prefill")):
            result.find(
                None, f"no traffic to {worker.name} was counted; that needs TCP, not RDMA, and Linux 4.19 at one end"
            )
    if old.drafted != new.drafted:
        result.find(None, f"decode cannot be compared: the sides drafted {old.drafted} and {new.drafted} tokens")
    known = {each.kind for each in old.values} & {each.kind for each in new.values}
    if unknown := [kind for kind in ("graph_splits", "graphs_built", *_BUFFERS) if kind not in known]:
        result.notes.append(f"not compared, as a log does not show them: {', '.join(unknown)}")
    for card in sorted(old.shared | new.shared):
        result.notes.append(f"not compared, as another process used the card: peak_gpu_mib[{card}]")


def _seconds_on(links: dict[str, Network], counts: Counts, phase: str) -> float:
    """A layer split asks its workers one after the other."""
    seconds = 0.0
    for worker, link in links.items():
        trips, *moved = (counts.values.get(Counter(kind, worker, phase), 0.0) for kind in ON_THE_WIRE)
        seconds += trips * link.latency + sum(moved) / link.bandwidth
    return seconds


def _predict(result: Result, old: Counts, new: Counts, given: Network | None) -> dict[str, str]:
    """The share of its speed that each phase loses to its traffic, if the computing takes as long as before."""
    links, losses = {name: given or link for name, link in (new.links | old.links).items()}, {}
    for phase in PHASES if links else ():
        computing = max(0.0, old.seconds[phase] - _seconds_on(old.links, old, phase))
        before, after = (computing + _seconds_on(links, side, phase) for side in (old, new))
        if after:
            result.measure("predicted_loss", loss := 1 - before / after, of=phase)
            slowest = max(links.values(), key=lambda link: link.latency)
            link = f"{slowest.latency * 1000:.3g} ms, {slowest.bandwidth * 8e-9:.3g} Gbit/s"
            losses[phase] = f"on the {'given' if given else 'measured'} link ({link}), {phase} would lose {loss:.0%}"
    return losses
