"""The `judge` fixture. A result's preconditions must have held, and its metrics must meet their bars."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from pytest_rig.config.bars import Bar
from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import Finding, InputError, RigFault
from pytest_rig.judge.bars import BarCheck, covers, kind_of, rule, unmeasured
from pytest_rig.judge.results import Result


class WrongCall(TypeError, InputError):
    """`judge` was given something other than results and bars."""


@dataclasses.dataclass(frozen=True)
class Judgement:
    """What came of judging one result."""

    result: Result
    bar_checks: list[BarCheck]
    findings: list[Finding]


class Judge:
    """The type of the `judge` fixture."""

    def __init__(self, configured: Mapping[str, Bar], record: Callable[[Result], None]) -> None:
        """`configured` are the rig's bars, for a result that names no launch. `record` is called with each result."""
        self._configured = configured
        self._record = record
        self.judgements: dict[int, Judgement] = {}
        """By the id of each result."""
        self.raised: list[Finding] = []
        """The findings of every call so far. They fail the test even if it catches them."""
        self.goes_on = False
        """Whether a call with findings returns, so that the test runs to its end before it fails."""

    def __call__(self, *results: Result, **bars: Bar) -> None:
        """Fails the test with every finding and missed bar. A bar applies to each result that has its metric."""
        __tracebackhide__ = True
        _refuse_wrong_arguments(results, bars)
        judged = {id(each): each for result in results for each in (result, *result.parts)}
        findings = []
        for result in judged.values():
            findings += self.rule(result, bars)
        if not findings:
            findings = _bars_without_a_metric(list(judged.values()), bars)
        self.raised += findings
        if findings and not self.goes_on:
            raise RigFault(*findings)

    def rule(self, result: Result, bars: Mapping[str, Bar]) -> list[Finding]:
        """Records and judges one result, and returns its findings without failing the test."""
        self._record(result)
        launch = result.launch
        configured = launch.rig.bars_of(launch.cell) if launch else self._configured
        checks, findings = rule(result, bars, configured)
        if launch and launch.variant == BASELINE:
            findings = [dataclasses.replace(finding, blameless=True) for finding in findings]
        if result.label:
            findings = [_labelled(finding, result.label) for finding in findings]
        self.judgements[id(result)] = Judgement(result, checks, findings)
        return findings


def _refuse_wrong_arguments(results: Sequence[object], bars: Mapping[str, object]) -> None:
    for name, bar in bars.items():
        if not isinstance(bar, Bar):
            example = f"judge(result, {name}=at_least({bar!r}))"
            raise WrongCall(f"judge({name}={bar!r}): a bar is at_least(...), at_most(...) or near(...): {example}")
    if not results or not all(isinstance(result, Result) for result in results):
        raise WrongCall("judge(...) takes one or more results, as in judge(multiturn(server), leaks=at_most(0))")


def _bars_without_a_metric(results: Sequence[Result], bars: Mapping[str, Bar]) -> list[Finding]:
    measured = [name for result in results for name in result.metrics]
    kinds = dict.fromkeys(map(kind_of, measured))
    findings = []
    for name in bars:
        if not any(covers(name, metric) for metric in measured):
            findings.append(unmeasured(name, f"; {suggest(name, kinds, 'metrics')}"))
    return findings


def _labelled(finding: Finding, label: str) -> Finding:
    """The same fault in two results of one test is two faults, so the label goes into the key as well."""
    key = f"{label}/{finding.key}" if finding.key else None
    return dataclasses.replace(finding, message=f"{label}: {finding.message}", key=key)
