"""Find the commit that broke a gate, or made it slow.

Each commit is built in a worktree of its own and run as the candidate. Those that do not build, or that the
selection cannot judge, are skipped. Exits with 0 if one commit was found, and 1 if several remain.
"""

from __future__ import annotations

import argparse
import json
import random
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.plan.launch import fingerprint
from pytest_rig.provision import BuildError, cache_dir
from pytest_rig.provision.cache import locked
from pytest_rig.provision.compiler import toolchain
from pytest_rig.provision.trees import publish
from pytest_rig.record.folder import write_atomically
from pytest_rig.report.digest import printable
from pytest_rig.tools.bisect.git import Repository
from pytest_rig.tools.bisect.steps import Steps, Symptoms, account, mark_of, symptoms_in

_OURS = ("--rig-candidate", "--rig-out", "--rig-resume")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--good", required=True, metavar="REV", help="a commit that passes; its build is the baseline")
    add("--bad", required=True, metavar="REV", help="a later commit that fails")
    add("--source", required=True, type=Path, metavar="DIR", help="the git checkout; it is left as it is")
    add("--cmake", action="append", default=[], metavar="OPTION", help="e.g. --cmake=-DGGML_CUDA=ON; repeatable")
    add("--keep-baseline", action="store_true", help="use the rig's own baseline, not the good commit")
    add("--rig", metavar="NAME", help="or --rig in the selection, or PYTEST_RIG")
    add("--config", type=Path, metavar="FILE", help="default: the rigs.toml that pytest finds")
    add("--out", type=Path, metavar="DIR", help=f"for each step's run; default: a new folder under {RUNS}/")
    add("selection", nargs="*", metavar="-- PYTEST ARGUMENT", help="e.g. -- rigtests -m gate_perf")


def run(args: argparse.Namespace) -> int:
    words = _pytest_words(args)
    source = Repository(args.source.expanduser().resolve())
    if not (source.folder / ".git").exists():
        raise InputError(f"--source {args.source}: not the top folder of a git checkout")
    good, bad = source.commit(args.good, "--good"), source.commit(args.bad, "--bad")
    if not source.precedes(good, bad):
        raise InputError(f"--good {args.good} is not an ancestor of --bad {args.bad}; are they swapped?")
    out = (args.out or Path(RUNS, f"bisect-{time.strftime('%Y%m%d-%H%M%S')}")).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} is in use; choose a new or empty folder")
    toolchain(args.cmake)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    home = cache_dir() / "builds" / f"bisect-{fingerprint([source.folder, args.cmake])}"
    own_baseline = args.keep_baseline or any(word.startswith("--rig-baseline") for word in words)
    with locked(home), source.worktree(home / "source", good) as tree:
        search = _Search(Steps(tree, home / "build", args.cmake, words, out))
        suspects = search.run(good, bad, home / "good", is_baseline=not own_baseline)
    if len(suspects) == 1:
        print(printable(f"first bad commit: {suspects[0]} {source.describe(suspects[0]).partition(' ')[2]}"))
    else:
        print("skipped commits hide the first bad one, which is one of:")
        print(printable("\n".join(f"  {source.describe(commit)}" for commit in suspects)))
    print(printable(f"runs: {out}"))
    return int(len(suspects) > 1)


def _pytest_words(args: argparse.Namespace) -> list[str]:
    """Every step gets the same prompts, unless the selection has a seed of its own."""
    if not args.selection:
        raise InputError("say what judges a commit, after --; for example: -- rigtests -m gate_perf --rig=NAME")
    for word in args.selection:
        if (option := word.partition("=")[0]) in _OURS:
            raise InputError(f"{option} cannot be in the selection: each step has a build and a folder of its own")
    options = {"--rig-seed": random.randrange(10**9), "--rig": args.rig, "--rig-config": args.config}
    return [*(f"{name}={value}" for name, value in options.items() if value is not None), *args.selection]


@dataclass
class _Search:
    steps: Steps
    marks: list[dict[str, str]] = field(default_factory=list)

    def run(self, good: str, bad: str, kept: Path, *, is_baseline: bool) -> list[str]:
        """The commits of which one is the first bad one."""
        tree, symptoms = self.steps.tree, self._check_ends(good, bad, kept, is_baseline)
        tree.start(good, bad)
        while commit := tree.next_commit():
            folder = self.steps.folder_for(commit)
            try:
                mark, why = mark_of(self.steps.test(self.steps.build(commit, folder), folder), symptoms)
            except BuildError:
                mark, why = "skip", f"does not build; see {folder / 'build.log'}"
            self._note(commit, mark, why, folder)
            tree.mark(commit, mark)
        self._save(tree.suspects)
        return tree.suspects

    def _check_ends(self, good: str, bad: str, kept: Path, is_baseline: bool) -> Symptoms:
        """git believes whatever it is told about the ends, and would then name an innocent commit."""
        steps = self.steps
        at_good, at_bad = steps.folder_for(good), steps.folder_for(bad)
        publish(self._build_end("--good", good, at_good), kept)
        if is_baseline:
            steps.pytest_words.insert(0, f"--rig-baseline={kept}")

        record = steps.test(self._build_end("--bad", bad, at_bad), at_bad)
        if not (symptoms := symptoms_in(record)):
            told = [account(test) for test in record.tests if test.verdict is not Verdict.PASS]
            why = f" ({told[0]})" if told else ""
            raise InputError(f"no test fails at --bad {bad[:10]}{why}, so there is nothing to find; see {at_bad}")
        self._note(bad, *mark_of(record, symptoms), at_bad)

        record = steps.test(kept, at_good)
        if not (symptoms := symptoms - symptoms_in(record)):
            raise InputError(f"--good {good[:10]} fails as --bad does; choose an earlier commit; see {at_good}")
        mark, why = mark_of(record, symptoms)
        self._note(good, "good", why if mark == "good" else f"taken on trust: {why}", at_good)
        return symptoms

    def _build_end(self, option: str, commit: str, folder: Path) -> Path:
        try:
            return self.steps.build(commit, folder)
        except BuildError as error:
            raise InputError(f"{option} {commit[:10]} must build: {error}") from None

    def _note(self, commit: str, mark: str, why: str, folder: Path) -> None:
        print(printable(f"{mark:<5}{self.steps.tree.describe(commit)}\n     {why}"), flush=True)
        self.marks.append({"commit": commit, "mark": mark, "why": why, "run": folder.name})
        self._save(None)

    def _save(self, suspects: list[str] | None) -> None:
        """After every step, so that a search that is cut short can be taken up from its last good and bad."""
        text = json.dumps({"steps": self.marks, "suspects": suspects}, indent=2)
        write_atomically(self.steps.out / "bisect.json", text + "\n")
