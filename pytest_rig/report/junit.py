"""junit.xml, with the record's verdicts: nothing but a pass is written as one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest, provenance
from pytest_rig.report.digest import printable

_ELEMENT = {Verdict.PASS: None, Verdict.FAIL: "failure", Verdict.ERROR: "error", Verdict.INTERRUPTED: "error"}


def junit(record: RunRecord) -> str:
    root = ElementTree.Element("testsuites", name="pytest-rig")
    for rig in record.rigs:
        facts = [*provenance.of_run(record), *digest.scope(record, rig), *provenance.of_rig(record, rig)]
        _suite(root, rig, record.tests_of(rig), facts)
    if entry := digest.run_entry(record):
        _suite(root, entry.rig, [entry], [])
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _properties(parent: ElementTree.Element, facts: Iterable[tuple[str, object]]) -> None:
    properties = ElementTree.SubElement(parent, "properties")
    for name, value in facts:
        if value is not None:
            ElementTree.SubElement(properties, "property", name=printable(name), value=printable(str(value)))


def _suite(root: ElementTree.Element, name: str, tests: Sequence[TestRecord], facts: provenance.Facts) -> None:
    kinds = [_ELEMENT.get(test.verdict, "skipped") for test in tests]
    counts = {"failures": kinds.count("failure"), "errors": kinds.count("error"), "skipped": kinds.count("skipped")}
    totals = {"name": name, "tests": len(tests), **counts, "time": round(sum(test.seconds for test in tests), 3)}
    suite = ElementTree.SubElement(root, "testsuite", {key: printable(str(value)) for key, value in totals.items()})
    _properties(suite, facts)
    for test, kind in zip(tests, kinds, strict=True):
        path, _, _ = test.id.partition("[")[0].rpartition("::")
        module = path.replace(".py", "").replace("/", ".").replace("::", ".")
        names = {"classname": module or name, "name": test.id.removeprefix(f"{path}::"), "time": str(test.seconds)}
        case = ElementTree.SubElement(suite, "testcase", {key: printable(value) for key, value in names.items()})
        own = {"verdict": test.verdict, "cause": test.cause, "process": test.process}
        own |= {"carried_from": test.carried_from, "pre_existing": "true" if test.pre_existing else None}
        _properties(case, [*own.items(), *((name, metric.value) for name, metric in test.metrics.items())])
        if kind:
            headline = printable(f"{digest.standing(test)}: {digest.reason(test)}")
            element = ElementTree.SubElement(case, kind, message=headline, type=printable(test.cause or test.verdict))
            element.text = printable(test.message)
        if test.notes:
            ElementTree.SubElement(case, "system-out").text = printable("\n".join(test.notes))
