"""Builds that are images, under real podman. Docker's engine is absent, so only its command line is checked."""

import os
import signal

import pytest
from images import HAS_PODMAN, containers_under, image
from support import ending, eventually, is_alive

from pytest_rig.agent.linux import containers
from pytest_rig.config.load import parse_config
from pytest_rig.core.outcomes import InputError

pytestmark = pytest.mark.skipif(not HAS_PODMAN, reason="podman is not installed; see .ci/install-hosts")

ALONE = 'workers = []\nunset = "-ts"\n'


@pytest.fixture
def contained(sandbox):
    yield f'server.image.candidate = "{image()}"\n'
    eventually(lambda: not containers_under(sandbox))


def test_a_crash_has_its_signal_and_the_floor_kills_a_container(contained, bench):
    made = bench(ALONE + contained)
    server = made.serve()
    os.kill(server.pid, signal.SIGKILL)
    finding = ending(server.complete, "Hello")
    assert (finding.cause, "SIGKILL" in finding.message) == ("server-died", True)

    server = made.rig.serve(made.rig.plan(), fresh=True)
    made.session.hosts.links[None].agent.disarm()
    made.session.hosts.links[None].agent.arm(
        {"host": made.session.hosts.links[None].agent.readings()["host"] - (200 << 20)}
    )
    hog = [bytearray(b"x") * (100 << 20)]
    while is_alive(server.pid) and len(hog) < 40:
        hog.append(bytearray(b"x") * (100 << 20))
    eventually(lambda: not is_alive(server.pid))
    assert ending(server.complete, "Hello").cause == "floor-breached"


def test_a_kill_at_the_containers_memory_limit_is_named(contained, bench):
    made = bench(ALONE + contained + 'args = "-c 131072"\ncontainers.args = "--memory 96m"')
    finding = ending(made.serve)
    assert (finding.cause, finding.process) == ("out-of-memory", "server")
    assert "memory limit" in finding.message


@pytest.mark.parametrize(
    ("rig", "cause", "said"),
    [
        ('server.image.candidate = "localhost/absent:1"\ncontainers.engine = "podman"', "wrong-build", "has no image"),
        (
            'server.image.candidate = "localhost/absent:1"\ncontainers.engine = "nodman"',
            "rig-unfit",
            "is not installed",
        ),
        ('IMAGE\ncontainers.args = "--no-such-option"', "rig-unfit", "cannot run"),
    ],
)
def test_what_is_missing_is_named_before_anything_boots(contained, bench, rig, cause, said):
    made = bench(ALONE + rig.replace("IMAGE", contained))
    finding = ending(made.serve)
    assert (finding.cause, said in finding.message, made.session.boots) == (cause, True, [])


def test_an_engine_that_does_not_answer_has_not_removed_a_container():
    assert not containers.remove_container({"engine": "false", "is_podman": True, "name": "pytest-rig-none"})
    assert containers.remove_container({"engine": "podman", "is_podman": True, "name": "pytest-rig-none"})


def test_a_variant_has_one_build_and_a_container_stays_ours(tmp_path):
    with pytest.raises(InputError, match="take --name out"):
        parse_config('[rigs.a]\nmodel = "m"\ncontainers.args = "--name=llama"', tmp_path / "rigs.toml")
    with pytest.raises(InputError, match="takes the place of `bin`"):
        parse_config('[rigs.a]\nmodel = "m"\nvariants.candidate = { bin = "b", image = "i" }', tmp_path / "rigs.toml")
