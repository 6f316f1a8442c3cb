"""Getting in: the user's ssh config, host keys, noisy logins, and hosts that cannot be used."""

import signal
import socket
import subprocess

import pytest
from needs import net_fixture, tool  # noqa: F401
from network import new_key
from support import eventually, free_port

from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.runtime.preflight import connect

NOISE = r"""
echo 'Welcome! {"id": 0, "result": null}'; echo 'warning: locale' >&2; printf '\xff\xfe no newline'
(while kill -0 $$; do printf '{tick'; printf 'tock}\n' >&2; sleep 0.01; done; echo) 2>&1 &
"""


def reason(bench, changes):
    """The one line with which a rig is refused."""
    with pytest.raises(RigFault) as caught:
        bench(changes).session.take()
    (finding,) = caught.value.findings
    assert finding.cause is Cause.HOST_LOST
    assert "\n" not in str(finding)
    return finding.message


def answers(rig):
    return rig.serve().complete("Hello", 4).generated == 4


def test_a_banner_and_a_noisy_profile_do_no_harm(net, bench, sandbox):
    (sandbox / "banner").write_text('Authorised use only\n{"event": "leaving"}\n')
    for name in ("head", "one"):
        net.add(name, profile=NOISE, sshd=[f"Banner {sandbox}/banner"])
    net.configure("*", "RequestTTY force", "RemoteCommand tmux attach")
    assert answers(bench(net.rig("head", "one")))


def test_modules_in_the_hosts_home_are_not_imported(net, bench):
    (net.add("head").home / "json.py").write_text("raise SystemExit('not the standard library')")
    assert answers(bench(net.rig("head")))


def test_each_host_that_cannot_be_reached_gets_its_own_line(net, bench):
    net.add("good")
    net.configure("closed", "HostName 127.0.0.1", f"Port {free_port()}")
    net.configure("absent", "HostName 10.77.0.200")
    checks = connect(bench(net.rig("good", "closed", "absent")).session.hosts)
    assert [bool(check.problem) for check in checks] == [False, True, True]
    assert checks[1].detail.startswith("closed: ssh: connect to host 127.0.0.1")
    assert "Connection refused; run `ssh closed true`" in checks[1].detail
    assert checks[2].detail.startswith("absent: ssh: connect to host 10.77.0.200")


def test_a_host_without_python_says_so(net, bench):
    net.add("bare", python=None, profile="echo hello >&2")
    assert reason(bench, net.rig("bare")).startswith("bare: it has no python3; install Python 3.9 or newer")


def test_a_python_that_is_too_old_says_so(net, bench, sandbox):
    old = sandbox / "old-python"
    pretend = "import sys; sys.version_info, sys.version = (3, 8, 10), '3.8.10 (default)'"
    old.write_text(f'#!/bin/sh\nexec {tool("python3.9")} -c "{pretend}; $4"\n')
    old.chmod(0o755)
    net.add("dated", python=old)
    assert reason(bench, net.rig("dated")) == "dated: Python 3.9 or newer is needed, not 3.8.10"


def test_a_machine_without_ssh_says_so_even_with_workers_of_its_own(net, bench, sandbox, monkeypatch):
    net.add("head")
    monkeypatch.setenv("PATH", str(sandbox))
    assert "head: cannot run ssh" in reason(bench, net.rig("head", "here").replace(', host = "here"', ""))


@pytest.mark.parametrize("known", ["not at all", "by another key"])
def test_a_host_key_that_is_not_trusted_is_refused_and_not_learnt(net, bench, sandbox, known):
    host = net.add("one")
    before = "" if known == "not at all" else f"{host.address} {new_key(sandbox / 'other')}\n"
    net.known_hosts.write_text(before)
    assert "Host key verification failed" in reason(bench, net.rig("one"))
    assert net.known_hosts.read_text() == before


def test_the_users_own_choice_to_accept_new_keys_holds(net, bench):
    host = net.add("one")
    net.known_hosts.write_text("")
    net.configure("one", "StrictHostKeyChecking accept-new")
    bench(net.rig("one")).session.take()
    assert host.key in net.known_hosts.read_text()


@pytest.mark.parametrize("destination", ["one", "behind"])
def test_nothing_asks_for_a_passphrase(net, bench, sandbox, monkeypatch, destination):
    net.add("one"), net.add("behind")
    net.configure("behind", "ProxyJump one")
    net.configure("*", "BatchMode no")
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-N", "secret", "-f", net.folder / "key"], check=True)
    (sandbox / "askpass").write_text(f"#!/bin/sh\ntouch {sandbox}/asked\n")
    (sandbox / "askpass").chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(sandbox / "askpass"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    assert "Permission denied" in reason(bench, net.rig(destination))
    assert not (sandbox / "asked").exists()


def test_a_jump_host_leads_to_a_server_and_its_ssh_ends_with_the_link(net, bench):
    gate, _ = net.add("gate", python=None), net.add("head")
    net.configure("head", "ProxyJump gate")
    rig = bench(net.rig("head", link="3 s"))
    assert answers(rig)
    gate.partition()
    eventually(lambda: rig.session.hosts.alarm.finding)
    rig.session.release()
    eventually(lambda: not net.clients)


def test_a_taken_forward_in_the_users_config_is_no_obstacle(net, bench):
    net.add("head")
    with socket.create_server(("127.0.0.1", 0)) as theirs:
        net.configure("head", f"LocalForward 127.0.0.1:{theirs.getsockname()[1]} 127.0.0.1:22")
        net.configure("head", "ExitOnForwardFailure yes")
        assert answers(bench(net.rig("head")))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_users_shared_connection_is_used_and_left_as_it_was(net, bench, monkeypatch):
    """It is how people with a second factor get in without a prompt."""
    net.add("head")
    monkeypatch.chdir(net.folder)  # the path of a socket has to be short
    theirs = free_port()
    net.configure("head", "ControlMaster auto", "ControlPath %n.sock", f"LocalForward 127.0.0.1:{theirs} 127.0.0.1:22")
    argv = ["ssh", "-F", net.ssh_config, "head", "cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as shared:
        eventually((net.folder / "head.sock").exists)
        (net.folder / "key").unlink()
        rig = bench(net.rig("head"))
        assert answers(rig)
        ours = int(rig.serve().url.rpartition(":")[2])
        rig.session.release()
        assert (shared.poll(), is_listening(theirs), is_listening(ours)) == (None, True, False)


def test_an_sshd_that_forbids_forwarding_is_named_at_once(net, bench):
    net.add("head", sshd=["AllowTcpForwarding no"])
    with pytest.raises(RigFault, match=r"rig-unfit: head: cannot forward .* AllowTcpForwarding"):
        bench(net.rig("head")).serve()


def test_a_broken_forward_is_a_lost_host(net, bench):
    head = net.add("head")
    server = bench(net.rig("head")).serve()
    head.signal("print('forwarding')", signal.SIGKILL)
    eventually(lambda: len(net.clients) == 1)
    with pytest.raises(RigFault, match="host-lost: head: the forward"):
        server.complete("Hello", 4)
