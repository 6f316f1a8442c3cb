"""Rigs of several real hosts: what runs on them, and what happens when one is lost."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from needs import net_fixture, require, tool  # noqa: F401
from network import DESK, lack
from old_worker import old_worker_bin
from support import Bench, eventually, wrapper_bin

from pytest_rig import provision
from pytest_rig.core.outcomes import Cause, RigFault, Verdict

FOUR = ("head", "one", "two", "three")
SHORT = "3 s"
"""The link time-out of tests that wait for it."""


@pytest.fixture
def four(net):
    return [net.add(name) for name in FOUR]


@pytest.fixture(scope="session")
def old_bin():
    require(lack())
    return old_worker_bin()


def fault_of(action):
    with pytest.raises(RigFault) as caught:
        action()
    return caught.value.finding


def in_mid_decode(server, strike):
    """What ends a very long reply if `strike` comes once its tokens flow."""
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.complete, "Once upon a time", 4000, ignore_eos=True)
        eventually(lambda: any(slot["is_processing"] and decoded(slot) > 3 for slot in server.call("/slots")))
        strike()
        return fault_of(reply.result)


def decoded(slot):
    (following,) = slot["next_token"]
    return following["n_decoded"]


def assert_clean(net):
    """No process, journal or scratch folder on any host, and no ssh here."""
    for host in net.hosts.values():
        eventually(lambda: not host.guests)  # noqa: B023
        assert not [*host.home.glob("tmp/*"), *host.home.glob("state/*.journal")]
    eventually(lambda: not net.clients)


def test_logs_and_telemetry_come_live_on_one_time_axis(net, four, bench):
    rig = bench(net.rig(*FOUR))
    hosts, server = rig.session.hosts, rig.serve()
    eventually(lambda: len(hosts.telemetry.latest) == 4)
    assert set(hosts.telemetry.latest) == {f"host@{name}" for name in FOUR}
    samples = [json.loads(line)["t"] for line in (hosts.folder / "telemetry.jsonl").read_text().splitlines()]
    logs = [process.log.path.read_text().splitlines() for process in (server, *server.workers)]
    assert all(logs)
    stamps = [float(line[1 : line.index("]")]) for log in logs for line in log]
    now = time.monotonic() - hosts.origin
    assert all(0 < when < now + 0.5 for when in (*samples, *stamps))  # the hosts' own clocks are hours apart


def test_each_process_listens_only_where_it_is_needed(net, four, bench):
    changes = net.rig(*FOUR).replace('host = "three"', 'host = "three", all_interfaces = true')
    changes = changes.replace('host = "two"', 'host = "two", address = "10.77.0.103"')
    four[2].run("ip address add 10.77.0.103/24 dev eth0")
    server = bench(changes).serve()
    assert [host.listening for host in four] == [["127.0.0.1"], ["10.77.0.2"], ["10.77.0.103"], ["10.77.0.4"]]
    assert server.url.startswith("http://127.0.0.1:")


def test_a_remote_server_uses_workers_here_and_beside_it(net, bench):
    head = net.add("head")
    changes = net.rig("head", "head", "here").replace(', host = "here"', "")
    server = bench(changes).serve()
    assert [worker.endpoint.partition(":")[0] for worker in server.workers] == ["127.0.0.1", DESK]
    assert head.listening == ["127.0.0.1", "127.0.0.1"]
    assert server.complete("Hello", 4).generated == 4


def test_hosts_start_in_parallel(net, bench, sandbox):
    """No login gets past its profile until all four have begun."""
    meeting = sandbox / "meeting"
    meeting.mkdir()
    profile = f': > {meeting}/$HOSTNAME; until all=({meeting}/*); [ "${{#all[@]}}" = 4 ]; do sleep 0.05; done'
    for name in FOUR:
        net.add(name, profile=profile)
    assert bench(net.rig(*FOUR)).serve().complete("Hello", 4).generated == 4


def test_arguments_and_environment_arrive_intact(net, bench):
    net.add("head", shell="/bin/sh")
    net.add("one")
    text = """two  spaces 'single' "double" $HOME `id` $(id) ; | & > * ! \\ \\n\n{"a": [1]} naïve 日本"""
    rule = r"blk\.(0|1)\.ffn_.*$=CPU"
    server = bench(net.rig("head", "one")).serve(args=["--alias", text, "-ot", rule], env={"NOTE": text})
    assert server.call("/props")["model_alias"] == text
    for host, program in (("head", "llama-server"), ("one", "rpc-server")):
        (pid,) = (pid for pid, command in net.hosts[host].processes.items() if program in command)
        with open(f"/proc/{pid}/environ", "rb") as environment, open(f"/proc/{pid}/cmdline", "rb") as argv:
            assert f"NOTE={text}".encode() in environment.read().split(b"\0")
            assert (rule.encode() in argv.read().split(b"\0")) == (host == "head")


def test_a_tilde_is_the_hosts_own_home(net, bench, llama_bin):
    head = net.add("head", python=None)
    (head.home / "llama bin").symlink_to(llama_bin)
    (head.home / "m.gguf").symlink_to(provision.builtin_model("tiny"))
    (head.home / "my python").symlink_to(tool("python3.9"))
    own = 'model = "~/m.gguf"\npython = "~/my python"\nvariants.candidate.bin = "~/llama bin"'
    assert bench(net.rig("head") + own).serve().call("/props")["model_path"] == f"{head.home}/m.gguf"


# Faults


@pytest.mark.parametrize(
    ("victim", "mishap"), [("two", "partition"), ("head", "partition"), ("one", "freeze_link"), ("three", "cut_link")]
)
@pytest.mark.sampled(2)
def test_a_link_lost_in_mid_decode_names_its_host_and_leaves_nothing(net, four, bench, victim, mishap):
    rig = bench(net.rig(*FOUR, link=SHORT))
    finding = in_mid_decode(rig.serve(), getattr(net.hosts[victim], mishap))
    assert (finding.cause, finding.verdict) == (Cause.HOST_LOST, Verdict.ERROR)
    assert finding.message.startswith(f"{victim}: ")
    rig.session.release()
    assert_clean(net)


def test_a_partition_is_no_stall_even_if_that_time_is_up_first(net, bench):
    _, one = net.add("head"), net.add("one")
    server = bench(net.rig("head", "one", link="5 s", stall=SHORT)).serve()
    assert in_mid_decode(server, one.partition).cause is Cause.HOST_LOST


def test_a_killed_agent_is_followed_by_its_guardian(net, bench):
    _, one = net.add("head"), net.add("one")
    rig = bench(net.rig("head", "one"))
    server = rig.serve()
    finding = in_mid_decode(server, lambda: one.run(f"kill -KILL {rig.session.hosts.links['one'].facts['pid']}"))
    assert (finding.cause, finding.message[:4]) == (Cause.HOST_LOST, "one:")
    rig.session.release()
    assert_clean(net)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, Cause.WORKER_DIED), (signal.SIGSTOP, Cause.STALLED)])
def test_a_remote_worker_that_dies_or_freezes_is_named(net, four, bench, number, cause):
    finding = in_mid_decode(bench(net.rig(*FOUR)).serve(), lambda: four[2].signal("rpc-server", number))
    assert (finding.cause, finding.process) == (cause, "w-two")


def test_a_breach_on_one_rank_stops_the_whole_launch(net, four, bench):
    four[2].set_free_memory(8000)
    rig = bench(net.rig(*FOUR))
    server = rig.serve()
    four[2].set_free_memory(100)
    for host in four:  # with no request under way, and nobody asking
        eventually(lambda: not any("-server" in command for command in host.guests))  # noqa: B023
    finding = fault_of(lambda: server.complete("Hello", 4))
    assert (finding.cause, finding.process) == (Cause.FLOOR_BREACHED, "w-two")
    assert "host@two fell to 100 MiB" in finding.message

    assert "nothing was booted" in fault_of(rig.serve).message
    four[2].set_free_memory(8000)
    assert rig.serve().complete("Hello", 4).generated == 4


def test_the_floor_holds_on_a_host_that_is_cut_off(net, bench):
    one = net.add("one")
    one.set_free_memory(8000)
    rig = bench(net.rig(None, "one", link="10 min"))
    rig.serve()
    one.freeze_link()
    one.set_free_memory(100)
    eventually(lambda: not any("rpc-server" in command for command in one.guests))
    assert any("rig_agent" in command for command in one.guests)
    one.cut_link()


def test_an_old_worker_is_named(old_bin, net, four, bench):
    changes = net.rig(*FOUR).replace('host = "two"', f'host = "two", bin.candidate = "{old_bin}"')
    finding = fault_of(bench(changes + "predict = true").serve)
    assert (finding.cause, finding.process) == (Cause.RPC_VERSION_MISMATCH, "w-two")
    assert "speaks RPC v2" in finding.message


def test_a_missing_program_names_its_host(net, bench, sandbox):
    net.add("one")
    changes = net.rig(None, "one").replace('host = "one"', f'host = "one", bin.candidate = "{sandbox}"')
    finding = fault_of(bench(changes).serve)
    assert finding.cause is Cause.WRONG_BUILD
    assert f"in {sandbox} on one" in finding.message


def test_a_wrappers_children_do_not_outlive_a_remote_launch(net, bench, sandbox, llama_bin):
    one = net.add("one")
    wrapped = wrapper_bin(sandbox / "bin", llama_bin, worker='sleep 1000 & "$REAL" "$@"')
    rig = bench(net.rig(None, "one") + f'variants.candidate.bin = "{wrapped}"')
    rig.serve()
    assert "sleep 1000" in one.guests
    rig.session.release()
    assert_clean(net)


# Production


@pytest.fixture
def served(net, llama_bin):
    """A host with a real llama-server in production on its loopback, and the rig's table for it."""
    head = net.add("head")
    command = f"{llama_bin}/llama-server -m {provision.builtin_model('tiny')} -c 512 -t 1 --port 18081 --alias live"
    start = f"{command} >/dev/null 2>&1 & echo $! > {head.home}/pid; echo $! >> {head.home}/starts"
    head.run(start)
    eventually(lambda: head.listening)
    table = {"host": "head", "health": "http://127.0.0.1:18081/health", "stop": f"kill $(cat {head.home}/pid)"}
    return head, "".join(f"production.{key} = '{value}'\n" for key, value in (table | {"start": start}).items())


def is_in_production(host):
    return any(command.endswith("--alias live") for command in host.guests)


def test_production_on_a_remote_host_is_stopped_restored_and_reached(net, served, bench):
    head, production = served
    rig = bench(net.rig("head") + production)
    rig.serve()
    assert not is_in_production(head)
    with rig.rig.production() as live:
        assert live.call("/props")["model_alias"] == "live"
    rig.session.release()
    assert not rig.session.lease.problems
    eventually(lambda: len(head.guests) == 1)
    assert is_in_production(head)
    assert len((head.home / "starts").read_text().split()) == 2


@pytest.mark.parametrize("mishap", ["partition", "cut_link"])
def test_a_lost_host_restores_its_production_by_itself(net, served, bench, mishap):
    head, production = served
    rig = bench(net.rig("head", link=SHORT) + production)
    assert in_mid_decode(rig.serve(), getattr(head, mishap)).cause is Cause.HOST_LOST
    rig.session.release()
    eventually(lambda: len(head.guests) == 1 and is_in_production(head))
    assert len((head.home / "starts").read_text().split()) == 2
    # The run vouches for production only if it could get back in and look.
    unknown = ["state is unknown" in problem.message for problem in rig.session.lease.problems]
    assert unknown == ([True] if mishap == "partition" else [])


# Locks


def test_runs_that_want_the_same_hosts_in_opposite_orders_take_turns(net, sandbox):
    one, two = net.add("one"), net.add("two")
    net.configure("a", f"HostName {two.address}")
    net.configure("z", f"HostName {one.address}")
    holders = []

    def hold(hosts):
        session = Bench(sandbox, net.rig(*hosts), wait=60).session
        try:
            session.inspect()
            both_ready.wait(60)
            session.take()
            holders.append(hosts)
            time.sleep(0.5)
            holders.append(hosts)
        finally:
            session.release()

    both_ready = threading.Barrier(2)
    with ThreadPoolExecutor() as pool:
        list(pool.map(hold, [("one", "two"), ("a", "z")]))
    assert holders[0] == holders[1] != holders[2] == holders[3]


def test_a_run_that_cannot_have_every_host_holds_none(net, bench):
    net.add("one"), net.add("two")
    bench(net.rig("two")).session.take()
    refused = bench(net.rig("one", "two"))
    finding = fault_of(refused.session.take)
    assert finding.cause is Cause.RIG_BUSY
    assert finding.message.startswith("two: rig-t is held by rig")
    bench(net.rig("one")).session.take()


def test_one_host_under_two_names_does_not_lock_itself_out(net, bench):
    net.configure("alias", f"HostName {net.add('one').address}")
    assert bench(net.rig("one", "alias")).serve().complete("Hello", 4).generated == 4
