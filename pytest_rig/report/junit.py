"""junit.xml, with the record's verdicts: nothing but a pass is written as one.

A run can exit with an error although no test failed, as when it is inconclusive or a release is not shown. It then gets
one more entry, `the_run`, which is red and says why.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest, problems, provenance
from pytest_rig.report.caveats import scope
from pytest_rig.report.digest import printable


def junit(record: RunRecord) -> str:
    """The text of junit.xml, with a test suite for each rig."""
    root = Element("testsuites", name="pytest-rig")
    for rig in record.rigs:
        facts = [*provenance.of_run(record), *scope(record, rig), *provenance.of_rig(record, rig)]
        _add_suite(root, rig, record.tests_of(rig), facts)
    run_entry = problems.run_problem_as_test(record)
    if run_entry:
        _add_suite(root, run_entry.rig, [run_entry], [])
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _outcome_tag(verdict: Verdict) -> str | None:
    """The element by which JUnit marks a test case with this verdict. A pass has none."""
    if verdict is Verdict.PASS:
        return None
    if verdict is Verdict.FAIL:
        return "failure"
    if verdict in (Verdict.ERROR, Verdict.INTERRUPTED):
        return "error"
    return "skipped"


def _add_suite(root: Element, name: str, tests: Sequence[TestRecord], facts: provenance.Facts) -> None:
    """Add a test suite with its totals, the facts as its properties, and its tests."""
    tags = [_outcome_tag(test.verdict) for test in tests]
    attributes = {
        "name": name,
        "tests": len(tests),
        "failures": tags.count("failure"),
        "errors": tags.count("error"),
        "skipped": tags.count("skipped"),
        "time": round(sum(test.seconds for test in tests), 3),
    }
    suite = _add_element(root, "testsuite", attributes)
    _add_properties(suite, facts)
    for test in tests:
        _add_case(suite, name, test)


def _add_case(suite: Element, suite_name: str, test: TestRecord) -> None:
    """Add a test case with its properties, its outcome and its notes."""
    # As in pytest's own JUnit, "a/b.py::Class::test[x]" has the class name "a.b.Class" and the name "test[x]".
    path = test.id.partition("[")[0].rpartition("::")[0]
    class_name = path.replace(".py", "").replace("/", ".").replace("::", ".")
    attributes = {
        "classname": class_name or suite_name,
        "name": test.id.removeprefix(f"{path}::"),
        "time": test.seconds,
    }
    case = _add_element(suite, "testcase", attributes)
    _add_properties(case, _properties_of(test))
    tag = _outcome_tag(test.verdict)
    if tag:
        headline = f"{digest.verdict_text(test)}: {digest.reason(test)}"
        outcome = _add_element(case, tag, {"message": headline, "type": test.cause or test.verdict})
        outcome.text = printable(test.message)
    if test.notes:
        _add_element(case, "system-out", {}).text = printable("\n".join(test.notes))


def _properties_of(test: TestRecord) -> list[tuple[str, object]]:
    """What JUnit's own attributes cannot say of a test, as (name, value). The value is None where there is none."""
    properties: list[tuple[str, object]] = [
        ("verdict", test.verdict),
        ("cause", test.cause),
        ("process", test.process),
        ("keys", "; ".join(problems.finding_keys(test)) or None),
        ("carried_from", test.carried_from),
        ("stand_in", "true" if test.stand_in else None),
        ("pre_existing", "true" if test.pre_existing else None),
    ]
    return properties + [(name, metric.value) for name, metric in test.metrics.items()]


def _add_properties(parent: Element, facts: Iterable[tuple[str, object]]) -> None:
    """Add a `properties` element with each fact whose value is not None."""
    properties = _add_element(parent, "properties", {})
    for name, value in facts:
        if value is not None:
            _add_element(properties, "property", {"name": name, "value": value})


def _add_element(parent: Element, tag: str, attributes: Mapping[str, object]) -> Element:
    """Add and return a child element. The attributes' values become text that XML can hold."""
    return ElementTree.SubElement(parent, tag, {name: printable(str(value)) for name, value in attributes.items()})
