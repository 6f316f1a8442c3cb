"""The tables of rigs.toml that the checks read."""

from pathlib import Path

import pytest
from support import toml

from pytest_rig import InputError
from pytest_rig.config.load import parse_config


def rig(changes):
    return parse_config(toml(changes), Path("rigs.toml")).rig("t")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ("perf.margin = 5", "perf.margin"),
        ("perf.pairs = 1", "perf.pairs"),
        ("perf.depths = [-1]", "perf.depths"),
        ("perf.metrics = []", "perf.metrics"),
        ("perf.budgt = '1 min'", "did you mean 'budget'"),
        ("perf = { source = 'llama-bench', concurrency = [2] }", "llama-bench measures neither"),
        ("cells.a = {}\nperf = { source = 'llama-bench', cells.a.concurrency = [2] }", "llama-bench measures neither"),
        ("cells.quick = {}\nperf.cells = ['quik']", "did you mean 'quick'"),
        ("perf.candidates = ['candidat']", "did you mean 'candidate'"),
        ("quality.cell = 'a'", "none of this rig's cells"),
        ("modes.a.cell = 'a'", "none of this rig's cells"),
        ("modes.a.same_perplexity_as = 'b'", "none of this rig's modes"),
        ("modes.a = { refused = 'no', boots.split = 'row' }", "remove `boots`"),
        ("modes.a = { refused = 'no', cause = 'worker-died' }", "is no refusal"),
        ("modes.a.cause = 'unsupported'", "add `refused`"),
        ("modes.a.refused = '.*'", "matches every line"),
    ],
)
def test_a_table_that_could_not_mean_what_it_says_is_refused(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        rig(changes)


def test_a_cell_changes_only_what_it_names():
    perf = rig("cells.a = {}\nperf = { margin = '3%', pairs = 8, cells.a = { pairs = 4 } }").perf
    assert perf.changes("a") == {"margin": 0.03, "pairs": 4}
    assert perf.changes(None) == {"margin": 0.03, "pairs": 8}
