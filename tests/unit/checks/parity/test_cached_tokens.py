"""The keys of two saved slots, made up."""

import numpy
import pytest

from pytest_rig import NotApplicable
from pytest_rig.checks.parity.cached_tokens import CachedPrompt, compare_cached_prompts

RNG = numpy.random.default_rng(1)
KEYS = RNG.standard_normal((200, 32)).astype(numpy.float32)
ROTATION = numpy.linalg.qr(RNG.standard_normal((32, 32)))[0]
UNRELATED = RNG.standard_normal((200, 32))


def slot(keys, length=200):
    return CachedPrompt(list(range(length)), length, keys)


def found(new, old=KEYS, **options):
    return [(each.cause, each.key) for each in compare_cached_prompts(slot(old), new, **options).findings]


@pytest.mark.parametrize("basis", [numpy.eye(32), ROTATION], ids=["the same basis", "another basis"])
@pytest.mark.parametrize("length", [200, 150])
def test_one_wrong_key_is_found(basis, length):
    keys = KEYS[:length] + UNRELATED[:length] / 100
    assert found(slot(keys @ basis, length)) == []
    keys[120] = UNRELATED[0]
    assert found(slot(keys @ basis, length)) == [("parity-broken", "other-tokens-cached")]


def test_the_key_of_a_similar_token_is_found_among_keys_that_rounding_has_moved():
    keys = KEYS + UNRELATED / 40
    assert found(slot(keys)) == []
    keys[120] = KEYS[120] * 0.8
    assert found(slot(keys)) == [("parity-broken", "other-tokens-cached")]


def test_where_rounding_moves_many_keys_far_none_of_them_is_taken_for_another_token():
    keys = KEYS + UNRELATED / 100
    keys[::20] *= 0.8
    assert found(slot(keys)) == []


def test_keys_that_only_the_candidate_hides_are_no_pass():
    assert found(slot(None)) == [(None, "keys-cannot-be-read")]
    assert found(slot(UNRELATED)) == [(None, "keys-cannot-be-matched")]


def test_where_the_check_does_not_apply_it_says_what_goes_unseen():
    with pytest.raises(NotApplicable, match="would go unseen"):
        found(slot(None), old=None)
    with pytest.raises(NotApplicable, match="would go unseen"):
        found(slot(UNRELATED), is_changed=True)
