"""Whether two builds put the same tokens in their caches, where their numbers may differ by rounding.

One wrong token in a long prompt hardly moves a prediction. In a saved slot it stands out: the first layer's key of
that token is a different one, while those around it are the same.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.comparison import Comparison, compare
from pytest_rig.checks.parity.predictions import DEEPEST
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama import state_file
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

if TYPE_CHECKING:
    from pytest_rig.llama.state_file import Rows

measures(key_distance=Measure("share"), foreign_tokens=Measure("tokens", Cause.PARITY_BROKEN))

_ANOTHER_TOKEN = 0.5
"""The share of its length by which a key must differ to be another token's. Rounding moves one by a few hundredths."""
_TIMES_THE_MEDIAN = 5


@dataclass(frozen=True)
class CachedPrompt:
    """What a saved slot holds after one prompt."""

    length: int
    saved_tokens: int
    keys: Rows | None
    """The first attention layer's, one row for each token. None if the file has none that can be read."""


def cached_tokens(rig: Rig, reference: Launch, candidate: Launch) -> Result:
    """Has both sides save a long prompt, and compares the first layer's keys token by token."""
    if Differences.between(reference, candidate).change_model:
        raise NotApplicable("the saved states of two models cannot be compared")
    room = min(rig.session.any_boot(side, rig.test).slot_context for side in (reference, candidate))
    length = min(DEEPEST, room - 2)
    comparison = Comparison(lambda server, rng: _collect(server, rng, length), compare_cached_prompts)
    return compare(rig, comparison, reference=reference, candidate=candidate)[0]


def _collect(server: Server, rng: random.Random, length: int) -> CachedPrompt:
    server.test.say(f"state of {server.launch} at {length} tokens")
    server.complete(prose.prompt(server, rng, length), 1, id_slot=0, cache_prompt=False)
    saved = server.save_state(0)
    try:
        keys = state_file.first_keys(saved.read_part, length)
    finally:
        saved.remove()
    return CachedPrompt(length, length if saved.holds(length) else saved.tokens, keys)


def compare_cached_prompts(old: CachedPrompt, new: CachedPrompt) -> Result:
    """Fails if the candidate has lost tokens, or if just a few of its keys are far from the baseline's."""
    import numpy as np  # slow to load, and rarely needed

    result = Result("The tokens in a saved slot")
    if new.saved_tokens != new.length and new.saved_tokens != old.saved_tokens:
        message = f"the candidate saved {new.saved_tokens} tokens of {new.length}"
        result.find(Cause.KV_LOST, message, key="saved-token-count", size=abs(new.length - new.saved_tokens))
        return result
    if old.keys is None or new.keys is None or old.keys.shape != new.keys.shape:
        raise NotApplicable("the saved states hold no keys that can be matched up token by token")

    with np.errstate(all="ignore"):
        shares = np.linalg.norm(new.keys - old.keys, axis=1) / np.linalg.norm(old.keys, axis=1)
    median = float(np.median(shares))
    result.measure("key_distance", median)
    if not median < _ANOTHER_TOKEN:
        # A build may store its keys in another basis. Whether they still serve is for the predictions to show.
        raise NotApplicable("the two sides store their keys in different ways")
    places = np.flatnonzero(~(shares <= max(_ANOTHER_TOKEN, _TIMES_THE_MEDIAN * median)))
    result.measure("foreign_tokens", len(places))
    if len(places):
        message = f"of a prompt's {new.length:,} tokens, the candidate's cache holds {len(places):,} other than the "
        message += f"baseline's; the first is at position {places[0]:,}"
        result.find(Cause.PARITY_BROKEN, message, key="other-tokens-cached", size=len(places))
    return result
