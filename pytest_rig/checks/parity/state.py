"""Whether two launches save the same state of a slot. This sees changes that are too small to move a top token.

`state_parity` collects each side's `States`. `compare_states` judges those, and sees no server.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.comparison import compare
from pytest_rig.checks.common.conversation import refuse_overflow, that_fit
from pytest_rig.checks.common.greedy import difference, logprob_drift
from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.parity.answers import Strictness
from pytest_rig.checks.parity.cached_tokens import cached_tokens
from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama import state_file
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.llama.reply import Reply
from pytest_rig.llama.state_file import StateDifference
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.visits import ExtraBoot, Position, RepeatedComparison, Visit

measures(
    states_compared=Measure(),
    unequal_states=Measure(cause=Cause.PARITY_BROKEN),
    state_distance=Measure("share", Cause.PARITY_BROKEN),
)

_SAME_LOGPROB = 1e-4
"""Nats. It is not zero, because builds print their numbers with different precision."""

Differences = Mapping[int, StateDifference | None]
"""By prompt length, for each pair of files that are not identical. None: their tensors cannot be matched up."""


@dataclass
class States:
    """What `state_parity` collects from one boot. The dictionaries are by prompt length."""

    name: str
    """Of the launch, for messages."""
    version: int | None = None
    """Of the file format."""
    layout: tuple[object, ...] = ()
    """The build, the KV types and the kind of attention. Files that differ in these need not look alike."""
    window: int = 0
    """How many tokens a sliding-window model keeps; 0 for other models."""
    prompts: Mapping[int, list[int]] = field(default_factory=dict)
    digests: dict[int, str] = field(default_factory=dict)
    replies: dict[int, Reply] = field(default_factory=dict)
    """The one token that follows each prompt, with its logprobs."""
    files: dict[int, Path] = field(default_factory=dict)
    """Local copies of those files that were fetched."""
    findings: list[Finding] = field(default_factory=list)
    """What went wrong while the states were made."""


def state_parity(rig: Rig, reference: str = BASELINE, candidate: str = CANDIDATE) -> Result:
    """Compares the states that two variants save after a prompt of each of the cell's `lengths`.

    Both sides boot afresh, because even the sign of a zero in a state depends on earlier requests. Where the rig
    measures rounding, as in a release, the states need only hold the same tokens.
    """
    old, new = rig.plan(reference), rig.plan(candidate)
    strictness = Strictness.of(old, new)
    if strictness.measures_rounding:
        return cached_tokens(rig, old, new)

    def judge(reference: Sequence[States], candidate: Sequence[States]) -> Result:
        again = reference[1] if len(reference) > 1 else None
        differences = _compare_files(reference[-1], candidate[0])
        return compare_states(reference[0], candidate[0], differences, strictness, reference_again=again)

    def more(reference: Sequence[States], candidate: Sequence[States]) -> list[ExtraBoot]:
        # A second boot gives the files after all, and shows whether the reference repeats its own state.
        if strictness.exact and candidate[0].files and len(reference) == 1:
            return [ExtraBoot(is_reference=True)]
        return []

    collect = functools.partial(_collect, lengths=new.sizes.lengths, is_exact=strictness.exact)
    comparison = RepeatedComparison(collect, judge, more=more, position=Position.FRESH)
    return compare(rig, comparison, reference=old, candidate=new)[0]


def _collect(visit: Visit[States], lengths: Sequence[int], *, is_exact: bool) -> States:
    """The states of one boot, with those files that the comparison will have to read."""
    server = visit.server
    if not visit.reference:
        lengths = that_fit(server, lengths, 1)
        refuse_overflow(server, 1, max(lengths) + 1)
        prompts = {length: prose.prompt(server, visit.random, length) for length in lengths}
        # The files of an exact variant are expected to be identical, and then the digests are enough.
        return collect_states(server, prompts, fetch=lambda *_: not is_exact)
    first = visit.reference[0]
    if visit.is_reference:
        return collect_states(server, first.prompts, fetch=lambda length, _: length in visit.candidate[0].files)
    return collect_states(server, first.prompts, fetch=lambda length, digest: digest != first.digests[length])


def collect_states(server: Server, prompts: Mapping[int, list[int]], fetch: Callable[[int, str], bool]) -> States:
    """Has the server process each prompt from cold and save its slot. `prompts` are by length.

    A large model's files take hundreds of megabytes each. So a file is copied here only if `fetch` says so,
    given the prompt's length and the file's digest. The copies last only as long as the returned object.
    """
    states = States(str(server.launch), window=server.caching.window, prompts=prompts)
    problems = Result("")
    for length, prompt in prompts.items():
        server.test.say(f"state of {server.launch} at {length} tokens")
        server.erase(0)
        reply = server.complete(prompt, 1, id_slot=0, cache_prompt=False, n_probs=TOP_TOKENS)
        require_cold(problems, reply)
        saved = server.save_state(0)
        if not saved.holds(length):
            message = f"{server.launch} saved {saved.tokens} tokens of {length}"
            key = f"saved-token-count[{length} tokens]"
            problems.find(Cause.KV_LOST, message, key=key, size=abs(length - saved.tokens))
        states.replies[length] = reply
        states.version = saved.version()
        states.digests[length] = saved.digest()
        if fetch(length, states.digests[length]):
            server.test.folder.mkdir(parents=True, exist_ok=True)
            states.files[length] = server.test.folder / saved.name
            weakref.finalize(states, states.files[length].unlink, missing_ok=True)
            states.files[length].write_bytes(saved.read())
        saved.remove()

    settings = server.log.reading.settings
    code = server.deployment.identity(SERVER).code
    states.layout = (code, settings.get("type_k"), settings.get("type_v"), settings.get("flash_attn"))
    states.findings = problems.findings
    return states


def _compare_files(reference: States, candidate: States) -> Differences:
    """Reads each file that was fetched from the candidate, and compares its tensors with the reference's."""
    differences: dict[int, StateDifference | None] = {}
    for length, path in candidate.files.items():
        if length not in reference.files:  # no time was left for the boot that would have fetched it
            differences[length] = StateDifference(is_equal=False, distance=None)
            continue
        expected = reference.files[length].read_bytes()
        differences[length] = state_file.compare(expected, path.read_bytes(), length, reference.window)
    return differences


def compare_states(
    reference: States,
    candidate: States,
    differences: Differences,
    strictness: Strictness,
    *,
    reference_again: States | None = None,
) -> Result:
    """Judges the candidate's states: by their bytes or tensors where the files are alike, else by what they predict.

    `reference_again` is from a second boot. A difference is blamed on the candidate only where the two boots agree.
    """
    result = Result(f"Saved state of {candidate.name} against {reference.name}")
    result.measure("states_compared", len(candidate.digests))
    result.findings += reference.findings + candidate.findings
    if reference_again:
        result.findings += [finding for finding in reference_again.findings if finding not in result.findings]

    same_version = reference.version == candidate.version
    if not same_version:
        versions = f"from version {reference.version} to {candidate.version}"
        result.notes.append(f"state files go {versions}; headers are not compared")
    # An exact variant must keep its layout, unless the file format itself has changed.
    may_change_layout = not same_version or (not strictness.exact and reference.layout != candidate.layout)

    if None in differences.values() and may_change_layout:
        _judge_predictions(result, reference, candidate, strictness)
    elif strictness.exact:
        second_digests = (reference_again or reference).digests
        repeatable = [length for length in differences if reference.digests[length] == second_digests[length]]
        _require_equal(result, differences, repeatable, strictness, with_headers=same_version)
    else:
        _require_close(result, differences, strictness.tolerances.state)
    return result


def _largest_distance(differences: Differences) -> float | None:
    """The largest relative difference of any float tensor. It is infinite if two files cannot be matched up.

    None if two files differ, but have no float tensor.
    """
    largest = 0.0
    for differs in differences.values():
        if differs is None:
            largest = math.inf
        elif differs.is_equal:
            continue
        elif differs.distance is None:
            return None
        else:
            largest = max(largest, differs.distance)
    return largest


def _require_equal(
    result: Result, differences: Differences, repeatable: Collection[int], strictness: Strictness, *, with_headers: bool
) -> None:
    """Sets the bar of an exact variant, which allows no unequal state, and says what a miss of it means.

    `repeatable` are the lengths at which the reference saved the same file twice. Without `with_headers`, files count
    as equal if their tensors are.
    """
    unequal = []
    for length, differs in differences.items():
        has_equal_tensors = differs is not None and differs.is_equal
        if with_headers or not has_equal_tensors:
            unequal.append(length)
    result.measure("unequal_states", len(unequal))
    result.bars["unequal_states"] = at_most(0)

    confirmed = [str(length) for length in unequal if length in repeatable]
    if not confirmed:
        message = "but the reference does not even save the same state twice"
        result.on_miss["unequal_states"] = Finding(None, message, key="reference-state-varies")
        return
    message = f"the state differs at {', '.join(confirmed)} tokens"
    distance = _largest_distance(differences)
    if distance and distance < math.inf:
        message += f", by {distance:.3%} in the tensor that differs most"
        if distance <= strictness.tolerances.state:
            message += f"; rounding can do that, and so can a small fault; {strictness.how_to_accept}"
    result.on_miss["unequal_states"] = Finding(Cause.PARITY_BROKEN, message, SERVER)


def _require_close(result: Result, differences: Differences, tolerance: float) -> None:
    """Sets the bar of a variant that is not exact, whose float tensors may differ by the share `tolerance`."""
    result.notes.append(f"not exact: saved states are judged within {tolerance:.2%}")
    distance = _largest_distance(differences)
    if distance is None:
        message = "the states differ, and hold no float tensor by which to measure how much"
        result.find(None, message, key="states-hold-no-floats", size=len(differences))
    result.measure("state_distance", distance)
    result.bars["state_distance"] = at_most(tolerance)
    if None in differences.values():
        result.on_miss["state_distance"] = Finding(Cause.PARITY_BROKEN, "the files are laid out differently", SERVER)


def _judge_predictions(result: Result, reference: States, candidate: States, strictness: Strictness) -> None:
    """For files that cannot be compared: sets a bar on the logprobs of the token that follows each prompt."""
    result.notes.append("the two lay their states out differently: bytes were not compared, only what they predict")
    widest = 0.0
    for length, expected in reference.replies.items():
        reply = candidate.replies[length]
        differs = difference(expected, reply)
        nats = differs.gap if differs else logprob_drift(expected, reply)
        widest = max(widest, math.inf if nats is None else nats)
    result.measure("logprob_drift", widest)

    tolerance = strictness.tolerances.logprob
    result.bars["logprob_drift"] = at_most(_SAME_LOGPROB if strictness.exact else tolerance)
    message = "the states predict differently"
    if strictness.exact and widest <= tolerance:
        message += f"; {strictness.how_to_accept}"
    result.on_miss["logprob_drift"] = Finding(Cause.PARITY_BROKEN, message, SERVER)
