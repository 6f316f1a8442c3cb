"""The fixtures. Each is one test's view of something that outlives it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_rig.judge.judge import Judge
    from pytest_rig.plugin.running import RunningTest
    from pytest_rig.runtime.rig import Rig, SafetyFloor
    from pytest_rig.runtime.server import Server, Worker

RUNNING: pytest.StashKey[RunningTest] = pytest.StashKey()


@pytest.fixture
def _rig_test(request: pytest.FixtureRequest) -> RunningTest:
    """Marks a test as ours, even in a project that has its own fixture called `rig`."""
    if RUNNING not in request.node.stash:
        pytest.fail("a rig fixture must be named in the test's arguments, and the run needs --rig", pytrace=False)
    running: RunningTest = request.node.stash[RUNNING]
    return running


@pytest.fixture
def rig(_rig_test: RunningTest) -> Rig:
    """The rig, locked and under its floor. `rig.launch(...)` boots by hand."""
    return _rig_test.rig


@pytest.fixture
def llama_server(_rig_test: RunningTest) -> Server:
    """A ready llama-server with its workers, as the test's `launch` marker describes it."""
    return _rig_test.server


@pytest.fixture
def rpc_workers(_rig_test: RunningTest) -> list[Worker]:
    """The workers of `llama_server`, in the order of `--rpc`."""
    return _rig_test.server.workers


@pytest.fixture
def safety_floor(_rig_test: RunningTest) -> SafetyFloor:
    """Free memory and floors by device. The floor is watched whether or not a test names this."""
    return _rig_test.safety_floor


@pytest.fixture
def judge(_rig_test: RunningTest) -> Judge:
    """`judge(result, metric=at_most(0))` records a result, and fails with every precondition and bar that it misses."""
    return _rig_test.judge
