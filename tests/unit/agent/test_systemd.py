"""Telling which unit a process is in, and which commands leave a process behind."""

import pytest

from pytest_rig.agent.linux import systemd

USER = "/user.slice/user-1000.slice"


@pytest.mark.parametrize(
    ("membership", "unit"),
    [
        ("0::/system.slice/actions.runner.me.service", "actions.runner.me.service"),
        ("4:memory:/system.slice\n1:name=systemd:/system.slice/runner.service", "runner.service"),
        ("1:name=systemd:/system.slice/runner.service\n0::/system.slice/runner.service", "runner.service"),
        ("0::/system.slice/runner.service/delegated/job.scope", "runner.service"),
        (f"0::{USER}/user@1000.service/app.slice/nightly.service", "nightly.service"),
        (f"0::{USER}/session-c4.scope", "session-c4.scope"),
        (f"0::{USER}/user@1000.service/app.slice/pytest-rig-guardian-01.scope", None),
        ("0::/", None),
        ("", None),
    ],
)
def test_the_unit_of_a_process(membership, unit):
    assert systemd.unit_of(systemd.cgroup_path(membership)) == unit


@pytest.mark.parametrize(
    "command",
    [
        "systemctl --user start llama",
        "sudo -n /usr/bin/systemctl start llama worker >/dev/null 2>&1",
        "cd /srv/llm && docker compose -f prod.yml up -d",
        "docker start worker; sleep 2\ndocker start llama",
    ],
)
def test_commands_that_only_ask_a_service_manager(command):
    assert systemd.only_hands_over(command)


@pytest.mark.parametrize(
    "command",
    [
        "./start.sh",
        "systemctl start worker && nohup llama-server &",
        "sleep 1 & llama-server",
        "systemctl start $(./launch)",
        "docker compose up",
        "docker run --rm llama",
        "podman start llama",
        "sudo llama-server --alias systemctl start",
    ],
)
def test_commands_that_may_leave_production_in_our_unit(command):
    assert not systemd.only_hands_over(command)
