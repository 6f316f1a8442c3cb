"""Find the largest context, the best split or the fastest flags that keep the floor.

It takes the rig as a run does, and prints what to change; it edits no file of yours. Run it again to go on after an
interruption.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import math
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_rig.agent.secrets import Secrets
from pytest_rig.cli.rig_options import add_rig_options, duration, rigs_of
from pytest_rig.cli.tables import print_table
from pytest_rig.config.rig import CANDIDATE, RigConfig
from pytest_rig.config.units import MIB, parse_size, show_size
from pytest_rig.core.outcomes import DeadlineReached, InputError, NotApplicable, RigFault
from pytest_rig.core.runs_folder import make_runs_folder
from pytest_rig.plan.launch import Launch, Request, fingerprint, resolve
from pytest_rig.report import digest
from pytest_rig.runtime.standalone import hold
from pytest_rig.tools.tune import goals
from pytest_rig.tools.tune.answer import Answer
from pytest_rig.tools.tune.capacity import Capacity
from pytest_rig.tools.tune.change import Change, alternatives, combinations
from pytest_rig.tools.tune.summary import Report, draw, summarise
from pytest_rig.tools.tune.trials import Trials
from pytest_rig.tools.tune.work import Mix

_USUAL_MIX = Mix(2048, 256)
_FINISHED_LEDGER = "boots.jsonl"
_OPTIONS_OF_SOME_GOALS = (
    ("--try", "tries", ("speed",)),
    ("--try-workers", "worker_tries", ("speed",)),
    ("--context", "context", ("split",)),
    ("--up-to", "up_to", ("context", "split")),
    ("--mix", "mix", ("speed", "split")),
)
"""Each option, its name among the parsed arguments, and the goals that it goes with."""

Search = Callable[[Trials, Answer], None]


def _mib(text: str) -> float:
    try:
        return parse_size(text) / MIB
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _tokens(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,8})([kK]?)", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens; write it like 32768 or 32k")
    return int(match[1]) * (1024 if match[2] else 1)


def _mix(text: str) -> Mix:
    match = re.fullmatch(r" *([0-9]{1,9}) *: *([0-9]{1,9}) *", text)
    if not match or int(match[1]) == int(match[2]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a request's prompt and reply, in tokens, like 2048:256")
    return Mix(int(match[1]), int(match[2]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    add = parser.add_argument
    add("--for", dest="goal", required=True, choices=("context", "split", "speed"), help="what to search for")
    add_values = functools.partial(add, action="append", default=[], metavar="'FLAG A|B'")
    add_values("--try", dest="tries", help="speed: values for the server, like '-ub 256|512'; repeatable")
    add_values("--try-workers", dest="worker_tries", help="speed: the same for the workers")
    add("--mix", type=_mix, metavar="PROMPT:REPLY", help=f"the tokens of a typical request; default: {_USUAL_MIX}")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--context", type=_tokens, metavar="TOKENS", help="split: find the fastest one at this -c")
    extent.add_argument("--up-to", type=_tokens, metavar="TOKENS", help="the largest -c of interest")
    add("--headroom", type=_mib, default="128 MiB", metavar="SIZE", help="to keep above each floor; default: 128MiB")
    add("--budget", type=duration, default="1h", metavar="DURATION", help="for the search; default: 1h")
    add("--fresh", action="store_true", help="do not go on from an unfinished search")
    add("--variant", default=CANDIDATE, help="the variant to launch; default: candidate")
    add("--cell", help="the cell to launch")
    add("--wait", type=duration, default=0, metavar="DURATION", help="queue this long for a busy rig")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    """Returns 0 with an answer, 1 with none or after a fault of the rig, and 130 after a signal."""
    rig = _the_rig(args)
    request = Request(args.variant, args.cell)
    launch = resolve(rig, request)
    _refuse_the_untunable(args, launch)
    mix = args.mix or _default_mix(args, launch)
    _refuse_too_long_a_mix(args, launch)
    search = _search_for(args, launch, mix)
    folder = _make_folder(rig)
    key = fingerprint([launch.key, str(mix), args.context])[:8]
    ledger = folder.parent / f"{rig.name}-{args.goal}-{key}.jsonl"

    _treat_signals_as_interrupts()
    secrets = Secrets()
    secrets.learn(rig.model_dump())
    start = time.monotonic()

    def say(text: str) -> None:
        if not text.startswith("booting"):  # `Trials` says the same, and more
            with contextlib.suppress(OSError):  # a closed terminal must not keep the rig from being given back
                print(f"[{time.monotonic() - start:4.0f} s] {digest.printable(secrets.hide(text))}", file=sys.stderr)

    report: Report = {}
    fault = None
    ending = "done"
    try:
        with hold(rig, request, folder, wait=args.wait, say=say) as held:
            secrets = held.session.hosts.secrets  # which also learns those in key files
            if args.fresh:
                ledger.unlink(missing_ok=True)
            trials = Trials(held, request, ledger, args.headroom, args.budget)
            answer = Answer()
            ending = _run_search(search, trials, answer)
            trials.require_unchanged_files()
            report = {"rig": rig.name, "for": args.goal, "ended": ending, **summarise(trials, answer)}
            if ending == "done" and ledger.exists():
                ledger.rename(folder / _FINISHED_LEDGER)
    except RigFault as error:
        fault = secrets.hide(str(error))

    if report:
        report["mix"] = str(mix) if args.goal == "speed" or args.context else None
        report["folder"] = str(folder)
        # The lines for rigs.toml are masked already, and must keep their ${VARIABLES}.
        _publish(secrets.hide_in(report, ("toml",)), folder, as_json=args.json)
    if fault:
        print(f"pytest-rig: {fault}", file=sys.stderr)
    if ending == "interrupted":
        return 130
    return 1 if fault or report["launch"] is None else 0


def _the_rig(args: argparse.Namespace) -> RigConfig:
    """The one rig that the options name. Raises if it has no launch of ours to change."""
    rig, *others = rigs_of(args)
    if others:
        raise InputError("`tune` takes one rig; name only one in --rig")
    if rig.server.attached:
        raise InputError(f"{rig.where('server.url')}: the server is attached, so no other launch can be tried")
    if rig.router:
        raise InputError(f"{rig.where('router')}: a router cannot be tuned; make a rig of one model's own launch")
    return rig


def _refuse_the_untunable(args: argparse.Namespace, launch: Launch) -> None:
    """Raises if the options do not go together, or the goal cannot be sought for this launch."""
    rig = launch.rig
    flags = launch.server.settings
    for option, name, fitting_goals in _OPTIONS_OF_SOME_GOALS:
        if getattr(args, name) and args.goal not in fitting_goals:
            raise InputError(f"{option} goes with --for={' or --for='.join(fitting_goals)}")
    if args.goal == "split" and args.mix and not args.context:
        raise InputError("--mix goes with --context; without it, the split with the most context is sought")
    if args.worker_tries and all(worker.attached for worker in launch.workers):
        raise InputError(f"{rig.where('workers')}: --try-workers needs a worker that pytest-rig starts")
    has_foreign_worker = any(worker.attached for worker in launch.workers) or "--rpc" in flags
    if args.goal != "speed" and has_foreign_worker:
        problem = "an attached worker's memory cannot be measured or guarded, and a search could exhaust it"
        raise InputError(f"{rig.where('workers')}: {problem}; let pytest-rig start every worker")
    if args.goal == "split":
        if flags.value("-sm") not in (None, "layer"):
            raise InputError(f"-sm {flags.value('-sm')} does not split by layers; use --for=speed --try '-ts 1,1|2,1'")
        if "--cpu-moe" in flags:
            problem = "--cpu-moe overrides any split of the experts"
            raise InputError(f"{rig.where('args')}: {problem}; write --n-cpu-moe 999")


def _refuse_too_long_a_mix(args: argparse.Namespace, launch: Launch) -> None:
    """Raises, before production stops, if the flags show that no slot can hold the prompt of --mix."""
    flags = launch.server.settings
    slot = args.context or flags.number("-c")
    if not args.mix or not slot:
        return
    if not flags.switch("--kv-unified"):
        slot //= max(1, flags.number("-np") or 1)
    slot = 256 * math.ceil(slot / 256)  # as the server rounds it
    if args.mix.prompt >= slot:
        raise InputError(f"--mix has a prompt of {args.mix.prompt} tokens, and a slot holds {slot}; give a shorter one")


def _default_mix(args: argparse.Namespace, launch: Launch) -> Mix:
    """The usual mix, scaled down if its prompt would fill more than half a slot."""
    flags = launch.server.settings
    context = args.context or flags.number("-c")
    if not context:
        return _USUAL_MIX
    slot = context // max(1, flags.number("-np") or 1)
    prompt = min(_USUAL_MIX.prompt, slot // 2)
    return Mix(prompt, prompt * _USUAL_MIX.generated // _USUAL_MIX.prompt)


def _search_for(args: argparse.Namespace, launch: Launch, mix: Mix) -> Search:
    """The search that the options ask for."""
    if args.goal == "speed":
        return functools.partial(goals.fastest_flags, changes=_changes_to_try(args, launch), mix=mix)

    def search(trials: Trials, answer: Answer) -> None:
        capacity = Capacity(trials, places=args.goal == "split", up_to=args.up_to, needed=args.context)
        if args.context:
            goals.fastest_split(trials, answer, capacity, mix)
        else:
            goals.most_context(trials, answer, capacity)

    return search


def _changes_to_try(args: argparse.Namespace, launch: Launch) -> list[Change]:
    """Every combination of the values in --try and --try-workers; with none, the values of the cell's sweep."""
    axes = [alternatives(text) for text in args.tries]
    axes += [alternatives(text, worker=True) for text in args.worker_tries]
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


def _make_folder(rig: RigConfig) -> Path:
    """Makes a new folder for this search's logs and results."""
    try:
        parent = make_runs_folder(rig.file.parent) / "tune"
        parent.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{rig.name}-", dir=parent))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be made: {error.strerror}") from None


def _treat_signals_as_interrupts() -> None:
    """Makes a signal end the search as Ctrl-C does, so that its best result is still shown. `nohup` is respected."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _run_search(search: Search, trials: Trials, answer: Answer) -> str:
    """Runs the search within its budget. Returns how it ended: done, budget or interrupted."""
    try:
        with _within(trials.time_left):
            search(trials, answer)
    except NotApplicable as reason:
        raise InputError(f"rig {trials.rig.name} cannot be tuned: {reason}") from None
    except DeadlineReached:
        ending = "budget"
        why = "the budget is too short"
    except KeyboardInterrupt:
        ending = "interrupted"
        why = "the search was interrupted"
    else:
        return "done"
    answer.notes.append(f"{why}, so there may be better; the same command goes on from here")
    trials.rig.test.say("giving the rig back")
    return ending


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Raises DeadlineReached inside the block once it has lasted this long."""

    def end(*_: object) -> None:
        raise DeadlineReached

    signal.signal(signal.SIGALRM, end)
    signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), 1e8))  # 0 would switch it off, and more overflows
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _publish(report: Report, folder: Path, *, as_json: bool) -> None:
    """Prints the report, and then saves it and its chart."""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_tried(report)
        _print_answer(report)
    sys.stdout.flush()
    (folder / "tune.json").write_text(json.dumps(report, indent=2))
    draw(report, folder / "tune.png")


def _print_tried(report: Report) -> None:
    """Prints the table of all that was tried, with the room of each device as its last row."""

    def figure(value: float | None, form: str = ".0f") -> str:
        return "" if value is None else format(value, form)

    devices = report["devices"]
    header = ["launch", "work", "boots", "outcome", *(f"{name} MiB" for name in devices), "prefill t/s", "decode t/s"]
    rows = []
    for tried in report["tried"]:
        row = [tried["launch"], tried["work"], str(tried["boots"]), str(tried["outcome"])]
        row += [figure(tried["takes_mib"].get(name)) for name in devices]
        row += [figure(tried["prefill_rate"], ".1f"), figure(tried["decode_rate"], ".1f")]
        rows.append(row)
    rows.append(["room", "", "", "", *(figure(device["room_mib"]) for device in devices.values())])
    print_table(header, rows)


def _print_answer(report: Report) -> None:
    headroom = show_size(report["headroom_mib"] * MIB)
    lines = [f"The room is what was free, less the floor and a headroom of {headroom}.", "", report["summary"]]
    lines += [f"Note: {note}." for note in report["notes"]]
    if report["toml"]:
        lines += ["", "In rigs.toml, replace:", *report["toml"].splitlines(), "", "By hand:", *report["commands"]]
    lines += ["", f"{digest.plural(report['boots'], 'boot')}; chart and logs: {report['folder']}"]
    for line in lines:
        print(digest.printable(line))
