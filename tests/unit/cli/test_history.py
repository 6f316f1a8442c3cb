"""The `history` and `compare` commands."""

import json

import pytest
from sample_history import TEST, cli, noisy, write


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "rig-runs").mkdir()
    return tmp_path / "rig-runs"


def test_a_broken_record_is_named_and_spoils_no_other(runs, capsys):
    write(runs, 1, 100)
    (write(runs, 2, 100) / "run.json").write_text("{")
    code, said = cli(capsys, "history", runs)
    assert (code, "left out: " in said, "run-97" in said, "prefill_rate" in said) == (0, True, True, True)


@pytest.mark.parametrize(
    ("levels", "flag"),
    [
        ([645] * 8 + [432] * 4, "to run-91 (build b8)"),
        ([100 - 0.6 * n for n in range(20)], "! prefill_rate: drift of -1"),
        ([100] * 20, "0 of 1 metrics flagged\n"),
        ([645] * 3 + [432] * 3, "too few to flag"),
    ],
)
def test_steps_and_drift_are_flagged_and_noise_is_not(runs, capsys, levels, flag):
    noisy(runs, levels)
    assert flag in cli(capsys, "history", runs)[1]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--metric=prefil_rate"], "did you mean 'prefill_rate'"),
        (["--rig=x' OR '1'='1"], "no run has"),
        (["--last=0"], "1 or more"),
        (["--plot=trend.doc"], ".png"),
        (["--test=absent"], "absent"),
    ],
)
def test_bad_options_are_named(runs, capsys, words, complaint):
    write(runs, 1, 100)
    code, said = cli(capsys, "history", runs, *words)
    assert (code, complaint in said) == (2, True)


def test_no_runs_is_an_error(runs, capsys):
    assert (cli(capsys, "history", runs)[0], cli(capsys, "history", runs / "absent")[0]) == (2, 2)


def test_compare_shows_changes_and_passes_no_verdict_on_speed(runs, capsys):
    old, new = write(runs, 1, 645), write(runs, 2, 432, verdict="fail", cause="slower")
    code, said = cli(capsys, "compare", old, new / "run.json")
    assert (code, "-33.0%" in said, "fail (slower)" in said, "no interval" in said) == (0, True, True, True)
    assert cli(capsys, "compare", old, runs / "absent")[0] == 2


def test_compare_says_why_it_leaves_out_what_is_unlike(runs, capsys):
    old, new = write(runs, 1, 645), write(runs, 2, 432, model="other")
    found = json.loads(cli(capsys, "compare", old, new, "--json")[1])
    assert (found["metrics"], found["unlike"]) == ([], {TEST: ["model"]})
    assert "has another model" in cli(capsys, "compare", old, new)[1]


def test_compare_tells_apart_two_faults_with_one_cause(runs, capsys):
    def failed(number, key):
        findings = [{"verdict": "fail", "cause": "api-broken", "key": key}]
        return write(runs, number, 100, verdict="fail", cause="api-broken", findings=findings)

    def changes(old, new):
        return [row["new"] for row in json.loads(cli(capsys, "compare", old, new, "--json")[1])["changed"]]

    no_end, wrong_status, from_before_keys = failed(1, "no-end"), failed(2, "wrong-status"), failed(3, "")
    assert changes(no_end, wrong_status) == ["fail (api-broken: wrong-status)"]
    assert changes(from_before_keys, no_end) == []
