"""Gate G: a slot's saved state equals the baseline's. This sees changes that no top token shows."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.deploy.rig import Rig
from pytest_rig.deploy.server import SavedState, Server
from pytest_rig.deploy.trial import Measure, Result, measures
from pytest_rig.experiments.parity import variant_of
from pytest_rig.outcomes import Cause, Finding
from pytest_rig.scenarios import prose
from pytest_rig.scenarios.conversation import refuse_overflow
from pytest_rig.scenarios.prefill import require_cold

measures(
    states_compared=Measure(),
    unequal_states=Measure(cause=Cause.PARITY_BROKEN),
    state_distance=Measure("share", Cause.PARITY_BROKEN),
)


def _states(result: Result, server: Server, prompts: Mapping[int, list[int]]) -> Iterator[tuple[int, SavedState]]:
    for length, prompt in prompts.items():
        server.trial.say(f"state of {server.launch} at {length} tokens")
        server.slot_action(0, "erase")
        require_cold(result, server.complete(prompt, 1, id_slot=0, cache_prompt=False))
        state = server.save_state(0)
        if state.tokens != length:
            result.find(Cause.KV_LOST, f"{server.launch} saved {state.tokens} tokens of {length}")
        try:
            yield length, state
        finally:
            state.remove()  # one at a time on the host: a large model's takes hundreds of megabytes


def _digests(result: Result, server: Server, prompts: Mapping[int, list[int]]) -> dict[int, str]:
    return {length: state.digest() for length, state in _states(result, server, prompts)}


def state_parity(rig: Rig, reference: str = BASELINE, candidate: str = CANDIDATE) -> Result:
    """At each of the cell's `lengths`. Both sides boot afresh: even the sign of a zero follows earlier requests."""
    launch = rig.plan(candidate)
    result, variant = Result(f"Saved state of {launch} against {reference}", launch=launch), variant_of(launch)
    rig.trial.add(result)
    server, rng = rig.serve(rig.plan(reference), fresh=True), rig.trial.random("state")
    refuse_overflow(server, 1, max(launch.sizes.lengths) + 1)
    prompts = {length: prose.prompt(server, rng, length) for length in launch.sizes.lengths}
    result.measure("states_compared", len(prompts))
    if not variant.exact:
        rig.trial.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=rig.trial.folder) as folder:
            for length, state in _states(result, server, prompts):
                Path(folder, str(length)).write_bytes(state.read())
            states = _states(result, rig.serve(launch, fresh=True), prompts)
            pairs = ((Path(folder, str(length)).read_bytes(), state.read(), length) for length, state in states)
            _within_tolerance(result, pairs, variant.tolerances.state)
        return result

    theirs = _digests(result, server, prompts)
    ours = _digests(result, rig.serve(launch, fresh=True), prompts)
    unequal = [length for length in prompts if theirs[length] != ours[length]]
    result.measure("unequal_states", len(unequal))
    result.bars["unequal_states"] = at_most(0)
    if unequal:
        again = _digests(result, rig.serve(rig.plan(reference), fresh=True), prompts)
        sure = [length for length in unequal if again[length] == theirs[length]]
        meaning = Finding(Cause.PARITY_BROKEN, f"the state differs at {', '.join(map(str, sure))} tokens", "server")
        doubt = Finding(None, f"but {reference} does not even save the same state twice")
        result.on_miss["unequal_states"] = meaning if sure else doubt
    return result


def _within_tolerance(result: Result, pairs: Iterable[tuple[bytes, bytes, int]], tolerance: float) -> None:
    from pytest_rig.llama.state_file import state_distance  # NumPy is slow to load, and rarely needed

    result.notes.append(f"not exact: saved states are judged within {tolerance:.2%}")
    distances = [state_distance(theirs, ours, length) for theirs, ours, length in pairs if theirs != ours]
    if None in distances:
        result.find(None, "the states differ, and hold no float tensor by which to measure how much")
    result.measure("state_distance", max(filter(None, distances), default=0.0))
    result.bars["state_distance"] = at_most(tolerance)
