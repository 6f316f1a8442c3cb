"""A search as data, which is what `--json` prints, and as a chart.

The keys of tune.json:

    args, worker_args      The flags found, to put on top of the launch. Empty if nothing beats it or with no answer.
    launch, summary, notes The answer in words. `launch` is null if there is none.
    boots, boots_resumed   The server's starts, and how many of them came before an interruption.
    ended                  done, budget or interrupted.
    context, binds, filled `binds` is a device, "model", "option" (for --up-to), or the cause of a crash.
    headroom_mib, devices  By device: free_mib when idle, floor_mib, room_mib, and the answer's takes_mib and
                           least_free_mib.
    mix, speed             The best other launch against today's: verdict, ratio, low, high and pairs.
    toml, commands         The lines for rigs.toml, and a command for each process.
    tried                  The table's rows, each with its outcome, message and logs. A fill's decode is that of one
                           slot at full depth.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from pytest_rig.stats.ratio import Ratio
from pytest_rig.tools.tune.advice import command_lines, toml_lines
from pytest_rig.tools.tune.answer import Answer, cautions, disturbances
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.ledger import ANSWERS, FILL, Trial
from pytest_rig.tools.tune.trials import Trials

Report = dict[str, Any]


def summarise(trials: Trials, answer: Answer) -> Report:
    """The answer, the lines that apply it, and all that was tried. The module's docstring has the keys."""
    hosts = trials.rig.session.hosts
    change = answer.change or Change()
    notes = answer.notes + disturbances(trials)
    if answer.trial:
        notes += cautions(trials, answer.trial)
    groups = collections.defaultdict(list)
    for trial in trials.all:
        groups[trial.kind, trial.change].append(trial)
    return {
        "summary": answer.summary,
        "launch": None if answer.change is None else str(answer.change),
        "args": change.args,
        "worker_args": change.worker_args,
        "boots": trials.boots,
        "boots_resumed": trials.resumed,
        "context": change.context or None,
        "binds": answer.binds,
        "filled": answer.trial is not None and answer.trial.kind == FILL,
        "headroom_mib": trials.memory.headroom,
        "devices": {device: _device(trials, device, answer.trial) for device in trials.memory.floors},
        "speed": _speed(answer.ratio) if answer.ratio else None,
        "notes": notes,
        "toml": toml_lines(hosts, trials.today, change),
        "commands": [] if change == Change() else command_lines(hosts, trials.plan(change)),
        "tried": [_row(trials, group) for group in groups.values()],
    }


def _device(trials: Trials, device: str, trial: Trial | None) -> dict[str, float | None]:
    """One device's memory, with what the answer's trial took of it."""
    memory = trials.memory
    return {
        "free_mib": round(memory.idle[device]),
        "floor_mib": memory.floors[device],
        "room_mib": round(memory.room[device]) if device in memory.room else None,
        "takes_mib": trial.takes[device] if trial else None,
        "least_free_mib": trial.least_free[device] if trial else None,
    }


def _speed(ratio: Ratio) -> dict[str, object]:
    return {"verdict": ratio.verdict, "ratio": ratio.ratio, "low": ratio.low, "high": ratio.high, "pairs": ratio.pairs}


def _row(trials: Trials, group: Sequence[Trial]) -> dict[str, Any]:
    """The table's row for all the trials of one kind on one launch. One that was repeated counts only as a boot."""
    counting = [trial for trial in trials.current if trial in group]
    misfits = [trial for trial in counting if not trials.fits(trial)]
    worst = misfits[0] if misfits else counting[-1]
    most_taken: dict[str, float] = {}
    for trial in counting:
        for device, mib in trial.takes.items():
            most_taken[device] = max(mib, most_taken.get(device, mib))
    return {
        "launch": str(worst.change),
        "args": worst.change.args,
        "work": worst.kind,
        "boots": sum(trial.boots for trial in group),
        "outcome": trials.outcome(worst),
        "message": worst.message,
        "takes_mib": most_taken,
        "prefill_rate": _median_rate(trial.prefill_rate for trial in counting),
        "decode_rate": _median_rate(trial.decode_rate for trial in counting),
        "logs": worst.logs,
    }


def _median_rate(rates: Iterable[float | None]) -> float | None:
    measured = [rate for rate in rates if rate]
    return round(median(measured), 2) if measured else None


def draw(report: Report, path: Path) -> None:
    """Saves a chart with a bar for each launch, in a panel for each device and speed. With no launch, there is none."""
    from pytest_rig.report import plotting  # it loads matplotlib

    rows = [row for row in report["tried"] if row["work"] != ANSWERS]
    if not rows:
        return
    panels = {}
    for device in report["devices"]:
        panels[f"{device}, MiB"] = [row["takes_mib"].get(device) for row in rows]
    for phase in ("prefill", "decode"):
        panels[f"{phase}, t/s"] = [row[f"{phase}_rate"] for row in rows]

    def colour(row: dict[str, Any]) -> str:
        if row["outcome"] != "ok":
            return plotting.RED
        return plotting.GREEN if row["launch"] == report["launch"] else plotting.BLUE

    with plotting.chart_style():
        figure = plotting.new_figure(1.2 + 0.4 * len(rows))
        figure.set_figwidth(3 + 1.7 * len(panels))
        grid = figure.subplots(1, len(panels), sharey=True)
        colours = [colour(row) for row in rows]
        for axes, (title, values) in zip(grid, panels.items(), strict=True):
            axes.barh(range(len(rows)), [value or 0 for value in values], color=colours, height=0.6)
            axes.set(title=plotting.short_label(title), ylim=(len(rows) - 0.5, -0.5))
            axes.grid(axis="y", visible=False)
        for axes, device in zip(grid, report["devices"].values(), strict=False):
            room = device["room_mib"]
            if room is not None and room < 4 * axes.dataLim.x1:  # one that is farther off would squash the bars
                axes.axvline(room, color=plotting.RED, linestyle="--")
        labels = [f"{plotting.short_label(row['launch'])}\n{row['work']}: {row['outcome']}" for row in rows]
        grid[0].set_yticks(range(len(rows)), labels)
        figure.supxlabel("green: the answer; dashed: what floor and headroom leave", fontsize=9)
        plotting.save_figure(figure, path)
