"""Reports of records written by hand, for every state that a run can be in."""

import json
import re

import pytest
from sample_runs import BOOT, HOSTILE, RATIO, Reports, attached, entry, make_run, rendered, reports_with, table

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import Attachment, BarRecord, RigRecord, RunRecord, Step
from pytest_rig.report import (
    digest,
    figures,
    markdown_text,
    page,
    problems,
    terminal,
)


@pytest.mark.parametrize("verdict", list(Verdict))
def test_nothing_but_a_pass_looks_like_one(tmp_path, verdict):
    reports = Reports(tmp_path, entry("test_a", verdict))
    signs = {
        "terminal": "\x1b[32m" in terminal.summary(reports.record, tmp_path, colour=True),
        "markdown": "✅" in reports.markdown,
        "junit": [child.tag for child in reports.junit.find("*/testcase")] == ["properties"],
        "allure": reports.allure[0]["status"] == "passed",
    }
    assert signs == dict.fromkeys(signs, verdict is Verdict.PASS)
    assert reports.lacking(verdict) == []


def test_every_report_says_what_qualifies_a_pass(tmp_path):
    reports = Reports(
        tmp_path,
        entry("test_a", notes=["not exact: judged by logprobs", "gpu0 has a floor of 0"]),
        entry("test_old", carried_from="runs/monday"),
        entry(
            "test_known", "known-failure", "gate_g", message="upstream bug\nleak: x", cause="leak", pre_existing=True
        ),
        entry("test_gpu", "skipped", "gate_t", message="the rig has no GPU"),
        unselected=[entry("test_b", "not-run"), entry("test_c", "not-run", "cell_d")],
        facts={"twins": [["baseline", "candidate"]], "notes": ["production was down before"]},
    )
    assert reports.record.verdict == "pass"
    for words in (
        *("A/A: baseline and candidate", "partial", "cell_d", "2 not selected", "the rig has no GPU"),
        *(
            "carried over from runs/monday",
            "upstream bug",
            "pre-existing",
            "not exact",
            "floor of 0",
            "was down before",
        ),
    ):
        assert reports.lacking(words) == [], words
    assert "🟡 pass (partial)" in reports.markdown
    assert "<b>skipped:</b> the rig has no GPU" in reports.allure[3]["descriptionHtml"]


def test_a_failure_comes_with_its_cause_its_lines_and_its_replay(tmp_path):
    failed = entry("test_b", "fail", cause="worker-died", message="worker-died [w2]: it is gone\n    its last line")
    command = ["pytest", "-m", "gate_r", "--rig-candidate", "my build", "--rig-out=x"]
    reports = Reports(tmp_path, entry("test_a"), failed, command=command)
    again = "pytest 'rigtests/t.py::test_b[rig=t]' --rig=t --rig-seed=7 '--rig-candidate=my build'"
    assert f"replay: {again}\n" in terminal.summary(reports.record, tmp_path, width=60)
    assert again in reports.markdown
    assert reports.lacking("worker-died [w2]: it is gone") == []
    assert reports.lacking("its last line") == ["terminal"]  # pytest has printed it above
    rules = json.loads((tmp_path / "allure-results/categories.json").read_text())
    message = reports.allure[1]["statusDetails"]["message"]
    assert [rule["name"] for rule in rules if re.fullmatch(rule["messageRegex"], message)] == ["worker-died"]


def test_a_failed_restore_cannot_be_missed(tmp_path):
    problem = {"verdict": "error", "cause": "restore-failed", "message": "PRODUCTION IS DOWN"}
    failed = entry("test_a", "fail", cause="leak", message="leak: x")
    reports = Reports(tmp_path, failed, facts={"problems": [problem]}, command=["--rig-config=r.toml"])
    assert reports.lacking("PRODUCTION IS DOWN") == []
    assert reports.terminal.endswith("PRODUCTION IS DOWN\nrun: pytest-rig recover --rig=t --config=r.toml\n")
    assert "first cause: leak: x" in reports.terminal
    assert reports.markdown.split("\n\n")[1].startswith("> [!CAUTION]\n> **RIG t WAS NOT GIVEN BACK")
    assert reports.allure[-1]["titlePath"][-1] == "THE RIG WAS NOT GIVEN BACK"
    assert page._title(reports.record).startswith("RIG t WAS NOT GIVEN BACK")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"killed": True}, "the run ended early"), ({"strict": True}, "--rig-strict fails the run")],
    ids=["killed", "strict"],
)
def test_a_run_that_failed_with_no_failed_test_is_red_everywhere(tmp_path, options, words):
    reports = Reports(tmp_path, entry("test_a"), entry("test_b", "skipped", "gate_t"), **options)
    assert reports.lacking(words) == []
    assert reports.allure[-1]["status"] in ("failed", "broken")
    assert sum(int(suite.get("failures")) + int(suite.get("errors")) for suite in reports.junit) == 1
    assert reports.markdown.startswith("## ❌")


def test_a_record_that_ends_before_the_restore_says_so(tmp_path):
    def alarms(**production):
        return digest.alarms(make_run(tmp_path, entry("test_a"), killed=True, facts={"production": production}))

    assert [alarm.title for alarm in alarms(was_up=True)] == ["PRODUCTION ON RIG t MAY BE DOWN"]
    assert alarms(was_up=True, is_up=True) == alarms(was_up=False) == []


def test_the_summary_has_figures_intervals_tables_and_provenance(tmp_path):
    step = Step(title="A/B", attachments=[table(tmp_path, "ratios", [RATIO]), table(tmp_path, "mine", [{"k": 1.5}])])
    rates = {"decode_rate[candidate]": 31.26, "decode_rate[reference]": 99.0}
    metrics = {name: {"value": value, "unit": "t/s"} for name, value in rates.items()}
    gpu = {"index": 0, "name": "RTX 3060", "driver": "580.1"}
    facts = {"launches": [BOOT], "hosts": {"local": {"hostname": "private", "cores": 8, "gpus": [gpu]}}}
    tests = entry("test_ab", gate="gate_perf", steps=[step]), entry("test_a", metrics=metrics, boots=[1])
    reports = Reports(tmp_path, *tests, facts=facts)
    assert "0.900x (0.850 to 0.950) slower" in reports.terminal
    assert "decode 31.3 t/s\n" in reports.terminal
    for words in ("| 0.900x (0.850 to 0.950) | slower | 3% | 6 |", "| k |\n|---|\n| 1.5 |", "| seed | 7 |"):
        assert words in reports.markdown
    for words in ("b1-abc1234", "5e5e5e5e5e5e", "m.gguf", "777777777777", "RTX 3060, driver 580.1"):
        assert reports.lacking(words) == ["terminal"], words
    assert "/home/me" not in reports.markdown
    assert "private" not in reports.markdown
    assert "A='b c' /home/me/llama-server -c 8" in attached(tmp_path, reports.allure[1]["steps"][0], "launch commands")


def test_a_loss_heads_the_figures_however_many_ratios_there_are(tmp_path):
    rows = [RATIO | {"metric": f"m{n}", "verdict": "equivalent"} for n in range(9)] + [RATIO]
    test = entry("test_a", steps=[Step(title="s", attachments=[table(tmp_path, "ratios", rows)])])
    assert figures.headlines(tmp_path, [test], 1) == ["decode_rate: 0.900x (0.850 to 0.950) slower"]


def test_a_miss_is_never_rounded_into_a_pass():
    bar = BarRecord(metric="overlap", value=0.49996, unit="share", bar="at least 0.5", gating=True, holds=False)
    assert (figures.value_text(bar), figures.limit_text(bar)) == ("49.996%", "at least 50%")


def test_allure_passes_only_the_steps_and_bars_that_were_judged(tmp_path):
    bars = [
        BarRecord(metric="m", value=1, bar="at least 2", gating=gating, holds=holds)
        for gating, holds in ((True, True), (True, False), (False, False))
    ]
    judged = Step(title="judged", judged=True, bars=bars, findings=[{"verdict": "fail", "cause": "bar-missed"}])
    ignored = Step(title="ignored", metrics={"m": {"value": None}})
    steps = Reports(tmp_path, entry("test_a", "fail", steps=[judged, ignored])).allure[0]["steps"]
    assert [(step["name"], step["status"]) for step in steps] == [
        ("judged", "failed"),
        ("ignored (not judged)", "skipped"),
    ]
    assert [bar["status"] for bar in steps[0]["steps"]] == ["passed", "failed", "skipped"]


def test_hostile_text_stays_text(tmp_path):
    hostile, plain = reports_with(HOSTILE, tmp_path / "hostile"), reports_with("plain", tmp_path / "plain")

    def elements(reports):
        return [kind for kind in rendered(reports.markdown)[0] if kind not in ("text", "code_inline")]

    assert elements(hostile) == elements(plain)
    assert not re.search("[\x00\x1b\u202e]", "".join(hostile.texts.values()))
    assert "[red] \\x1b[2J\\x00\\u202e" in hostile.terminal
    assert hostile.junit.find("*/testcase/failure").text == digest.printable(HOSTILE)
    assert "<img" not in hostile.allure[0]["descriptionHtml"]
    assert "\"'=<img" in attached(hostile.folder, hostile.allure[0]["steps"][0], "other")


@pytest.mark.parametrize("word", ["@octocat", "#12", "https://example.com", "www.example.com", ":tada:", "$x$"])
def test_markdown_mentions_and_links_nobody(word):
    assert markdown_text.escaped(f"see ({word}).") in (f"see (`{word}`).", f"see `({word}).`")


def test_a_record_cannot_pull_in_a_file_from_outside_its_folder(tmp_path):
    (tmp_path / "private").write_text("not for the page")
    (run := tmp_path / "run").mkdir()
    (run / "link").symlink_to(tmp_path / "private")
    paths = ("../private", str(tmp_path / "private"), "link", "gone")
    (result,) = Reports(run, entry("test_a", attachments=[Attachment(title="x", path=path) for path in paths])).allure
    assert [each["name"] for each in result["attachments"]] == ["x (missing)"] * 4


def test_history_has_each_run_once_and_shows_a_run_only_its_past(tmp_path):
    history, draft, pasts = tmp_path / "history.jsonl", tmp_path / "draft", []
    for started in (1, 3, 2, 3):
        page._copy_earlier_entries(history, draft, 1000 * started)
        with draft.open("r+") as allures_view:
            pasts.append([json.loads(line)["timestamp"] for line in allures_view.readlines()])
            print(json.dumps({"timestamp": 99_000, "testResults": {}}), file=allures_view)
        page._save_newest_entry(history, draft, 1000 * started)
    assert pasts == [[], [1000], [1000], [1000, 2000]]
    assert [json.loads(line)["timestamp"] for line in history.read_text().splitlines()] == [1000, 2000, 3000]


def test_an_inconclusive_run_is_not_green_in_junit_or_allure(tmp_path):
    reports = Reports(tmp_path, entry("test_a"), entry("test_speed", "inconclusive", "gate_perf"))
    (error,) = reports.junit.iter("error")
    assert "test_speed did not decide" in error.get("message")
    assert reports.allure[-1]["status"] == "broken"


def test_a_release_that_is_not_shown_is_not_green_though_every_test_passed():
    record = RunRecord(verdict="pass", rigs={"t": RigRecord(verdict="pass", release="not-shown")}, tests=[entry("a")])
    stand_in = problems.run_problem_as_test(record)
    assert (stand_in.verdict, stand_in.message) == ("error", "the release verdict on rig t is not-shown")


def test_every_report_gives_the_keys_of_a_failure(tmp_path):
    findings = [
        {"verdict": "fail", "cause": "api-broken", "key": "stream-has-no-end", "size": 3},
        {"verdict": "fail", "cause": "api-broken", "key": "api-broken"},
    ]
    failed = entry("test_a", "fail", cause="api-broken", message="api-broken: it stops", findings=findings)
    assert problems.finding_keys(failed) == ["stream-has-no-end (size 3)"]
    assert Reports(tmp_path, failed).lacking("stream-has-no-end (size 3)") == []
