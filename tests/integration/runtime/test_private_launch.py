"""A rig that is a copy of production's launch takes neither production's ports nor its files."""

import struct
from pathlib import Path

from needs import net_fixture  # noqa: F401
from services import taken_port
from support import ending

from pytest_rig import Cause
from pytest_rig.runtime.ports import choose_listeners

# One entry of llama.cpp's lookup cache: an n-gram of four tokens, and one token that followed it once.
LOOKUP_CACHE = struct.pack("<7i", 300, 301, -1, -1, 1, 302, 1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_productions_ports_and_files_are_left_alone_and_its_lookup_cache_is_read(bench, sandbox):
    theirs = sandbox / "theirs"
    theirs.mkdir()
    (theirs / "server.log").write_text("production's lines\n")
    (theirs / "lookup").write_bytes(LOOKUP_CACHE)
    before = contents(theirs)
    with taken_port() as server_port, taken_port() as worker_port:
        b = bench(f"""
            predict = true
            server.port = {server_port}
            workers = [{{ name = "w1", args = "-p {worker_port} -c", env.LLAMA_CACHE = "{theirs}" }}]
            env.LLAMA_ARG_LOG_FILE = "{theirs}/server.log"
            args = '''-ts 1 --log-file theirs/server.log --log-prompts-dir theirs/prompts --slot-save-path theirs
                --spec-type ngram-cache -lcd theirs/lookup'''
        """)
        server = b.serve()
        server.complete("Go", 2)
        assert server.call("/slots/0?action=save", {"filename": "saved"})["n_saved"] >= 0
    assert Path(server.flags.value("-lcd")).read_bytes() == LOOKUP_CACHE
    assert Path(server.flags.value("--log-file")).stat().st_size > 0
    b.session.release()
    assert contents(theirs) == before
    assert sorted(path.name for path in theirs.iterdir()) == ["lookup", "server.log"]


def test_a_routers_children_write_in_our_folder_too(bench, sandbox):
    theirs = sandbox / "theirs"
    theirs.mkdir()
    (theirs / "child.log").write_text("production's lines\n")
    (sandbox / "models.ini").write_text(
        f"[*]\nlog-prompts-dir = {theirs}\n[a]\nmodel = builtin:tiny\nlog-file = {theirs}/child.log\n"
    )
    b = bench('router.preset = "models.ini"\nworkers = []\nunset = "-ts"')
    assert b.serve().complete("Go", 2).generated == 2
    assert contents(theirs) == {theirs / "child.log": b"production's lines\n"}


def test_a_config_file_that_names_a_log_is_refused_before_the_build_can_empty_it(bench, sandbox):
    (sandbox / "llama.cpp").mkdir()
    (sandbox / "llama.cpp/config.ini").write_text(f"[*]\nlog-file = {sandbox}/server.log\n")
    (sandbox / "server.log").write_text("production's lines\n")
    finding = ending(bench(f'env.XDG_CONFIG_HOME = "{sandbox}"').serve)
    assert (finding.cause, "config.ini" in finding.message) == (Cause.RIG_UNFIT, True)
    assert (sandbox / "server.log").read_text() == "production's lines\n"


def test_a_test_port_may_not_be_productions(bench, production):
    b = bench(f"server.test_port = {production.port}\n{production.table()}")
    finding = ending(b.serve)
    assert (finding.cause, "is production's port" in finding.message) == (Cause.PORT_IN_USE, True)
    b.session.release()
    assert production.steps == []


def far_worker(net, keys):
    return net.rig(None, "far").replace('host = "far"', f'host = "far", {keys}')


def test_a_worker_on_another_host_takes_one_address_and_never_productions_port(net, bench):
    far = net.add("far")
    far.run("echo 50052 50054 > /proc/sys/net/ipv4/ip_local_port_range")
    server = bench(far_worker(net, f'address = "{far.address}", port = 50054, all_interfaces = true')).serve()
    assert far.listening == [far.address]
    assert server.workers[0].endpoint == f"{far.address}:50053"


def test_a_worker_listens_everywhere_only_if_its_host_does_not_have_its_address(net, bench):
    net.add("far")
    b = bench(far_worker(net, 'address = "10.77.0.200", all_interfaces = true'))
    b.session.inspect()
    listener = choose_listeners(b.session.hosts, b.rig.plan())["w-far"]
    assert (listener.address, listener.endpoint) == ("0.0.0.0", f"10.77.0.200:{listener.port}")


def test_a_workers_name_is_resolved_since_it_binds_only_numbers(net, bench):
    net.add("far")
    b = bench(far_worker(net, 'address = "localhost", all_interfaces = true'))
    b.session.inspect()
    assert choose_listeners(b.session.hosts, b.rig.plan())["w-far"].address == "127.0.0.1"


def test_a_port_that_the_server_cannot_reach_is_found_before_any_boot_and_test_port_is_the_fix(net, bench, monkeypatch):
    monkeypatch.setattr("pytest_rig.runtime.ports._CONNECT_SECONDS", 1)
    far = net.add("far")
    far.run("echo 40000 40999 > /proc/sys/net/ipv4/ip_local_port_range")
    far.run("ip rule add ipproto tcp sport 40000-40999 blackhole")
    b = bench(far_worker(net, "port = 50052"))
    assert "test_port" in ending(b.serve).message
    assert b.session.boots == []
    b.session.release()
    server = bench(far_worker(net, "port = 50052, test_port = 50053")).serve()
    assert server.workers[0].endpoint == f"{far.address}:50053"
