"""Faults in real processes get their cause and their process. `sandbox` proves that nothing of ours is left."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
from faults import copied_bin
from services import taken_port
from support import ending, eventually, is_alive, wrapper_bin

from pytest_rig import Cause, Verdict, provision
from pytest_rig.agent.linux import procfs
from pytest_rig.agent.threads import future_of
from pytest_rig.hosts.processes import Process
from pytest_rig.llama import transport
from pytest_rig.runtime import watch

ENDLESS = {"n_predict": 4000, "ignore_eos": True}


def strike_during_decode(server, pid, number):
    def strike():
        eventually(lambda: server.deployment.client.tokens_received > before)
        os.kill(pid, number)

    before = server.deployment.client.tokens_received + 5
    threading.Thread(target=strike).start()
    return ending(server.complete, "Go", **ENDLESS)


def pids_of(server):
    return {view.name: view.pid for view in (server, *server.workers)}


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        ("w1", signal.SIGKILL, Cause.WORKER_DIED),
        ("w2", signal.SIGSEGV, Cause.WORKER_DIED),
        ("server", signal.SIGKILL, Cause.SERVER_DIED),
        ("w2", signal.SIGSTOP, Cause.STALLED),
        ("server", signal.SIGSTOP, Cause.STALLED),
    ],
)
def test_a_signal_during_decode(bench, victim, number, cause):
    b = bench('timeouts.stall = "10 min"')  # it must be known long before any time-out
    server = b.serve()
    pids = pids_of(server)
    finding = strike_during_decode(server, pids[victim], number)
    assert (finding.cause, finding.process, finding.verdict) == (cause, victim, Verdict.FAIL)
    assert not any(map(is_alive, pids.values()))
    assert b.serve().complete("Go", 2).generated == 2
    assert len(b.session.boots) == 2


def test_a_worker_that_dies_idle_is_named_though_the_server_looks_healthy(bench):
    server = bench().serve()
    os.kill(server.workers[1].pid, signal.SIGKILL)
    assert server.deployment.client.is_healthy()
    finding = ending(watch.sync, server.deployment)
    assert (finding.cause, finding.process) == (Cause.WORKER_DIED, "w2")
    assert "SIGKILL" in finding.message


def test_a_wrapper_that_we_end_after_its_process_is_not_said_to_be_killed_by_another(bench, sandbox, llama_bin):
    folder = wrapper_bin(sandbox / "bin", llama_bin, worker='"$REAL" "$@"; sleep 1000')
    server = bench(f"variants.candidate.bin = '{folder}'").serve()
    os.kill(server.workers[1].pid, signal.SIGTERM)
    finding = ending(server.complete, "Go")
    assert (finding.cause, finding.message) == (Cause.WORKER_DIED, "w2 ended behind a wrapper that lived on")


def impatient(server):
    """From now on. A boot on a busy machine may well be silent for longer."""
    timeouts = server.launch.rig.timeouts
    vars(timeouts)["stall"] = 1
    timeouts.model_fields_set.add("stall")
    return server


def test_a_worker_that_hangs_without_being_stopped_is_found_by_the_stall(bench, monkeypatch):
    handle = Process.handle
    monkeypatch.setattr(Process, "handle", lambda process, event: event["event"] == "frozen" or handle(process, event))
    server = bench().serve()
    worker = server.workers[0].pid
    os.kill(worker, signal.SIGSTOP)
    asked = future_of(ending, server.complete, "Go")
    eventually(lambda: procfs.unread_on(server.deployment.ports["w1"]))
    impatient(server)
    finding = asked.result()
    assert (finding.cause, finding.process) == (Cause.STALLED, "w1")
    assert "unread" in finding.message


def test_a_slow_launch_gets_the_time_of_a_batch_unless_the_rig_sets_the_stall(bench):
    deployment = bench('args = "-b 1024"').serve().deployment
    timeouts = deployment.launch.rig.timeouts

    def seconds_at(decode_rate):
        deployment.first_reply.timings["predicted_per_second"] = decode_rate
        return watch.stall_seconds(deployment)

    vars(timeouts)["stall"] = 120
    assert seconds_at(4) == 120
    timeouts.model_fields_set.discard("stall")
    assert [seconds_at(rate) for rate in (25, 4, 0.1)] == [120, 256, 600]


def test_a_long_prefill_is_progress_and_no_stall(bench, monkeypatch):
    """On a clock that goes on by about a quarter of `timeouts.stall` with each piece of the answer."""
    server = bench('args = "-np 1 -b 64 -ub 64 -lv 1"').serve()
    now = time.monotonic()

    def piece_comes():
        nonlocal now
        now += 7
        watch._fail_if_stalled(server.deployment, began)
        return now

    began = now
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=piece_comes))
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: now))
    assert server.complete([300] * 4000, 1, cache_prompt=False).generated == 1
    assert now - began > 10 * 30


@pytest.mark.parametrize(
    ("overrides", "cause", "process", "line"),
    [
        ({"args": "--no-such-flag"}, Cause.BAD_ARGUMENT, "server", "invalid argument"),
        ({"args": "-sm sideways"}, Cause.BAD_ARGUMENT, "server", "error while handling"),
        ({"worker_args": "--no-such-flag"}, Cause.BAD_ARGUMENT, "w", "unknown argument"),
        ({"worker_args": "-d 1"}, Cause.BAD_ARGUMENT, "w", "unknown device"),
        ({"args": "-ctk q3_K"}, Cause.UNSUPPORTED, "server", "Unsupported cache type"),
        ({"args": "-ctv q8_0 -fa off"}, Cause.UNSUPPORTED, "server", "flash_attn"),
        ({"args": "-sm row"}, Cause.UNSUPPORTED, "server", "split buffers"),
        ({"args": "-sm tensor -fa on", "model": "builtin:tiny-hybrid"}, Cause.WORKER_DIED, "w", "GGML_ASSERT"),
        ({"args": "-c 1024", "model": "builtin:tiny?ctx=256"}, Cause.CONFIG_DRIFT, "server", "-c 1024 was asked for"),
    ],
    ids=lambda value: str(next(iter(value.values()))) if isinstance(value, dict) else "",
)
def test_a_launch_that_cannot_boot(bench, overrides, cause, process, line):
    b = bench()
    finding = ending(b.serve, **overrides)
    assert finding.cause is cause
    assert finding.process.startswith(process)
    assert line in str(finding)
    assert ending(b.serve, **overrides) == finding
    assert len(b.session.boots) == 1, "it is not tried again"


def test_a_cut_model_is_a_bad_model(bench, sandbox):
    (sandbox / "cut.gguf").write_bytes(provision.builtin_model("tiny").read_bytes()[:200_000])
    finding = ending(bench('model = "cut.gguf"').serve)
    assert (finding.cause, finding.verdict) == (Cause.BAD_MODEL, Verdict.ERROR)
    assert "not within the file bounds" in finding.lines[0]


@pytest.mark.parametrize(("role", "process", "args"), [("worker", "w1", "-ts 1,0"), ("server", "server", "-nkvo")])
def test_out_of_memory_names_the_process_that_ran_out(bench, sandbox, llama_bin, role, process, args):
    tight = wrapper_bin(sandbox / "bin", llama_bin, **{role: 'ulimit -v 3000000; exec "$REAL" "$@"'})
    finding = ending(bench(f"variants.candidate.bin = '{tight}'").serve, args=f"-c 4000000 {args}")
    assert (finding.cause, finding.process) == (Cause.OUT_OF_MEMORY, process)
    assert "alloc" in finding.lines[0]


def test_a_worker_that_dies_while_the_model_loads(bench, sandbox, llama_bin):
    dies = wrapper_bin(sandbox / "bin", llama_bin, worker='"$REAL" "$@" 2>&1 | { grep -m 3 Accepted; kill -9 0; }')
    finding = ending(bench(f"workers = [{{ name = 'w1' }}, {{ name = 'w2', bin.candidate = '{dies}' }}]").serve)
    assert (finding.cause, finding.process) == (Cause.WORKER_DIED, "w2")


def test_a_fault_of_the_baseline_is_an_error(bench):
    server = bench().serve("baseline")
    finding = strike_during_decode(server, server.pid, signal.SIGKILL)
    assert (finding.cause, finding.verdict) == (Cause.SERVER_DIED, Verdict.ERROR)


@pytest.mark.parametrize("table", ["server.test_port = {}", "workers = [{{ name = 'w1', test_port = {} }}]"])
def test_a_taken_port(bench, table):
    with taken_port() as port:
        finding = ending(bench(table.format(port)).serve)
    assert finding.cause is Cause.PORT_IN_USE
    assert str(port) in finding.message


def test_a_port_that_is_taken_at_the_last_moment(bench, sandbox, llama_bin):
    with taken_port() as port:
        late = wrapper_bin(sandbox / "bin", llama_bin, worker=f'exec "$REAL" "$@" -p {port}')
        finding = ending(bench(f"variants.candidate.bin = '{late}'").serve)
    assert finding.cause is Cause.PORT_IN_USE, "though the worker exits with 0"


def test_a_server_that_never_listens_is_a_stall(bench, sandbox, llama_bin):
    mute = wrapper_bin(sandbox / "bin", llama_bin, server="sleep 60")
    finding = ending(bench(f"variants.candidate.bin = '{mute}'\ntimeouts.boot = '2 s'").serve)
    assert (finding.cause, finding.process) == (Cause.STALLED, "server")


def test_a_worker_that_never_listens_is_blamed_itself(bench, sandbox, llama_bin):
    mute = wrapper_bin(sandbox / "bin", llama_bin, worker="sleep 60")
    finding = ending(bench(f"variants.candidate.bin = '{mute}'\ntimeouts.stall = '1 s'").serve)
    assert (finding.cause, finding.process, "w1 to listen" in finding.message) == (Cause.STALLED, "w1", True)


def test_a_worker_that_speaks_another_rpc_version(bench, sandbox, llama_bin):
    """It hangs up after the server's first words, as an old one does."""
    script = sandbox / "old.py"
    script.write_text(
        "import socket, sys\n"
        "listener = socket.create_server(('127.0.0.1', int(sys.argv[sys.argv.index('-p') + 1])))\n"
        "while client := listener.accept()[0]:\n"
        "    print('Starting RPC server v2.0.0', flush=True); client.recv(99); client.close()\n"
    )
    old = wrapper_bin(sandbox / "bin", llama_bin, worker=f'exec python3 {script} "$@"')
    finding = ending(bench(f"workers = [{{ name = 'w1' }}, {{ name = 'w2', bin.candidate = '{old}' }}]").serve)
    assert (finding.cause, finding.process) == (Cause.RPC_VERSION_MISMATCH, "w2")
    assert "v2.0.0" in finding.message


@pytest.mark.parametrize(
    ("table", "process"), [("server.gpu = 0", "server"), ("workers = [{ name = 'w1', gpu = '3060' }]", "w1")]
)
def test_a_cpu_build_that_was_given_a_gpu(bench, cards, table, process):
    finding = ending(bench(table).serve)
    assert (finding.cause, finding.process) == (Cause.CPU_FALLBACK, process)


def test_a_gpu_that_no_floor_guards_is_refused(bench, sandbox, llama_bin):
    line = "using device Vulkan0 (Some Card) (unknown id) - 8000 MiB free"
    folder = wrapper_bin(
        sandbox / "bin", llama_bin, server=f'"$REAL" "$@" 2>&1 | sed -u "/load_tensors: load/i {line}"'
    )
    assert ending(bench(f"variants.candidate.bin = '{folder}'").serve).cause is Cause.FLOOR_UNMEASURABLE


def test_a_missing_library_is_found_by_preflight(bench, sandbox):
    folder = copied_bin(sandbox / "bin")
    for path in folder.glob("libggml-base*"):
        path.unlink()
    b = bench(f"variants.candidate.bin = '{folder}'")
    assert ending(b.serve).cause is Cause.WRONG_BUILD
    assert b.session.boots == []


def test_binaries_that_change_during_a_run(bench, sandbox):
    folder = copied_bin(sandbox / "bin")
    b = bench(f"variants.candidate.bin = '{folder}'")
    with b.rig.launch():
        pass
    with (folder / "ggml-rpc-server").open("ab") as file:
        file.write(b"rebuilt")
    assert ending(b.serve).cause is Cause.WRONG_BUILD


def test_a_rig_can_add_its_forks_patterns(bench):
    b = bench("logs.patterns = [{ pattern = 'n_tokens = 77\\b', cause = 'kv-lost', fatal = true }]")
    server = b.serve()

    def provoke():
        server.complete([300] * 77, 1)
        eventually(lambda: watch.sync(server.deployment), 5)

    finding = ending(provoke)
    assert (finding.cause, finding.process) == (Cause.KV_LOST, "server")


def test_an_oversize_prompt_leaves_the_server_usable(bench):
    b = bench('args = "-c 512"')
    server = b.serve()
    assert ending(server.complete, [300] * 600).cause is Cause.CONTEXT_OVERFLOW
    assert b.serve().pid == server.pid


def test_a_cpu_build_on_a_host_with_a_unified_gpu(bench, cards):
    finding = ending(bench('server.memory = "unified"').serve)
    assert (finding.cause, finding.process) == (Cause.CPU_FALLBACK, "server")


def test_a_log_that_grows_does_not_hide_a_stall_for_ever(bench, sandbox, llama_bin):
    chatty = wrapper_bin(sandbox / "bin", llama_bin, worker='"$REAL" "$@" & while sleep 0.1; do echo busy; done')
    server = impatient(bench(f"variants.candidate.bin = '{chatty}'").serve())
    assert ending(watch.supervise, server.deployment, lambda: threading.Event().wait(60)).cause is Cause.STALLED


@pytest.mark.parametrize(
    ("args", "cut_logs", "cause", "boots"),
    [("-sm row", 1, Cause.UNSUPPORTED, 2), ("-sm row", 9, Cause.SERVER_DIED, 3), ("", 1, Cause.SERVER_DIED, 2)],
    ids=["a whole log names the cause", "no log is ever whole", "a boot that then works has still failed"],
)
def test_a_server_that_exits_before_its_log_is_written(bench, sandbox, llama_bin, args, cut_logs, cause, boots):
    script = f"""
        echo >> {sandbox}/boots
        [ $(wc -l < {sandbox}/boots) -gt {cut_logs} ] && exec "$REAL" "$@"
        echo "load_model: loading model 'tiny'"; exit 1
    """
    wrapper_bin(sandbox / "bin", llama_bin, server=script)
    b = bench(f'args = "{args}"\nvariants.candidate.bin = "{sandbox}/bin"')
    assert [ending(b.serve).cause for _ in range(2)] == [cause, cause]
    assert (len(b.session.boots), b.session.is_serving) == (boots, False)


def test_a_main_device_that_is_not_there_is_a_bad_argument(bench):
    finding = ending(bench('unset = "-ts"\nargs = "-sm none -mg 5"').serve)
    assert (finding.cause, finding.process) == (Cause.BAD_ARGUMENT, "server")
    assert "main_gpu" in finding.lines[0]


def test_a_port_that_was_taken_once_costs_only_a_second_boot(bench, sandbox, llama_bin):
    with taken_port() as port:
        once = f'mkdir {sandbox}/tried && exec "$REAL" "$@" -p {port}\nexec "$REAL" "$@"'
        b = bench(f"variants.candidate.bin = '{wrapper_bin(sandbox / 'bin', llama_bin, worker=once)}'")
        assert b.serve().complete("Hello", 1).generated
    assert (len(b.session.boots), b.test.faults) == (2, [])


def test_launches_that_boot_together_also_try_again_after_a_taken_port(bench, sandbox, llama_bin):
    with taken_port() as port:
        once = f'mkdir {sandbox}/tried && exec "$REAL" "$@" -p {port}\nexec "$REAL" "$@"'
        b = bench(f"variants.candidate.bin = '{wrapper_bin(sandbox / 'bin', llama_bin, worker=once)}'")
        servers = b.rig.serve_together([b.rig.plan("baseline"), b.rig.plan("candidate")])
        assert all(server.complete("Hello", 1).generated for server in servers)
    assert (len(b.session.boots), b.test.faults) == (4, [])
