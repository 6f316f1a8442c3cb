"""Whether two builds put the same tokens in their caches, where their numbers may differ by rounding.

One wrong token in a long prompt hardly moves a prediction. In a saved slot it stands out: the first layer's key of
that token is a different one, while those around it are the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.comparison import compare
from pytest_rig.checks.parity.workload import USUAL_DEPTH
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama import state_file
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.visits import RepeatedComparison, Visit

if TYPE_CHECKING:
    from pytest_rig.llama.state_file import Rows

measures(key_distance=Measure("share"), foreign_tokens=Measure("tokens", Cause.PARITY_BROKEN))

_ANOTHER_TOKEN = 0.5
"""The share of its length by which a key must differ to be another token's, however far rounding moves the others."""
_A_SIMILAR_TOKEN = 0.15
"""The same where all but a hundredth of the keys lie within a third of that, as those of a model's first layer do.

In SmolLM2 the keys of two tokens differ by 0.2 or more, and rounding moves one by up to 0.07 in a q4_0 cache. Behind
recurrent layers or experts, rounding moves some keys much further.
"""
_MOST_MEDIAN = 0.25
"""Where the median key differs by more, the two sides' keys are not the same things."""
_TIMES_THE_MEDIAN = 5
_LEAST_LENGTH = 1024
_FITTED_COLUMNS = 256
"""A change of basis is fitted on this many numbers of each key. That is a whole number of heads in most models."""
_ROWS_A_COLUMN = 3
"""With fewer tokens for each of those numbers, the fit would explain a wrong token too."""


@dataclass(frozen=True)
class CachedPrompt:
    """What a saved slot holds after one prompt."""

    prompt: list[int]
    saved_tokens: int
    keys: Rows | None
    """The first attention layer's, one row for each token. None if the file has none that can be read."""
    listed: list[int] | None = None
    """The token ids that the file lists. None if no such list was found."""


def cached_tokens(rig: Rig, reference: Launch, candidate: Launch) -> Result:
    """Has both sides save a long prompt, and compares the first layer's keys token by token."""
    asked = Differences.between(reference, candidate)
    if asked.change_model:
        raise NotApplicable("the saved states of two models cannot be compared")

    def judge(old: Sequence[CachedPrompt], new: Sequence[CachedPrompt]) -> Result:
        return compare_cached_prompts(old[0], new[0], is_changed=asked.change_predictions)

    comparison = RepeatedComparison(_collect, judge, weight=7, key="cached tokens")
    return compare(rig, comparison, reference=reference, candidate=candidate)[0]


def _collect(visit: Visit[CachedPrompt]) -> CachedPrompt:
    server = visit.server
    if visit.reference:
        prompt = visit.reference[0].prompt
    else:
        prompt = prose.prompt(server, visit.random, max(_LEAST_LENGTH, server.allowance.prompt_tokens(USUAL_DEPTH)))
    return save_prompt(server, prompt[: server.slot_context - 2])


def save_prompt(server: Server, prompt: list[int]) -> CachedPrompt:
    """Has the server prefill the prompt and save its slot, and reads the start of that file."""
    length = len(prompt)
    server.test.say(f"state of {server.launch} at {length} tokens")
    server.complete(prompt, 1, id_slot=0, cache_prompt=False)
    saved = server.save_state(0)
    try:
        keys = state_file.first_keys(saved.read_part, length)
        listed = state_file.listed_tokens(saved.read_part, prompt)
    finally:
        saved.remove()
    return CachedPrompt(prompt, length if saved.holds(length) else saved.tokens, keys, listed)


def compare_cached_prompts(old: CachedPrompt, new: CachedPrompt, *, is_changed: bool = False) -> Result:
    """Fails if the candidate has lost tokens, lists others, or if just a few of its keys are far from the baseline's.

    `is_changed`: the user has given the candidate a launch whose keys may be others, as by its RoPE settings.
    """
    import numpy as np  # slow to load, and rarely needed

    result = Result("The tokens in a saved slot")
    length = len(new.prompt)  # at most the baseline's, and shorter where its slots are
    if new.saved_tokens != length and new.saved_tokens != old.saved_tokens:
        message = f"the candidate saved {new.saved_tokens} tokens of {length}"
        result.find(Cause.KV_LOST, message, key="saved-token-count", size=abs(length - new.saved_tokens))
        return result
    if old.listed and new.listed and old.listed[:length] != new.listed:
        _report_foreign(result, np.flatnonzero(np.not_equal(old.listed[:length], new.listed)).tolist(), length)
        return result

    unseen = "so a wrong token in the cache of a long prompt would go unseen"
    if old.keys is None:
        raise NotApplicable(f"the baseline's saved slot holds no attention keys that can be read, {unseen}")
    if new.keys is None:
        message = f"the keys in the baseline's saved slot can be read and the candidate's cannot, {unseen}"
        result.find(None, message, key="keys-cannot-be-read")
        return result
    shares = _distances(old.keys[:length], new.keys)
    if shares is None:
        message = f"the two sides' keys cannot be matched up token by token, {unseen}"
        if is_changed:
            raise NotApplicable(message)
        result.find(None, message, key="keys-cannot-be-matched")
        return result

    median = float(np.median(shares))
    result.measure("key_distance", median)
    places = np.flatnonzero(~(shares <= max(_ANOTHER_TOKEN, _TIMES_THE_MEDIAN * median)))
    if not places.size:
        tail = float(np.percentile(shares, 99, method="lower"))
        places = np.flatnonzero(shares > max(_A_SIMILAR_TOKEN, 3 * tail, _TIMES_THE_MEDIAN * median))
    _report_foreign(result, places.tolist(), length)
    return result


def _distances(old: Rows, new: Rows) -> Rows | None:
    """How far each new key lies from the old one, as a share of its length. None if most are far.

    A build may store its keys in another basis, as some do before they quantise. That is a linear map, and is fitted.
    """
    import numpy as np

    def if_most_are_near(expected: Rows, found: Rows) -> Rows | None:
        with np.errstate(all="ignore"):
            shares: Rows = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        return shares if np.median(shares) < _MOST_MEDIAN else None

    if old.shape == new.shape:
        shares = if_most_are_near(old, new)
        if shares is not None:
            return shares
    old, new = old[:, :_FITTED_COLUMNS], new[:, :_FITTED_COLUMNS]
    if len(old) < _ROWS_A_COLUMN * old.shape[1] or not np.isfinite(old).all() or not np.isfinite(new).all():
        return None
    change_of_basis = np.linalg.lstsq(old, new)[0]
    return if_most_are_near(old @ change_of_basis, new)


def _report_foreign(result: Result, places: Sequence[int], length: int) -> None:
    """Counts the places at which the candidate's cache holds another token, and adds a finding if there are any."""
    result.measure("foreign_tokens", len(places))
    if places:
        message = f"of a prompt's {length:,} tokens, the candidate's cache holds {len(places):,} other than the "
        message += f"baseline's; the first is at position {places[0]:,}"
        result.find(Cause.PARITY_BROKEN, message, key="other-tokens-cached", size=len(places))
