"""Find the largest context, the best split or the fastest flags that keep the floor.

It takes the rig as a run does, and prints what to change; it edits no file of yours. Run it again to go on after an
interruption.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_rig.agent.secrets import Secrets
from pytest_rig.cli.rig_options import add_rig_options, duration, rigs_of
from pytest_rig.cli.tables import print_table
from pytest_rig.config.rig import CANDIDATE
from pytest_rig.config.units import MIB, parse_size, show_size
from pytest_rig.core.outcomes import DeadlineReached, InputError, NotApplicable, RigFault
from pytest_rig.plan.launch import Launch, Request, fingerprint, resolve
from pytest_rig.report import digest
from pytest_rig.runtime.standalone import hold
from pytest_rig.tools.tune import goals
from pytest_rig.tools.tune.capacity import Capacity
from pytest_rig.tools.tune.change import Change, alternatives, combinations
from pytest_rig.tools.tune.summary import draw, summarise
from pytest_rig.tools.tune.trials import Trials
from pytest_rig.tools.tune.work import Mix

_USUAL_MIX = Mix(2048, 256)
_LEDGER = "boots.jsonl"
_GOALS_OF = {
    "tries": ("--try", "speed"),
    "worker_tries": ("--try-workers", "speed"),
    "context": ("--context", "split"),
    "up_to": ("--up-to", "context", "split"),
    "mix": ("--mix", "speed", "split"),
}

Search = Callable[[Trials, goals.Answer], None]


def _size(text: str) -> float:
    try:
        return parse_size(text) / MIB
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _tokens(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})([kK]?)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens; write it like 32768 or 32k")
    return int(match[1]) * (1024 if match[2] else 1)


def _mix(text: str) -> Mix:
    if not (match := re.fullmatch(r" *([0-9]{1,9}) *: *([0-9]{1,9}) *", text)) or not int(match[1]) + int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a request's prompt and reply, in tokens, like 2048:256")
    return Mix(int(match[1]), int(match[2]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    add = parser.add_argument
    add("--for", dest="goal", required=True, choices=("context", "split", "speed"))
    lists: dict[str, Any] = {"action": "append", "default": [], "metavar": "'FLAG A|B'"}
    add("--try", dest="tries", help="speed: values for the server, like '-ub 256|512'; repeatable", **lists)
    add("--try-workers", dest="worker_tries", help="speed: the same for the workers", **lists)
    add("--mix", type=_mix, metavar="PROMPT:REPLY", help=f"the tokens of a typical request; default: {_USUAL_MIX}")
    extent = parser.add_mutually_exclusive_group().add_argument
    extent("--context", type=_tokens, metavar="TOKENS", help="split: find the fastest one at this -c")
    extent("--up-to", type=_tokens, metavar="TOKENS", help="the largest -c of interest")
    add("--headroom", type=_size, default="128 MiB", metavar="SIZE", help="to keep above each floor; default: 128MiB")
    add("--budget", type=duration, default="1h", metavar="DURATION", help="for the search; default: 1h")
    add("--fresh", action="store_true", help="do not go on from an unfinished search")
    add("--variant", default=CANDIDATE, help="default: candidate")
    add("--cell")
    add("--wait", type=duration, default=0, metavar="DURATION", help="queue this long for a busy rig")
    add("--json", action="store_true")


def _refuse_the_untunable(args: argparse.Namespace, launch: Launch) -> None:
    rig, flags = launch.rig, launch.server.settings
    for key, (option, *fitting) in _GOALS_OF.items():
        if getattr(args, key) and args.goal not in fitting:
            raise InputError(f"{option} goes with --for={' or --for='.join(fitting)}")
    if args.goal == "split" and args.mix and not args.context:
        raise InputError("--mix goes with --context; without it, the split with the most context is sought")
    if args.worker_tries and len(launch.owned) < 2:
        raise InputError(f"{rig.where('workers')}: --try-workers needs a worker that pytest-rig starts")
    if args.goal != "speed" and (len(launch.owned) <= len(launch.workers) or "--rpc" in flags):
        problem = "an attached worker's memory cannot be measured or guarded, and a search could exhaust it"
        raise InputError(f"{rig.where('workers')}: {problem}; let pytest-rig start every worker")
    if args.goal == "split":
        if flags.value("-sm") not in (None, "layer"):
            raise InputError(f"-sm {flags.value('-sm')} does not split by layers; use --for=speed --try '-ts 1,1|2,1'")
        if "--cpu-moe" in flags:
            raise InputError(
                f"{rig.where('args')}: --cpu-moe overrides any split of the experts; write --n-cpu-moe 999"
            )


def _changes(args: argparse.Namespace, launch: Launch) -> list[Change]:
    axes = [*map(alternatives, args.tries), *(alternatives(text, worker=True) for text in args.worker_tries)]
    sweep = launch.rig.cells[launch.cell].sweep if launch.cell else None
    if not axes and sweep and sweep.flag:
        axes = [[Change((sweep.flag, value)) for value in sweep.values]]
    if not axes:
        raise InputError("list the values to choose from, like --try '-ub 256|512|1024'; or name a --cell with a sweep")
    changes = combinations(axes)
    for flag in ("-m", "-c", "-np"):
        if any(flag in change.flags for change in changes):
            raise InputError(f"{flag} changes what is served, and not only how fast; set it in rigs.toml")
    return changes


def _search_for(args: argparse.Namespace, launch: Launch) -> tuple[Search, Mix]:
    flags = launch.server.settings
    slot = (args.context or flags.number("-c") or 1 << 30) // max(1, flags.number("-np") or 1)
    prompt = min(_USUAL_MIX.prompt, slot // 2)
    mix = args.mix or Mix(prompt, prompt * _USUAL_MIX.generated // _USUAL_MIX.prompt)
    if args.goal == "speed":
        return functools.partial(goals.fastest_flags, changes=_changes(args, launch), mix=mix), mix

    def search(trials: Trials, answer: goals.Answer) -> None:
        capacity = Capacity(trials, places=args.goal == "split", up_to=args.up_to, needed=args.context)
        if args.context:
            goals.fastest_split(trials, answer, capacity, mix)
        else:
            goals.most_context(trials, answer, capacity)

    return search, mix


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    def end(*_: object) -> None:
        raise DeadlineReached

    signal.signal(signal.SIGALRM, end)
    signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), 1e8))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _show(report: dict[str, Any]) -> None:
    def figure(value: float | None, form: str = ".0f") -> str:
        return "" if value is None else format(value, form)

    devices = report["devices"]
    header = ["launch", "work", "boots", "outcome", *(f"{name} MiB" for name in devices), "prefill t/s", "decode t/s"]
    rows = [
        [
            *(str(row[key]) for key in ("launch", "work", "boots", "outcome")),
            *(figure(row["takes_mib"].get(name)) for name in devices),
            *(figure(row[key], ".1f") for key in ("prefill_rate", "decode_rate")),
        ]
        for row in report["tried"]
    ]
    print_table(header, [*rows, ["room", "", "", "", *(figure(each["room_mib"]) for each in devices.values())]])
    headroom = show_size(report["headroom_mib"] * MIB)
    lines = [f"The room is what was free, less the floor and a headroom of {headroom}.", "", report["summary"]]
    lines += [f"Note: {note}." for note in report["notes"]]
    if report["toml"]:
        lines += ["", "In rigs.toml, replace:", *report["toml"].splitlines(), "", "By hand:", *report["commands"]]
    lines += ["", f"{digest.plural(report['boots'], 'boot')}; chart and logs: {report['folder']}"]
    print(*map(digest.printable, lines), sep="\n")


def run(args: argparse.Namespace) -> int:
    rig, *others = rigs_of(args)
    if others:
        raise InputError("`tune` takes one rig; name only one in --rig")
    if rig.server.attached:
        raise InputError(f"{rig.where('server.url')}: the server is attached, so no other launch can be tried")
    if rig.router:
        raise InputError(f"{rig.where('router')}: a router cannot be tuned; make a rig of one model's own launch")
    launch = resolve(rig, request := Request(args.variant, args.cell))
    _refuse_the_untunable(args, launch)
    search, mix = _search_for(args, launch)
    key = fingerprint([launch.key, str(mix), args.context])[:8]
    ledger = rig.file.parent / "rig-runs" / "tune" / f"{rig.name}-{args.goal}-{key}.jsonl"
    try:
        ledger.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{rig.name}-", dir=ledger.parent))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be made: {error.strerror}") from None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    secrets, answer, start = Secrets(), goals.Answer(), time.monotonic()
    secrets.learn(rig.model_dump())

    def say(text: str) -> None:
        if not text.startswith("booting"):  # `Trials` says what
            with contextlib.suppress(OSError):
                print(f"[{time.monotonic() - start:4.0f} s] {digest.printable(secrets.hide(text))}", file=sys.stderr)

    report: dict[str, Any] = {}
    ending, fault = "done", None
    try:
        with hold(rig, request, folder, wait=args.wait, say=say) as held:
            secrets = held.session.hosts.secrets
            if args.fresh:
                ledger.unlink(missing_ok=True)
            trials = Trials(held, request, ledger, args.headroom, args.budget)
            try:
                with _within(trials.time_left):
                    search(trials, answer)
            except NotApplicable as reason:
                raise InputError(f"rig {rig.name} cannot be tuned: {reason}") from None
            except (DeadlineReached, KeyboardInterrupt) as cut:
                ending = "budget" if isinstance(cut, DeadlineReached) else "interrupted"
                why = "the budget is too short" if ending == "budget" else "the search was interrupted"
                answer.notes.append(f"{why}, so there may be better; the same command goes on from here")
                say("giving the rig back")
            report = {"rig": rig.name, "for": args.goal, "ended": ending, **summarise(trials, answer)}
            if ending == "done" and ledger.exists():
                ledger.rename(folder / _LEDGER)
    except RigFault as error:
        fault = secrets.hide(str(error))
    if report:
        report |= {"mix": str(mix) if args.goal == "speed" or args.context else None, "folder": str(folder)}
        report = secrets.hide_in(report, ("toml",))  # which is masked already, and keeps its ${VARIABLES}
        print(json.dumps(report, indent=2)) if args.json else _show(report)
        sys.stdout.flush()
        (folder / "tune.json").write_text(json.dumps(report, indent=2))
        draw(report, folder / "tune.png")
    if fault:
        print(f"pytest-rig: {fault}", file=sys.stderr)
    return 130 if ending == "interrupted" else int(bool(fault) or report["launch"] is None)
