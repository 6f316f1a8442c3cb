"""Progress on stderr: a bar on a terminal, a line for every tenth elsewhere."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[int, int], None]
"""Takes the steps done and the steps in all."""

_WORTH_LINES = 50
"""Work of fewer steps is announced and no more."""


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str) -> Iterator[Report]:
    if not sys.stderr.isatty():
        yield _lines(title)
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
        bar.update(task, completed=1, total=1)


def _lines(title: str) -> Report:
    say(title)
    shown = 0

    def report(done: int, total: int) -> None:
        nonlocal shown
        if total >= _WORTH_LINES and (tenths := 10 * done // total) > shown:
            shown = tenths
            say(f"{title}: {tenths}0%")

    return report
