"""Rounding against damage on real servers. A wrapper gives the candidate flags that the launch does not show."""

import random

import pytest
from support import wrapper_bin

from pytest_rig import NotApplicable, parity, state_parity
from pytest_rig.checks.parity import cached_tokens, forcing
from pytest_rig.checks.parity.predictions import DEEP, SHALLOW, collect_predictions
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


def test_a_model_that_writes_no_text_is_skipped(secretly):
    b = secretly("")
    b.serve().deployment.generates = False
    with pytest.raises(NotApplicable, match="only embeds"):
        collect_predictions(b.serve(), random.Random(1), room=512, deep=False, is_reference=False)


def test_a_small_error_in_the_positions_is_damage(secretly):
    b = secretly("--rope-freq-scale 0.99")
    assert "beyond-rounding[shallow]" in keys_found(b, parity(b.rig))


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
