"""The text of the status line."""

from types import SimpleNamespace

import pytest

from pytest_rig.agent.secrets import Secrets
from pytest_rig.plugin.progress import Pace, StatusLine
from pytest_rig.record.model import TestRecord

GIB = 1 << 30


def status_of(phase, deadline=None):
    readings = {"gpu0": {"free": 3 * GIB, "floor": GIB}, "host": {"free": 9 * GIB, "floor": GIB}}
    hosts = SimpleNamespace(telemetry=SimpleNamespace(latest=readings), secrets=Secrets())
    client = SimpleNamespace(tokens_received=0)
    session = SimpleNamespace(hosts=hosts, live=SimpleNamespace(client=client))
    status = StatusLine(
        SimpleNamespace(session=session, record=TestRecord(id="t.py::test_a[rig=t]", rig="t")), deadline
    )
    status.began, status.phase = 0, phase
    return status, client


def test_the_line_has_phase_speed_headroom_and_time_left():
    status, client = status_of("turn 3 of 10", deadline=620)
    for now, turn in ((10, 1), (10.1, 1), (20, 3)):
        status.pace.note(f"turn {turn} of 10", now)
    for now, client.tokens_received in ((18, 100), (20, 150)):
        status.count_tokens(now)
    figures = "25.0 t/s | headroom 2.00 GiB on gpu0 | ~35 s left | deadline in 10 min 0 s"
    assert status.text(20) == f"test_a: turn 3 of 10 | {figures}"
    assert status.text(20, width=92) == f"turn 3 of 10 | {figures}"
    client.tokens_received = 4  # a new server
    status.count_tokens(21)
    assert "t/s" not in status.text(21)


@pytest.mark.parametrize("later", ["probing", "turn 1 of 10", "loop 6 of 10"])
def test_another_phase_has_no_estimate(later):
    pace = Pace()
    for now, phase in enumerate(["turn 1 of 10", "turn 5 of 10", later]):
        assert bool(pace.ends_at) == (now == 2)
        pace.note(phase, now)
    assert pace.ends_at is None


def test_a_phase_cannot_leave_its_line():
    text = status_of("a\nb\x1b[2J" + "語" * 90)[0].text(1, width=79)
    assert text.startswith("a b\\x1b[2J語")
    assert len(text) + text.count("語") <= 79
