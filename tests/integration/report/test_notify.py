"""Which rigs of a run are notified."""

import pytest
from support import toml

from pytest_rig.config.load import parse_config
from pytest_rig.core.outcomes import Release, Verdict
from pytest_rig.record.model import RigRecord, RunRecord
from pytest_rig.report.notify import notify


@pytest.mark.parametrize(
    ("release", "is_told"),
    [(None, False), (Release.DEPLOY, False), (Release.NOT_SHOWN, True), (Release.DO_NOT_DEPLOY, True)],
)
def test_beside_a_rig_that_failed_one_that_passed_is_told_only_if_it_is_held_back(tmp_path, release, is_told):
    rig = parse_config(toml('notify = "cat > told"'), tmp_path / "rigs.toml").rig("t")
    rigs = {"t": RigRecord(verdict=Verdict.PASS, release=release), "other": RigRecord(verdict=Verdict.FAIL)}
    assert notify(rig, RunRecord(verdict=Verdict.FAIL, rigs=rigs), tmp_path) == []
    assert (tmp_path / "told").exists() == is_told
