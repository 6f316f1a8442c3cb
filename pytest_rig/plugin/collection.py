"""Makes each rig test one test a rig, and puts them in the order of their gates."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

import pytest

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.decision.account import Manifest, Selected, configured_bars
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.plugin.markers import Requirements, requirements_of
from pytest_rig.plugin.rig_test import PARAMETER, Parameter, RigTest, uses_our_fixtures
from pytest_rig.plugin.settings import Settings, as_usage_error, path_option
from pytest_rig.plugin.spelling import refuse_gates_without_tests, refuse_misspelt_bars, refuse_misspelt_markers
from pytest_rig.plugin.suite import Suite
from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import LaunchRecord
from pytest_rig.runtime.preflight import resolve_with_model


def _rows(each: pytest.Mark | None, rig: RigConfig) -> list[tuple[str, Parameter, tuple[object, ...]]]:
    """A test's cases on one rig: for each the end of its id, our parameter, and the `each` marker's value if any."""
    if each is None:
        return [("", Parameter(rig.name), ())]
    argument, cases_of = each.args
    cases = cases_of(rig)
    if not isinstance(cases, Mapping):
        cases = {str(case): case for case in cases}
    if not cases:
        reason = each.kwargs.get("reason", f"the rig defines no {argument}")
        return [("", Parameter(rig.name, reason), (None,))]
    return [(f"-{label}", Parameter(rig.name), (case,)) for label, case in cases.items()]


class Collection:
    """The plugin's part in collecting. Afterwards it knows which rig tests run, and which of the suite's do not."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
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
        """Makes one test for each rig, or with the `each` marker, for each of that rig's cases."""
        if not uses_our_fixtures(metafunc) and not self._gates_of(metafunc.definition):
            return
        each = metafunc.definition.get_closest_marker("each")
        if each and (len(each.args) != 2 or not callable(each.args[1])):
            pytest.fail(f"{metafunc.definition.nodeid}: write each(NAME, lambda rig: CASES)", pytrace=False)
        is_rehearsed = self._settings.is_release and metafunc.definition.get_closest_marker("rehearsed")

        rows = []
        for name, rig in self._settings.rigs.items():
            for label, parameter, values in _rows(each, rig):
                rows.append(pytest.param(parameter, *values, id=f"rig={name}{label}"))
                if is_rehearsed and not rig.server.attached and not parameter.skip_reason:
                    twin = parameter._replace(on_stand_in=True)
                    rows.append(pytest.param(twin, *values, id=f"rig={name}{label}-rehearsal"))
        names = [PARAMETER, each.args[0]] if each else [PARAMETER]
        metafunc.parametrize(names, rows, indirect=[PARAMETER])

    def _cases(self, item: pytest.Item) -> list[RigTest]:
        """The item as a rig test, or nothing if it is none.

        One that pytest cannot parametrise, such as a unittest's, gives a case for every rig. Only the first runs.
        """
        gates = self._gates_of(item)
        declared = self._settings.gates
        parameter = getattr(getattr(item, "callspec", None), "params", {}).get(PARAMETER)
        if parameter is not None:
            rigs = [self._settings.rigs[parameter.rig]]
            if parameter.skip_reason:
                return [RigTest(item, rigs[0], gates, Requirements(Request(), (), parameter.skip_reason), declared)]
        elif gates or uses_our_fixtures(item):
            rigs = list(self._settings.rigs.values())
        else:
            return []
        on_stand_in = parameter is not None and parameter.on_stand_in
        cases = []
        for rig in rigs:
            try:
                # A stand-in has no cells.
                needs = requirements_of(item, rig.model_copy(update={"cells": {}}) if on_stand_in else rig)
            except InputError as error:
                raise InputError(f"{error} (for {item.nodeid})") from None
            cases.append(RigTest(item, rig, gates, needs, declared, on_stand_in))
        return cases

    def _whole_suite(self, collected: Sequence[pytest.Item]) -> list[RigTest]:
        """The rig tests among these items, and those beside them that pytest has left uncollected."""
        cases = [case for item in collected for case in self._cases(item)]
        known = {item.nodeid for item in collected}
        others = [item for item in self._suite.around(case.item for case in cases) if item.nodeid not in known]
        cases += [case for item in others for case in self._cases(item)]

        self.test_files = {item.path for item in (*collected, *others)}
        rig_items = {case.item for case in cases}
        for item in (*collected, *others):
            refuse_misspelt_markers(item, self._settings.gates, is_rig_test=item in rig_items)
        return cases

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Selects and orders the rig tests. It acts last of all, so that no other plugin's order comes after ours."""
        collected = list(items)
        yield
        with as_usage_error():
            suite = self._whole_suite(list(dict.fromkeys([*collected, *items])))
            if not session.testsfailed:  # else pytest is about to say which file it could not import
                known = [*collected, *(case.item for case in suite)]
                refuse_gates_without_tests(self._config, self._settings.named, known, self._settings.gates)
            self._select(items, suite)
            self._refuse_bad_settings()
        if path := path_option(self._config, self._config.option.rig_manifest):
            write_atomically(path, self.manifest().model_dump_json())

    def _select(self, items: list[pytest.Item], suite: Sequence[RigTest]) -> None:
        """Drops from `items` what `--rig-gate` leaves out, and puts the rig tests last, in their order."""
        cases: dict[pytest.Item, RigTest] = {}
        for case in suite:
            cases.setdefault(case.item, case)

        wanted = self._settings.only_gates
        if wanted is not None:
            kept = {item for item in items if item in cases and wanted & set(cases[item].gates)}
            self._config.hook.pytest_deselected(items=[item for item in items if item not in kept])
            items[:] = [item for item in items if item in kept]

        chosen = [cases[item] for item in items if item in cases]
        if not self._config.option.collectonly:
            chosen = [self._with_models(case) for case in chosen]
        chosen = self._in_order(chosen)
        items[:] = [item for item in items if item not in cases] + [case.item for case in chosen]
        self.selected = {case.item: case for case in chosen}
        self.unselected = [case for case in suite if case.item not in self.selected or case is not cases[case.item]]

    def _with_models(self, case: RigTest) -> RigTest:
        """Fetches the test's built-in models. Where a stand-in replaces one, the test's needs are read again."""
        if any(resolve_with_model(case.rig, request).stand_in for request in case.expected_launches):
            return dataclasses.replace(case, needs=requirements_of(case.item, case.rig))
        return case

    def _in_order(self, cases: Sequence[RigTest]) -> list[RigTest]:
        """Rig by rig, the rehearsal first, and gate by gate. Within a gate, tests with the same launch go together."""
        settings = self._settings
        rig_names = list(settings.rigs)
        gate_names = list(settings.gates)
        groups: dict[object, int] = {}

        def place(case: RigTest) -> tuple[int, bool, bool, int, int, int]:
            if settings.is_release:
                stage = case.stage
                boot_cost = case.boot_cost
            else:
                stage = gate_names.index(case.gates[-1]) if case.gates else len(gate_names)
                boot_cost = 0
            group = groups.setdefault((case.rig.name, stage, repr(case.needs.boots)), len(groups))
            return rig_names.index(case.rig.name), not case.on_stand_in, case.needs.runs_last, stage, boot_cost, group

        return sorted(cases, key=place)

    def _refuse_bad_settings(self) -> None:
        """Raises InputError for a misspelt bar, or a launch that cannot be put together, among the selected tests'."""
        for rig in self._settings.rigs.values():
            cells = {case.cell for case in self.selected.values() if case.rig is rig}
            refuse_misspelt_bars(rig, [bar for bar in configured_bars(rig) if bar.cell in (None, *cells)])
        for case in self.selected.values():
            for request in case.expected_launches:
                resolve(case.rig, request)

    def manifest(self) -> Manifest:
        """What the run is asked to show, as data. The xdist controller and `pytest-rig plan` see no markers."""
        settings = self._settings
        manifest = Manifest(
            selected=[self._selected_entry(case) for case in self.selected.values()],
            unread=self._suite.unread,
            named_gates=[name for name in settings.named if name in settings.gates],
        )
        for case in self.unselected:
            test = case.blank()
            if case.needs.skip_reason:
                test.verdict = Verdict.SKIPPED
            manifest.unselected.append(test)
        for name, rig in settings.rigs.items():
            manifest.bars[name] = configured_bars(rig)
            manifest.required_gates[name] = [marker for marker, gate in settings.gates.items() if gate.required(rig)]
        return manifest

    def _selected_entry(self, case: RigTest) -> Selected:
        needs = case.needs
        entry = Selected(test=case.blank(), fresh=needs.fresh, any_boot=needs.any_boot, skipped=needs.skip_reason)
        entry.shares_boots = self._settings.is_release and case.shares_boots
        is_rehearsed = case.on_stand_in or (self._settings.is_release and not case.is_repeated)
        if not needs.skip_reason and not is_rehearsed:
            for request in needs.boots:
                launch = resolve(case.rig, request)
                entry.boots.append(LaunchRecord(variant=launch.variant, cell=launch.cell, key=launch.key))
        for name in () if case.on_stand_in else case.gates:
            entry.seconds = entry.seconds or self._settings.gates[name].fixed_seconds(case.rig)
        return entry
