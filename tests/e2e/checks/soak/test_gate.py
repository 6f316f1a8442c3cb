"""The shipped gate_soak, run as a user would."""

import json
import subprocess

import pytest
from faults import FAKES

from pytest_rig.record.folder import read_record
from pytest_rig.report.charts import draw_charts

ALONE = """
workers = []
unset = "-ts"
sizes = { prompt = 48, generated = 4 }
"""


@pytest.fixture(scope="module")
def leaks(tmp_path_factory):
    path = tmp_path_factory.mktemp("leaks") / "leaks.so"
    subprocess.run(["cc", "-shared", "-fPIC", FAKES / "leaks.c", "-o", path, "-ldl"], check=True)
    return lambda fault: f'variants.candidate.env = {{ LD_PRELOAD = "{path}", FAULT = "{fault}" }}\n'


def test_a_crash_ends_it_and_the_record_has_the_charts(project, leaks):
    project.shipped_tests()
    project.rig(ALONE + leaks("crash"))
    run = project.run("-m", "gate_soak", "--rig-soak=10min")
    assert run.ending("nothing_grows") == ("fail", "server-died", "server")
    (requests,) = run.folder.glob("logs/t/test-*/00-requests.jsonl")
    assert all("messages" in json.loads(line) for line in requests.read_text().splitlines())
    record = read_record(run.folder)
    assert "soak" in [chart.title for chart in draw_charts(record, run.folder)[0]]
    record.tests[0].steps = []  # as a killed run leaves it
    assert "soak" in [chart.title for chart in draw_charts(record, run.folder)[0]]


@pytest.mark.parametrize("value", ["0", "soon", "10"])
def test_a_bad_duration_is_refused(project, value):
    project.rig()
    run = project.run(f"--rig-soak={value}")
    assert run.code == 4
    assert "--rig-soak" in run.output
