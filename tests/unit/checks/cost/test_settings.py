"""What gate_cost reads: the rig's `cost` table, and the log's line on graph splits."""

from pathlib import Path

import pytest
from support import toml

from pytest_rig import InputError
from pytest_rig.config.load import parse_config
from pytest_rig.llama.reading import Reading


@pytest.mark.parametrize(
    ("line", "splits"),
    [
        ("llama_context: graph splits = 3", (3, 3)),
        ("llama_context: graph splits = 90 (with bs=512), 2 (with bs=1)", (90, 2)),
        ("sched_reserve: graph: nodes = 141, splits = 3, input objects = 4", (3, 3)),
        ("sched_reserve: graph (pp bs=512, tg bs=1): nodes = 9 / 8, splits = 7 / 3, input objects = 4 / 4", (7, 3)),
    ],
)
def test_splits_are_read_from_each_builds_line(line, splits):
    (reading := Reading()).feed(line)
    assert tuple(reading.graph_splits.values()) == splits


def settings(text):
    return parse_config(toml(f"cost = {{ {text} }}"), Path("rigs.toml")).rig("t").cost


@pytest.mark.parametrize("text", ["1 Gbit/s", "1000 Mbps", "1Gb/s", "125 MB/s", "0,125 GB/s"])
def test_a_bandwidth_is_read_as_people_write_it(text):
    assert settings(f'link = {{ latency = "1 ms", bandwidth = "{text}" }}').link.bandwidth == 125e6


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("accept.kv_mb = 1", "did you mean 'kv_mib'"),
        ('link = { latency = "1 ms", bandwidth = 1000 }', "not a bandwidth"),
    ],
)
def test_a_table_that_makes_no_sense_is_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        settings(text)
