"""The database of past runs."""

import shutil

import pytest
from sample_history import write

from pytest_rig.record.history import DATABASE, open_history


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "rig-runs").mkdir()
    return tmp_path / "rig-runs"


def rates(runs, **options):
    with open_history(runs, **options) as history:
        return sorted(each.values for each in history.series() if each.key.metric == "prefill_rate")


@pytest.mark.parametrize(
    "unlike", [{"rig": "other"}, {"cell": "c"}, {"model": "requantised"}, {"shape": "other"}, {"title": "Prefill of 9"}]
)
def test_only_like_is_compared_with_like(runs, unlike):
    write(runs, 1, 100), write(runs, 2, 500, **unlike), write(runs, 3, 101)
    assert rates(runs) == [[100, 101], [500]]


def test_a_failure_counts_but_an_error_or_a_carried_pass_does_not(runs):
    write(runs, 1, 100), write(runs, 2, 60, verdict="fail"), write(runs, 3, 1, verdict="error")
    write(runs, 4, 100, carried_from="run-98"), write(runs, 5, None)
    assert rates(runs) == [[100, 60]]


def test_it_follows_runs_that_go_on_or_move_and_outlives_pruned_ones(runs):
    first, second = write(runs, 1, 100), write(runs, 2, 200)
    assert rates(runs) == [[100, 200]]
    write(runs, 2, 201.5)
    (first / "earlier").mkdir()
    (first / "run.json").rename(first / "earlier" / "run.json")
    assert rates(runs) == [[100, 201.5]]
    shutil.rmtree(second)
    assert rates(runs) == [[100, 201.5]]
    assert rates(runs, rebuild=True) == [[100]]
    assert (runs / f"{DATABASE}.old").exists()


@pytest.mark.parametrize("harm", ["remove", "garble", "unusable"])
def test_it_is_rebuilt_from_the_folders_at_need(runs, harm):
    write(runs, 1, 100), rates(runs)
    path = runs / DATABASE
    if harm == "garble":
        path.write_text("no database" * 100)
    else:
        path.unlink()
    if harm == "unusable":
        path.mkdir()
    write(runs, 2, 101)
    assert rates(runs) == [[100, 101]]
