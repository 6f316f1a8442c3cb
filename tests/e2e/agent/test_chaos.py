"""A few rounds of the chaos benchmark."""

import subprocess
import sys

from support import REPOSITORY


def test_a_few_rounds_leave_the_rig_as_it_was(llama_bin):
    argv = [sys.executable, REPOSITORY / "benchmarks/chaos.py", "--rounds=2", "--seed=1"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert "2 rounds: 0 orphans, 0 stuck locks, 0 missed restores" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0
