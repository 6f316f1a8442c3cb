"""How many CPU threads a launch computes on, by its flags."""

from __future__ import annotations

from pytest_rig.plan.launch import Launch, ProcessPlan

_OTHER_THREAD_FLAGS = ("-tb", "-td", "-tbd")
"""The threads for batches and for a draft model. Each defaults to `-t`."""


def has_one_thread(process: ProcessPlan) -> bool:
    if process.settings.number("-t") != 1:
        return False
    return all(process.settings.number(flag) in (None, 1) for flag in _OTHER_THREAD_FLAGS)


def computes_on_one_thread(launch: Launch) -> bool:
    """Whether every process has one thread and no GPU. A request of one micro-batch then loses nothing on one core."""
    return all(has_one_thread(process) and not process.config.gpu for process in launch.owned)


def computes_on_many_cores(launch: Launch) -> bool:
    """Whether a process without a GPU has several threads.

    Such threads spin while they wait for each other. Two launches that do so at once take many times as long.
    """
    return any(not has_one_thread(process) and not process.config.gpu for process in launch.owned)
