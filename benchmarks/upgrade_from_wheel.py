"""From an empty folder and the installed wheel: import, upgrade --switch and rollback, with two real builds.

    python benchmarks/upgrade_from_wheel.py OLD_BIN NEW_BIN [--script] [--model tiny-recall] [--args FLAGS]

Both builds are repacked as upstream's archives are. Production starts from a link to the old one, and the new one is
published on a stand-in for GitHub, on loopback. The packaged suite decides, so this takes minutes. A client asks
production throughout, and only the old build, and after the verdict the new one, may ever answer it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from fakes.github import GitHub
from linked_production import LinkedProduction
from support import REPOSITORY, eventually

from pytest_rig.llama.programs import is_own_library

PROGRAMS = (
    "llama",
    "llama-server",
    "ggml-rpc-server",
    "rpc-server",
    "llama-bench",
    "llama-perplexity",
    "llama-fit-params",
)
PREFIX_RPATH = b"$ORIGIN/../lib\0"


def repack(binaries, folder, others):
    """Put a build's programs and own libraries side by side. The rest of a prefix's lib/ is linked into `others`."""
    folder.mkdir()
    for path in (*binaries.iterdir(), *binaries.parent.glob("lib/*.so*")):
        if path.name not in PROGRAMS and not is_own_library(path.name):
            if path.parent != binaries:
                (others / path.name).unlink(missing_ok=True)
                (others / path.name).symlink_to(path)
        elif path.is_symlink():
            (folder / path.name).symlink_to(path.resolve().name)
        else:
            content = path.read_bytes().replace(PREFIX_RPATH, b"$ORIGIN".ljust(len(PREFIX_RPATH), b"\0"))
            (folder / path.name).write_bytes(content)
            shutil.copymode(path, folder / path.name)
    return folder


def install_wheel(folder):
    """Returns the `pytest-rig` of a new environment. Its dependencies are borrowed from this one."""
    quietly = {"check": True, "stdout": subprocess.DEVNULL, "env": os.environ | {"PYTHONPATH": ""}}
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, REPOSITORY], **quietly)
    venv = folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], **quietly)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed"]
    subprocess.run([*pip, *folder.glob("*.whl")], **quietly)
    return venv / "bin/pytest-rig"


def play(args, folder):
    others = folder / "other-libraries"
    others.mkdir()
    old = repack(args.old.resolve(), folder / "llama-b1000", others)
    new = repack(args.new.resolve(), folder / "new", others)
    program = install_wheel(folder)
    production = LinkedProduction(folder / "production", old=old, model=args.model, args=args.args)
    if any(others.iterdir()):
        production.script.write_text(production.script.read_text().replace("exec", f"LD_LIBRARY_PATH={others} exec", 1))
        production.unit.write_text(f"{production.unit.read_text()}Environment=LD_LIBRARY_PATH={others}\n")
    home = folder / "empty"
    home.mkdir()

    def run(*words, **options):
        print(f"\n$ pytest-rig {' '.join(map(str, words))}", flush=True)
        env = os.environ | production.env | {"PYTEST_RIG_RELEASES": github.releases, "PYTHONPATH": ""}
        status = subprocess.run([program, *words], cwd=home, env=env, **options).returncode
        if status:
            sys.exit(f"FAILED with status {status}")

    def restart_by_hand():
        if args.script:
            production.kill()
            production.start()

    with GitHub(folder / "github") as github:
        github.publish("b2000", new, platforms=("ubuntu-x64", "ubuntu-vulkan-x64"))
        production.start()
        try:
            with production.polled() as answered:
                with (home / "rigs.toml").open("a") as file:
                    run("import", production.script if args.script else production.unit, "--name=mine", stdout=file)
                began = time.monotonic()
                run("upgrade", "--rig=mine", "--switch")
                seconds = time.monotonic() - began
                restart_by_hand()
                eventually(lambda: len(answered) >= 2)
                run("status", "--rig=mine")
                run("rollback", "--rig=mine")
                restart_by_hand()
                eventually(lambda: len(answered) >= 3)
                run("history", "--upgrades")
        finally:
            production.kill()
    names = [Path(build).name.removeprefix("llama-").partition("-")[0] for build in answered]
    (record,) = home.glob("rig-runs/*/run.json")
    downtime = json.loads(record.read_text())["rigs"]["mine"]["downtime"]
    print(f"\nthe upgrade took {seconds:.0f} s, and its test {downtime} s of downtime; the client met {names}")
    return names == ["b1000", "b2000", "b1000"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path, metavar="OLD_BIN")
    parser.add_argument("new", type=Path, metavar="NEW_BIN")
    parser.add_argument("--script", action="store_true", help="import a plain script, and restart its server by hand")
    parser.add_argument("--model", default="tiny-recall", help="a built-in one")
    parser.add_argument("--args", default="-c 8192 -np 2 -t 1")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True)
        return not play(args, args.keep.resolve())
    with tempfile.TemporaryDirectory() as folder:
        return not play(args, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
