"""Each scenario passes on the real server, and fails for the right cause."""

import random

import needs
import pytest
from faults import proxied_bin
from support import ending

from pytest_rig import (
    Cause,
    Reply,
    Verdict,
    answers_at_depth,
    at_least,
    at_most,
    independence,
    multiturn,
    parity,
    plant,
    prefill,
    recall,
    sanity,
    state_parity,
    state_round_trip,
    sweep,
)
from pytest_rig.checks.cache.multiturn import busy_slots, rates_while_shared, token_overlap
from pytest_rig.checks.common.baseline import ask_baseline
from pytest_rig.checks.common.conversation import ChatFormat
from pytest_rig.checks.common.greedy import greedy
from pytest_rig.checks.common.prose import Casting
from pytest_rig.core.outcomes import NotApplicable

CHAT = 'model = "builtin:tiny-recall"\nworkers = []\nunset = "-ts"\nargs = "-np 1 -c 1024 -fa off"\n'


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


def test_slots_that_share_a_cache_must_fit_in_it_together(bench):
    b = bench('args = "-c 1024 -kvu"')
    assert ending(plant, b.serve(), depth=500).cause is Cause.CONTEXT_OVERFLOW


def test_a_marker_of_a_finished_conversation_is_a_leak(bench):
    b = bench()
    server = b.serve()
    server.issued.update({"a", "e", "i", "o", "u"})  # every word of the tiny model holds one of these
    assert ending(b.judge, multiturn(server, 1, 1)).cause is Cause.LEAK


def test_overlap_goes_by_tokens_and_not_by_waiting():
    served, queued = Reply(sent_at=0, arrivals=[1, 2, 3]), Reply(sent_at=0, arrivals=[4, 5, 6])
    assert token_overlap([[served], [queued]]) == 0
    assert token_overlap([[served], [Reply(arrivals=[1, 2.5, 3])]]) == 1
    assert token_overlap([[Reply()], [Reply()]]) == 0


def test_busy_slots_are_those_of_the_window():
    before = {"n_decode_total": 900, "n_busy_slots_per_decode": 2.0}
    assert busy_slots(before, {"n_decode_total": 1000, "n_busy_slots_per_decode": 1.9}) == pytest.approx(1)
    assert busy_slots(before, before) is None
    assert busy_slots({}, {}) is None


def test_markers_never_repeat_within_a_run():
    issued = set()
    castings = [Casting(random.Random(1), issued) for _ in range(2)]
    markers = [casting.word() for casting in castings for _ in range(200)]
    assert len({marker.value for marker in markers}) == 400
    assert len({marker.subject for marker in markers[:200]}) == 200


@pytest.mark.parametrize("model", ["tiny-recall", "smollm2"])
def test_recall_passes_and_then_fails_after_a_real_context_shift(bench, model):
    if model == "smollm2":
        needs.language()
    b = bench(CHAT.replace("tiny-recall", model))
    server = b.serve(args="--context-shift -c 512")
    histories = plant(server, depth=200)
    healthy = recall(server, histories)
    b.judge(healthy, answers_at_depth(server, histories))
    assert len(healthy.probes) == 10

    (chat,) = histories.chats
    server.complete(chat.history + [chat.history[-1]] * (500 - len(chat.history)), 20, ignore_eos=True)
    assert "slot context shift" in server.log
    shifted = recall(server, histories)
    assert shifted["recall[slot 0 early]"] >= 4, "the server prefills again, so the answers alone would pass"
    assert ending(b.judge, shifted).cause is Cause.KV_LOST


def test_a_corrupt_cache_misses_warm_and_hits_cold(bench):
    needs.language()
    b = bench(CHAT.replace("tiny-recall", "smollm2") + "variants.baseline.args = '-ub 256'")
    server = b.serve()
    histories = plant(server, depth=120)
    saved = server.save_state(0)
    path = b.session.hosts.links[None].facts["scratch"] + "/" + saved.name
    data, row = bytearray(saved.read()), 3 * 64 * 2
    for layer in range(30):  # the values of every layer lie at the file's end
        end = len(data) - layer * (12 + row * saved.tokens)
        data[end - row * (saved.tokens - 32) : end - row * 4] = bytes(row * (saved.tokens - 36))
    with open(path, "wb") as file:
        file.write(data)
    server.slot_action(0, "restore", saved.name)
    with pytest.raises(Exception, match=r"kv-lost.*a cold replay scores 5, so the cache is at fault"):
        b.judge(recall(server, histories))
    ask_baseline(b.rig)
    assert b.test.notes == ["the baseline does not share this failure"]


def test_a_model_too_weak_to_recall_is_inconclusive(bench):
    b = bench()
    finding = ending(b.judge, recall(b.serve()))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "too weak" in finding.message


def test_probes_get_past_a_reasoning_models_thinking(bench, sandbox):
    template = sandbox / "think.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    b = bench(CHAT)
    server = b.serve(args=["--chat-template-file", str(template)])
    format_ = ChatFormat.of(server)
    assert "<think>" in server.detokenize(format_.to_reply)
    assert "<think>" not in server.detokenize(format_.to_answer)
    b.judge(recall(server, plant(server, depth=120)))


@pytest.mark.parametrize(("model", "again"), [("tiny", 1), ("tiny-hybrid", 4)])
def test_prefill_is_cold_and_then_reused(bench, model, again):
    b = bench(f'model = "builtin:{model}"')
    run = prefill(b.serve(), tokens=300)
    b.judge(run, graphs_reused=at_least(1))
    assert (run.cold.timings["cache_n"], run.cold.timings["prompt_n"]) == (0, 300)
    assert run["reuse"] == (300 - again) / 300
    assert [name for name in run.metrics if "prefill_rate" in name] == ["prefill_rate"]
    assert run["prefill_rate"] == run.cold.timings["prompt_per_second"]


def test_prefill_with_the_cache_disabled_is_not_reused(bench):
    b = bench('variants.candidate.args = "--no-cache-prompt"')
    assert ending(b.judge, prefill(b.serve())).cause is Cause.CACHE_NOT_REUSED


def test_a_cached_prompt_is_never_counted_as_prefill(bench, sandbox):
    b = bench(f"variants.candidate.bin = '{proxied_bin(sandbox / 'bin', 'always-cached')}'")
    server = b.serve()
    run = greedy(server, [server.tokenize("The same words, twice over.")], 4)
    assert ending(b.judge, run).cause is Cause.NOT_COLD
    assert "prefill_rate" not in run.metrics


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


def test_the_search_finds_the_stale_checkpoint_and_nothing_without_it(bench):
    b = bench('model = "builtin:tiny-hybrid"\nworkers = []\nunset = "-ts"')
    finding = ending(b.judge, independence(b.serve(), sequences=200))
    assert finding.cause is Cause.LEAK
    assert sum(line.count(",") for line in finding.lines) < 50, "shrunk to a few dozen tokens at most"
    ask_baseline(b.rig)
    assert b.test.pre_existing
    clean = independence(b.serve(args="--ctx-checkpoints 0"), sequences=30)
    b.judge(clean, compared_answers=at_least(60))


def test_the_servers_prompt_cache_does_not_hide_answers_from_the_search(bench):
    b = bench('workers = []\nunset = "-ts"')
    server, replies = b.serve(), []
    server.listeners.append(replies)
    run = independence(server, sequences=20)
    b.judge(run, compared_answers=at_least(2 * 20))
    assert any(reply.cached for reply in replies), "the cache was in use"


def test_a_restored_slot_goes_on_as_before(bench):
    b = bench('model = "builtin:tiny-hybrid"')
    run = state_round_trip(b.serve())
    b.judge(run)
    assert (run["restored_tokens"], run["restore_drift"]) == (96, 0)


def test_sanity_reports_reuse_and_holds_the_probe_to_its_reference(bench):
    b = bench()
    run = sanity(b.serve())
    b.judge(run, reuse=at_least("99%"))
    assert ending(b.judge, run, probe_prefill_rate=at_least(1e9)).cause is Cause.SLOWER


def test_a_sweep_has_a_row_a_value_even_for_one_that_is_refused(bench):
    b = bench('cells.f.sweep = { flag = "-ctk", values = ["q8_0", "q3_K"] }', cell="f")
    run = sweep(b.rig)
    b.judge(run)
    assert [(row["value"], bool(row["prefill_rate"])) for row in run.tables["sweep"]] == [
        ("q8_0", True),
        ("q3_K", False),
    ]


def test_a_sweep_of_which_nothing_boots_is_no_pass(bench):
    b = bench('cells.f.sweep = { flag = "-ctk", values = ["q3_K"] }', cell="f")
    assert ending(b.judge, sweep(b.rig)).cause is Cause.NOT_MEASURED


def test_a_slots_rate_leaves_out_its_wait_on_the_others_prefill():
    first, second = Reply(arrivals=[0, 10, 20, 21, 22, 23]), Reply(arrivals=[20, 21, 22, 23, 24, 25])
    assert rates_while_shared([[first], [second]]) == [1, 1]
    assert rates_while_shared([[first], [Reply(arrivals=[20, 23])]]) == [1, 1 / 3]
    assert rates_while_shared([[first], [Reply(arrivals=[30, 31])]]) is None


@pytest.mark.parametrize("scenario", [plant, multiturn])
def test_a_launch_of_one_slot_skips_what_needs_two(bench, scenario):
    with pytest.raises(NotApplicable, match="needs 2 slots at once, and the launch has 1"):
        scenario(bench('args = "-np 1"').serve(), conversations=2)


def test_a_baseline_that_cannot_be_asked_leaves_the_failure_as_it_is(bench):
    b = bench('variants.baseline.args = "-sm row"')
    server = b.serve()
    server.issued.update("aeiou")
    assert ending(b.judge, multiturn(server, 1, 1)).cause is Cause.LEAK
    assert len(b.session.boots) == 1, "judging boots nothing"
    ask_baseline(b.rig)
    assert "the baseline could not be asked" in b.test.notes[0]
    assert [deployment.launch.variant for deployment in b.test.deployments] == ["candidate"]
