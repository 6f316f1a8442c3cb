"""The tutorial's commands do what it says. Its upgrade gets a small suite, and a GitHub on loopback."""

import re
import shutil
import sys
from pathlib import Path

from fakes.github import GitHub
from linked_production import other_build, write_quick_suite
from support import REPOSITORY, free_port


def blocks(language):
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.S | re.M)


def without_ports(text):
    return re.sub(r"127\.0\.0\.1:\d+", "127.0.0.1", text)


def test_the_tutorial_finds_its_mistake_upgrades_and_rolls_back(project, sandbox):
    _install, set_up, describe, smoke, fix, upgrade, roll_back = blocks("sh")
    checked, failure, *_ = blocks("text")
    export = describe.splitlines()[0]
    link = project.folder / "current"
    project.env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTEST_ADDOPTS": "-p rig"}

    def shell(commands):
        return project.finish(project._popen(["sh", "-ec", f"{export}\n{commands}"]))

    project.write("start.sh", with_free_ports(blocks("bash")[0]))
    described = shell(set_up + describe)
    assert (described.code, checked in described.output) == (0, True)
    failed = shell(smoke)
    assert (failed.code, without_ports(failure) in without_ports(failed.output)) == (1, True)
    assert shell(fix).code == 0

    shutil.rmtree(project.folder / "rigtests")
    write_quick_suite(project)
    with GitHub(sandbox / "github") as github:
        github.publish("b99999", other_build(sandbox / "new"))
        project.env["PYTEST_RIG_RELEASES"] = github.releases
        assert shell(upgrade).code == 0
    assert link.resolve().name.startswith("b99999")
    rolled_back = shell(roll_back)
    assert (rolled_back.code, "trusts b99999" in rolled_back.output, link.resolve().name) == (0, True, "first")


def with_free_ports(script):
    ports = {port: str(free_port()) for port in re.findall(r"5006\d", script)}
    return re.sub(r"5006\d", lambda port: ports[port[0]], script)
