"""Conversations side by side pass on the real server, and fail for the right cause."""

import pytest
from faults import proxied_bin
from support import ending

from pytest_rig import (
    Cause,
    Verdict,
    at_least,
    at_most,
    multiturn,
    plant,
)
from pytest_rig.core.outcomes import NotApplicable


def test_multiturn_records_every_turn_and_proves_overlap(bench):
    b = bench()
    run = multiturn(b.serve(), conversations=2, turns=3, generated=96)
    b.judge(run, leaks=at_most(0), busy_slots=at_least(1.2))
    assert [(turn.turn, turn.conversation) for turn in run.turns] == [(t, c) for t in (1, 2, 3) for c in (0, 1)]
    first, second, third = (turn for turn in run.turns if turn.conversation == 0)
    assert first.cached == 0
    assert first.depth < second.cached < second.depth < third.cached
    assert all(turn.ttft > 0 and turn.prefill_rate > 0 and turn.decode_rate > 0 for turn in run.turns)
    assert (b.test.folder / "progress.jsonl").read_text().count('"turn"') >= 6


def test_slots_that_are_served_in_turn_have_no_overlap(bench, sandbox):
    b = bench(f"variants.candidate.bin = '{proxied_bin(sandbox / 'bin', 'one-at-a-time')}'")
    run = multiturn(b.serve(), conversations=2, turns=2, generated=96)
    assert ending(b.judge, run).cause is Cause.NO_OVERLAP
    assert run["overlap"] < 0.5
    assert run["busy_slots"] == pytest.approx(1, abs=0.01)


def test_multiturn_without_a_cache_is_not_reused(bench):
    b = bench('variants.candidate.args = "--no-cache-prompt"')
    assert ending(b.judge, multiturn(b.serve(), 1, 2)).cause is Cause.CACHE_NOT_REUSED


def test_a_workload_that_cannot_fit_is_refused_before_any_request(bench):
    b = bench('args = "-c 1024"')
    finding = ending(multiturn, b.serve(), turns=10)
    assert (finding.cause, finding.verdict, b.test.tokens) == (Cause.CONTEXT_OVERFLOW, Verdict.ERROR, 0)


def test_a_marker_of_a_finished_conversation_is_a_leak(bench):
    b = bench()
    server = b.serve()
    server.issued.update({"a", "e", "i", "o", "u"})  # every word of the tiny model holds one of these
    assert ending(b.judge, multiturn(server, 1, 1)).cause is Cause.LEAK


@pytest.mark.parametrize("scenario", [plant, multiturn])
def test_a_launch_of_one_slot_skips_what_needs_two(bench, scenario):
    with pytest.raises(NotApplicable, match="needs 2 slots at once, and the launch has 1"):
        scenario(bench('args = "-np 1"').serve(), conversations=2)
