"""A test on one rig, and its place in a release."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from pytest_rig.agent.secrets import encodable
from pytest_rig.config.gates import Gate, Stage, release_stages
from pytest_rig.config.rig import RigConfig
from pytest_rig.plan.launch import Request
from pytest_rig.plugin.markers import Requirements
from pytest_rig.record.model import TestRecord

PARAMETER = "_rig_case"
"""The name of every rig test's parameter, whose value is a `Parameter`."""


class Parameter(NamedTuple):
    rig: str
    skip_reason: str | None = None
    """Set if the `each` marker has no case on that rig."""
    on_stand_in: bool = False


@dataclass(frozen=True, eq=False)
class RigTest:
    """A test on one rig."""

    item: pytest.Item
    rig: RigConfig
    gates: list[str]
    """Its gate markers, in running order."""
    needs: Requirements
    declared: Mapping[str, Gate]
    """Every gate of the rig's file."""
    on_stand_in: bool = False
    """It is the twin of a test with the `rehearsed` marker, and runs before production stops."""

    @property
    def cell(self) -> str | None:
        return self.needs.request.cell

    @property
    def expected_launches(self) -> Sequence[Request]:
        """What preflight checks. A test that picks its launches as it goes still starts from its marker's."""
        if self.needs.skip_reason or self.on_stand_in:
            return ()
        if self.needs.boots:
            return self.needs.boots
        return [self.needs.request] if uses_our_fixtures(self.item) else ()

    @property
    def takes_the_live_server(self) -> bool:
        return "llama_server" in getattr(self.item, "fixturenames", ()) and not self.needs.fresh

    @property
    def takes_the_plain_candidate(self) -> bool:
        """Whether any boot of the rig's own launch of the candidate will do for it."""
        return self.takes_the_live_server and self.needs.request == Request() and not self.on_stand_in

    @property
    def boot_cost(self) -> int:
        """0 for a test that takes the live server, 1 if it boots, 2 for a comparison, 3 for one on fresh boots."""
        if len(self.needs.boots) > 1:
            return 3 if self.needs.fresh else 2
        return 0 if self.takes_the_live_server else 1

    @property
    def _has_sizes_of_its_own(self) -> bool:
        """Whether a cell or a fixed duration says how much it does."""
        return self.cell is not None or any(self.declared[name].fixed_seconds(self.rig) for name in self.gates)

    @property
    def fits_budget(self) -> bool:
        """Whether a release sizes it to the downtime that is allowed."""
        if self.on_stand_in or self._has_sizes_of_its_own:
            return False
        return all(self.declared[name].fits_budget for name in self.gates)

    @property
    def shares_boots(self) -> bool:
        """Whether a release collects for it ahead of time, from the boots that all such tests share."""
        if self.on_stand_in or self._has_sizes_of_its_own:
            return False
        return self.item.get_closest_marker("shares_boots") is not None

    @property
    def stage(self) -> int:
        """Its place in a release."""
        if self.shares_boots:
            return Stage.COMPARISON
        stages = release_stages(self.declared, self.rig)
        return max((stages[gate] for gate in self.gates), default=0)

    @property
    def twin_key(self) -> object:
        """What a test on the stand-in and the same test on the real launch have in common."""
        parameters = dict(getattr(getattr(self.item, "callspec", None), "params", {}))
        parameters.pop(PARAMETER, None)
        return self.item.parent, self.item.name.partition("[")[0], repr(parameters)

    @property
    def is_repeated(self) -> bool:
        """Whether it runs on the real launch even after the stand-in has decided it."""
        mark = self.item.get_closest_marker("rehearsed")
        return mark is None or bool(mark.kwargs.get("repeat"))

    def blank(self) -> TestRecord:
        """Its entry in the record before it has run."""
        test = TestRecord(id=self.item.nodeid, rig=self.rig.name, gates=self.gates, cell=self.cell)
        test.stand_in = self.on_stand_in
        test.description = encodable(inspect.getdoc(getattr(self.item, "function", None)) or "")
        file = os.path.relpath(self.item.path, self.item.config.invocation_params.dir)
        selector = f"{encodable(file)}::{test.id.partition('::')[2]}"
        if selector != test.id:
            test.selector = selector
        return test


def uses_our_fixtures(node: pytest.Item | pytest.Metafunc) -> bool:
    return "_rig_test" in getattr(node, "fixturenames", ())
