"""Rounding against damage on real servers. A wrapper gives the candidate flags that the launch does not show."""

import json
import random
import re

import pytest
from support import wrapper_bin

from pytest_rig import NotApplicable, parity, state_parity
from pytest_rig.checks.parity import cached_tokens, forcing
from pytest_rig.checks.parity.predictions import CONCURRENT, DEEP, SHALLOW, collect_predictions
from pytest_rig.checks.parity.workload import Workload
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.server import Server

RIG = """
model = "builtin:{model}"
workers = []
unset = "-ts"
args = "-c 1600 {args}"
measure_rounding = true
variants.candidate.bin = "{bin}"
"""


@pytest.fixture
def secretly(bench, sandbox, llama_bin):
    def make(flags, model="tiny", args=""):
        wrapper = wrapper_bin(sandbox / "bin", llama_bin, server=f'exec "$REAL" "$@" {flags}')
        return bench(RIG.format(model=model, args=args, bin=wrapper))

    return make


def keys_found(b, result):
    return [finding.key for part in (result, *result.parts) for finding in b.judge.rule(part, {})]


@pytest.mark.parametrize("model", ["tiny-hybrid", "tiny-moe", "tiny-swa", "tiny"])
@pytest.mark.sampled(2)
def test_another_order_of_arithmetic_passes(secretly, model):
    b = secretly("-fa off", model)
    result = parity(b.rig, lengths=[1, 512], deep=True)
    predictions = result.parts[-1]
    assert keys_found(b, result) == []
    assert all(
        predictions[f"{name}[{case}]"] > 0 for name in ("logprob_difference", "rounding") for case in (SHALLOW, DEEP)
    )
    assert len(predictions.tables["rounding"]) == 6


def test_where_the_baseline_computes_alike_in_any_order_a_nudged_boot_measures_its_rounding(secretly):
    b = secretly("--rope-freq-base 9999.5", args="-ctk q8_0 -ctv q8_0 --rope-freq-base 10000")
    result = parity(b.rig)
    assert keys_found(b, result) == []
    assert result.parts[-1][f"rounding[{SHALLOW}]"] > 0.01
    assert b.session.boots[-1].launch.server.flags.value("--rope-freq-base") == "10001.00"


def test_with_no_time_for_that_boot_the_candidate_is_not_blamed(secretly, monkeypatch):
    b = secretly("--rope-freq-base 9999.5", args="-ctk q8_0 -ctv q8_0 --rope-freq-base 10000")
    monkeypatch.setattr(type(b.session), "time_left", 0)
    findings = parity(b.rig).parts[-1].findings
    assert {finding.cause for finding in findings} == {None}
    assert any(finding.key.startswith("unconfirmed-beyond-rounding") for finding in findings)


def test_the_other_slots_write_beside_the_concurrent_case_and_leave_nothing_for_the_later_ones(secretly, monkeypatch):
    server = secretly("", args="-np 3 -kvu").serve()
    written, held, call = [], [], Server.call

    def noted(server, path, body=None, **options):
        events = call(server, path, body, **options)
        if "logit_bias" in (body or {}):
            written.append(events[-1]["timings"]["predicted_n"])
        return events

    def note_what_is_held(server, predictions, lengths):
        held.extend(server.save_state(slot).tokens for slot in range(3))

    monkeypatch.setattr(Server, "call", noted)
    monkeypatch.setattr("pytest_rig.checks.parity.predictions._add_lengths", note_what_is_held)
    passage = collect_predictions(server, random.Random(1), Workload.full([])).passages[CONCURRENT]
    assert written == [len(passage.steps)] * 2
    assert held == [0] * 3


def test_a_model_that_writes_no_text_is_skipped(secretly):
    b = secretly("")
    b.serve().deployment.generates = False
    with pytest.raises(NotApplicable, match="only embeds"):
        collect_predictions(b.serve(), random.Random(1), Workload.full([]))


def test_a_small_error_in_the_positions_is_damage(secretly):
    b = secretly("--rope-freq-scale 0.99")
    result = parity(b.rig)
    assert "beyond-rounding[shallow]" in keys_found(b, result)

    script = result.parts[-1].findings[0].reproduction
    (request,), (expected,) = script.requests, script.expectations
    for variant, is_near in (("baseline", True), ("candidate", False)):
        steps = b.serve(variant).call(request.path, json.loads(request.body))["completion_probabilities"]
        steps = [steps[int(place)] for place in re.findall(r"\d+", expected.field)] or steps
        gaps = [abs(step["logprob"] - value) for step, value in zip(steps, expected.value, strict=True)]
        assert (sum(gaps) / len(gaps) <= expected.limit) is is_near


@pytest.mark.parametrize(("flags", "is_refused"), [("-ub 32", False), ("--rope-freq-scale 0.95", True)])
def test_the_least_work_still_tells_rounding_from_damage_and_only_a_refusal_costs_a_boot(secretly, flags, is_refused):
    b = secretly(flags, args="-c 3072")
    b.test.allowance = Allowance(seconds=0.01, prefill_rate=600, decode_rate=25)
    result = parity(b.rig)
    assert ("beyond-rounding[deep]" in keys_found(b, result), bool(keys_found(b, result))) == (is_refused, is_refused)
    assert len(b.session.boots) == 3 + is_refused
    assert [row["depth"] for row in result.parts[-1].tables["rounding"] if row["case"] == DEEP] == [1025]


def test_with_time_to_spare_the_deep_prompt_fills_the_slot_and_a_smaller_slot_sets_it_for_both(bench):
    rig = RIG.format(model="tiny", args="-c 3072", bin="builtin") + 'variants.candidate.args = "-c 2560"'
    b = bench(rig)
    b.test.allowance = Allowance(seconds=1000, prefill_rate=600, decode_rate=25)
    result = parity(b.rig)
    assert keys_found(b, result) == []
    assert [row["depth"] for row in result.parts[-1].tables["rounding"] if row["case"] == DEEP] == [1280 - 194]
    assert len(b.session.boots) == 3


def test_under_speculation_every_token_still_gets_its_probability(secretly, monkeypatch):
    server = secretly("", "tiny-recall", "--spec-type ngram-simple").serve()
    tokens = server.tokenize("The baker carried the old baskets to the harbour. " * 4)
    fallbacks = []
    one_at_a_time = forcing._one_at_a_time
    monkeypatch.setattr(forcing, "_one_at_a_time", lambda *args: fallbacks.append(1) or one_at_a_time(*args))
    steps = forcing.force(server, tokens, tokens)
    assert (len(steps), all(step.likeliest for step in steps), fallbacks) == (len(tokens), True, [1])


def test_one_request_a_token_gives_what_the_grammar_gives(secretly):
    server = secretly("").serve()
    prompt, tokens = server.tokenize("Once upon a time"), server.tokenize(" there was a boat.")
    at_once = forcing.force(server, prompt, tokens, cache_prompt=False)
    assert forcing._one_at_a_time(server, prompt, tokens, {"cache_prompt": False}) == at_once


@pytest.mark.parametrize(
    ("model", "args"), [("tiny", "-ctk q8_0 -ctv q8_0"), ("tiny-hybrid", ""), ("tiny-swa", "-fa off")]
)
def test_one_token_that_is_replaced_at_depth_is_found_in_the_saved_slot(secretly, monkeypatch, model, args):
    b = secretly("-ub 32", model, args)
    assert keys_found(b, state_parity(b.rig)) == []

    complete = Server.complete

    def replacing(server, prompt, *rest, **options):
        if server.launch.variant == "candidate":
            prompt = [*prompt[:600], random.Random(1).choice(sorted(set(prompt) - {prompt[600]})), *prompt[601:]]
        return complete(server, prompt, *rest, **options)

    monkeypatch.setattr(Server, "complete", replacing)
    (finding,) = cached_tokens.cached_tokens(b.rig, b.rig.plan("baseline"), b.rig.plan()).findings
    assert finding.key == "other-tokens-cached"
    assert "position 600" in finding.message

    monkeypatch.setattr(cached_tokens.state_file, "listed_tokens", lambda *_: None)  # as if only its key were wrong
    (by_its_key,) = cached_tokens.cached_tokens(b.rig, b.rig.plan("baseline"), b.rig.plan()).findings
    assert by_its_key == finding


def test_a_replaced_token_is_found_where_no_keys_can_be_read(secretly, monkeypatch):
    b = secretly("")
    complete = Server.complete

    def replacing(server, prompt, *rest, **options):
        if server.launch.variant == "candidate":
            prompt = [*prompt[:600], prompt[600] + 1, *prompt[601:]]
        return complete(server, prompt, *rest, **options)

    monkeypatch.setattr(Server, "complete", replacing)
    monkeypatch.setattr(cached_tokens.state_file, "first_keys", lambda *_: None)
    assert keys_found(b, state_parity(b.rig)) == ["other-tokens-cached"]
