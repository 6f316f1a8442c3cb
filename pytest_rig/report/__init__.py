"""Record -> terminal, Markdown, JUnit and Allure. Reports read the run folder and nothing else."""

from __future__ import annotations

from pathlib import Path

from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import RunRecord
from pytest_rig.report.allure import write_allure_results
from pytest_rig.report.junit import junit
from pytest_rig.report.markdown import summary


def write_reports(record: RunRecord, folder: Path) -> list[str]:
    """Returns what could not be written."""
    try:
        write_atomically(folder / "summary.md", summary(record))
        write_atomically(folder / "junit.xml", junit(record))
        write_allure_results(record, folder)
    except OSError as error:
        return [f"the reports in {folder} could not be written: {error.strerror}"]
    return []
