"""junit.xml, with the record's verdicts: nothing but a pass is written as one."""

from __future__ import annotations

from xml.etree import ElementTree

from pytest_rig.outcomes import Verdict
from pytest_rig.record.model import RunRecord
from pytest_rig.report.digest import printable

_ELEMENT = {Verdict.PASS: None, Verdict.FAIL: "failure", Verdict.ERROR: "error", Verdict.INTERRUPTED: "error"}


def junit(record: RunRecord) -> str:
    root = ElementTree.Element("testsuites", name="pytest-rig")
    for rig in record.rigs:
        tests = record.tests_of(rig)
        kinds = [_ELEMENT.get(test.verdict, "skipped") for test in tests]
        counts = {"failures": kinds.count("failure"), "errors": kinds.count("error"), "skipped": kinds.count("skipped")}
        totals = {"tests": len(tests), **counts, "time": round(sum(test.seconds for test in tests), 3)}
        suite = ElementTree.SubElement(root, "testsuite", {"name": rig} | {k: str(n) for k, n in totals.items()})
        for test, kind in zip(tests, kinds, strict=True):
            module = test.id.rpartition("::")[0].replace(".py", "").replace("/", ".").replace("::", ".")
            names = {"classname": printable(module or rig), "name": printable(test.name), "time": str(test.seconds)}
            case = ElementTree.SubElement(suite, "testcase", names)
            properties = ElementTree.SubElement(case, "properties")
            facts = {"verdict": test.verdict, "cause": test.cause, "process": test.process}
            for name, value in (facts | {name: metric.value for name, metric in test.metrics.items()}).items():
                if value is not None:
                    ElementTree.SubElement(properties, "property", name=printable(name), value=printable(str(value)))
            if kind:
                headline = f"{test.verdict}: {test.message.partition(chr(10))[0].removeprefix(f'{test.verdict}: ')}"
                element = ElementTree.SubElement(
                    case, kind, message=printable(headline), type=test.cause or test.verdict
                )
                element.text = printable(test.message)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
