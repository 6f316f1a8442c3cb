"""Signs in the logs of real processes."""

import os
import signal
from types import SimpleNamespace

import pytest
from support import ending, eventually, wrapper_bin

from pytest_rig import Cause
from pytest_rig.agent.linux import procfs
from pytest_rig.agent.linux.children import Child
from pytest_rig.hosts.processes import Process
from pytest_rig.runtime import watch


def test_what_requests_made_a_verbose_server_log_is_not_blamed_for_its_death(bench):
    server = bench('model = "builtin:tiny-hybrid"\nargs = "-c 1024 -np 1 -lv 5"\nunset = "-ts"\nworkers = []').serve()
    words = "CUDA error: out of memory\nErrorDeviceLost\nRPC server version mismatch\nAborted (core dumped)\n"
    server.complete(words, 2)
    server.deployment.client.call(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": words}], "max_tokens": 2}
    )
    with pytest.raises(Exception, match="tool_choice"):
        server.deployment.client.call("/v1/chat/completions", {"messages": [], "tool_choice": words})
    assert ending(server.complete, [300] * 2000).cause is Cause.CONTEXT_OVERFLOW
    assert "ErrorDeviceLost" in server.log
    assert {sign.kind.role for sign in server.log.reading.signs} == {"survived"}
    os.kill(server.pid, signal.SIGKILL)
    assert ending(watch.sync, server.deployment).cause is Cause.SERVER_DIED


def test_a_lost_gpu_ends_a_launch_whose_server_lives_on(bench, sandbox, llama_bin):
    script = f'(until [ -e {sandbox}/now ]; do sleep 0.05; done; echo "ggml_vulkan: device lost on Vulkan0") &'
    folder = wrapper_bin(sandbox / "bin", llama_bin, server=f'{script}\nexec "$REAL" "$@"')
    server = bench(f"variants.candidate.bin = '{folder}'").serve()
    (sandbox / "now").touch()
    finding = ending(eventually, lambda: watch.sync(server.deployment))
    assert (finding.cause, finding.process, "GPU was lost" in finding.message) == (Cause.SERVER_DIED, "server", True)


def test_a_process_that_the_oom_killer_ends_ran_out_of_memory(bench, monkeypatch):
    """No test may make the kernel kill, so the agent's word for it is planted."""
    handle = Process.handle
    monkeypatch.setattr(
        Process, "handle", lambda process, event: handle(process, event | {"oom": process.name == "w2"})
    )
    server = bench().serve()
    os.kill(server.workers[1].pid, signal.SIGKILL)
    finding = ending(watch.sync, server.deployment)
    assert (finding.cause, finding.process, "OOM killer" in finding.message) == (Cause.OUT_OF_MEMORY, "w2", True)


@pytest.mark.parametrize(("outlived", "expected"), [(False, True), (True, False)])
def test_the_agent_blames_the_oom_killer_only_for_a_kill_at_that_moment(monkeypatch, outlived, expected):
    events, vmstat, real = [], [b"a 1\noom_kill 4\nb 2\n"], procfs.read
    monkeypatch.setattr(procfs, "read", lambda path: vmstat[0] if path == "/proc/vmstat" else real(path))
    outbox = SimpleNamespace(event=lambda name, **fields: events.append(fields), wait_for_room=lambda: None)
    child = Child("k", ["sleep", "60"], dict(os.environ), "/", f"oom{os.getpid()}", lambda *_, **__: None, outbox)
    child.attend()
    vmstat[0] = b"a 1\noom_kill 5\nb 2\n"
    if outlived:
        child.look()
    child.stop(0)
    assert events[-1]["oom"] is expected
