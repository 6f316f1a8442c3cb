"""Test a new build against the one that production runs, and with --switch move production to it.

It runs your rigtests/, or else the packaged suite, as a release. Exits with 0 if the verdict is "deploy" and a switch
that was made has held, or if there was nothing to do.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from pytest_rig import provision
from pytest_rig.agent.secrets import Secrets
from pytest_rig.cli.moving import interrupt_on_termination, move_production, note, one_rig, say
from pytest_rig.cli.rig_options import add_rig_options, duration, hosts_of
from pytest_rig.config.candidate import with_changed_candidate
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, InputError, Release, RigFault
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.plan.launch import BUILTIN
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import folder_of, new_folder, read_record
from pytest_rig.record.model import RunRecord
from pytest_rig.report.digest import printable
from pytest_rig.report.screen import screen
from pytest_rig.runtime.preflight import connect, raise_problems
from pytest_rig.tools.upgrade import log
from pytest_rig.tools.upgrade.bisecting import bisect_releases
from pytest_rig.tools.upgrade.fetching import fetch
from pytest_rig.tools.upgrade.preparing import Production, name_of_folder, switch_of
from pytest_rig.tools.upgrade.steps import Row, Steps
from pytest_rig.tools.upgrade.suite import pytest_options, run_release
from pytest_rig.tools.upgrade.switching import Outcome, holding, link_states
from pytest_rig.tools.upgrade.targets import Target, release_number, resolve_target
from pytest_rig.tools.upgrade.trust import Build, Plan, show_time

_LATEST = "latest"
_NOTIFY_SECONDS = 60


class _NothingToDo(Exception):
    """The upgrade is not needed. The message says why."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    targets = "a release tag, latest (the default), pr:NUMBER, a git ref, image:NAME or a folder of binaries"
    add("target", nargs="?", metavar="TARGET", help=f"{targets}; or an earlier upgrade's run, which is not repeated")
    add_rig_options(parser)
    add("--switch", action="store_true", help='on "deploy", move production to the new build')
    add("--bisect", action="store_true", help='on "do not deploy", find the first bad release')
    add("--args", metavar="FLAGS", help="further flags for the new side's server; write it with =")
    add("--model", metavar="FILE", help="another model for the new side")
    add("--out", type=Path, metavar="DIR", help=f"the run's folder; default: a new one under {RUNS}/")
    add("--wait", type=duration, default=0, metavar="DURATION", help="queue this long for a busy rig")
    add("--rig-deadline", type=duration, metavar="DURATION", help="end by then; 10 min are kept for the restore")
    add("--rig-soak", type=duration, metavar="DURATION", help="soak your own launch for this long")
    add("--rig-resume", type=Path, metavar="RUN", help="keep the passes of an earlier run, where nothing has changed")
    add("--skip-refused", action="store_true", help="leave alone a target that has failed, or was rolled back")
    add("--notify", metavar="COMMAND", help="a shell command that is given the result on its standard input")


def run(args: argparse.Namespace) -> int:
    interrupt_on_termination()
    try:
        return _Upgrade(args, one_rig(args)).run()
    except _NothingToDo as reason:
        say(str(reason))
        return 0
    except (InputError, RigFault, OSError) as error:
        _notify(args, f"the upgrade of {args.rig} failed: {error}\n", "error", None)
        raise


class _Upgrade:
    def __init__(self, args: argparse.Namespace, rig: RigConfig) -> None:
        self._args = args
        self._rig = rig
        self._steps = Steps(rig)
        self._changes_launch = args.args is not None or args.model is not None
        self._target: Target | None = None
        self._running_folder: str | None = None

    def run(self) -> int:
        args = self._args
        if args.target and (folder_of(Path(args.target)) / RECORD).is_file():
            folder = folder_of(Path(args.target)).resolve()
            plan, record = self._earlier_run(folder)
        else:
            plan = self._plan()
            with new_folder(self._rig.file.parent, args.out, [self._rig.name]) as made:
                folder = made.resolve()
                plan.write(folder)
            say(f"testing {plan.new.name} against {plan.old.name}")
            resume = [f"--rig-resume={args.rig_resume}"] if args.rig_resume else []
            record = run_release(self._rig, plan, folder, [*_time_options(args), *resume])
            note(self._rig, self._entry(plan, record, folder))
        return self._conclude(plan, record, folder)

    def _earlier_run(self, folder: Path) -> tuple[Plan, RunRecord]:
        args = self._args
        if self._changes_launch or args.out or args.bisect:
            raise InputError("an earlier run is not repeated, so --args, --model, --out and --bisect do not go with it")
        plan = Plan.read(folder)
        record = read_record(folder)
        if plan.rig != self._rig.name or plan.rig not in record.rigs:
            raise InputError(f"{folder} is a run of the rig {plan.rig}, not of {self._rig.name}")
        self._refuse_unfit_switch(plan.changes_launch, plan.is_pull_request)
        if args.switch and plan.can_switch:
            with hosts_of(self._rig) as hosts:
                raise_problems(connect(hosts))
                if {host or "": state.target for host, state in link_states(hosts).items()} == plan.new.targets:
                    raise _NothingToDo(self._already_on(Production(hosts)))
        return plan, record

    def _refuse_unfit_switch(self, changes_launch: bool, is_pull_request: bool) -> None:
        """A switch moves only the link. It must leave production as the very thing that was compared with it."""
        if self._args.switch and changes_launch:
            problem = "--switch edits no unit or script, so production would not get what --args or --model has tested"
            raise InputError(f"{problem}; leave --switch out, and the step to take is printed")
        if self._args.switch and is_pull_request:
            problem = "a pull request is compared with its merge base, which says nothing of what production runs"
            raise InputError(f"{problem}; leave --switch out, and the command that moves to its build is printed")

    def _plan(self) -> Plan:
        """Fetch the target, and decide what is compared. Raises _NothingToDo if production needs no upgrade."""
        args = self._args
        if self._changes_launch:
            with_changed_candidate(self._rig, args.args, args.model)  # so that a mistake costs no download
        self._refuse_unfit_switch(self._changes_launch, (args.target or "").startswith("pr:"))
        self._finish_earlier_switch()
        with hosts_of(self._rig) as hosts:
            raise_problems(connect(hosts))
            production = Production(hosts)
            self._running_folder = production.folder
            if args.target or not self._changes_launch:
                self._target = resolve_target(self._rig, args.target or _LATEST)
            plan = self._plan_for(production, self._target)
        plan.args = args.args
        plan.model = args.model
        return plan

    def _finish_earlier_switch(self) -> None:
        """What production runs cannot be read off the link while a switch is under way, or was cut short."""
        if self._rig.upgrade.link:
            with hosts_of(self._rig) as hosts, holding(hosts, self._args.wait, say) as lease:
                for line in lease.notes:
                    say(line)

    def _plan_for(self, production: Production, target: Target | None) -> Plan:
        if target is None:
            return production.plan(Build(name=f"{production.name} with the new launch"), None)
        key = "" if self._changes_launch else f"{target.kind}:{target.name}"
        if key:
            self._require_news(production, target, key)
        folder = fetch(self._rig, target, production.folder)
        if folder == BUILTIN:
            folder = str(provision.builtin_bin())
        if key and not target.base and production.runs(folder):
            raise _NothingToDo(self._already_on(production))
        name = name_of_folder(folder) if target.kind == "folder" else target.label
        plan = production.plan(Build(name=name, key=key), folder)
        if target.base:
            plan.is_pull_request = True
            plan.old = Build(name=target.base.label)
            plan.old_folder = fetch(self._rig, target.base, production.folder)
        elif stale := production.stale_program():
            say(f"the running server was started from {stale}; the baseline is {production.folder}, as the rig says")
        return plan

    def _require_news(self, production: Production, target: Target, key: str) -> None:
        """Raise _NothingToDo for a target that is not worth its download."""
        running = release_number(production.name)
        wanted = release_number(target.name) if target.kind == "release" else None
        if wanted and wanted == running:
            raise _NothingToDo(self._already_on(production))
        if wanted and running and wanted < running and (self._args.target or _LATEST) == _LATEST:
            raise _NothingToDo(
                f"{self._rig.name} is on {production.name}, which is newer than the latest, {target.name}"
            )
        refusal = log.refusal_of(self._rig.file.parent / RUNS, self._rig.name, key)
        if refusal and self._args.skip_refused:
            what = refusal.outcome or "do not deploy"
            raise _NothingToDo(f"{target.label} is not tried again: {what}, {show_time(refusal.at)}")

    def _already_on(self, production: Production) -> str:
        message = f"{self._rig.name} is already on {production.name}"
        if stale := production.stale_program():
            return f"{message}, but the running server was started from {stale}; restart it"
        return f"{message}; there is nothing to do"

    def _entry(self, plan: Plan, record: RunRecord, folder: Path, outcome: str = "") -> log.Entry:
        return log.Entry(
            rig=plan.rig,
            old=plan.old.name,
            new=plan.new.name,
            key=plan.new.key,
            verdict=record.rigs[plan.rig].release,
            outcome=outcome,
            run=str(folder),
        )

    def _conclude(self, plan: Plan, record: RunRecord, folder: Path) -> int:
        """Act on the verdict, show the last screen, and return the exit status."""
        verdict = record.rigs[plan.rig].release
        has_succeeded = verdict is Release.DEPLOY and record.succeeded
        result = str(verdict)
        if has_succeeded and self._args.switch and plan.can_switch:
            rows, result = self._switch(plan, record, folder)
            has_succeeded = result in (Outcome.SWITCHED, Outcome.LINK_MOVED)
        elif has_succeeded:
            rows = self._steps.after_deploy(plan, folder)
        else:
            rows = self._steps.if_there_was_no_room(record)
            if not rows and plan.is_pull_request and verdict is Release.DO_NOT_DEPLOY:
                rows = [("next", "tell its author; the scripts in reproduce/, beside summary.md, show each fault")]
            if self._args.bisect and verdict is Release.DO_NOT_DEPLOY:
                rows = self._bisect(plan, folder) or rows
                record = read_record(folder)

        secrets = Secrets()
        secrets.learn(self._rig.model_dump())
        secrets.learn([text for _, text in rows])
        rows = [(label, secrets.hide(text)) for label, text in rows]
        names = {"baseline": plan.old.name, "candidate": plan.new.name}
        plain = screen(record, plan.rig, folder, width=100, colour=False, steps=rows, names=names)
        _notify(self._args, plain, result.replace(" ", "-"), folder)
        width = shutil.get_terminal_size().columns
        colour = sys.stdout.isatty() and "NO_COLOR" not in os.environ
        print(screen(record, plan.rig, folder, width=width, colour=colour, steps=rows, names=names), end="")
        return 0 if has_succeeded else 1

    def _switch(self, plan: Plan, record: RunRecord, folder: Path) -> tuple[list[Row], str]:
        """Returns the rows that say what happened, and that in a word or two."""
        try:
            switch, ending = move_production(
                self._rig, lambda hosts: switch_of(hosts, plan, record, folder), self._args.wait
            )
        except RigFault as fault:
            rows = [("no switch", f"{fault.finding.message}. Production was not touched")]
            if fault.finding.cause is Cause.WRONG_BUILD:
                rows += [("next", "test it again:"), ("", self._steps.command("upgrade", _target_of(plan), "--switch"))]
            else:
                rows += [("next", "fix that, and run:"), ("", self._steps.switch_command(folder))]
            return rows, "not switched"
        note(self._rig, self._entry(plan, record, folder, ending.outcome))
        return self._steps.after_switch(switch, ending), "alarm" if ending.alarm else ending.outcome

    def _bisect(self, plan: Plan, folder: Path) -> list[Row]:
        if self._target is None:
            return [("bisect", "only the launch has changed, so there are no releases to search")]
        options = [*pytest_options(self._rig, plan), *_time_options(self._args)]
        try:
            found = bisect_releases(self._rig, folder, self._target, options, say=say, like=self._running_folder)
        except (InputError, RigFault) as error:
            return [("bisect", str(error).partition("\n")[0])]
        rows = [("" if number else "bisect", line) for number, line in enumerate(found.lines)]
        if found.last_good and found.last_good != plan.old.name:
            flags = ["--switch"] if self._args.switch else []
            rows.append(("next", self._steps.command("upgrade", found.last_good, *flags)))
        return rows


def _time_options(args: argparse.Namespace) -> list[str]:
    """The durations that were given, as pytest's options."""
    seconds = {"--rig-wait": args.wait or None, "--rig-deadline": args.rig_deadline, "--rig-soak": args.rig_soak}
    return [f"{option}={value:f}s" for option, value in seconds.items() if value is not None]


def _target_of(plan: Plan) -> str:
    """The word that names a plan's new build on the command line."""
    kind, _, name = plan.new.key.partition(":")
    return name if kind == "release" else str(plan.new_folder)


def _notify(args: argparse.Namespace, text: str, result: str, folder: Path | None) -> None:
    """Run the command of --notify. The text quotes models and logs, so it goes to its stdin and into no shell."""
    if not args.notify:
        return
    env = os.environ | {"PYTEST_RIG_NAME": args.rig or "", "PYTEST_RIG_RESULT": result}
    env["PYTEST_RIG_RUN"] = str(folder or "")
    try:
        subprocess.run(args.notify, shell=True, input=text.encode(), env=env, timeout=_NOTIFY_SECONDS, check=True)
    except subprocess.CalledProcessError as error:
        _complain(f"exited with status {error.returncode}")
    except subprocess.TimeoutExpired:
        _complain(f"did not end in {_NOTIFY_SECONDS} s")


def _complain(problem: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(f"pytest-rig: the command of --notify {problem}"), file=sys.stderr)
