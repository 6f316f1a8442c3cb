"""From a launch to a server that is what they claim."""

import json
from pathlib import Path

import pytest
from support import ending, is_alive, wrapper_bin

from pytest_rig import Cause, composition
from pytest_rig.agent.linux import procfs


def test_a_launch_is_clean_verbose_unfitted_and_on_loopback(bench, sandbox, monkeypatch):
    (sandbox / "xdg/llama.cpp").mkdir(parents=True)
    (sandbox / "xdg/llama.cpp/config.ini").write_text("[*]\nalias = leaked\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(sandbox / "xdg"))
    monkeypatch.setenv("LLAMA_ARG_ALIAS", "leaked")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    server = bench().serve()
    assert "leaked" not in json.dumps(server.call("/props"))
    inherited = {name for name in procfs.environment(server.pid) if name.startswith("LLAMA_")}
    assert inherited == {"LLAMA_OFFLINE", "LLAMA_ARG_OFFLINE"}, "which we set ourselves"
    assert (server.flags.value("--fit"), server.flags.value("-lv"), server.flags.value("--host")) == (
        "off",
        "4",
        "127.0.0.1",
    )
    assert all(server.placement[worker.endpoint].model_mib > 0 for worker in server.workers)
    assert "Starting RPC server" in server.workers[0].log
    reply = server.chat([{"role": "user", "content": "Hello"}], 5)
    assert (len(reply.tokens), server.detokenize(reply.tokens), reply.timings["predicted_n"]) == (5, reply.text, 5)


def test_a_server_is_reused_with_its_slots_cleared_until_the_launch_changes(bench):
    b = bench('args = "--cache-ram 0"')
    first = b.serve()
    first.complete([300] * 50, 1, id_slot=0)
    again = b.serve()
    assert again.pid == first.pid
    assert again.complete([300] * 50, 1, id_slot=0).cached == 0
    pid = first.pid
    assert b.serve(args="-c 4096").pid != pid
    assert not is_alive(pid)
    assert "was stopped by a later launch" in ending(first.complete, "Go").message


def test_behind_a_wrapper_the_pid_is_the_real_processs(bench, sandbox, llama_bin):
    folder = wrapper_bin(sandbox / "my bin", llama_bin, '"$REAL" "$@"; exit', '"$REAL" "$@"; exit')
    server = bench(f"variants.candidate.bin = '{folder}'").serve()
    assert Path(f"/proc/{server.pid}/exe").readlink() == llama_bin / "llama-server"


@pytest.mark.parametrize(
    ("args", "idle"), [("-ts 1,0", ["w2"]), ("-ngl 0", ["w1", "w2"]), ("-sm tensor -ts 0,1", ["w1"]), ("-ts 3,1", [])]
)
def test_a_worker_that_the_split_leaves_empty_is_named(bench, args, idle):
    """With -ts 3,1 the second worker has the output layer alone, and rightly no KV."""
    result = composition(bench().serve(args=args))
    assert [(finding.cause, finding.process) for finding in result.findings] == [(Cause.WORKER_UNUSED, n) for n in idle]


def test_a_worker_with_layers_but_no_kv_is_named(bench, sandbox, llama_bin):
    folder = wrapper_bin(sandbox / "bin", llama_bin, 'exec "$REAL" "$@" -nkvo')
    b = bench(f"variants.candidate.bin = '{folder}'")
    assert "holds none of their KV cache" in ending(b.judge, composition(b.serve())).message


def test_a_declared_gpu_that_holds_nothing_is_named(bench, cards):
    b = bench('server = { gpu = 0, args = "-dev RPC0,RPC1" }')
    finding = ending(b.judge, composition(b.serve()))
    assert (finding.cause, finding.process) == (Cause.CPU_FALLBACK, "server")
    assert procfs.environment(b.serve().pid)["CUDA_VISIBLE_DEVICES"] == "GPU-aaaa"


def test_unknown_placement_is_no_pass(bench):
    b = bench('args = "-lv 3"')
    assert ending(b.judge, composition(b.serve())).cause is Cause.NOT_MEASURED


def test_a_long_stream_loses_no_token(bench):
    reply = bench().serve().complete("Once upon a time", 256, ignore_eos=True)
    assert len(reply.tokens) == len(reply.arrivals) == reply.generated == 256


@pytest.mark.parametrize("more", ["", "--no-slots"])
def test_a_draft_that_the_server_drops_fails_the_boot(bench, more):
    b = bench(f'workers = []\nunset = "-ts"\nargs = "-md builtin:tiny-recall --spec-type draft-simple {more}"')
    finding = ending(b.serve)
    assert (finding.cause, finding.key, finding.verdict) == (Cause.FEATURE_INACTIVE, "draft-dropped", "fail")
    assert "the draft model is not used" in finding.message
    assert any("not compatible" in line for line in finding.lines)


def test_a_draft_that_is_ignored_without_a_log_line_fails_it_too_unless_speculation_is_turned_off(bench):
    b = bench('workers = []\nunset = "-ts"\nargs = "-md builtin:tiny"')
    assert "--spec-type draft-simple" in ending(b.serve).message
    assert b.serve(args="--spec-type none").complete("Go", 2).generated == 2
