"""Folders of runs that have nothing but a record, for the tests of the history."""

import json
import random

from pytest_rig.cli import main

TEST = "rigtests/test_x.py::test_speed[rig=r]"


def write(runs, number, rate, *, rig="r", shape="s", model="m", title="Prefill of 512 tokens", name=None, **test):
    metrics = {name or "prefill_rate": {"value": rate, "unit": "t/s"}, "depth": {"value": 9, "unit": "tokens"}}
    launch = {"variant": "candidate", "shape": shape, "key": f"binaries of run {number}"}
    boot = launch | {"model": {"path": "/m.gguf", "sampled_sha256": model}, "build": f"b{number}"}
    test = {"id": TEST, "rig": rig, "verdict": "pass", "metrics": metrics, "launches": [launch], "boots": [1]} | test
    test["steps"] = [{"title": title, "metrics": metrics}]
    record = {"format": 1, "verdict": test["verdict"], "seed": 2**70, "started": 1.7e9 + number * 86400}
    folder = runs / f"run-{99 - number}"  # names do not give the order
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps(record | {"rigs": {rig: {"launches": [boot]}}, "tests": [test]}))
    return folder


def noisy(runs, levels):
    rng = random.Random(1)
    return [write(runs, number, level * rng.gauss(1, 0.01)) for number, level in enumerate(levels)]


def cli(capsys, *words):
    capsys.readouterr()
    code = main(list(map(str, words)))
    return code, "".join(capsys.readouterr())
