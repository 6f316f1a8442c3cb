"""Runs written without a rig, for the tests of the reports."""

import json
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.decision.account import Manifest
from pytest_rig.plugin.ledger import Ledger
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import Attachment, RigRecord, RunRecord, Step, TestRecord
from pytest_rig.report import (
    terminal,
    write_reports,
)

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


def reports_with(text, folder):
    """The reports of a run that has this text wherever a model, a log or a user can put one."""
    folder.mkdir()
    tables = [table(folder, "ratios", [RATIO | {"metric": text}]), table(folder, "other", [{text: "=" + text}])]
    step = Step(title=text, notes=[text], attachments=tables, metrics={text: {"value": 1, "unit": text}})
    findings = [{"verdict": "fail", "key": text}]
    test = entry(text, "fail", message=text, notes=[text], description=text, steps=[step], findings=findings)
    return Reports(folder, test, command=[text], facts={"notes": [text], "launches": [BOOT | {"build": text}]})


def rendered(text):
    """The kinds of element that Markdown makes of this, and the text that they show."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    tokens = [token for block in blocks for token in (block.children or [block]) if token.nesting >= 0]
    return [token.type for token in tokens], "".join(token.content for token in tokens)
