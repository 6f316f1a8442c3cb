"""The checks on a live server, with the allowance of a slow rig."""

import pytest

from pytest_rig import independence, multiturn, prefill, recall, state_round_trip
from pytest_rig.runtime.allowance import Allowance

SLOW = Allowance(seconds=8, prefill_rate=600, decode_rate=25)
USUAL_SIZES = """
workers = []
unset = "-ts"
sizes = { turns = 10, new_tokens = 64, generated = 32, prompt = 512 }
"""


@pytest.mark.parametrize("check", [multiturn, prefill, state_round_trip, independence])
def test_a_check_passes_with_about_the_work_that_the_slow_rig_has_time_for(bench, check):
    b = bench(USUAL_SIZES)
    b.test.allowance = SLOW
    server, replies = b.serve(), []
    server.listeners.append(replies)
    b.judge(check(server))
    streams = 2 if check is multiturn else 1
    prefilled = sum(reply.prefilled for reply in replies)
    generated = sum(reply.generated for reply in replies) / streams
    assert 3 < SLOW.seconds_for(prefilled, generated) < 1.3 * SLOW.seconds
    assert len(b.session.boots) == 1


def test_a_recurrent_model_gets_enough_sequences_to_find_the_stale_checkpoint(bench):
    b = bench(USUAL_SIZES + 'model = "builtin:tiny-hybrid"')
    b.test.allowance = Allowance(seconds=0.01, prefill_rate=600, decode_rate=25)
    result = independence(b.serve())
    assert (result["sequences"], [finding.key for finding in result.findings]) == (30, ["leak-into-a-cached-prompt"])


@pytest.mark.parametrize(("allowance", "histories"), [(Allowance(), 2), (SLOW, 1)])
def test_recall_shrinks_to_small_slots_and_to_the_allowance(bench, allowance, histories):
    b = bench('model = "builtin:tiny-recall"\nworkers = []\nunset = "-ts"\nargs = "-np 2 -c 1024 -fa off"')
    b.rig.config = b.config.model_copy(update={"sizes": type(b.config.sizes)()})
    b.test.allowance = allowance
    b.judge(result := recall(b.serve()))
    assert (len(result.probes), 255 <= result["depth"] < 512) == (10 * histories, True)
