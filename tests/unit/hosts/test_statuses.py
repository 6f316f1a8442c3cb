"""The exit statuses of Windows."""

import signal

from needs import net_fixture, require  # noqa: F401

from pytest_rig.hosts.statuses import status_of


def test_statuses_are_named_however_they_are_signed():
    assert status_of(0xC0000005) == status_of(-1073741819) == ("an access violation", None)
    assert [status_of(code) for code in (None, 0, 3, 137, -signal.SIGSEGV)] == [None] * 5
