"""Whole runs over several hosts, each a network namespace with its own sshd."""

import re

import pytest
from needs import net_fixture, require, tool  # noqa: F401
from network import lack
from support import eventually

FOUR = ("head", "one", "two", "three")
SHORT = "3 s"
"""The link time-out of tests that wait for it."""


@pytest.fixture
def four(net):
    return [net.add(name) for name in FOUR]


def assert_clean(net):
    """No process, journal or scratch folder on any host, and no ssh here."""
    for host in net.hosts.values():
        eventually(lambda: not host.guests)  # noqa: B023
        assert not [*host.home.glob("tmp/*"), *host.home.glob("state/*.journal")]
    eventually(lambda: not net.clients)


def test_gate_r_and_multiturn_pass_on_four_hosts(net, project):
    net.add("head")
    net.add("one", python=tool("python3.9"))
    net.add("two")
    net.add("three")
    project.rig(net.rig(*FOUR) + "predict = true")
    project.tests("""
        @pytest.mark.gate_r
        def test_r(llama_server, judge):
            judge(composition(llama_server))

        def test_multiturn(llama_server, judge):
            judge(multiturn(llama_server))
    """)
    run = project.run()
    rig = run.record["rigs"]["t"]
    assert (run.code, rig["gates"]["gate_r"], rig["boots"]) == (0, "pass", 1)
    assert run.verdicts == {"test_r": "pass", "test_multiturn": "pass"}
    assert {name: facts["hostname"] for name, facts in rig["hosts"].items()} == {name: name for name in FOUR}
    assert rig["hosts"]["one"]["python"].startswith("3.9.")
    assert all(run.test("test_r")["metrics"][f"model_mib[w-{name}]"]["value"] > 0 for name in FOUR[1:])
    assert not any("predicted" in note for note in run.test("test_r")["notes"])
    assert_clean(net)


def test_a_lost_host_is_an_error_and_blocks_the_rest_of_the_rig(net, project):
    _, one = net.add("head"), net.add("one")
    project.rig(net.rig("head", "one", link=SHORT))
    project.tests("""
        def test_first(llama_server):
            Path("up").touch()
            while True:
                llama_server.complete("Once upon a time", 1000, ignore_eos=True)

        def test_second(llama_server):
            pass
    """)
    process = project.start()
    eventually((project.folder / "up").exists, 60)
    one.partition()
    run = project.finish(process)
    assert (run.code, run.verdicts) == (1, {"test_first": "error", "test_second": "blocked"})
    assert run.test("test_first")["message"].startswith("host-lost: one: nothing was heard")
    assert_clean(net)


def test_a_killed_pytest_leaves_nothing_even_behind_a_partition(net, project):
    head, _ = net.add("head"), net.add("one")
    project.rig(net.rig("head", "one", link=SHORT))
    project.tests("def test_it(llama_server): Path('up').touch(); time.sleep(100)")
    process = project.start()
    eventually((project.folder / "up").exists, 60)
    assert len(net.clients) == 3
    head.partition()
    process.kill()
    assert_clean(net)


def test_check_shows_the_delay_of_a_link(net, four, project):
    require(lack("vde_switch", "wirefilter"))
    four[2].delay(50)
    project.rig(net.rig(*FOUR))
    check = project.cli("check", "--rig=t", "--variant=candidate")
    assert check.code == 0
    trips = {name: float(ms) for name, ms in re.findall(r"(?:host|link to) (\S+) .*round trip (\S+) ms", check.output)}
    assert set(trips) == {*FOUR, "w-one", "w-two", "w-three"}
    assert min(trips["two"], trips["w-two"]) >= 100
    assert trips["two"] > min(trips["one"], trips["three"]) + 50
