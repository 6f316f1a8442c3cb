"""Parity of answers and of saved state, between real servers."""

import pytest
from faults import proxied_bin
from support import ending

from pytest_rig import (
    Cause,
    Verdict,
    parity,
    state_parity,
)


def test_parity_holds_between_boots_slots_and_caches(bench):
    b = bench()
    run = parity(b.rig, warm=True, every_slot=True)
    b.judge(run)
    assert run["compared_tokens"] == 2 * 2 * 2 * 16 + 16
    assert b.session.provenance.twins == [["baseline", "candidate"]]


def test_another_rope_base_breaks_parity_and_shows_where(bench):
    b = bench('variants.candidate.args = "--rope-freq-base 1000"')
    run = parity(b.rig)
    finding = ending(b.judge, run)
    assert (finding.cause, finding.verdict) == (Cause.PARITY_BROKEN, Verdict.FAIL)
    assert "first at token" in finding.message
    assert "logprob gap" in finding.message
    assert run.texts["diff"]
    assert b.session.provenance.twins == []


@pytest.mark.parametrize(
    ("side", "fault", "cause", "verdict"),
    [
        ("candidate", "wavers", Cause.PARITY_BROKEN, Verdict.FAIL),
        ("baseline", "wavers", None, Verdict.INCONCLUSIVE),
    ],
)
def test_each_side_is_first_held_against_itself(bench, sandbox, side, fault, cause, verdict):
    b = bench(f"variants.{side}.bin = '{proxied_bin(sandbox / 'bin', fault)}'")
    finding = ending(b.judge, parity(b.rig))
    assert (finding.cause, finding.verdict) == (cause, verdict)
    assert "repeat itself" in finding.message


def test_two_empty_replies_are_no_match(bench, sandbox):
    mute = proxied_bin(sandbox / "bin", "says-nothing")
    b = bench(f"variants = {{ baseline.bin = '{mute}', candidate.bin = '{mute}' }}")
    run = parity(b.rig)
    assert run["differences"] == 0
    assert ending(b.judge, run).cause is Cause.DEGENERATE_OUTPUT


def test_a_variant_that_is_not_exact_is_judged_by_tolerances(bench):
    b = bench(
        """
        model = "builtin:tiny-hybrid"
        sizes.lengths = [1, 33, 128]
        variants.candidate = { args = "-ub 16", exact = false }
        variants.exact = { bin = "builtin", args = "-ub 16" }
        variants.broken = { bin = "builtin", args = "--rope-freq-base 1000", exact = false }
        """
    )
    states, output = state_parity(b.rig), parity(b.rig)
    b.judge(states, output)
    assert 0 < states["state_distance"] < 0.02
    assert all("not exact" in result.notes[0] for result in (states, output))
    assert ending(b.judge, state_parity(b.rig, candidate="exact")).cause is Cause.PARITY_BROKEN
    assert ending(b.judge, state_parity(b.rig, candidate="broken")).cause is Cause.PARITY_BROKEN
    assert ending(b.judge, parity(b.rig, candidate="broken")).cause is Cause.PARITY_BROKEN
