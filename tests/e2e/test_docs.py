"""The manual's examples run."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from support import REPOSITORY, free_port

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M), 1)
    ]


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.S | re.M)


def test_the_python_examples_run(project):
    project.rig('[rigs.mine]\nextends = "base"\nperf = { prefill = [64], pairs = 2, repeats = 1 }')
    for number, text in enumerate(each.values[0] for each in examples("python")):
        name = re.match(r"# (\w+\.py)\n", text)
        project.write(name[1] if name else f"test_example_{number}.py", text)
    run = project.run(rig="mine")
    verdicts = run.verdicts
    assert verdicts.pop("test_a_larger_micro_batch_pays") in ("fail", "inconclusive")
    assert set(verdicts.values()) == {"pass"}
    assert len((project.folder / "verdicts.tsv").read_text().splitlines()) == len(run.verdicts)
    shutil.copytree(run.folder, project.folder / "rig-runs/last")
    said = [project.finish(project._popen([sys.executable, name])) for name in ("script.py", "verdicts.py")]
    assert ([each.code for each in said], "Verdict.PASS" in said[1].output) == ([0, 0], True)


def test_the_tutorial_finds_its_failure_and_mends_it(project):
    _, start, describe, smoke, again = blocks("tutorial.md", "sh")
    project.env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTEST_ADDOPTS": "-p rig"}
    ports = {f"5006{number}": str(free_port()) for number in (1, 2)}
    project.write("start.sh", re.sub("5006.", lambda port: ports[port[0]], blocks("tutorial.md", "bash")[0]))
    failed = project.finish(project._popen(["sh", "-ec", start + describe + smoke]))
    assert (failed.code, blocks("tutorial.md", "text")[0].strip() in failed.output) == (1, True)
    project.write("rigs.toml", (project.folder / "rigs.toml").read_text().replace("-ts 1,0", "-ts 1,1"))
    assert project.finish(project._popen(["sh", "-ec", describe.splitlines()[0] + "\n" + again])).code == 0
