"""gate_cost on real boots. benchmarks/cost_faults.py plants the like in llama.cpp's source."""

import pytest
from faults import ON_A_CARD

from pytest_rig import Cause, Verdict, cost
from pytest_rig.hosts.processes import Process

NO_REUSE = 'variants.candidate.env.LLAMA_GRAPH_REUSE_DISABLE = "1"\n'


def risen(result):
    assert {finding.cause for finding in result.findings} <= {Cause.COSTLIER}
    return {finding.key: finding for finding in result.findings}


@pytest.mark.parametrize(
    "changes", ["", 'model = "builtin:tiny-hybrid"\nunset = "-np"\nargs = "--spec-type draft-simple -md builtin:tiny"']
)
def test_equal_builds_move_the_very_same_bytes(bench, changes):
    b = bench(changes)
    result = cost(b.rig)
    assert (result.findings, result.notes, len(b.session.boots)) == ([], [], 2)
    moved = [row for row in result.tables["costs"] if row["counter"].startswith("bytes")]
    assert [row["baseline"] == row["candidate"] > 0 for row in moved] == [True] * 8
    assert result["predicted_loss[decode]"] == pytest.approx(0)
    if not changes:
        assert result["round_trips[w1 decode]"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("changes", "counters"),
    [
        (NO_REUSE, ["graphs_built[decode]", "bytes_sent[w1 decode]", "bytes_sent[w2 decode]"]),
        ("variants.candidate.args = '-ot 0.ffn_up=CPU'",
         ["graph_splits[decode]", "round_trips[w1 decode]", "model_mib[host]"]),
        ("args = '-c 32768'\nvariants.candidate.args = '-ctk f32 -ctv f32'", ["kv_mib[w1]", "peak_rss_mib[w1]"]),
        ("variants.candidate.args = '-ub 1024'", ["compute_mib[w2]"]),
    ],
)  # fmt: skip
def test_a_rise_names_its_counter_and_its_worker(bench, changes, counters):
    found = risen(cost(bench(changes).rig))
    for counter in counters:
        assert found[counter].process == next((name for name in ("w1", "w2") if name in counter), "server")


def test_a_rise_can_be_accepted_up_to_a_limit_and_its_cost_is_told_for_a_given_link(bench):
    accept = 'accept = { graphs_built = "100%", bytes_sent = 99, "bytes_sent[w2 decode]" = "10%" }'
    result = cost(bench(f'{NO_REUSE}cost = {{ {accept}, link = {{ latency = "1 ms", bandwidth = "10 Mbit/s" }} }}').rig)
    assert list(risen(result)) == ["bytes_sent[w2 decode]"]
    assert "on the given link (1 ms, 0.01 Gbit/s), decode would lose" in result.findings[0].lines[0]
    assert result["predicted_loss[decode]"] > 0
    assert "accepted: bytes sent to w1 in decode" in str(result.notes)
    assert result.notes[-1].endswith("`cost.accept`: bytes_sent[w2 decode]")


def test_traffic_is_counted_at_either_end_and_is_no_pass_at_neither(bench, monkeypatch):
    rig, name = bench().rig, "bytes_sent[w1 decode]"
    at_the_server = cost(rig)[name]
    monkeypatch.setattr(Process, "connections", lambda *_: [])
    at_the_workers = cost(rig)
    assert (at_the_workers.findings, at_the_workers[name]) == ([], pytest.approx(at_the_server, rel=0.01))
    monkeypatch.setattr(Process, "clients", lambda _: [])
    assert [finding.verdict for finding in cost(rig).findings] == [Verdict.INCONCLUSIVE] * 2


def test_other_drafts_are_not_compared(bench):
    result = cost(
        bench('variants.candidate.args = "--spec-type draft-simple -md builtin:tiny"\ncost.tolerance = 9').rig
    )
    assert "the sides drafted 0 and" in result.findings[0].message


def test_memory_on_a_card_is_counted(bench, cards):
    b = bench(ON_A_CARD)
    b.session.hooks.before_boot = lambda launch: cards.set(free_mib=15000)
    b.session.hooks.booted = lambda server: cards.set(free_mib=14000 if server.launch.variant == "baseline" else 13000)
    assert [finding.message for finding in cost(b.rig).findings] == [
        "peak memory on gpu0 rose from 1000 to 2000 MiB (+100%)"
    ]


def test_a_card_that_is_disturbed_during_one_boot_is_no_rise(bench, cards):
    b = bench(ON_A_CARD)
    b.session.hooks.before_boot = lambda launch: cards.set(free_mib=15000)
    b.session.hooks.booted = lambda server: cards.set(free_mib=13000 if len(b.session.boots) == 2 else 14000)
    result = cost(b.rig)
    assert result.findings == []
    assert "peak_gpu_mib[gpu0] rose in only one of two pairs of boots" in result.notes[-1]
    assert b.test.results == [result]
