"""Where a result becomes findings: its preconditions must have held, and its metrics must meet their bars."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from pytest_rig.config.bars import Bar
from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import Finding, InputError, RigFault
from pytest_rig.judge.bars import Ruling, covers, kind_of, rule, unmeasured
from pytest_rig.judge.results import Result


class WrongCall(TypeError, InputError):
    """`judge` was called in another form than its own."""


@dataclasses.dataclass(frozen=True)
class Judgement:
    result: Result
    bars: Mapping[str, Bar]
    """The test's own."""
    rulings: list[Ruling]
    findings: list[Finding]


class Judge:
    def __init__(self, configured: Mapping[str, Bar], record: Callable[[Result], None]) -> None:
        """`configured` are the rig's bars for a result that has no launch of its own."""
        self._configured, self._record = configured, record
        self.judgements: dict[int, Judgement] = {}
        """By the id of each result."""
        self.raised: list[Finding] = []
        """They fail the test even if it catches them."""

    def __call__(self, *results: Result, **bars: Bar) -> None:
        """Fails with every miss. A bar applies to each of the results that measured its metric."""
        __tracebackhide__ = True
        for name, bar in bars.items():
            if not isinstance(bar, Bar):
                form = f"judge(result, {name}=at_least({bar!r}))"
                raise WrongCall(f"judge({name}={bar!r}): a bar is at_least(...), at_most(...) or near(...): {form}")
        if not results or not all(isinstance(result, Result) for result in results):
            raise WrongCall("judge(...) takes one or more results, as in judge(multiturn(server), leaks=at_most(0))")
        judged = list({id(each): each for result in results for each in (result, *result.parts)}.values())
        findings = [finding for result in judged for finding in self.rule(result, bars)]
        measured = [name for result in judged for name in result.metrics]
        if not findings:
            kinds = dict.fromkeys(map(kind_of, measured))
            missing = (name for name in bars if not any(covers(name, metric) for metric in measured))
            findings += [unmeasured(name, f"; {suggest(name, kinds, 'metrics')}") for name in missing]
        if findings:
            self.raised += findings
            raise RigFault(*findings)

    def rule(self, result: Result, bars: Mapping[str, Bar]) -> list[Finding]:
        """Like a call, but for one result, and it returns what it finds."""
        self._record(result)
        launch = result.launch
        rulings, findings = rule(result, bars, launch.rig.bars_of(launch.cell) if launch else self._configured)
        if launch and launch.variant == BASELINE:
            findings = [dataclasses.replace(finding, blameless=True) for finding in findings]
        if result.label:
            findings = [dataclasses.replace(f, message=f"{result.label}: {f.message}") for f in findings]
        self.judgements[id(result)] = Judgement(result, bars, rulings, findings)
        return findings
