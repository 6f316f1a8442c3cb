"""Progress on stderr: a bar on a terminal, a line for every tenth elsewhere."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[int, int], None]
"""Takes the steps done and the steps in all."""

_MIN_STEPS_TO_REPORT = 50
"""Without a terminal, work of fewer steps is only announced."""


def say(line: str) -> None:
    """Tell the user something on stderr, since stdout may be read by a program."""
    print(line, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str) -> Iterator[Report]:
    """Announce some work, and yield the function through which it reports how far it is."""
    if not sys.stderr.isatty():
        yield _report_in_lines(title)
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
        bar.update(task, completed=1, total=1)


def _report_in_lines(title: str) -> Report:
    """Print the title, and return a function that prints a line whenever another tenth of the work is done."""
    say(title)
    tenths_shown = 0

    def report(done: int, total: int) -> None:
        nonlocal tenths_shown
        if total < _MIN_STEPS_TO_REPORT:
            return
        tenths = 10 * done // total
        if tenths > tenths_shown:
            tenths_shown = tenths
            say(f"{title}: {10 * tenths}%")

    return report
