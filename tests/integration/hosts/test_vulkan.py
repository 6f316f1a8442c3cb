"""A process is shown only the Vulkan devices that its floors guard. The loader and NVML are stand-ins."""

import subprocess

import pytest
from faults import ON_A_CARD
from support import REPOSITORY, ending

from pytest_rig import Cause
from pytest_rig.agent.linux import procfs
from pytest_rig.plan.commands import environment

VARIABLE = "GGML_VK_VISIBLE_DEVICES"


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    """The line of rigs.toml with which a process finds the devices of fakes/vulkan.c."""
    folder = tmp_path_factory.mktemp("vulkan")
    source = REPOSITORY / "tests/fakes/vulkan.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libvulkan.so.1", source], check=True)
    return f'env.LD_LIBRARY_PATH = "{folder}"\n'


def shown_to_the_server(rig):
    hosts, server = rig.session.hosts, rig.rig.plan().server
    if None not in hosts.links:
        hosts.connect(None)
    return environment(server, hosts.programs.binding(server))[VARIABLE]


def test_a_real_server_sees_its_own_card_and_a_worker_without_one_sees_none(bench, cards, loader):
    server = bench(ON_A_CARD + loader).serve()
    assert [procfs.environment(view.pid)[VARIABLE] for view in (server, *server.workers)] == ["3", ",", ","]


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ('server.gpu = ["5060", "3060"]', "3,1"),
        ('server.gpu = "3060"\nenv.REVERSED = 1', "3"),
        ('server.memory = "unified"', "0"),
        (f'server = {{ gpu = "5060", env.{VARIABLE} = "2" }}', "2"),
    ],
)
def test_cards_are_numbered_as_the_process_will_find_them(bench, cards, loader, changes, shown):
    assert shown_to_the_server(bench(f"{loader}{changes}")) == shown


def test_where_the_loader_cannot_be_asked_every_card_is_hidden(bench, cards, sandbox):
    (sandbox / "libvulkan.so.1").write_text("not a library")
    assert shown_to_the_server(bench(f'{ON_A_CARD}env.LD_LIBRARY_PATH = "{sandbox}"')) == ","


@pytest.mark.parametrize(
    ("server", "words"),
    [
        (f'gpu = "5060", env.{VARIABLE} = "3,1"', "device 1 (RTX 3060), which no floor guards"),
        (f'memory = "unified", env.{VARIABLE} = "1"', "device 1 (RTX 3060), which no floor guards"),
        (f'env.{VARIABLE} = "0"', "device 0 (Intel Graphics), which no floor guards"),
        (f'gpu = "5060", env.{VARIABLE} = "5"', "device 5, but Vulkan lists 5"),
    ],
)
def test_a_variable_that_shows_an_unguarded_card_is_refused_before_any_boot(bench, cards, loader, server, words):
    rig = bench(f"{loader}server = {{ {server} }}")
    finding = ending(rig.serve)
    assert (finding.cause, rig.session.boots) == (Cause.FLOOR_UNMEASURABLE, [])
    assert words in finding.message
