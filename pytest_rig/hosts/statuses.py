"""The statuses with which Windows ends a process, by their names in ntstatus.h."""

from __future__ import annotations

from typing import NamedTuple

from pytest_rig.core.outcomes import Cause


class Status(NamedTuple):
    means: str
    cause: Cause | None = None


_KNOWN = {
    0xC0000005: Status("an access violation"),
    0xC0000006: Status("a mapped file could not be read"),
    0xC0000017: Status("no memory", Cause.OUT_OF_MEMORY),
    0xC000001D: Status("an instruction that this CPU lacks", Cause.WRONG_BUILD),
    0xC000007B: Status("a program or DLL for another architecture", Cause.WRONG_BUILD),
    0xC0000094: Status("a division by zero"),
    0xC00000FD: Status("a stack overflow"),
    0xC000012D: Status("the commit limit was reached", Cause.OUT_OF_MEMORY),
    0xC0000135: Status("a DLL was not found", Cause.WRONG_BUILD),
    0xC0000139: Status("a DLL lacks a function, so it is of another build", Cause.WRONG_BUILD),
    0xC000013A: Status("Ctrl-C"),
    0xC0000142: Status("a DLL failed to start", Cause.WRONG_BUILD),
    0xC0000374: Status("a corrupt heap"),
    0xC0000409: Status("an abort, or a failed check of the stack"),
    0xE06D7363: Status("a C++ exception that nothing caught"),
}


def status_of(code: int | None) -> Status | None:
    """Return what an exit code means if it is one of Windows' exceptions. None for an ordinary code or a signal.

    The code may be signed: a router reports its child's as a negative number.
    """
    if code is None or -256 < code < 0xC0000000:
        return None
    return _KNOWN.get(code & 0xFFFFFFFF, Status("an exception"))
