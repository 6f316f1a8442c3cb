"""`upgrade --bisect` among 30 releases with gaps, of which the later ones have a planted regression.

    python benchmarks/bisect_releases.py --bin DIR [--fault NAME] [--first-bad N...]

DIR is the build that regressions.py makes, in which the variable FAULT switches a regression on. Each release is an
archive of that build, served on loopback, whose llama-server is a script that sets the variable or does not.
PYTEST_ADDOPTS="-k parsed_back" shortens the first run to the test that finds the default fault.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from fakes.github import GitHub  # noqa: E402

RELEASES = 30


def release_folder(folder, binaries, fault):
    shutil.copytree(binaries, folder, symlinks=True)
    (folder / "llama-server").rename(folder / "server")
    (folder / "llama-server").write_text(f'#!/bin/sh\nFAULT={fault} exec "$(dirname "$0")/server" "$@"\n')
    (folder / "llama-server").chmod(0o755)
    return folder


def trial(work, binaries, fault, first_bad):
    """Returns whether the right release was found in at most six tries."""
    numbers = sorted(random.Random(first_bad).sample(range(7701, 7760), RELEASES + 4))
    lacking = numbers[3::9]  # these have an archive only for another platform
    numbers = [number for number in numbers if number not in lacking]
    good = release_folder(work / "llama-b7700", binaries, "none")
    bad = release_folder(work / "bad", binaries, fault)
    (work / "current").symlink_to(good)
    with GitHub(work / "github") as github:
        github.publish("b0", good)
        github.publish("b1", bad)
        for number in sorted(numbers + lacking):
            packed = next((work / "github" / ("b1" if number >= numbers[first_bad - 1] else "b0")).iterdir())
            platform = "ubuntu-arm64" if number in lacking else "ubuntu-x64"
            path = github.add_file(f"b{number}", f"llama-b{number}-bin-{platform}.tar.gz")
            path.unlink()
            path.hardlink_to(packed)
        (work / "rigs.toml").write_text(
            '[rigs.r]\nmodel = "builtin:tiny"\nargs = "--jinja -t 1 -c 4096"\nvariants.candidate.bin = "current"\n'
            f'upgrade = {{ releases = "{github.releases}", link = "current", platform = "ubuntu-x64" }}\n'
        )
        argv = [
            sys.executable,
            "-m",
            "pytest_rig.cli",
            "upgrade",
            f"b{numbers[-1]}",
            "--rig=r",
            "--bisect",
            "--out=run",
        ]
        began = time.monotonic()
        subprocess.run(argv, cwd=work, env=os.environ | {"PYTEST_RIG_STATE_DIR": str(work / "state")})

    found = json.loads((work / "run/run.json").read_text())["rigs"]["r"].get("first_bad")
    tries = [json.loads(path.read_text()) for path in work.glob("run/bisect/*/run.json")]
    on_the_rig = sum(any(not test["stand_in"] for test in record["tests"]) for record in tries)
    print(
        f"planted in b{numbers[first_bad - 1]}, number {first_bad} of {len(numbers)}; found {found} in {len(tries)} "
        f"tries, {on_the_rig} of them on the rig's own launch; {sum(record['seconds'] for record in tries):.0f} s "
        f"in tries, {time.monotonic() - began:.0f} s in all"
    )
    return found == f"b{numbers[first_bad - 1]}" and len(tries) <= 6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("--fault", default="calls-have-no-id", help="a name in regressions.toml")
    parser.add_argument("--first-bad", type=int, nargs="+", default=[19], help=f"from 1 to {RELEASES}")
    args = parser.parse_args()
    results = []
    for first_bad in args.first_bad:
        with tempfile.TemporaryDirectory() as work:
            results.append(trial(Path(work), args.bin, args.fault, first_bad))
    print(f"{sum(results)} of {len(results)} found in at most 6 tries")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
