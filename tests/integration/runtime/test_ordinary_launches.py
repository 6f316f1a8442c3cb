"""Healthy launches pass as their owners run them, and what a launch only seems to do does not."""

import re
import subprocess
import sys

import pytest
from faults import proxied_bin
from services import free_mib
from support import REPOSITORY, ending

from pytest_rig import (
    Cause,
    attention_modes,
    composition,
    multiturn,
    open_rig,
    parity,
    plant,
    prefill,
    provision,
    recall,
    state_round_trip,
    sweep,
    tensor_overrides,
)
from pytest_rig.checks.common import prose
from pytest_rig.config.protocol import KvPair
from pytest_rig.llama.client import Client

DEFAULT = 'model = "builtin:tiny-recall?ctx=4096"\nunset = "-ngl -ts -np -c"\n'


@pytest.mark.parametrize("args", ["", "-np 2 --kv-unified"])
def test_conversations_keep_their_cache_where_idle_slots_are_cleared(bench, args):
    b = bench(DEFAULT + f'args = "{args}"')
    server = b.serve()
    talk, probes = multiturn(server), recall(server)
    b.judge(talk, probes)
    assert max(talk["reprefilled"], probes["reprefilled"]) <= 1
    assert all(probe.hit and probe.cached >= 320 for probe in probes.probes)
    assert [flag.words for flag in server.flags if flag.name in ("--fit", "--cache-idle-slots")] == []


def test_the_default_launch_still_fails_when_its_host_cache_loses_a_conversation(bench):
    b = bench(DEFAULT)
    server = b.serve()
    histories = plant(server, conversations=1)
    for slot in range(server.slots):
        server.slot_action(slot, "erase")
    assert ending(b.judge, recall(server, histories)).cause is Cause.KV_LOST


def test_the_recalling_model_knows_only_what_it_was_told(bench):
    server = bench(DEFAULT).serve()
    marker = prose.Marker("the password for the attic door", "zorbiku")
    filler = " ".join(prose.sentence(server.test.random("filler")) for _ in range(60))
    told, untold = (f"{start} {filler} {marker.stems[0]}" for start in (marker.planting, ""))
    assert marker.value in server.complete(told, 8).text
    assert marker.value not in server.complete(untold, 8, cache_prompt=False).text


def test_a_launch_that_never_caches_by_default_is_asked_for_its_cache(bench):
    b = bench('args = "--no-cache-prompt"')
    b.judge(prefill(b.serve()))
    assert "--no-cache-prompt" in b.test.notes[0]


@pytest.mark.parametrize("args", ["", "--swa-full", "--ctx-checkpoints 0"])
def test_a_sliding_window_models_slot_is_restored(bench, args):
    b = bench(f'model = "builtin:tiny-swa"\nargs = "{args}"')
    run = state_round_trip(b.serve(), tokens=700)
    b.judge(run)
    assert run["restored_tokens"] == 700


@pytest.mark.parametrize(
    ("model", "moved", "passes"), [("tiny-swa", 0.05, True), ("tiny-swa", 0.5, False), ("tiny", 0.05, False)]
)
def test_only_a_restored_window_may_round_otherwise(bench, monkeypatch, model, moved, passes):
    """As it does on CUDA, where the order of the cells counts."""
    b = bench(f'model = "builtin:{model}"\nargs = "--swa-full"')
    server, stream, answers = b.serve(), Client.stream, []

    def rounded(client, body):
        answers.append(reply := stream(client, body))
        if len(answers) == 3:
            reply.logprobs[0][reply.tokens[0]] -= moved
        return reply

    monkeypatch.setattr(Client, "stream", rounded)
    run = state_round_trip(server, tokens=700)
    assert run["restore_drift"] == pytest.approx(moved, abs=0.01)
    if passes:
        b.judge(run)
    else:
        assert ending(b.judge, run).cause is Cause.KV_LOST


def test_a_sliding_window_models_damaged_restore_is_still_found(bench, sandbox):
    b = bench(
        f"model = 'builtin:tiny-swa'\nvariants.candidate.bin = '{proxied_bin(sandbox / 'bin', 'restores-damaged')}'"
    )
    assert ending(b.judge, state_round_trip(b.serve(), tokens=700)).cause is Cause.KV_LOST


def test_speculation_is_judged_by_tolerances_though_drafted_tokens_have_no_logprobs(bench):
    draft = provision.builtin_model("tiny")
    b = bench(
        f"""
        args = "--spec-type draft-simple -md {draft} --spec-draft-p-min 0"
        sizes = {{ prompts = 3, generated = 48 }}
        variants.candidate = {{ args = "-ctk q8_0", exact = false, tolerances.logprob = 2 }}
        variants.broken = {{ bin = "builtin", args = "--rope-freq-base 1000", exact = false }}
        """
    )
    run = parity(b.rig)
    b.judge(run)
    assert run.differences
    assert all(differs.gap is not None for differs in run.differences.values())
    assert any(reply.timings.get("draft_n_accepted") for replies in run.parts[0].answers.values() for reply in replies)
    assert ending(b.judge, parity(b.rig, candidate="broken")).cause is Cause.PARITY_BROKEN


def test_a_split_by_tensor_over_named_devices_uses_its_workers(bench):
    b = bench('args = "-sm tensor -dev RPC0,RPC1"')
    b.judge(composition(b.serve()))
    finding = ending(b.judge, composition(b.serve(args="-dev RPC0 -ts 1")))
    assert (finding.cause, finding.process) == (Cause.WORKER_UNUSED, "w2")


def test_fit_may_shrink_what_the_launch_leaves_to_it_but_not_for_the_candidate_alone(bench):
    b = bench('workers = []\nunset = "-c -ngl -ts"\nvariants.candidate.args = "-fitt 9999999"')
    assert "--fit shrank the launch" in b.serve().deployment.notes[0]
    assert ending(b.judge, parity(b.rig)).cause is Cause.CONFIG_DRIFT


def test_a_sweep_goes_on_past_a_value_that_does_not_fit(bench):
    b = bench(
        f'predict = true\nfloor = "{free_mib() - 3072} MiB"\n'
        f'cells.f.sweep = {{ flag = "-c", values = [1024, 4000000, 2048] }}',
        cell="f",
    )
    run = sweep(b.rig)
    b.judge(run)
    assert [row.get("outcome") for row in run.tables["sweep"]] == [None, "does not fit", None]
    assert all(row["prefill_rate"] for row in run.tables["sweep"][::2])


@pytest.mark.parametrize(
    ("model", "args", "moves"),
    [
        ("tiny", r"-ncffn 1 -ot no_such_tensor=CPU", False),
        ("tiny", r"-ncffn 2 -ot blk.0.ffn_up=CPU", False),
        ("tiny", r"-ncffn 1 -ot blk.1.ffn_up=CPU", True),
        ("tiny-moe", r"--n-cpu-moe 2 -ot no_such_tensor=CPU", False),
        ("tiny-moe", r"-ot exps=CPU -cmoe", False),
        ("tiny-moe", r"-ot exps=CPU --n-cpu-moe 1", True),
    ],
)
def test_an_override_gets_no_credit_for_what_another_flag_moves(bench, model, args, moves):
    b = bench(f'model = "builtin:{model}"\nargs = "-lv 5 {args}"')
    run = tensor_overrides(b.serve())
    assert [finding.cause for finding in run.findings] == [Cause.FEATURE_INACTIVE] * (not moves)


def test_the_main_models_cache_does_not_pass_for_a_drafts(bench):
    b = bench()
    finding = ending(b.judge, attention_modes(b.rig, KvPair(k="f16", v="f16", draft=True, expect="unknown")))
    assert (finding.cause, "is there a draft model?" in finding.message) == (Cause.NOT_MEASURED, True)


def test_some_rows_of_the_launch_matrix_raise_no_false_alarm(llama_bin):
    argv = [sys.executable, REPOSITORY / "benchmarks/launch_matrix.py", "--only", "7", "26", "--sequences=2"]
    argv += ["-m", "smoke or gate_g"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert re.search(r"^2 launches; .*\n0 false alarms$", done.stdout, re.M), done.stdout + done.stderr
    assert done.returncode == 0


def test_the_default_sizes_are_cut_to_small_slots_and_the_rigs_own_are_not(sandbox):
    rig = '[rigs.small]\nmodel = "builtin:tiny"\nargs = "-np 2 -c 2048 -t 1"\nvariants.candidate.bin = "builtin"\n'
    (sandbox / "rigs.toml").write_text(rig)
    with open_rig("small", sandbox / "rigs.toml") as small:
        server = small.serve(small.plan())
        assert 2 <= len(multiturn(server).turns) // 2 < 10
        assert ending(multiturn, server, turns=10).cause == "context-overflow"
        result = parity(small, "candidate", lengths=small.sizes.lengths, deep=True)
        assert [case for case in result.parts[0].prompts if "(960 tokens)" in case or "2048" in case] == [
            "prompt 8 (960 tokens), cold"
        ]
