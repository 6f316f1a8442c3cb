"""In a release, a cost blocks only where it matters."""

import dataclasses

import pytest

from pytest_rig.checks.cost.counts import Counter, Counts, Link
from pytest_rig.checks.cost.rises import compare_counts
from pytest_rig.config.checks import Cost
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.differences import Differences

BUFFER = Counter("compute_mib", "host")
SENT = Counter("bytes_sent", "w1", "prefill")


def counts(buffer=10.0, sent=1e6, room=100_000.0, bandwidth=1e9):
    values = {BUFFER: buffer, SENT: sent}
    links = {"w1": Link(1e-5, bandwidth)}
    seconds = {"prefill": 1.0, "decode": 1.0}
    return Counts({"prefill": 100, "decode": 10}, ("w1",), values, seconds, links=links, room_mib={"host": room})


@pytest.mark.parametrize(
    ("rig", "rise", "blocks"),
    [
        ({}, {"buffer": 12.3}, False),
        ({"room": 500}, {"buffer": 200}, True),
        ({}, {"sent": 1.42e6}, False),
        ({"bandwidth": 2e6}, {"sent": 1.42e6}, True),
        ({}, {"sent": 3e6}, True),
    ],
    ids=["much room", "little room", "a fast link", "a slow link", "multiplied"],
)
def test_a_rise_blocks_or_is_listed(rig, rise, blocks):
    old, new = counts(**rig), counts(**rig, **rise)
    result = compare_counts(old, new, Cost(significant_only=True))
    assert (len(result.findings), len(result.changes)) == ((1, 0) if blocks else (0, 1))
    assert len(compare_counts(old, new, Cost()).findings) == 1, "asked for by name, the gate keeps its tolerance"


def test_only_what_the_changed_launch_asks_for_is_excused():
    larger_context = Differences({Flags().name_of("-c"): ""})
    new = counts(200, sent=1e7, room=300)
    result = compare_counts(counts(room=500), new, Cost(significant_only=True), asked=larger_context)
    assert result.changes == ["compute buffer on host rose from 10 to 200 MiB (+1900%)"]
    assert [finding.key for finding in result.findings] == [str(SENT)]


@pytest.mark.parametrize(("workers", "keys"), [((), []), (("w1",), ["drafts-differ"])])
def test_other_drafts_leave_a_release_undecided_only_where_there_is_traffic(workers, keys):
    new = dataclasses.replace(counts(), drafted=3, workers=workers)
    assert [finding.key for finding in compare_counts(counts(), new, Cost(significant_only=True)).findings] == keys
