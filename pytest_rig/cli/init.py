"""Write rigs.toml, conftest.py and rigtests/ for your repository.

It also proposes a rig, `here`, from the GPUs and the llama.cpp builds that it finds. A file that is already there is
never changed, but for those that --update finds as it wrote them.
"""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import pytest_rig
from pytest_rig.agent.nvidia import nvidia_gpus
from pytest_rig.agent.system import amd_gpus
from pytest_rig.agent.wire import Json
from pytest_rig.cli import update
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama import programs
from pytest_rig.llama.flags import Flags
from pytest_rig.tools.importers.assemble import UNKNOWN_BIN
from pytest_rig.tools.importers.draft import Draft, comments
from pytest_rig.tools.importers.words import live

_CONFTEST = '''"""Hooks and fixtures for the tests in rigtests/. pytest-rig itself loads through its entry point."""

collect_ignore = ["rig-runs"]
'''
_INI = "# Marks pytest's root, which a path after `--rig-baseline` would otherwise move.\n[pytest]\n"
_CONFIGS = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_WORKFLOW = ".github/workflows/rig-nightly.yml"
_PROPOSED = "here"
_THEIRS = ("rigs.toml", "conftest.py", "pytest.ini")
"""Written once, for the user to fill."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), metavar="DIR")
    parser.add_argument("--examples", action="store_true", help="also write the rigs 1xgpu, 2xrtx and 4xspark")
    parser.add_argument("--update", action="store_true", help="bring in new gates and newer files; keep edited ones")
    parser.add_argument("--ci", action="store_true", help=f"also write {_WORKFLOW}")


def _starter(with_workflow: bool) -> dict[str, str]:
    """A wheel carries the repository's own suite; in a checkout it lies beside the package."""
    package = Path(pytest_rig.__file__).parent
    home = package / "starter" if (package / "starter").is_dir() else package.parent
    paths = [home / "rigs.toml", *sorted((home / "rigtests").glob("*.py")), *[home / _WORKFLOW] * with_workflow]
    return {"conftest.py": _CONFTEST} | {p.relative_to(home).as_posix(): p.read_text(encoding="utf-8") for p in paths}


def gpus_here() -> list[Json]:
    try:
        return nvidia_gpus() + amd_gpus()
    except Exception:  # no driver, or one that does not answer
        return amd_gpus()


def _builds(folder: Path) -> list[Path]:
    """The nearest first."""
    trees = [folder, *(tree for home in (folder, folder.parent, Path.home()) for tree in sorted(home.glob("*llama*")))]
    servers = [server for tree in trees for server in sorted(tree.glob(f"build*/bin/{programs.SERVER[0]}"))]
    servers += [Path(found).resolve()] if (found := shutil.which(programs.SERVER[0])) else []
    return list(dict.fromkeys(server.parent for server in servers if os.access(server, os.X_OK)))


def _proposal(folder: Path, gpus: Sequence[Json], builds: Sequence[Path]) -> str:
    """The server on the first card and a worker on each other one. With fewer than two, a worker shares its device."""
    found = [f"GPU {gpu['index']}: {gpu['name']} ({gpu['uuid']})" for gpu in gpus] + [f"build: {b}" for b in builds]
    cards, notes = [gpu["uuid"] for gpu in gpus], ["export MODEL, or name your model here"]
    if not builds:
        notes.append("no build of llama.cpp was found; set `bin`, or export LLAMA_BIN")
    if not builds or any((builds[0] / name).exists() for name in programs.WORKER):
        server, others = cards[:1], [[card] for card in cards[1:]] or [cards]
    else:
        server, others = cards, []
        notes.append("this build has no RPC worker, so the rig has none; build it with -DGGML_RPC=ON")
    keys = {
        "model": live("MODEL", "builtin:smollm2"),
        "args": Flags.parse(["-ngl", "99", "-np", "2", "-c", "8192"]),
        "server": {"gpu": server},
        "workers": [{"name": f"worker{number}", "gpu": own} for number, own in enumerate(others, 1)],
    }
    binaries = UNKNOWN_BIN
    if builds:
        binaries = str(builds[0].relative_to(folder) if builds[0].is_relative_to(folder) else builds[0])
    head = comments(["Proposed by `pytest-rig init`, which found:", *(f"  {line}" for line in found)])
    return f"\n{head}{Draft(keys, binaries, notes=notes).toml(_PROPOSED)}"


def _write(path: Path, text: str) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_new := not os.path.lexists(path):
        path.write_text(text, encoding="utf-8")
    print(f"{'wrote' if is_new else 'kept':<7}{path}")
    return is_new


def _update(folder: Path, with_workflow: bool) -> None:
    if not (folder / "rigtests").is_dir():
        raise InputError(f"{folder / 'rigtests'} does not exist; `pytest-rig init` writes it")
    files = _starter(with_workflow or (folder / _WORKFLOW).exists())
    update.update(folder, {name: text for name, text in files.items() if name not in _THEIRS})


def run(args: argparse.Namespace) -> int:
    try:
        if args.update:
            _update(args.folder, args.ci)
        else:
            _begin(args)
    except OSError as error:
        raise InputError(f"{error.filename or args.folder}: cannot be written: {error.strerror}") from None
    return 0


def _begin(args: argparse.Namespace) -> None:
    files, folder = _starter(args.ci), Path(os.path.abspath(args.folder))
    gpus, builds = gpus_here(), _builds(folder)
    proposal = _proposal(folder, gpus, builds) if gpus or builds else ""
    if not args.examples:
        files["rigs.toml"] = Path(__file__).with_name("starter.toml").read_text(encoding="utf-8")
    files["rigs.toml"] += proposal
    if not any((each / name).exists() for each in (folder, *folder.parents) for name in _CONFIGS):
        files["pytest.ini"] = _INI
    written = [name for name, text in files.items() if _write(args.folder / name, text)]
    if ours := {name: files[name] for name in written if name not in _THEIRS}:
        update.stamp(args.folder, ours)
    if "rigs.toml" not in written:
        print(f"{proposal}\nNext: `pytest-rig check --rig=NAME`, then `pytest rigtests -m smoke --rig=NAME`.")
        return
    print("\nTry it with `pytest rigtests -m smoke --rig=local`.")
    if proposal:
        print(f"The rig `{_PROPOSED}` in rigs.toml is made of what was found: `pytest-rig check --rig={_PROPOSED}`.")
    print("For the launch that you use today: `pytest-rig import FILE --name=mine >> rigs.toml`.")
