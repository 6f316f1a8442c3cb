"""Write rigs.toml, conftest.py and rigtests/ for your repository.

It also proposes a rig, `here`, from the GPUs and the llama.cpp builds that it finds. A file that is already there is
never changed, except that --update replaces the suite's files that you have not edited.

Builds are looked for as build*/bin/llama-server in DIR and in folders named *llama* in DIR, beside it and in your home
folder, and then on PATH. --update knows the unedited files by rigtests/.written.json, so commit that.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.agent.nvidia import nvidia_gpus
from pytest_rig.agent.system import amd_gpus
from pytest_rig.agent.wire import Json
from pytest_rig.cli import update
from pytest_rig.config.load import load_config
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.runs_folder import RUNS, make_runs_folder
from pytest_rig.core.text import read_text
from pytest_rig.llama import programs
from pytest_rig.llama.flags import Flags
from pytest_rig.record.folder import write_atomically
from pytest_rig.tools.importers.assemble import UNKNOWN_BIN
from pytest_rig.tools.importers.draft import Draft, as_comments
from pytest_rig.tools.importers.words import open_variable
from pytest_rig.tools.upgrade import timer
from pytest_rig.tools.upgrade.suite import shipped_folder

_CONFTEST = '''"""Hooks and fixtures for the tests in rigtests/. pytest-rig itself loads through its entry point."""

collect_ignore = ["rig-runs"]
'''
_PYTEST_INI = "# Marks pytest's root, which a path after `--rig-baseline` would otherwise move.\n[pytest]\n"
_GITIGNORE = f"# Runs hold logs and prompts, and do not belong in a repository.\n{RUNS}/\n"
_PYTEST_CONFIG_FILES = (
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg"),
)
_WORKFLOW = ".github/workflows/rig-nightly.yml"
_PROPOSED_RIG = "here"
_NIGHT = "03:00"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="default: the current folder"
    )
    parser.add_argument("--examples", action="store_true", help="also write the rigs 1xgpu, 2xrtx and 4xspark")
    parser.add_argument("--update", action="store_true", help="bring in new gates and newer files; keep edited ones")
    parser.add_argument("--ci", action="store_true", help=f"also write {_WORKFLOW}")
    timer_options = parser.add_argument_group("a nightly upgrade")
    timer_options.add_argument("--timer", action="store_true", help="write only a systemd service and timer")
    timer_options.add_argument("--rig", metavar="NAME", help="the timer's rig, if rigs.toml has several")
    timer_options.add_argument("--at", metavar="HH:MM", help=f"default: {_NIGHT}")
    timer_options.add_argument("--notify", metavar="COMMAND", help="a shell command that is given each result on stdin")


def run(args: argparse.Namespace) -> int:
    if args.timer and (args.update or args.examples or args.ci):
        raise InputError("--timer writes only the timer; run `init` apart for --update, --examples or --ci")
    if not args.timer and (args.rig or args.at or args.notify):
        raise InputError("--rig, --at and --notify are options of --timer")
    try:
        if args.timer:
            _write_timer(args.folder, args.rig, args.at or _NIGHT, args.notify)
        elif args.update:
            _update(args.folder, with_workflow=args.ci)
        else:
            _create(args.folder, with_examples=args.examples, with_workflow=args.ci)
    except OSError as error:
        if not error.filename:  # it is about stdout, which `main` reports
            raise
        problem = f"{error.filename}: cannot be written: {error.strerror}"
        raise InputError(f"{problem}; fix that, and run the same command again") from None
    return 0


def _write_timer(folder: Path, rig_name: str | None, at: str, notify: str | None) -> None:
    """Write the units of a nightly upgrade into the project, and print how to turn them on. Nothing is installed."""
    config = load_config(folder / "rigs.toml")
    if rig_name is None and len(config.rigs) > 1:
        raise InputError(f"give --rig=NAME; {config.path} has: {', '.join(config.rigs)}")
    rig = config.rig(rig_name or next(iter(config.rigs)))
    units = {config.path.with_name(name): text for name, text in timer.unit_files(rig, at, notify).items()}
    for path, text in units.items():
        if path.exists() and read_text(path) != text:
            raise InputError(f"{path} exists, and differs from what would be written; edit it, or remove it first")
    for path, text in units.items():
        _write_if_missing(path, text)

    service, timer_unit = (shlex.quote(str(path)) for path in units)
    systemctl = "systemctl" if os.geteuid() == 0 else "systemctl --user"
    if timer.switches(rig):
        print(f'\nEach night at {at} it tests the latest release, and on "deploy" moves production to it.')
    else:
        print(f"\nEach night at {at} it tests the latest release. It does not move production: for that the rig needs")
        print("`upgrade.link`, and production's `stop` and `start`.")
    if not notify:
        print("The result goes to the journal. To be told it, write the units with --notify=COMMAND.")
    print(f"Turn it on:\n  {systemctl} link {service}\n  {systemctl} enable --now {timer_unit}")
    if os.geteuid():
        print("  loginctl enable-linger")


def _update(folder: Path, with_workflow: bool) -> None:
    if not (folder / "rigtests").is_dir():
        raise InputError(f"{folder / 'rigtests'} does not exist; `pytest-rig init` writes it")
    update.update_suite(folder, _suite_files(with_workflow or (folder / _WORKFLOW).exists()))


def _create(folder: Path, with_examples: bool, with_workflow: bool) -> None:
    """Write each file that is missing, and say what to do next. A second run finishes one that was cut short."""
    absolute_folder = Path(os.path.abspath(folder))
    proposal = _proposed_rig(absolute_folder, gpus_here(), _find_builds(absolute_folder))
    rigs_file = shipped_folder() / "rigs.toml" if with_examples else Path(__file__).with_name("starter.toml")

    _write_if_missing(folder / "conftest.py", _CONFTEST)
    wrote_rigs = _write_if_missing(folder / "rigs.toml", rigs_file.read_text(encoding="utf-8") + proposal)
    suite = _suite_files(with_workflow)
    for name, text in suite.items():
        _write_if_missing(folder / name, text)
    update.record_unedited(folder, suite)
    if not _has_pytest_config(absolute_folder):
        _write_if_missing(folder / "pytest.ini", _PYTEST_INI)
    if not _write_if_missing(folder / ".gitignore", _GITIGNORE):
        make_runs_folder(folder)  # it gets a .gitignore of its own, so the user's needs no change

    if with_workflow:
        print("\nThe workflow needs a self-hosted runner on each rig, and the repository variables at its top.")
    if not wrote_rigs:
        if proposal:
            print(f"\nYour rigs.toml is unchanged. This rig is made of what was found, in case you need one:{proposal}")
        print("\nNext: `pytest-rig check --rig=NAME`, then `pytest rigtests -m smoke --rig=NAME`.")
        return
    print("\nTry it with `pytest rigtests -m smoke --rig=local`.")
    if proposal:
        check = f"pytest-rig check --rig={_PROPOSED_RIG}"
        print(f"The rig `{_PROPOSED_RIG}` in rigs.toml is made of what was found: `{check}`.")
    print("For the launch that you use today: `pytest-rig import FILE --name=mine >> rigs.toml`.")


def _write_if_missing(path: Path, text: str) -> bool:
    """Write a file, whole or not at all, unless something is at its path. Return whether it was written."""
    if os.path.lexists(path):
        print(f"kept   {path}")
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text)
    print(f"wrote  {path}")
    return True


def _has_pytest_config(folder: Path) -> bool:
    """Return whether the folder, or one above it, has a file that marks pytest's root."""
    for candidate in (folder, *folder.parents):
        if any((candidate / name).exists() for name in _PYTEST_CONFIG_FILES):
            return True
    return False


def _suite_files(with_workflow: bool) -> dict[str, str]:
    """Return the text of each shipped file that --update keeps current, by its path in the user's project."""
    folder = shipped_folder()
    paths = sorted((folder / "rigtests").glob("*.py"))
    if with_workflow:
        paths.append(folder / _WORKFLOW)
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def gpus_here() -> list[Json]:
    """Return this machine's NVIDIA and AMD cards."""
    try:
        return nvidia_gpus() + amd_gpus()
    except Exception:  # NVIDIA's driver is missing, or does not answer
        return amd_gpus()


def _find_builds(folder: Path) -> list[Path]:
    """Return the folders that hold a llama-server, the nearest first: in the project, beside it, at home, on PATH."""
    server_name = programs.SERVER[0]
    source_trees = [folder]
    for parent in (folder, folder.parent, Path.home()):
        source_trees += sorted(parent.glob("*llama*"))
    servers = []
    for tree in source_trees:
        servers += sorted(tree.glob(f"build*/bin/{server_name}"))
    if on_path := shutil.which(server_name):
        servers.append(Path(on_path).resolve())
    return list(dict.fromkeys(server.parent for server in servers if os.access(server, os.X_OK)))


def _proposed_rig(folder: Path, gpus: Sequence[Json], builds: Sequence[Path]) -> str:
    """Return the TOML of a rig that uses these GPUs and the first of these builds; empty if there are neither."""
    if not gpus and not builds:
        return ""
    notes = ["export MODEL, or name your model here"]
    if builds:
        build = builds[0]
        binaries = str(build.relative_to(folder) if build.is_relative_to(folder) else build)
        has_worker = any((build / name).exists() for name in programs.WORKER)
    else:
        binaries = UNKNOWN_BIN
        has_worker = True
        notes.append("no build of llama.cpp was found; set `bin`, or export LLAMA_BIN")

    cards = [gpu["uuid"] for gpu in gpus]
    if has_worker:
        # The server gets the first card, and a worker each other one. With fewer than two, they share the device.
        server_cards = cards[:1]
        cards_by_worker = [[card] for card in cards[1:]] or [cards]
    else:
        server_cards = cards
        cards_by_worker = []
        notes.append("this build has no RPC worker, so the rig has none; build it with -DGGML_RPC=ON")
    keys = {
        "model": open_variable("MODEL", "builtin:smollm2"),
        "args": Flags.parse(["-ngl", "99", "-np", "2", "-c", "8192"]),
        "server": {"gpu": server_cards},
        "workers": [{"name": f"worker{number}", "gpu": own} for number, own in enumerate(cards_by_worker, 1)],
    }

    header = ["Proposed by `pytest-rig init`, which found:"]
    header += [f"  GPU {gpu['index']}: {gpu['name']} ({gpu['uuid']})" for gpu in gpus]
    header += [f"  build: {path}" for path in builds]
    return "\n" + as_comments(header) + Draft(keys, binaries, notes=notes).toml(_PROPOSED_RIG)
