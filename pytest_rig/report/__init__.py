"""Shows a run's record as terminal text, Markdown, JUnit, charts and Allure. Reports read only the run folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import RunRecord
from pytest_rig.report.allure import write_allure_results
from pytest_rig.report.files import Chart, with_leftovers
from pytest_rig.report.junit import junit
from pytest_rig.report.markdown import summary


def write_reports(record: RunRecord, folder: Path, charts: Sequence[Chart] = ()) -> list[str]:
    """Write summary.md, junit.xml and allure-results/, which is cheap enough for the end of every run.

    Returns a message if one could not be written. None of the three is ever left half written.
    """
    try:
        text = summary(record, folder)
        write_atomically(folder / "summary.md", text)
        write_atomically(folder / "junit.xml", junit(record))
        write_allure_results(with_leftovers(record, folder), folder, text, charts)
    except OSError as error:
        return [f"the reports in {folder} could not be written: {error.strerror}"]
    return []
