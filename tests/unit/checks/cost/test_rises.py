"""The comparison of two boots' counts, fed with plain data."""

import copy

import pytest

from pytest_rig import Cause
from pytest_rig.checks.cost.counting import sizes_within
from pytest_rig.checks.cost.counts import Counter, Counts, Link
from pytest_rig.checks.cost.rises import compare_counts, disturbable_rises, doubt_unconfirmed, drop_unconfirmed
from pytest_rig.config.checks import Cost
from pytest_rig.config.layers import Sizes
from pytest_rig.runtime.allowance import Allowance

SENT = Counter("bytes_sent", "w1", "decode")
TRIPS = Counter("round_trips", "w1", "decode")
KV = Counter("kv_mib", "w1")
RSS = Counter("peak_rss_mib", "server")


def counts(changes=(), **fields):
    values = {KV: 100, RSS: 500, Counter("model_mib", "w1"): 50, Counter("compute_mib", "w1"): 5}
    values |= {Counter("graph_splits", phase="decode"): 2, Counter("graphs_built", phase="decode"): 0}
    for phase in ("prefill", "decode"):
        values[Counter("round_trips", "w1", phase)] = 10
        values[Counter("bytes_sent", "w1", phase)] = 10_000
        values[Counter("bytes_received", "w1", phase)] = 10_000
    usual = {"workers": ("w1",), "seconds": {"prefill": 1.0, "decode": 1.0}, "links": {"w1": Link(0.001, 1e6)}}
    return Counts({"prefill": 100, "decode": 10}, values=values | dict(changes), **usual | fields)


def compared(new, old=None, **settings):
    return compare_counts(old or counts(), new, Cost(**settings))


def keys(result):
    return [finding.key for finding in result.findings]


def test_equal_counts_pass_without_a_note():
    result = compared(counts())
    assert (result.findings, result.notes) == ([], [])
    assert result["bytes_sent[w1 decode]"] == 1000


def test_each_rise_has_its_counter_as_key_and_its_amount_as_size():
    result = compared(counts({KV: 130, RSS: 600, SENT: 30_000}))
    assert {finding.key: (finding.cause, finding.process, finding.size) for finding in result.findings} == {
        "kv_mib[w1]": (Cause.COSTLIER, "w1", 30),
        "peak_rss_mib[server]": (Cause.COSTLIER, "server", 100),
        "bytes_sent[w1 decode]": (Cause.COSTLIER, "w1", 2000),
    }


@pytest.mark.parametrize("changes", [{KV: 105}, {KV: 10}, {SENT: 11_000}, {TRIPS: 40}])
def test_a_fall_a_small_rise_and_more_segments_for_the_same_bytes_pass(changes):
    assert compared(counts(changes)).findings == []


def test_more_round_trips_count_when_the_bytes_differ_and_predict_a_loss():
    result = compared(counts({TRIPS: 1010, SENT: 10_001}))
    assert keys(result) == ["round_trips[w1 decode]"]
    assert result["predicted_loss[decode]"] == pytest.approx(0.5, abs=0.001)


def test_the_counts_are_left_as_they_were():
    new = counts({TRIPS: 40})
    before = copy.deepcopy(new)
    compared(new)
    assert new == before


def test_a_counters_own_entry_in_accept_overrides_its_kinds():
    assert keys(compared(counts({KV: 150}), accept={"kv_mib": 1})) == []
    assert keys(compared(counts({KV: 150}), accept={"kv_mib": 1, "kv_mib[w1]": 0.2})) == ["kv_mib[w1]"]


def test_a_buffer_on_a_new_device_rises_from_zero():
    new = counts({Counter("model_mib", "host"): 3})
    assert [(finding.key, finding.size) for finding in compared(new).findings] == [("model_mib[host]", 3)]
    assert keys(compared(new, accept={"model_mib": 0.1})) == []


def test_a_rise_does_not_hide_what_could_not_be_compared():
    new = counts({KV: 200, SENT: 90_000, Counter("bytes_sent", "w1", "prefill"): 0}, drafted=5)
    assert keys(compared(new)) == ["kv_mib[w1]", "traffic-not-counted[w1]", "drafts-differ"]


def test_only_a_rise_that_a_disturbance_explains_needs_to_be_seen_twice():
    first = compared(counts({KV: 200, RSS: 600}))
    assert disturbable_rises(first) == {"peak_rss_mib[server]"}

    again = compared(counts({KV: 200, RSS: 600}))
    drop_unconfirmed(again, disturbable_rises(first))
    assert keys(again) == ["kv_mib[w1]", "peak_rss_mib[server]"]

    elsewhere = compared(counts({KV: 200, TRIPS: 40, SENT: 10_001}))
    drop_unconfirmed(elsewhere, disturbable_rises(first))
    assert keys(elsewhere) == ["kv_mib[w1]"]


def test_a_disturbable_rise_with_no_time_to_confirm_it_is_neither_a_pass_nor_a_fault():
    result = compared(counts({KV: 200, RSS: 600}))
    doubt_unconfirmed(result)
    found = [(finding.cause, finding.key) for finding in result.findings]
    assert found == [(Cause.COSTLIER, "kv_mib[w1]"), (None, "unconfirmed-peak_rss_mib[server]")]


def test_a_counter_that_only_the_baseline_logs_is_no_pass():
    lacking = counts({KV: 0})
    del lacking.values[Counter("graphs_built", phase="decode")]
    assert keys(compared(lacking)) == ["not-logged[graphs_built[decode]]", "not-logged[kv_mib]"]
    assert keys(compared(lacking, accept={"graphs_built": 0, "kv_mib": 0})) == []
    assert keys(compared(lacking, old=lacking)) == []

    in_a_release = compared(lacking, significant_only=True)  # where no number of graphs would block
    assert (keys(in_a_release), "graphs_built" in in_a_release.changes[0]) == (["not-logged[kv_mib]"], True)


@pytest.mark.parametrize(
    ("allowance", "expected"),
    [(Allowance(), (512, 32, 3)), (Allowance(5, 600, 25), (512, 16, 2)), (Allowance(5, 50, 5), (160, 16, 2))],
)
def test_the_requests_are_cut_to_the_allowance_and_the_prompt_last(allowance, expected):
    assert sizes_within(Sizes(), allowance) == expected
