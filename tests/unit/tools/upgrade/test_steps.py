"""The steps that are printed where pytest-rig does not take them itself."""

from pathlib import Path

from pytest_rig.config.load import parse_config
from pytest_rig.record.model import FindingRecord, RunRecord, TestRecord
from pytest_rig.tools.upgrade.steps import Steps
from pytest_rig.tools.upgrade.trust import Build, Plan

RIG = '[rigs.t]\nmodel = "/m.gguf"\nserver.port = 8081\nvariants.candidate.bin = "/srv/current"\n'


def steps(text=""):
    return Steps(parse_config(RIG + text, Path("/project/rigs.toml")).rig("t"))


def after_deploy(text="", targets=None, **fields):
    plan = Plan(rig="t", old=Build(name="b1"), new=Build(name="b2", targets=targets or {}), shape="", **fields)
    return "\n".join(text for _, text in steps(text).after_deploy(plan, Path("/runs/1")))


def test_a_changed_launch_is_never_offered_as_a_switch():
    told = after_deploy('upgrade.link = "/srv/current"', {"": "/srv/b 2"}, new_folder="/srv/b 2", args="-c 8")
    assert "add -c 8 to production's launch" in told
    assert "ln -sfn '/srv/b 2' /srv/current" in told
    assert "--switch" not in told


def test_a_link_on_another_host_that_needs_root():
    by_hand = {"needs_root": True, "by_hand": "this user may not move the link"}
    told = after_deploy('upgrade.link = "~/current"', {"box": "/b2"}, new_folder="/b2", **by_hand)
    assert "ssh box 'sudo ln -sfn /b2 ~/current'" in told


def test_an_image_a_folder_and_a_pull_request():
    assert "name the image llama:b2 in the file that starts" in after_deploy(new_folder="image:llama:b2")
    assert "create it anew" in after_deploy(new_folder="image:llama:b2")
    assert "start production from /b2" in after_deploy(new_folder="/b2")
    assert "pytest-rig upgrade /b2 --rig=t" in after_deploy(new_folder="/b2", is_pull_request=True)


def test_the_lines_to_add_when_the_test_does_not_fit_make_a_rig_that_can_stop_production():
    test = TestRecord(id="x", rig="t", findings=[FindingRecord(verdict="error", cause="floor-breached")])
    _, *rows = steps().if_there_was_no_room(RunRecord(tests=[test]))
    mended = steps("\n".join(text for _, text in rows))
    assert mended.rig.production.health == "http://127.0.0.1:8081/health"
    assert mended.if_there_was_no_room(RunRecord(tests=[test])) == []
