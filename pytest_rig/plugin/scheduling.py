"""Which xdist worker runs which test: one owns each rig, and a test that crashed its worker is not run again."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import pytest

Node = Any
"""An xdist worker, as xdist hands it to a scheduler and to its hooks."""

_AHEAD = 2
"""A worker runs a test only once it knows the next, or that there is none."""


class RigScheduling:
    """xdist's scheduler protocol. A batch is all of a rig's tests, or a file of tests that need no rig.

    A worker owns its batch but is sent it test by test, since what it was sent cannot be taken back.
    """

    def __init__(self, workers: int, rig_of: Callable[[str], str | None]) -> None:
        self.halted = False
        """No further test is sent."""
        self._workers = workers
        self._rig_of = rig_of
        self._sent: dict[Node, list[int]] = {}
        self._unsent: dict[Node, collections.deque[int]] = collections.defaultdict(collections.deque)
        self._collected: set[Node] = set()
        self._collection: Sequence[str] = ()
        self._batches: list[list[int]] | None = None
        """Those that no worker owns yet, as indices into the collection. None until the tests are known."""

    @property
    def nodes(self) -> list[Node]:
        return list(self._sent)

    @property
    def collection_is_completed(self) -> bool:
        return len(self._collected) >= self._workers

    @property
    def tests_finished(self) -> bool:
        """Whether no test is left to send. Some may still be running."""
        return self.halted or (self._batches == [] and not any(self._unsent.values()))

    @property
    def has_pending(self) -> bool:
        return bool(self._batches) or any(self._sent.values())

    def add_node(self, node: Node) -> None:
        self._sent[node] = []

    def add_node_collection(self, node: Node, collection: Sequence[str], group_names: object = None) -> None:
        if self._collected and list(collection) != list(self._collection):
            raise pytest.UsageError(f"xdist worker {node.gateway.id} collected other tests than the first worker")
        self._collection = collection
        self._collected.add(node)

    def _batched(self, indices: Sequence[int]) -> list[list[int]]:
        """These tests as batches. Those of rigs come first, as they take longest."""
        by_rig = collections.defaultdict(list)
        by_file = collections.defaultdict(list)
        for index in indices:
            test = self._collection[index]
            if rig := self._rig_of(test):
                by_rig[rig].append(index)
            else:
                by_file[test.partition("::")[0]].append(index)
        return [*by_rig.values(), *by_file.values()]

    def schedule(self) -> None:
        if self._batches is None:
            self._batches = self._batched(range(len(self._collection)))
        for ahead in (1, _AHEAD):  # every worker gets a batch before any gets its second
            for node in self.nodes:
                self._top_up(node, ahead)

    def _top_up(self, node: Node, ahead: int = _AHEAD) -> None:
        """Sends a worker tests until it holds `ahead` of them, or tells it to end if none is left."""
        if self._batches is None or node not in self._collected:
            return
        sent = self._sent[node]
        unsent = self._unsent[node]
        while len(sent) < ahead and not node.shutting_down:
            if self.halted or not (unsent or self._batches):
                node.shutdown()
                return
            if not unsent:
                unsent.extend(self._batches.pop(0))
            sent.append(unsent.popleft())
            with contextlib.suppress(OSError):  # it has just died, and that news is on its way
                node.send_runtest_some(sent[-1:])

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        self._sent[node].remove(item_index)
        self._top_up(node)

    def mark_test_pending(self, item: str) -> None:
        """Nothing is run again: what crashed a worker may be what harms a rig."""

    def remove_pending_tests_from_node(self, node: Node, indices: Sequence[int]) -> None:
        raise NotImplementedError("tests are never stolen from the worker that owns their rig")

    def remove_node(self, node: Node) -> str | None:
        """Returns the test that crashed it. The rest of that rig is dropped; what else it held goes to another."""
        pending = [*self._sent.pop(node), *self._unsent.pop(node, ())]
        if not pending or self.halted:
            return None
        assert self._batches is not None
        crashed = self._collection[pending[0]]
        rig = self._rig_of(crashed)
        rest = pending[1:]
        if rig:
            rest = [index for index in rest if self._rig_of(self._collection[index]) != rig]
        self._batches += self._batched(rest)
        return crashed
