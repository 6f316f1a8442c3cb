"""Reports of records written by hand, for every state that a run can be in, and of one real run that is killed."""

import json
import os
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from support import REPOSITORY, eventually

from pytest_rig import cli
from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.core.outcomes import Verdict
from pytest_rig.decision.account import Manifest
from pytest_rig.plugin.ledger import Ledger
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import Attachment, BarRecord, BootRecord, RigRecord, RunRecord, Step, TestRecord
from pytest_rig.report import charts, digest, figures, markdown, page, terminal, write_reports
from pytest_rig.report.files import excerpt

HOSTILE = "<img src=x onerror=alert(1)> ]]> | `a` **b** [c](d) @octocat #1 $x^$ [red] \x1b[2J\x00\u202e\n# e"
RATIO = {"metric": "decode_rate", "variant": "candidate", "ratio": 0.9, "low": 0.85, "high": 0.95, "pairs": 6}
RATIO |= {"verdict": "slower", "margin": 0.03}
BOOT = {
    "variant": "candidate",
    "build": "b1-abc1234",
    "commands": [
        {"process": "server", "host": None, "argv": ["/home/me/llama-server", "-c", "8"], "env": {"A": "b c"}}
    ],
    "files": {
        "server": {"host": None, "sha256": {"/home/me/llama-server": "5e" * 32, "/home/me/libggml.so": "1" * 64}}
    },
    "model": {"path": "/home/me/m.gguf", "size": 1 << 30, "sampled_sha256": "77" * 32},
}


def entry(name, verdict="pass", gate="gate_r", **more):
    return TestRecord(id=f"rigtests/t.py::{name}[rig=t]", rig="t", verdict=verdict, gates=[gate], **more)


def table(folder, title, rows):
    (folder / f"{title}.json").write_text(json.dumps(rows))
    return Attachment(title=title, path=f"{title}.json", kind="table")


def make_run(folder, *tests, unselected=(), facts=None, killed=False, **more):
    ledger = Ledger(folder, RunRecord(**{"seed": 7, "started": 1e9, "rigs": {"t": RigRecord()}} | more), STANDARD_GATES)
    ledger.expect(Manifest(selected=[{"test": test} for test in tests], unselected=unselected))
    ledger.learn("t", facts or {})
    ledger.save() if killed else ledger.close(cut_short=False)
    return read_record(folder)


class Reports:
    def __init__(self, folder, *tests, **options):
        self.folder, self.record = folder, make_run(folder, *tests, **options)
        assert write_reports(self.record, folder) == []
        self.terminal = terminal.summary(self.record, folder, width=400)
        self.markdown = (folder / "summary.md").read_text()
        self.junit = ElementTree.parse(folder / "junit.xml").getroot()
        self.allure = allure_results(folder)

    @property
    def texts(self):
        escaped = (self.folder / "allure-results/environment.properties").read_bytes()
        return {
            "terminal": self.terminal,
            "markdown": self.markdown.replace("`", ""),
            "junit": ElementTree.tostring(self.junit, encoding="unicode"),
            "allure": json.dumps(self.allure) + escaped.decode("unicode_escape"),
        }

    def lacking(self, words):
        return [name for name, text in self.texts.items() if words not in text]


def allure_results(folder):
    results = (json.loads(path.read_text()) for path in folder.glob("allure-results/*-result.json"))
    return sorted(results, key=lambda result: result["start"])


def attached(folder, owner, title):
    (found,) = (each for each in owner["attachments"] if each["name"].startswith(title))
    return (folder / "allure-results" / found["source"]).read_text()


def rendered(text):
    """The kinds of element that Markdown makes of this, and the text that they show."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    tokens = [token for block in blocks for token in (block.children or [block]) if token.nesting >= 0]
    return [token.type for token in tokens], "".join(token.content for token in tokens)


@pytest.fixture
def no_allure(monkeypatch):
    monkeypatch.setattr("pytest_rig.cli.report.find_allure", lambda: None)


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
    assert (figures.figure(bar), figures.limit(bar)) == ("49.996%", "at least 50%")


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


def test_a_long_run_still_fits_a_comment(tmp_path):
    bars = [BarRecord(metric=f"m{n}", value=1, bar="at least 0", gating=True, holds=True) for n in range(10)]
    tests = [
        entry(f"test_{n}", "fail", message=f"{n} {'x' * 5000}", notes=[f"{n}"], steps=[Step(title="s", bars=bars)])
        for n in range(400)
    ]
    text = markdown.summary(make_run(tmp_path, *tests), tmp_path)
    assert len(text) <= markdown.LONGEST
    assert "400 fail" in text
    assert "Details are left out" in text


def test_hostile_text_stays_text(tmp_path):
    def reports_of(text, folder):
        folder.mkdir()
        tables = [table(folder, "ratios", [RATIO | {"metric": text}]), table(folder, "other", [{text: "=" + text}])]
        step = Step(title=text, notes=[text], attachments=tables, metrics={text: {"value": 1, "unit": text}})
        test = entry(text, "fail", message=text, notes=[text], description=text, steps=[step])
        return Reports(folder, test, command=[text], facts={"notes": [text], "launches": [BOOT | {"build": text}]})

    hostile, plain = reports_of(HOSTILE, tmp_path / "hostile"), reports_of("plain", tmp_path / "plain")

    def elements(reports):
        return [kind for kind in rendered(reports.markdown)[0] if kind not in ("text", "code_inline")]

    assert elements(hostile) == elements(plain)
    assert not re.search("[\x00\x1b\u202e]", "".join(hostile.texts.values()))
    assert "[red] \\x1b[2J\\x00\\u202e" in hostile.terminal
    assert hostile.junit.find("*/testcase/failure").text == digest.printable(HOSTILE)
    assert "<img" not in hostile.allure[0]["descriptionHtml"]
    assert "\"'=<img" in attached(hostile.folder, hostile.allure[0]["steps"][0], "other")
    assert charts.draw_charts(hostile.record, hostile.folder)[1] == []


MARKUP = st.lists(
    st.sampled_from([*"\\`*_[]()<>|&~@$#!:;.-+= \na1", "&lt;", "```", "www.", "://"]) | st.text(max_size=2)
)


@given(MARKUP.map("".join))
def test_markdown_shows_any_text_as_it_is(text):
    line = " ".join(digest.printable(text).split())
    for source in (f"- a {markdown.escaped(text)}", markdown.table(["a"], [[markdown.escaped(text)]])):
        kinds, shown = rendered(source)
        assert {kind for kind in kinds if not kind.endswith("_open")} <= {"text", "code_inline", "inline"}
        assert shown.removeprefix("a").strip() == line
    assert rendered(markdown.fenced(text)) == (["fence"], digest.printable(text) + "\n")


@pytest.mark.parametrize("word", ["@octocat", "#12", "https://example.com", "www.example.com", ":tada:", "$x$"])
def test_markdown_mentions_and_links_nobody(word):
    assert markdown.escaped(f"see ({word}).") in (f"see (`{word}`).", f"see `({word}).`")


def test_a_test_gets_its_own_slice_of_a_log_and_never_a_huge_one(tmp_path):
    with (tmp_path / "server.log").open("wb") as log:
        log.write(b"before\nduring\nafter\n")
        log.seek(1 << 30)
        log.write(b"the last words\n")
    slices = [Attachment(title="short", path="server.log", kind="log", start=7, end=14)]
    slices += [Attachment(title="long", path="server.log", kind="log", start=14)]
    (result,) = Reports(tmp_path, entry("test_a", attachments=slices)).allure
    assert attached(tmp_path, result, "short") == "during\n"
    long = attached(tmp_path, result, "long")
    assert (long[:6], long[-15:]) == ("after\n", "the last words\n")
    assert "bytes left out; all of it is in server.log" in long
    assert len(long) < 3 << 20
    assert excerpt(tmp_path / "server.log", 2 << 30, None, 100, "") == ""


def test_a_record_cannot_pull_in_a_file_from_outside_its_folder(tmp_path):
    (tmp_path / "private").write_text("not for the page")
    (run := tmp_path / "run").mkdir()
    (run / "link").symlink_to(tmp_path / "private")
    paths = ("../private", str(tmp_path / "private"), "link", "gone")
    (result,) = Reports(run, entry("test_a", attachments=[Attachment(title="x", path=path) for path in paths])).allure
    assert [each["name"] for each in result["attachments"]] == ["x (missing)"] * 4


def test_the_end_of_a_run_loads_no_plotting_library(tmp_path):
    make_run(tmp_path, entry("test_a", steps=[Step(title="s", attachments=[table(tmp_path, "ratios", [RATIO])])]))
    script = f"""if True:
        import pathlib, sys, pytest_rig.plugin.recorder as r, pytest_rig.record.folder as f
        folder = pathlib.Path({str(tmp_path)!r})
        r.write_reports(f.read_record(folder), folder), r.terminal.summary(f.read_record(folder), folder)
        print("matplotlib" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_charts_draw_the_figures_of_their_tables():
    samples = [{"device": d, "t": t, "free_mib": 900 - t, "floor_mib": 128} for d in ("a", "b") for t in (1, 2)]
    panels = charts.memory(samples).axes
    assert [[list(line.get_ydata()) for line in axes.lines] for axes in panels] == [[[899, 898], [128, 128]]] * 2
    interval, point, _ = charts.ratios([RATIO]).axes[0].lines
    assert (list(interval.get_xdata()), list(point.get_xdata())) == ([0.85, 0.95], [0.9])
    turns = [
        {"conversation": c, "depth": 50, "decode_rate": 7, "sent": c, "first_token": c + 1, "last_token": c + 3}
        for c in (0, 1)
    ]
    assert [line.get_xydata().tolist() for line in charts.depth(turns).axes[1].lines] == [[[50, 7]]] * 2
    bars = [bar.get_paths()[0].get_extents() for bar in charts.lanes(turns).axes[0].collections]
    assert [(bar.x0, bar.x1, round(bar.y0)) for bar in bars] == [(0, 1, 0), (1, 3, 0), (1, 2, 1), (2, 4, 1)]
    points = [{"parameter": "-ctk", "value": value, "prefill_rate": rate} for value, rate in (("f16", 5), ("q8_0", 4))]
    assert list(charts.sweep(points).axes[0].lines[0].get_ydata()) == [5, 4]


@pytest.mark.usefixtures("no_allure")
def test_report_goes_on_after_a_table_that_it_cannot_draw(tmp_path, capsys):
    tables = [table(tmp_path, "sweep", [{"my": "own"}]), table(tmp_path, "ratios", [RATIO])]
    make_run(tmp_path, entry("test_a", steps=[Step(title="s", attachments=tables)]))
    assert cli.main(["report", str(tmp_path / "run.json")]) == 1
    said = capsys.readouterr()
    assert "001-test_a-sweep.png was not drawn" in said.err
    assert "npm install --global allure" in said.out
    assert [Image.open(path).format for path in (tmp_path / "charts").iterdir()] == ["PNG"]
    assert [each["name"] for each in allure_results(tmp_path)[0]["attachments"]] == ["A/B ratios"]


@pytest.mark.usefixtures("no_allure")
def test_report_names_what_stops_it(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 2
    assert "give the folder of a run" in capsys.readouterr().err
    make_run(tmp_path, entry("test_a"))
    assert cli.main(["report", str(tmp_path)]) == 0
    assert cli.main(["report", str(tmp_path), "--open"]) == 1
    assert "needs the Allure CLI" in capsys.readouterr().err


def test_report_shows_why_allure_failed_and_keeps_a_file_that_is_no_history(tmp_path, monkeypatch, capsys):
    (tmp_path / "allure").write_text('#!/bin/sh\n[ "$1" = --version ] && echo 3.0.0 || { echo out of heap; exit 3; }')
    (tmp_path / "allure").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    make_run(tmp_path, entry("test_a"))
    assert cli.main(["report", str(tmp_path)]) == 1
    assert "exited with status 3:\nout of heap" in capsys.readouterr().err
    record = (tmp_path / "run.json").read_text()
    assert cli.main(["report", str(tmp_path), "--history", str(tmp_path / "run.json")]) == 2
    assert "is not a history of Allure 3" in capsys.readouterr().err
    assert (tmp_path / "run.json").read_text() == record


def test_history_has_each_run_once_and_shows_a_run_only_its_past(tmp_path):
    history, draft, pasts = tmp_path / "history.jsonl", tmp_path / "draft", []
    for started in (1, 3, 2, 3):
        with page._remembering(RunRecord(started=started), history, draft), draft.open("r+") as allures_view:
            pasts.append([json.loads(line)["timestamp"] for line in allures_view.readlines()])
            print(json.dumps({"timestamp": 99_000, "testResults": {}}), file=allures_view)
    assert pasts == [[], [1000], [1000], [1000, 2000]]
    assert [json.loads(line)["timestamp"] for line in history.read_text().splitlines()] == [1000, 2000, 3000]


@pytest.mark.usefixtures("no_allure")
def test_a_killed_run_gets_its_reports_with_what_its_last_test_left(project):
    project.rig()
    project.tests("""
        import allure

        def test_steps(llama_server):
            allure.attach("my own words", "mine")
            with allure.step("goes well"):
                pass
            with allure.step("goes badly"):
                assert not "this"

        def test_killed(llama_server):
            multiturn(llama_server)
            Path("now").touch()
            time.sleep(300)
    """)
    process = project.start()
    eventually((project.folder / "now").exists, 120)
    process.send_signal(signal.SIGKILL)
    folder = project.finish(process).folder

    assert cli.main(["report", str(folder)]) == 0
    assert (folder / "summary.md").read_text().startswith("## ❌ pytest-rig verdict: interrupted")
    first, killed = allure_results(folder)
    steps = {step["name"]: step["status"] for step in first["steps"]}
    assert (steps["goes well"], steps["goes badly"]) == ("passed", "failed")
    assert attached(folder, first, "mine") == "my own words"
    assert killed["status"] == "broken"
    assert "launch_slot" in attached(folder, killed, "server log")
    assert len(attached(folder, killed, "turns").splitlines()) == 1 + 2 * 3
    drawn = {path.name for path in (folder / "charts").iterdir()}
    assert drawn >= {"t-memory.png", "002-test_killed-conversations.png", "002-test_killed-speed-against-depth.png"}


@pytest.mark.parametrize(
    ("heading", "kind"),
    [("The run", RunRecord), ("A rig", RigRecord), ("A boot", BootRecord), ("A test", TestRecord), ("A step", Step)],
)
def test_the_manual_has_every_key_of_the_record(heading, kind):
    section = (REPOSITORY / "docs/record.md").read_text().partition(f"### {heading}\n")[2].partition("\n#")[0]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|([^|]*)", section, re.M)))
    assert sorted(documented) == sorted(kind.model_fields)
