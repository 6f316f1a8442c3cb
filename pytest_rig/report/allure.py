"""allure-results/, made from the record so that it shows the record's verdicts."""

from __future__ import annotations

import uuid
from pathlib import Path

from allure_commons import model2
from allure_commons.logger import AllureFileLogger

from pytest_rig.outcomes import Verdict
from pytest_rig.record.model import RunRecord

_STATUS = {Verdict.PASS: "passed", Verdict.FAIL: "failed", Verdict.ERROR: "broken", Verdict.INTERRUPTED: "broken"}


def write_allure_results(record: RunRecord, folder: Path) -> None:
    logger = AllureFileLogger(folder / "allure-results", clean=True)
    for test in record.tests:
        start = round((test.started or record.started) * 1000)
        result = model2.TestResult(
            uuid=str(uuid.uuid4()),
            historyId=str(uuid.uuid5(uuid.NAMESPACE_URL, test.id)),
            name=test.name,
            fullName=test.id,
            status=_STATUS.get(test.verdict, "skipped"),
            statusDetails=model2.StatusDetails(message=test.message),
            start=start,
            stop=start + round(test.seconds * 1000),
            parameters=[model2.Parameter("rig", test.rig)],
            labels=[model2.Label("parentSuite", test.rig), model2.Label("suite", (test.gates or ["other"])[-1])],
        )
        logger.report_result(result)
