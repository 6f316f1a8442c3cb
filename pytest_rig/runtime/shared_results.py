"""Results that are costly to get, and that the tests of two gates may both ask for."""

from __future__ import annotations

from pytest_rig.judge.results import Result
from pytest_rig.runtime.context import TestContext


class SharedResults:
    """Keeps each result for the tests of other gates. Within a gate, asking again means measuring again."""

    def __init__(self) -> None:
        self._results: dict[str, tuple[frozenset[str], Result]] = {}

    def put(self, key: str, test: TestContext, result: Result) -> None:
        """`key` must cover all that the result depends on."""
        self._results[key] = (test.gates, result)

    def get(self, key: str, test: TestContext) -> Result | None:
        if key not in self._results:
            return None
        gates, result = self._results[key]
        is_of_another_gate = gates and test.gates and gates.isdisjoint(test.gates)
        return result if is_of_another_gate else None
