"""Find the commit that broke a gate, or made it slow.

Each commit is built in a worktree of its own and run as the candidate. Those that do not build, or that the
selection cannot judge, are skipped. Exits with 0 if one commit was found, and 1 if several remain.

Both ends are run first, and the search is refused if nothing fails at --bad or if --good fails alike. A commit is bad
if it fails a test with the same cause and key. For speed, set perf.margin to about half the loss. Builds are made on
this machine, so other hosts must see the cache under the same path. Each step stops and restores production.
"""

from __future__ import annotations

import argparse
import random
import signal
import time
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.runs_folder import RUNS, make_output_folder, make_runs_folder
from pytest_rig.plan.launch import fingerprint
from pytest_rig.provision import cache_dir
from pytest_rig.provision.cache import locked
from pytest_rig.provision.compiler import toolchain
from pytest_rig.report.digest import printable
from pytest_rig.tools.bisect.git import Repository
from pytest_rig.tools.bisect.search import Search
from pytest_rig.tools.bisect.steps import Steps

_RESERVED_OPTIONS = ("--rig-candidate", "--rig-out", "--rig-resume")
"""The options of pytest that the selection may not have."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--good", required=True, metavar="REV", help="a commit that passes; its build is the baseline")
    add("--bad", required=True, metavar="REV", help="a later commit that fails")
    add("--source", required=True, type=Path, metavar="DIR", help="the git checkout; it is left as it is")
    add("--cmake", action="append", default=[], metavar="OPTION", help="e.g. --cmake=-DGGML_CUDA=ON; repeatable")
    add("--keep-baseline", action="store_true", help="use the rig's own baseline, not the good commit")
    add("--rig", metavar="NAME", help="default: --rig in the selection, or $PYTEST_RIG")
    add("--config", type=Path, metavar="FILE", help="default: the rigs.toml that pytest finds")
    add("--out", type=Path, metavar="DIR", help=f"for each step's run; default: a new folder under {RUNS}/")
    add("selection", nargs="*", metavar="-- PYTEST ARGUMENT", help="e.g. -- rigtests -m gate_perf")


def run(args: argparse.Namespace) -> int:
    """Check the options, search, and print the result. Returns 1 if more than one commit remains."""
    pytest_args = _pytest_args(args)
    source = Repository(args.source.expanduser().resolve())
    if not (source.folder / ".git").exists():
        raise InputError(f"--source {args.source}: not the top folder of a git checkout")
    good = source.commit(args.good, "--good")
    bad = source.commit(args.bad, "--bad")
    if not source.is_ancestor(good, bad):
        raise InputError(f"--good {args.good} is not an ancestor of --bad {args.bad}; are they swapped?")
    toolchain(args.cmake)
    out = _make_out_folder(args.out)

    _interrupt_on_termination()
    work_dir = cache_dir() / "builds" / f"bisect-{fingerprint([source.folder, args.cmake])}"
    has_own_baseline = args.keep_baseline or any(arg.startswith("--rig-baseline") for arg in pytest_args)
    with locked(work_dir), source.worktree(work_dir / "source", good) as tree:
        steps = Steps(tree, work_dir / "build", args.cmake, pytest_args, out)
        search = Search(steps, good, bad, work_dir / "good", good_is_baseline=not has_own_baseline, say=_say)
        suspects = search.run()

    if len(suspects) == 1:
        subject = source.describe(suspects[0]).partition(" ")[2]
        _say(f"first bad commit: {suspects[0]} {subject}")
    else:
        _say("skipped commits hide the first bad one, which is one of:")
        for commit in suspects:
            _say(f"  {source.describe(commit)}")
        if good in suspects:
            _say("  or an earlier one: --good was not shown to pass")
    _say(f"runs: {out}")
    return 0 if len(suspects) == 1 else 1


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _pytest_args(args: argparse.Namespace) -> list[str]:
    """The arguments that pytest gets at every step. They hold one seed, so that all steps have the same prompts."""
    if not args.selection:
        raise InputError("say what judges a commit, after --; for example: -- rigtests -m gate_perf --rig=NAME")
    for arg in args.selection:
        option = arg.partition("=")[0]
        if option in _RESERVED_OPTIONS:
            raise InputError(f"{option} cannot be in the selection: each step has a build and a folder of its own")
    ours = [f"--rig-seed={random.randrange(10**9)}"]
    if args.rig is not None:
        ours.append(f"--rig={args.rig}")
    if args.config is not None:
        ours.append(f"--rig-config={args.config}")
    return ours + list(args.selection)  # the selection comes last, so that its own options win


def _make_out_folder(chosen: Path | None) -> Path:
    """Make and return the folder for the steps' runs. Raises InputError if it holds anything already."""
    if chosen is None:
        chosen = make_runs_folder(Path.cwd()) / f"bisect-{time.strftime('%Y%m%d-%H%M%S')}"
    out = chosen.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} is in use; choose a new or empty folder")
    return make_output_folder(out)


def _interrupt_on_termination() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that we clean up. One that is ignored, as under nohup, stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
