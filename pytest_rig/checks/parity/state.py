"""Gate G: a slot's saved state equals the baseline's. This sees changes that no top token shows."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow, that_fit
from pytest_rig.checks.common.greedy import difference, logprob_drift
from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.parity.answers import how_to_accept, variant_of
from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP
from pytest_rig.llama.reply import Reply
from pytest_rig.llama.state_file import StateDifference, compare
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(
    states_compared=Measure(),
    unequal_states=Measure(cause=Cause.PARITY_BROKEN),
    state_distance=Measure("share", Cause.PARITY_BROKEN),
)

_SAME_LOGPROB = 1e-4
"""Nats: builds print their numbers with different precision."""

Prompts = Mapping[int, list[int]]
"""By length."""


@dataclass
class _States:
    """Of one boot, by length."""

    server: Server
    version: int | None = None
    digests: dict[int, str] = field(default_factory=dict)
    replies: dict[int, Reply] = field(default_factory=dict)
    files: dict[int, Path] = field(default_factory=dict)
    """Those that were fetched."""

    @property
    def layout(self) -> list[object]:
        """Files that differ in this cannot be expected to look alike."""
        settings = self.server.log.reading.settings
        code = self.server.deployment.identity(SERVER).code
        return [self.version, code, *map(settings.get, ("type_k", "type_v", "flash_attn"))]


def _save(
    result: Result, server: Server, prompts: Prompts, folder: Path, wanted: Callable[[int, str], bool]
) -> _States:
    """`wanted` says by length and digest which files to fetch: a large model's take hundreds of megabytes each."""
    states = _States(server)
    for length, prompt in prompts.items():
        server.test.say(f"state of {server.launch} at {length} tokens")
        server.erase(0)
        states.replies[length] = server.complete(prompt, 1, id_slot=0, cache_prompt=False, n_probs=TOP)
        require_cold(result, states.replies[length])
        state = server.save_state(0)
        if not state.holds(length):
            result.find(Cause.KV_LOST, f"{server.launch} saved {state.tokens} tokens of {length}")
        states.version, states.digests[length] = state.version(), state.digest()
        if wanted(length, states.digests[length]):
            states.files[length] = folder / state.name
            states.files[length].write_bytes(state.read())
        state.remove()
    return states


def state_parity(rig: Rig, reference: str = BASELINE, candidate: str = CANDIDATE) -> Result:
    """At each of the cell's `lengths`. Both sides boot afresh: even the sign of a zero follows earlier requests."""
    launch = rig.plan(candidate)
    result, exact = Result(f"Saved state of {launch} against {reference}", launch=launch), variant_of(launch).exact
    rig.test.add(result)
    server, rng = rig.serve(rig.plan(reference), fresh=True), rig.test.random("state")
    lengths = that_fit(server, launch.sizes.lengths, 1)
    refuse_overflow(server, 1, max(lengths) + 1)
    prompts = {length: prose.prompt(server, rng, length) for length in lengths}
    result.measure("states_compared", len(prompts))
    rig.test.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=rig.test.folder) as name:
        folder = Path(name)
        theirs = _save(result, server, prompts, folder, lambda *_: not exact)
        digests = theirs.digests
        ours = _save(result, rig.serve(launch, fresh=True), prompts, folder, lambda n, digest: digest != digests[n])
        if exact and ours.files:
            server = rig.serve(rig.plan(reference), fresh=True)
            theirs = _save(result, server, prompts, folder, lambda length, _: length in ours.files)
        window = server.caching.window
        found = {n: compare(theirs.files[n].read_bytes(), ours.files[n].read_bytes(), n, window) for n in ours.files}

    if theirs.version != ours.version:
        result.notes.append(f"state files go from version {theirs.version} to {ours.version}; headers are not compared")
    may_differ = theirs.version != ours.version if exact else theirs.layout != ours.layout
    if None in found.values() and may_differ:
        _by_behaviour(result, launch, theirs, ours)
    elif exact:
        repeated = [length for length in found if theirs.digests[length] == digests[length]]
        _exactly(result, launch, found, repeated, headers=theirs.version == ours.version)
    else:
        _within_tolerance(result, launch, found)
    return result


def _distance(found: Mapping[int, StateDifference | None]) -> float | None:
    distances = [each.distance if each else float("inf") for each in found.values() if not (each and each.is_equal)]
    return None if None in distances else max(filter(None, distances), default=0.0)


def _exactly(
    result: Result, launch: Launch, found: Mapping[int, StateDifference | None], repeated: list[int], *, headers: bool
) -> None:
    unequal = [length for length, each in found.items() if headers or not (each and each.is_equal)]
    result.measure("unequal_states", len(unequal))
    result.bars["unequal_states"] = at_most(0)
    message = f"the state differs at {', '.join(str(length) for length in unequal if length in repeated)} tokens"
    if (distance := _distance(found)) and distance < float("inf"):
        message += f", by {distance:.3%} in the tensor that differs most"
        if distance <= variant_of(launch).tolerances.state:
            message += f"; rounding can do that, and so can a small fault; {how_to_accept(launch)}"
    doubt = Finding(None, "but the reference does not even save the same state twice")
    is_sure = set(unequal) & set(repeated)
    result.on_miss["unequal_states"] = Finding(Cause.PARITY_BROKEN, message, SERVER) if is_sure else doubt


def _within_tolerance(result: Result, launch: Launch, found: Mapping[int, StateDifference | None]) -> None:
    tolerance, distance = variant_of(launch).tolerances.state, _distance(found)
    result.notes.append(f"not exact: saved states are judged within {tolerance:.2%}")
    if distance is None:
        result.find(None, "the states differ, and hold no float tensor by which to measure how much")
    result.measure("state_distance", distance)
    result.bars["state_distance"] = at_most(tolerance)
    if None in found.values():
        result.on_miss["state_distance"] = Finding(Cause.PARITY_BROKEN, "the files are laid out differently", SERVER)


def _by_behaviour(result: Result, launch: Launch, theirs: _States, ours: _States) -> None:
    """What each state predicts. An exact variant must give the very same logprobs."""
    variant = variant_of(launch)
    result.notes.append("the two lay their states out differently: bytes were not compared, only what they predict")
    gaps = []
    for length, old in theirs.replies.items():
        differs = difference(old, ours.replies[length])
        gaps.append(differs.gap if differs else logprob_drift(old, ours.replies[length]))
    widest = max(float("inf") if gap is None else gap for gap in gaps)
    result.measure("logprob_drift", widest)
    result.bars["logprob_drift"] = at_most(_SAME_LOGPROB if variant.exact else variant.tolerances.logprob)
    hint = f"; {how_to_accept(launch)}" * (variant.exact and widest <= variant.tolerances.logprob)
    result.on_miss["logprob_drift"] = Finding(Cause.PARITY_BROKEN, f"the states predict differently{hint}", SERVER)
