"""The manual's examples run."""

import re
import shutil
import sys

from manual import examples


def test_the_python_examples_run(project):
    project.rig('[rigs.mine]\nextends = "base"\nperf = { prefill = [64], pairs = 2, repeats = 1 }')
    for number, text in enumerate(each.values[0] for each in examples("python")):
        name = re.match(r"# (\w+\.py)\n", text)
        project.write(name[1] if name else f"test_example_{number}.py", text)
    run = project.run(rig="mine")
    assert set(run.verdicts.values()) == {"pass"}
    assert len((project.folder / "verdicts.tsv").read_text().splitlines()) == len(run.verdicts)
    shutil.copytree(run.folder, project.folder / "rig-runs/last")
    said = [project.finish(project._popen([sys.executable, name])) for name in ("script.py", "verdicts.py")]
    assert ([each.code for each in said], "Verdict.PASS" in said[1].output) == ([0, 0], True)
