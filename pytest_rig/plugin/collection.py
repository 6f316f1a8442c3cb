"""Makes each rig test one test a rig, and puts them in the order of their gates."""

from __future__ import annotations

import inspect
import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_rig.agent.secrets import encodable
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.decision.account import Manifest, Selected, configured_bars
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.plugin import release
from pytest_rig.plugin.markers import Requirements, requirements_of
from pytest_rig.plugin.settings import Settings, as_usage_error, path_option
from pytest_rig.plugin.spelling import refuse_gates_without_tests, refuse_misspelt_bars, refuse_misspelt_markers
from pytest_rig.plugin.suite import Suite
from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import LaunchRecord, TestRecord
from pytest_rig.runtime.preflight import resolve_with_model

PARAMETER = "_rig_case"


@dataclass(frozen=True)
class RigTest:
    """A test on one rig."""

    item: pytest.Item
    rig: RigConfig
    gates: list[str]
    needs: Requirements

    @property
    def cell(self) -> str | None:
        return self.needs.request.cell

    def blank(self) -> TestRecord:
        about = inspect.getdoc(getattr(self.item, "function", None)) or ""
        test = TestRecord(id=self.item.nodeid, rig=self.rig.name, gates=self.gates, cell=self.cell)
        file = os.path.relpath(self.item.path, self.item.config.invocation_params.dir)
        test.description, selector = encodable(about), f"{encodable(file)}::{test.id.partition('::')[2]}"
        test.selector = None if selector == test.id else selector
        return test


class Collection:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self.selected: dict[pytest.Item, RigTest] = {}
        self.unselected: list[RigTest] = []
        self.test_files: set[Path] = set()
        self._suite = Suite(config)
        config.pluginmanager.register(self._suite)

    @pytest.fixture(autouse=True, name=PARAMETER)
    def _begin(self, request: pytest.FixtureRequest) -> None:
        """Holds the rig's name as a parameter, and runs before a test's other fixtures."""
        if request.node in self.selected:
            request.config.pluginmanager.get_plugin("rig-runner").begin(self.selected[request.node])  # type: ignore[union-attr]

    def _gates_of(self, node: pytest.Item) -> list[str]:
        marked = {mark.name for mark in node.iter_markers()}
        return [gate for gate in self._settings.gates if gate in marked]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "_rig_test" not in metafunc.fixturenames and not self._gates_of(metafunc.definition):
            return
        rigs = self._settings.rigs
        if (each := metafunc.definition.get_closest_marker("each")) is None:
            metafunc.parametrize(PARAMETER, [pytest.param((n, None), id=f"rig={n}") for n in rigs], indirect=True)
            return
        if len(each.args) != 2 or not callable(each.args[1]):
            pytest.fail(f"{metafunc.definition.nodeid}: write each(NAME, lambda rig: CASES)", pytrace=False)
        argument, cases_of = each.args
        reason = each.kwargs.get("reason", f"the rig defines no {argument}")
        rows = []
        for name, rig in rigs.items():
            cases = cases_of(rig)
            cases = cases if isinstance(cases, Mapping) else {str(case): case for case in cases}
            rows += [pytest.param((name, None), case, id=f"rig={name}-{label}") for label, case in cases.items()]
            rows += [] if cases else [pytest.param((name, reason), None, id=f"rig={name}")]
        metafunc.parametrize([PARAMETER, argument], rows, indirect=[PARAMETER])

    def _cases(self, item: pytest.Item) -> list[RigTest]:
        """A test that cannot be parametrised, as a unittest's, runs on the first rig, and is missed on the rest."""
        gates, rigs = self._gates_of(item), self._settings.rigs
        parameter = getattr(getattr(item, "callspec", None), "params", {}).get(PARAMETER)
        if parameter is None and not gates and "_rig_test" not in getattr(item, "fixturenames", ()):
            return []
        names, no_cases = ([parameter[0]], parameter[1]) if parameter else (list(rigs), None)
        try:
            requirements = [
                Requirements(Request(), (), no_cases) if no_cases else requirements_of(item, rigs[name])
                for name in names
            ]
        except InputError as error:
            raise InputError(f"{error} (for {item.nodeid})") from None
        return [RigTest(item, rigs[name], gates, needs) for name, needs in zip(names, requirements, strict=True)]

    def _all_cases(self, collected: Sequence[pytest.Item]) -> list[RigTest]:
        """With those of the suite that pytest left uncollected."""
        cases = [case for item in collected for case in self._cases(item)]
        known = {item.nodeid for item in collected}
        others = [item for item in self._suite.around(case.item for case in cases) if item.nodeid not in known]
        cases += [case for item in others for case in self._cases(item)]
        self.test_files = {item.path for item in (*collected, *others)}
        of_rigs, gates = {case.item for case in cases}, self._settings.gates
        for item in (*collected, *others):
            refuse_misspelt_markers(item, gates, is_rig_test=item in of_rigs)
        return cases

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Last of all, so that no other plugin's order or selection comes after ours."""
        collected = list(items)
        yield
        with as_usage_error():
            every = self._all_cases(list(dict.fromkeys([*collected, *items])))
            if not session.testsfailed:  # else pytest is about to say which file it could not import
                known = [*collected, *(case.item for case in every)]
                refuse_gates_without_tests(self._config, self._settings.named, known, self._settings.gates)
        cases = {case.item: case for case in reversed(every)}
        if (only := self._settings.only_gates) is not None:
            kept = dict.fromkeys(item for item in items if item in cases and only & set(cases[item].gates))
            self._config.hook.pytest_deselected(items=[item for item in items if item not in kept])
            items[:] = kept
        if not self._config.option.collectonly:
            with as_usage_error():
                cases |= {item: self._with_models(cases[item]) for item in items if item in cases}
        ordered = self._in_order([cases[item] for item in items if item in cases])
        items[:] = [item for item in items if item not in cases] + [case.item for case in ordered]
        self.selected = {case.item: case for case in ordered}
        self.unselected = [
            case for case in every if case.item not in self.selected or case.rig is not cases[case.item].rig
        ]
        with as_usage_error():
            self._refuse_misspelt_bars()
            for case in ordered:
                for request in self.expected(case):
                    resolve(case.rig, request)
        if path := path_option(self._config, self._config.option.rig_manifest):
            write_atomically(path, self.manifest().model_dump_json())

    def _with_models(self, case: RigTest) -> RigTest:
        """A model's stand-in may lack what the test requires."""
        if any(resolve_with_model(case.rig, request).stand_in for request in self.expected(case)):
            return RigTest(case.item, case.rig, case.gates, requirements_of(case.item, case.rig))
        return case

    def _in_order(self, cases: Sequence[RigTest]) -> list[RigTest]:
        """Rig by rig, gate by gate, and within a gate those with one launch together."""
        rigs, gates = list(self._settings.rigs), list(self._settings.gates)
        groups: dict[object, int] = {}

        stages = {name: release.stages(self._settings.gates, rig) for name, rig in self._settings.rigs.items()}

        def place(case: RigTest) -> tuple[int, bool, int, int, int]:
            gate, boots = gates.index(case.gates[-1]) if case.gates else len(gates), 0
            if self._settings.is_release:
                gate = max(stages[case.rig.name][each] for each in case.gates)
                boots = release.boots_needed(case.item, case.needs)
            group = groups.setdefault((case.rig.name, gate, repr(case.needs.boots)), len(groups))
            return rigs.index(case.rig.name), case.needs.runs_last, gate, boots, group

        return sorted(cases, key=place)

    @staticmethod
    def expected(case: RigTest) -> Sequence[Request]:
        """What preflight checks. A test that picks its launches as it goes still starts from its marker's."""
        uses_rig = "_rig_test" in getattr(case.item, "fixturenames", ())
        return () if case.needs.lack else case.needs.boots or [case.needs.request] * uses_rig

    def _refuse_misspelt_bars(self) -> None:
        for rig in self._settings.rigs.values():
            cells = {case.cell for case in self.selected.values() if case.rig is rig}
            refuse_misspelt_bars(rig, [bar for bar in configured_bars(rig) if bar.cell in (None, *cells)])

    def manifest(self) -> Manifest:
        """The xdist controller sees no markers, and `pytest-rig plan` runs no test; this is all that they know."""

        def entry(case: RigTest) -> Selected:
            launches = [resolve(case.rig, request) for request in case.needs.boots if not case.needs.lack]
            boots = [LaunchRecord(variant=launch.variant, cell=launch.cell, key=launch.key) for launch in launches]
            needs = case.needs
            return Selected(
                test=case.blank(), boots=boots, fresh=needs.fresh, any_boot=needs.any_boot, skipped=needs.lack
            )

        def left_out(case: RigTest) -> TestRecord:
            return case.blank().model_copy(update={"verdict": Verdict.SKIPPED} if case.needs.lack else {})

        return Manifest(
            selected=list(map(entry, self.selected.values())),
            unselected=list(map(left_out, self.unselected)),
            unread=self._suite.unread,
            named_gates=[name for name in self._settings.named if name in self._settings.gates],
            bars={name: configured_bars(rig) for name, rig in self._settings.rigs.items()},
        )
