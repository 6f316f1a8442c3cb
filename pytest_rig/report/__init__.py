"""Shows a run's record as terminal text, Markdown, JUnit, charts and Allure. Reports read only the run folder.

JUnit and Allure results are made from the record, and not by other plugins: in their reports a test that is only
relabelled stays passed, and one that kills its worker is missing. Charts are drawn only by `pytest-rig report`, so that
production does not wait for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_rig.record.contents import BUG_REPORT, RECORD, REPRODUCE
from pytest_rig.record.folder import read_record, write_atomically
from pytest_rig.record.model import RunRecord
from pytest_rig.report.allure import write_allure_results
from pytest_rig.report.bug_report import bug_report
from pytest_rig.report.files import Chart, with_leftovers
from pytest_rig.report.junit import junit
from pytest_rig.report.markdown import summary
from pytest_rig.report.regressions import is_price_of_a_change, regressions_of
from pytest_rig.report.scripts import script


def write_reports(record: RunRecord, folder: Path, charts: Sequence[Chart] = ()) -> list[str]:
    """Write summary.md, junit.xml, allure-results/ and what upstream needs. That is cheap enough for every run.

    Returns a message if one could not be written. None is ever left half written.
    """
    try:
        text = summary(record, folder)
        write_atomically(folder / "summary.md", text)
        write_atomically(folder / "junit.xml", junit(record))
        write_allure_results(with_leftovers(record, folder), folder, text, charts)
        _write_for_upstream(record, folder)
    except OSError as error:
        return [f"the reports in {folder} could not be written: {error.strerror}"]
    return []


def note_first_bad(folder: Path, rig: str, first_bad: str, last_good: str | None = None) -> list[str]:
    """Add a bisection's result to the record of the run in `folder`, and write its reports again.

    Returns a message if something could not be written.
    """
    record = read_record(folder)
    record.rigs[rig].first_bad = first_bad
    record.rigs[rig].last_good = last_good
    try:
        write_atomically(folder / RECORD, record.model_dump_json(indent=1) + "\n")
    except OSError as error:
        return [f"{error.filename} could not be written: {error.strerror}"]
    return write_reports(record, folder)


def _write_for_upstream(record: RunRecord, folder: Path) -> None:
    """Write a script for each regression, and bug-report.md. Those of a finding that has been accepted stay."""
    regressions = regressions_of(record)
    if not regressions:
        return
    scripts = folder / REPRODUCE
    if scripts.is_symlink():  # in a run that someone has sent, it might lead anywhere
        scripts.unlink()
    scripts.mkdir(exist_ok=True)
    for regression in regressions:
        write_atomically(folder / regression.script, script(record, regression, folder))
        (folder / regression.script).chmod(0o755)
    if bugs := [each for each in regressions if not is_price_of_a_change(record, each)]:
        write_atomically(folder / BUG_REPORT, bug_report(record, bugs, folder))
