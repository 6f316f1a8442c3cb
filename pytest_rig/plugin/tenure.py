"""One rig's part of a run: its session, its failed gates and the bars still waiting for a metric."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from pytest_rig.config.rig import RigConfig
from pytest_rig.deploy.session import RigSession
from pytest_rig.judge.bars import covers, kind_of, unmeasured
from pytest_rig.judge.gates import Blockade
from pytest_rig.outcomes import Cause, Finding, Verdict
from pytest_rig.plugin.attempt import Attempt
from pytest_rig.plugin.collection import Case, Collection
from pytest_rig.plugin.deadline import Deadline
from pytest_rig.plugin.settings import Run, Settings


class Tenure:
    def __init__(
        self,
        rig: RigConfig,
        settings: Settings,
        run: Run,
        cases: Sequence[Case],
        partial_cells: set[str | None],
        say: Callable[[str], None],
    ) -> None:
        """`partial_cells` are those of which some tests do not run."""
        self.deadline = Deadline(rig, run.origin, settings.deadline)
        expected = {repr(request): request for case in cases for request in Collection.expected(case)}
        self.session = RigSession(
            rig,
            run.folder / "logs" / rig.name,
            list(expected.values()),
            origin=run.origin,
            wait=settings.wait,
            deadline=self.deadline.for_agents,
            say=say,
        )
        self.count = 0
        self.is_released = False
        self._blockade = Blockade(settings.gates)
        self._out_of_service: str | None = None
        self._last_of_cell = {case.cell: case for case in cases if not case.wish.lack}
        self._partial = partial_cells
        self._measured: dict[str | None, set[str]] = collections.defaultdict(set)

    def blockage(self, case: Case) -> str | None:
        return self._out_of_service or self._blockade.reason(case.gates)

    def note(self, attempt: Attempt) -> None:
        record = attempt.record
        self._blockade.note(record.gates, record.verdict, [finding.cause for finding in attempt.findings])
        if record.verdict is not Verdict.PASS or record.carried_from:
            self._partial.add(record.cell)
        lost = any(finding.cause is Cause.HOST_LOST for finding in attempt.findings)
        if (self.session.broken or lost) and record.cause and not self._out_of_service:
            self._out_of_service = f"rig {record.rig} cannot be used ({record.cause})"

    def idle_bars(self, attempt: Attempt) -> list[Finding]:
        """After a cell's last test: its bars that met no metric, though all its tests ran or the kind was measured."""
        case = attempt.case
        measured = self._measured[case.cell]
        measured.update(name for r in attempt.trial.results if id(r) in attempt.judge.rulings for name in r.metrics)
        if case.cell is None or self._last_of_cell.get(case.cell) is not case:
            return []
        kinds = set(map(kind_of, measured))
        return [
            unmeasured(name, f" ({case.rig.where(f'cells.{case.cell}.bars')})")
            for name in case.rig.cells[case.cell].bars
            if not any(covers(name, metric) for metric in measured)
            and (case.cell not in self._partial or kind_of(name) in kinds)
        ]
