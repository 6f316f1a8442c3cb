"""The screen of a release, from records written by hand."""

import random
import re

import pytest
from rich.cells import cell_len
from sample_runs import BOOT, HOSTILE, table

from pytest_rig.decision.release import decide
from pytest_rig.record.model import RigRecord, RunRecord, Step, TestRecord
from pytest_rig.report import release, terminal
from pytest_rig.report.caveats import scope
from pytest_rig.report.layout import Section, fit
from pytest_rig.report.screen import screen

BOOTS = [BOOT | {"variant": "baseline", "build": "b7700-0c1e57098"}, BOOT | {"build": "b9222-f5e6915c2"}]
METRICS = ("prefill", "ttft", "decode", "prefill at depth", "decode at depth", "decode x2")


def case(name, verdict="pass", **more):
    launches = [{"variant": "baseline"}, {"variant": "candidate"}]
    return TestRecord(id=f"t.py::{name}[rig=t]", rig="t", verdict=verdict, launches=launches, **more)


def failing(name, cause="api-broken", message="it is wrong", key="wrong", **more):
    finding = {"verdict": "fail", "cause": cause, "message": message, "key": key, "size": 1}
    return case(name, "fail", cause=cause, message=message, findings=[finding], **more)


def timed(folder):
    rows = []
    for metric in METRICS:
        row = {"metric": metric, "ratio": 1.01, "low": 0.94, "high": 1.08, "verdict": "equivalent"}
        rows.append(row | {"unit": "s" if metric == "ttft" else "t/s", "depth": 24576 if "depth" in metric else 0})
    costs = [{"counter": "peak_rss_mib[server]", "baseline": 100, "candidate": 110}]
    return case(
        "speed", steps=[Step(title="Speed", attachments=[table(folder, "ratios", rows), table(folder, "costs", costs)])]
    )


def run_of(*tests, **facts):
    record = RunRecord(rigs={"t": RigRecord(**{"launches": BOOTS, "verdict": "pass"} | facts)}, tests=list(tests))
    record.rigs["t"].release = decide(record, "t").verdict
    return record


def words(record, folder, **options):
    return " ".join(screen(record, "t", folder, **options).split())


@pytest.mark.parametrize(
    ("counter", "named"),
    [
        ("bytes_sent[my worker decode]", "bytes sent to my worker in decode"),
        ("graphs_built[prefill]", "graphs built in prefill"),
        ("compute_mib[RPC0[127.0.0.1:5]]", "compute buffer on RPC0[127.0.0.1:5]"),
        ("of_a_later_version[x]", "of_a_later_version[x]"),
    ],
)
def test_a_cost_that_fell_is_named_in_words(tmp_path, counter, named):
    costs = table(tmp_path, "costs", [{"counter": counter, "baseline": 100, "candidate": 50}])
    record = run_of(case("cost", steps=[Step(title="Costs", attachments=[costs])]))
    assert f"cheaper: {named} -50%" in words(record, tmp_path)


def test_a_deploy_gives_every_ratio_what_is_open_and_the_cost_of_the_run(tmp_path):
    covered = {"routes_covered": {"value": 19}, "fields_covered": {"value": 67}}
    production = {"was_up": True, "is_up": True}
    tests = [timed(tmp_path), timed(tmp_path), case("diff", metrics=covered, stand_in=True)]
    record = run_of(*tests, downtime=200, depth=24576, production=production)
    text = words(record, tmp_path)
    assert text.startswith("rig t: DEPLOY")
    assert text.count("1.01x (0.94 to 1.08)") == len(METRICS)
    for part in (
        "baseline b7700 (0c1e57098) to candidate b9222 (f5e6915c2)",
        "decode at 24,576 tokens 1.01x",
        "a loss of up to 8% in time to first token",  # a time that is 1.08 times as long
        "110 MiB of RAM (was 100 MiB)",
        "3 tests passed (1 on a small stand-in model)",
        "19 API routes and 67 request fields compared",
        "contexts of up to 24,576 tokens",
        "downtime 3 min 20 s",
    ):
        assert part in text
    assert ("downtime", "200 s") in scope(record, "t")


@pytest.mark.parametrize("width", [80, 100])
def test_the_fullest_screen_fits_and_keeps_the_speeds_and_the_callers_rows(tmp_path, width):
    long = "a very long account of what went wrong " * 20
    tests = [failing(f"test_{n}", message=f"{long}{HOSTILE} 漢字 {'x' * 300}", key=str(n)) for n in range(30)]
    tests += [
        timed(tmp_path),
        case("old", "known-failure", message=long),
        case("new", steps=[Step(title="", changes=[long])]),
    ]
    record = run_of(*tests, differences=[long] * 5, downtime=1, first_bad="b8000", last_good="b7990")
    steps = [("switched", "no"), ("next", "try the release before it:"), ("", "pytest-rig upgrade b7990 --rig=t")]
    text = screen(record, "t", tmp_path, width=width, steps=steps)
    lines = text.splitlines()
    assert len(lines) <= 23
    assert all(cell_len(line) <= width for line in lines if "summary.md" not in line)
    assert text.count("1.01x (0.94 to 1.08)") == len(METRICS)
    assert re.search(r"\(and \d+ more\)", text)
    assert lines[-1].strip() == "pytest-rig upgrade b7990 --rig=t"
    assert len(terminal.summary(record, tmp_path, width=width).splitlines()) <= 20


def test_no_word_is_ever_cut_and_no_line_too_long():
    rng = random.Random(0)
    vocabulary = ["a", "word", "unbelievable", "漢字漢字", "x" * 40]
    for _ in range(60):
        items = [" ".join(rng.choices(vocabulary, k=rng.randint(1, 30))) for _ in range(rng.randint(1, 6))]
        sections = [Section("s", items, rank, rng.choice([None, ";"])) for rank in (1, 3, 5)]
        height = rng.randint(1, 12)
        lines = fit(sections, 80, height)
        assert 0 < len(lines) <= height
        for _, text in lines:
            assert cell_len(text) <= 67
            assert set(re.sub(r"\(and \d+ more\)|\.\.\.|;", "", text).split()) <= set(vocabulary)


def test_what_a_model_says_cannot_steer_the_terminal(tmp_path):
    text = screen(run_of(failing("test_a", message=HOSTILE)), "t", tmp_path, width=100)
    assert "\x1b" not in text
    assert "[red]" in text


def test_a_fault_of_both_twins_is_one_line_in_plain_words(tmp_path):
    twins = [failing(name, "parity-broken", "token 3 differs") for name in ("test_a", "test_a-rehearsal")]
    twins[1].stand_in = True
    text = words(run_of(*twins), tmp_path)
    assert text.count("different output: token 3 differs") == 1
    assert "parity" not in text


def test_only_what_limits_this_launch_is_on_the_screen_and_the_rest_is_in_the_summary(tmp_path):
    reasons = {
        "the chat template leaves tools out": "launch",
        "the launch has no -ot rule": "launch",
        "the model's twin has decided": "rehearsal",
    }
    skipped = [
        case(f"s{n}", "skipped", message=why, skipped_by=by, gates=["g"]) for n, (why, by) in enumerate(reasons.items())
    ]
    record = run_of(case("a", gates=["g"]), *skipped)
    assert [why for why in reasons if why in words(record, tmp_path)] == ["the chat template leaves tools out"]
    assert sorted(release.sections(record, "t", tmp_path)["not tested"]) == list(reasons)[:2]


def test_with_no_baseline_it_says_what_works_and_how_fast(tmp_path):
    rates = {"decode_rate[64]": {"value": 25.04}, "prefill_rate": {"value": 600}}
    real = case("a", steps=[Step(title="Chat streaming", judged=True)], metrics=rates)
    rehearsed = case("b", stand_in=True, metrics={"decode_rate": {"value": 9000}})
    text = words(run_of(real, rehearsed, lacks_baseline=True), tmp_path)
    assert "works chat streaming" in text
    assert "speed prefill 600 tokens/s; decode 25 tokens/s" in text
    assert text.endswith("pytest-rig upgrade --rig=t")


@pytest.mark.parametrize(
    ("tests", "ending"),
    [
        ([case("a")], "pytest-rig upgrade run --rig=t --switch"),
        ([failing("a", "slower")], "if you can live with it: pytest-rig accept run"),
        ([failing("a", "slower"), case("b", "blocked")], "and test again: pytest-rig accept run"),
        ([failing("a", "server-died")], "next keep the baseline"),
        ([case("a", "inconclusive")], "or with --rig-deadline=10min"),
        ([case("a", "error")], "pytest-rig check --rig=t"),
        ([case("a", basis="x"), case("b", "interrupted")], "add --rig-resume=run"),
    ],
)
def test_each_verdict_has_its_next_step(tmp_path, monkeypatch, tests, ending):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/upgrade.json").touch()
    assert words(run_of(*tests), tmp_path / "run").endswith(ending)


def test_production_that_may_be_down_comes_last(tmp_path):
    record = run_of(case("a", "interrupted"), production={"was_up": True})
    assert "MAY BE DOWN" in words(record, tmp_path)
    assert words(record, tmp_path).endswith("pytest-rig recover --rig=t")
