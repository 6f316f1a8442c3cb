"""A search as data, which is what `--json` prints, and as a chart."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from pytest_rig.tools.tune.advice import command_lines, toml_lines
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.goals import Answer, cautions
from pytest_rig.tools.tune.trials import ANSWERS, FILL, Trial, Trials


def _row(trials: Trials, group: Sequence[Trial]) -> dict[str, Any]:
    first = group[0]
    worst = next((trial for trial in group if not trials.fits(trial)), group[-1])
    row: dict[str, Any] = {"launch": str(first.change), "args": first.change.args, "work": first.kind}
    row |= {"boots": sum(trial.boots for trial in group), "outcome": trials.outcome(worst), "message": worst.message}
    weighed = [trial.takes for trial in group if trial.takes]
    row["takes_mib"] = {name: max(takes[name] for takes in weighed) for name in trials.scale.floors if weighed}
    for key in ("prefill_rate", "decode_rate"):
        rates = [getattr(trial, key) for trial in group if getattr(trial, key)]
        row[key] = round(median(rates), 2) if rates else None
    return row | {"logs": worst.logs}


def summarise(trials: Trials, answer: Answer) -> dict[str, Any]:
    hosts, scale, trial, ratio = trials.rig.session.hosts, trials.scale, answer.trial, answer.ratio
    change, groups = answer.change or Change(), collections.defaultdict(list)
    for each in trials.all:
        groups[each.kind, each.change].append(each)
    is_new = change != Change()
    return {
        "summary": answer.summary,
        "launch": answer.change and str(answer.change),
        "args": change.args,
        "worker_args": change.worker_args,
        "boots": trials.boots,
        "boots_resumed": trials.resumed,
        "context": change.context or None,
        "binds": answer.binds,
        "filled": bool(trial and trial.kind == FILL),
        "headroom_mib": scale.headroom,
        "devices": {
            name: {
                "free_mib": round(scale.idle[name]),
                "floor_mib": floor,
                "room_mib": round(scale.room[name]) if name in scale.room else None,
                "takes_mib": trial and trial.takes[name],
                "least_free_mib": trial and trial.least_free[name],
            }
            for name, floor in scale.floors.items()
        },
        "speed": ratio and {key: getattr(ratio, key) for key in ("verdict", "ratio", "low", "high", "pairs")},
        "notes": answer.notes + (cautions(trials, trial) if trial else []),
        "toml": toml_lines(hosts, trials.today, change),
        "commands": command_lines(hosts, trials.plan(change)) if is_new else [],
        "tried": [_row(trials, group) for group in groups.values()],
    }


def draw(report: dict[str, Any], path: Path) -> bool:
    """A row for each launch, and a panel for each device and speed."""
    import matplotlib

    from pytest_rig.report import charts

    rows = [row for row in report["tried"] if row["work"] != ANSWERS]
    panels = {f"{name}, MiB": [row["takes_mib"].get(name) for row in rows] for name in report["devices"]}
    panels |= {f"{kind}, t/s": [row[f"{kind}_rate"] for row in rows] for kind in ("prefill", "decode")}
    if not rows:
        return False
    colours = [
        charts._RED if row["outcome"] != "ok" else charts._GREEN if row["launch"] == report["launch"] else charts._BLUE
        for row in rows
    ]
    with matplotlib.rc_context(charts._STYLE), warnings.catch_warnings(action="ignore"):
        figure = charts._figure(1.2 + 0.4 * len(rows))
        figure.set_figwidth(3 + 1.7 * len(panels))
        grid = figure.subplots(1, len(panels), sharey=True)
        for axes, (title, values) in zip(grid, panels.items(), strict=True):
            axes.barh(range(len(rows)), [value or 0 for value in values], color=colours, height=0.6)
            axes.set(title=charts._label(title), ylim=(len(rows) - 0.5, -0.5))
            axes.grid(axis="y", visible=False)
        for axes, device in zip(grid, report["devices"].values(), strict=False):
            if device["room_mib"] is not None and device["room_mib"] < 4 * axes.dataLim.x1:
                axes.axvline(device["room_mib"], color=charts._RED, linestyle="--")
        labels = [f"{charts._label(row['launch'])}\n{row['work']}: {row['outcome']}" for row in rows]
        grid[0].set_yticks(range(len(rows)), labels)
        figure.supxlabel("green: the answer; dashed: what floor and headroom leave", fontsize=9)
        figure.savefig(path, dpi=110)
    return True
