"""The clean smoke run under many seeds: every verdict but a pass is a false alarm.

python benchmarks/false_alarms.py --seeds 20
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("-m", dest="markers", default="smoke")
    args = parser.parse_args()
    alarms = tests = 0
    for seed in range(1, args.seeds + 1):
        with tempfile.TemporaryDirectory() as folder:
            argv = [
                "pytest",
                "rigtests",
                "-m",
                args.markers,
                "--rig=local",
                f"--rig-seed={seed}",
                f"--rig-out={folder}",
            ]
            env = os.environ | {"PYTEST_RIG_STATE_DIR": f"{folder}/state"}
            subprocess.run([sys.executable, "-m", *argv], cwd=ROOT, env=env, capture_output=True)
            record = json.loads(Path(folder, "run.json").read_text())
        bad = [test for test in record["tests"] if test["verdict"] != "pass"]
        alarms, tests = alarms + (bool(bad) or record["verdict"] != "pass"), tests + len(record["tests"])
        metrics = [(name, metric["value"]) for test in record["tests"] for name, metric in test["metrics"].items()]
        least = {
            kind: min((v for name, v in metrics if name.startswith(kind)), default=None)
            for kind in ("recall", "overlap")
        }
        print(f"seed {seed}: {record['verdict']} in {record['seconds']:.0f} s; least {least}", flush=True)
        for test in bad:
            print(f"  {test['id']}: {test['message']}")
    print(f"{alarms} of {args.seeds} runs ({tests} tests) raised a false alarm")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
