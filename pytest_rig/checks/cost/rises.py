"""Compares the counts of two boots, and finds the counters that rose. Everything here is pure.

A rise beyond the tolerance fails. With `significant_only`, as in a release, it fails only if `significance.py` finds
that it matters, and if the user's own change of the launch does not ask for it. Graphs then never fail, as the
comparison of speed shows what they cost.

The predicted loss takes each round trip to cost the link's latency, and each byte its time at the bandwidth. Traffic
cannot be compared if the sides draft different numbers of tokens.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from pytest_rig.checks.cost.counts import BUFFERS, PHASES, TRAFFIC, Counter, Counts, Link
from pytest_rig.checks.cost.significance import why_it_matters
from pytest_rig.config.checks import Cost, Network
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.plan.differences import Differences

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

_NEGLIGIBLE = {
    "round_trips": 2,
    "bytes_sent": 1024,
    "bytes_received": 1024,
    "graphs_built": 1,
    "graph_splits": 0,
    "model_mib": 0.1,
    "kv_mib": 0.1,
    "compute_mib": 0.1,
    "peak_rss_mib": 16,
    "peak_gpu_mib": 64,
}
"""A rise that is too small to mean anything, whatever its share. For a phase, it is the total of all its tokens."""
_GRAPHS = ("graph_splits", "graphs_built")
_PER_TOKEN = (*TRAFFIC, "graphs_built")
"""The kinds of counter that are reported for each token."""
_DISTURBABLE = ("round_trips", "peak_rss_mib", "peak_gpu_mib")
"""The kinds of counter that the network or the machine can raise on one boot. The others are exact."""


def compare_counts(
    old: Counts, new: Counts, settings: Cost, title: str = "Costs", *, asked: Differences | None = None
) -> Result:
    """Measures the candidate's counters (`new`), and fails each that rose by more than `settings` allows.

    A finding's key is the counter's name, and its size is the rise in the counter's own unit.
    `asked` is how the user has changed the candidate's launch.
    """
    result = Result(title)
    asked = asked or Differences({})
    old, new = _with_equal_round_trips(old, new)
    predicted_losses = _predict_losses(result, old, new, settings.link)
    rows = []
    for counter, after in new.values.items():
        tokens = new.tokens[counter.phase] if counter.kind in _PER_TOKEN else 1
        result.measure(counter.kind, after / tokens, of=counter.subject)
        before = _value_to_compare_with(counter, old, new)
        if before is None:
            continue
        rows.append({"counter": str(counter), "baseline": before / tokens, "candidate": after / tokens})

        allowed = _allowed_rise(counter, settings)
        if after - before <= max(_NEGLIGIBLE[counter.kind], min(allowed, settings.tolerance) * before):
            continue
        message = _describe_rise(counter, before / tokens, after / tokens, result.metrics[str(counter)].unit)
        # A rise from zero has no share, so any entry in `accept` above the tolerance accepts it.
        is_accepted = after <= (1 + allowed) * before if before else allowed > settings.tolerance
        if is_accepted:
            result.notes.append(f"accepted: {message}")
            continue
        if settings.significant_only:
            loss = result.metrics.get(f"predicted_loss[{counter.phase}]")
            is_asked_for = asked.change_traffic if counter.kind in TRAFFIC else asked.change_memory
            reason = None if is_asked_for else why_it_matters(counter, before, after, old, loss.value if loss else None)
            if reason is None:
                result.changes.append(message)
                continue
            message += f"; {reason}"
        process = counter.place if counter.place in new.workers else SERVER
        lines = []
        if counter.kind in TRAFFIC and counter.phase in predicted_losses:
            lines.append(predicted_losses[counter.phase])
        result.find(Cause.COSTLIER, message, process, lines, key=str(counter), size=(after - before) / tokens)
    result.tables["costs"] = rows
    if result.findings and not settings.significant_only:
        names = ", ".join(str(finding.key) for finding in result.findings)
        result.notes.append(f"to accept a rise that is intended, add its counter to the rig's `cost.accept`: {names}")
    # Of the counters of decode, only traffic can block a release.
    may_draft_differently = settings.significant_only and (asked.change_traffic or not new.workers)
    _report_what_was_not_compared(result, old, new, may_draft_differently=may_draft_differently)
    _report_lost_counters(result, old, new, settings)
    return result


def disturbable_rises(result: Result) -> set[str]:
    """The keys of the rises that a disturbance of one boot could explain."""
    keys = [finding.key for finding in result.findings if finding.cause is Cause.COSTLIER]
    return {key for key in keys if key and key.startswith(_DISTURBABLE)}


def drop_unconfirmed(result: Result, seen_before: Collection[str]) -> None:
    """Keeps a disturbable rise only if an earlier pair of boots had it too. One that was seen once becomes a note."""
    seen_now = disturbable_rises(result)
    seen_once = seen_now.symmetric_difference(seen_before)
    result.findings = [finding for finding in result.findings if finding.key not in seen_once]
    for key in sorted(seen_once):
        result.notes.append(f"{key} rose in only one of two pairs of boots, so that was taken for a disturbance")


def doubt_unconfirmed(result: Result) -> None:
    """Makes each disturbable rise inconclusive, for a result that no second pair of boots has confirmed."""
    seen_once = disturbable_rises(result)
    unconfirmed = [finding for finding in result.findings if finding.key in seen_once]
    result.findings = [finding for finding in result.findings if finding.key not in seen_once]
    for finding in unconfirmed:
        message = f"{finding.message}, but no time was left to confirm that on a second pair of boots"
        result.find(None, message, key=f"unconfirmed-{finding.key}", size=finding.size)


def _with_equal_round_trips(old: Counts, new: Counts) -> tuple[Counts, Counts]:
    """Copies of both sides, with the same round trips wherever they moved the very same bytes each way.

    The same bytes are the same requests, however the network cut them into the segments that we count.
    """
    agreed = {}
    for counter in old.values.keys() & new.values.keys():
        if counter.kind != "round_trips":
            continue
        sent = dataclasses.replace(counter, kind="bytes_sent")
        received = dataclasses.replace(counter, kind="bytes_received")
        if old.values[sent] == new.values[sent] and old.values[received] == new.values[received]:
            agreed[counter] = min(old.values[counter], new.values[counter])
    return dataclasses.replace(old, values=old.values | agreed), dataclasses.replace(new, values=new.values | agreed)


def _value_to_compare_with(counter: Counter, old: Counts, new: Counts) -> float | None:
    """The baseline's value of one of the candidate's counters, or None if the two cannot be compared."""
    if counter.kind in _PER_TOKEN and counter.phase == "decode" and old.drafted != new.drafted:
        return None
    if counter in old.values:
        return old.values[counter]
    if counter.kind in BUFFERS and any(other.kind in BUFFERS for other in old.values):
        return 0.0  # the baseline logs its buffers, and has none on this device
    if counter.kind in TRAFFIC and not old.links:
        return 0.0  # the baseline has no workers
    return None


def _allowed_rise(counter: Counter, settings: Cost) -> float:
    """The share by which a counter may rise: its own entry in `accept`, else its kind's, else the tolerance."""
    for name in (str(counter), counter.kind):
        if name in settings.accept:
            return settings.accept[name]
    return settings.tolerance


def _describe_rise(counter: Counter, before: float, after: float, unit: str) -> str:
    message = f"{counter.in_words} rose from {before:.4g} to {after:.4g} {unit}".strip()
    if before:
        message += f" (+{after / before - 1:.0%})"
    return message


def _report_what_was_not_compared(result: Result, old: Counts, new: Counts, *, may_draft_differently: bool) -> None:
    """Traffic that could not be compared makes the result inconclusive. What the baseline does not log is a note."""
    for worker in new.workers:
        has_weights = new.values.get(Counter("model_mib", worker)) != 0
        if has_weights and not new.values.get(Counter("bytes_sent", worker, "prefill")):
            message = f"no traffic to {worker} was counted; that needs TCP, not RDMA, and Linux 4.19 at one end"
            result.find(None, message, key=f"traffic-not-counted[{worker}]")
    if old.drafted != new.drafted:
        message = f"decode cannot be compared: the sides drafted {old.drafted} and {new.drafted} tokens"
        if may_draft_differently:
            result.notes.append(message)
        else:
            result.find(None, message, key="drafts-differ")

    logged = {counter.kind for counter in old.values}
    not_logged = [kind for kind in (*_GRAPHS, *BUFFERS) if kind not in logged]
    if not_logged:
        result.notes.append(f"not compared, as the baseline's log does not show them: {', '.join(not_logged)}")
    for card in sorted(old.shared_cards | new.shared_cards):
        result.notes.append(f"not compared, as another process used the card: peak_gpu_mib[{card}]")


def _report_lost_counters(result: Result, old: Counts, new: Counts, settings: Cost) -> None:
    """A counter that only the baseline's log shows could have risen by any amount, so the result is inconclusive."""
    for name in sorted(_logged(old) - _logged(new)):
        kind = name.partition("[")[0]
        message = f"the baseline's log shows {name} and the candidate's does not, so a rise would go unseen"
        could_not_block = settings.significant_only and kind in _GRAPHS
        if could_not_block or kind in settings.accept or name in settings.accept:
            result.changes.append(message)
        else:
            result.find(None, f"{message}; to go without it, add it to `cost.accept`", key=f"not-logged[{name}]")


def _logged(counts: Counts) -> set[str]:
    """The counters of graphs, and the kinds of buffer, that a boot's log shows. A buffer with no line counts as 0."""
    names = set()
    for counter, value in counts.values.items():
        if counter.kind in _GRAPHS:
            names.add(str(counter))
        elif counter.kind in BUFFERS and value:
            names.add(counter.kind)
    return names


def _predict_losses(result: Result, old: Counts, new: Counts, given: Network | None) -> dict[str, str]:
    """Measures the share of its speed that each phase loses to its traffic, if computing takes as long as before.

    The links are the `given` one, or else those that were measured. Returns a sentence for each phase.
    """
    links = new.links | old.links
    if not links:
        return {}
    if given:
        links = dict.fromkeys(links, Link(given.latency, given.bandwidth))
    slowest = max(links.values(), key=lambda link: link.latency)
    origin = "given" if given else "measured"
    described = f"the {origin} link ({slowest.latency * 1000:.3g} ms, {slowest.bandwidth * 8e-9:.3g} Gbit/s)"

    sentences = {}
    for phase in PHASES:
        computing = max(0.0, old.seconds[phase] - _seconds_of_traffic(old, phase, old.links))
        before = computing + _seconds_of_traffic(old, phase, links)
        after = computing + _seconds_of_traffic(new, phase, links)
        if after:
            loss = 1 - before / after
            result.measure("predicted_loss", loss, of=phase)
            sentences[phase] = f"on {described}, {phase} would lose {loss:.0%}"
    return sentences


def _seconds_of_traffic(counts: Counts, phase: str, links: dict[str, Link]) -> float:
    """How long a phase's traffic takes on these links. The times add up, as a layer split asks its workers in turn."""
    seconds = 0.0
    for worker, link in links.items():
        round_trips = counts.values.get(Counter("round_trips", worker, phase), 0.0)
        sent = counts.values.get(Counter("bytes_sent", worker, phase), 0.0)
        received = counts.values.get(Counter("bytes_received", worker, phase), 0.0)
        seconds += round_trips * link.latency + (sent + received) / link.bandwidth
    return seconds
