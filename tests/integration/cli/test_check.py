"""`pytest-rig check`, on real workers."""

import contextlib
import http.server
import json
import os
import re
import socket
import subprocess
import textwrap
import threading
from pathlib import Path

import pytest
from faults import copied_bin
from old_worker import old_worker_bin
from services import free_mib
from support import ending, eventually, free_port, toml, wrapper_bin

from pytest_rig import provision
from pytest_rig.agent import journal
from pytest_rig.cli import main
from pytest_rig.config.units import GIB, parse_size


@pytest.fixture
def check(sandbox, capsys):
    def run(changes="", *options):
        one_build = "" if "same_binaries" in changes else "build.same_binaries = true\n"
        (sandbox / "rigs.toml").write_text(toml(one_build + textwrap.dedent(changes)))
        code = main(["check", "--rig=t", f"--config={sandbox / 'rigs.toml'}", "--json", *options])
        rows = json.loads(capsys.readouterr().out)["t"]
        assert code == int(any(row["state"] == "PROBLEM" for row in rows))
        assert all(row["fix"] for row in rows if row["state"] == "PROBLEM")
        return rows

    return run


def row(rows, subject):
    (found,) = (row for row in rows if subject in row["subject"])
    return found


def causes(rows):
    return sorted(row["cause"] for row in rows if row["cause"])


@contextlib.contextmanager
def service(status, body=b"{}"):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_sound_rig_shows_links_locks_and_predicted_memory(check):
    rows = check("predict = true", "--variant=candidate")
    assert {row["state"] for row in rows} == {"ok"}
    for link in ("host here", "link to w1", "link to w2"):
        assert "round trip" in row(rows, link)["detail"]
    assert row(rows, "lock rig-t")["detail"] == "free"
    assert "host: takes" in row(rows, "memory of candidate")["detail"]


def test_every_problem_comes_in_one_table_with_its_fix(sandbox, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        changes = f"""
            model = "[red]missing.gguf"
            args = "--no-such-flag 1"
            server = {{ test_port = {taken.getsockname()[1]} }}
            cells.c.args = "-c ${{NEVER_SET_ANYWHERE}}"
        """
        (sandbox / "rigs.toml").write_text(toml(changes))
        assert main(["check", "--rig=t", f"--config={sandbox / 'rigs.toml'}"]) == 1
    out = capsys.readouterr().out
    for text in ("[red]missing.gguf does not exist", "no flag --no-such-flag", "port-in-use", "NEVER_SET_ANYWHERE"):
        assert text in out
    assert out.count("PROBLEM") == out.count("fix: ") == 4
    assert "4 problem(s) would stop a run, but not everything could be checked" in out


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ("-fa --jinja", ["needs a value after -fa"]),
        ("--jinja on --ctx-size=512", ["no equals sign after --ctx-size", "takes no value after --jinja"]),
        ("-cd 512 --draft-max 3 --draft-min 3", ["no flag -cd", "no flag --draft-max", "no flag --draft-min"]),
    ],
)
def test_one_run_names_every_flag_that_the_build_would_refuse(check, args, named):
    problems = [each for each in check(f'args = "{args}"', "--variant=candidate") if each["cause"]]
    assert [each["cause"] for each in problems] == ["bad-argument"] * len(named)
    assert all(text in each["detail"] for text, each in zip(named, problems, strict=True))


def test_missing_binaries_do_not_hide_the_other_checks(check):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        rows = check(f'variants.candidate.bin = "nowhere"\nserver.test_port = {taken.getsockname()[1]}')
    assert set(causes(rows)) == {"wrong-build", "port-in-use"}


def test_a_launch_that_is_too_large_is_refused_without_loading(check):
    free = parse_size(re.search(r"host: (.*?) free", row(check("", "--variant=candidate"), "memory of")["detail"])[1])
    changes = f"""
        predict = true
        args = "-c 2097152 -np 8 -ctk f32 -ctv f32 -fa on"
        floor = "{max(free - 2 * GIB, free // 2)} B"
    """
    rows = check(changes, "--variant=candidate")
    assert causes(rows) == ["floor-breached"]
    assert "predicted to take" in row(rows, "memory of")["detail"]


def test_a_floor_above_the_free_memory_is_a_problem(check):
    assert set(causes(check('floor = "100 TiB"'))) == {"floor-breached"}


def test_memory_that_was_not_predicted_says_so(check):
    memory = row(check("", "--variant=candidate"), "memory of")
    assert (memory["state"], "predict = false" in memory["detail"]) == ("not checked", True)


def test_a_worker_that_cannot_start_is_a_problem(check, sandbox, llama_bin):
    folder = wrapper_bin(sandbox / "bin", llama_bin, worker="exit 3")
    assert causes(check(f'variants.candidate.bin = "{folder}"', "--variant=candidate")) == ["worker-died"]


def test_a_worker_that_the_server_cannot_reach_is_a_problem(check, sandbox, llama_bin):
    folder = wrapper_bin(sandbox / "bin", llama_bin, worker='exec "$REAL" "$@" -H 127.0.0.2')
    rows = check(f'variants.candidate.bin = "{folder}"', "--variant=candidate")
    assert "firewall" in row(rows, "link to w1")["fix"]
    assert row(rows, "memory")["state"] == "not checked"


def test_a_host_that_refuses_us_is_a_problem(check, sandbox, monkeypatch):
    (sandbox / "ssh").write_text("#!/bin/sh\necho 'Permission denied (publickey).' >&2\nexit 255\n")
    (sandbox / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(sandbox))
    rows = check('workers = [{ name = "far", host = "127.0.0.1" }]')
    assert causes(rows) == ["host-lost"]
    assert any("127.0.0.1: Permission denied" in row["detail"] for row in rows)


def test_an_unfinished_run_is_named_and_left_for_recover(check):
    token = "0123456789abcdef"
    Path(journal.state_dir(), "rig-t.lock").write_text(json.dumps({"token": token, "user": "other"}))
    Path(journal.path_of(token)).touch()
    assert "pytest-rig recover" in row(check(), "lock rig-t")["fix"]
    assert Path(journal.path_of(token)).exists()


def test_a_missing_gpu_is_a_problem(check):
    rows = check('server.gpu = "GPU-no-such-card"')
    assert causes(rows) == ["floor-unmeasurable"]
    assert row(rows, "locks")["state"] == "not checked"


def test_a_held_rig_is_named_and_left_alone(check, bench):
    server = bench().serve()
    rows = check()
    assert causes(rows) == ["rig-busy"]
    assert f"pid {os.getpid()}" in row(rows, "lock rig-t")["detail"]
    assert row(rows, "memory")["detail"] == "the rig cannot be locked"
    assert len(server.complete("one two", n_predict=2).tokens) > 0


def test_production_is_never_stopped(check, sandbox):
    with service(200) as url:
        rows = check(f'production = {{ health = "{url}/health", stop = "touch stopped", start = "touch started" }}')
    assert not causes(rows)
    assert row(rows, "memory")["state"] == "not checked"
    assert "only a run stops it" in row(rows, "memory")["detail"]
    assert not list(sandbox.glob("st*ed"))


def test_production_that_is_down_warns_and_one_that_hangs_in_loading_stops_a_run(check):
    rows = check(f'production.health = "http://127.0.0.1:{free_port()}/health"', "--variant=candidate")
    assert (row(rows, "production")["state"], causes(rows)) == ("warning", [])
    with service(503, b"Loading model") as url:
        rows = check(f'production.health = "{url}/health"\ntimeouts.restore = "200 ms"')
    assert causes(rows) == ["production-unhealthy"]


def test_an_attached_worker_must_be_idle_and_outlives_the_check_if_it_is_not(check, llama_bin):
    port = free_port()
    rig = f"""
        predict = true
        args = "-ts 1"
        workers = [{{ name = "far", endpoint = "127.0.0.1:{port}" }}]
    """
    assert "cannot be reached" in row(check(rig), "attached far")["detail"]
    argv = [llama_bin / "ggml-rpc-server", "-p", str(port), "-t", "1"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as worker:
        try:
            with socket.socket() as client:
                eventually(lambda: client.connect_ex(("127.0.0.1", port)) == 0)
                assert causes(check(rig + 'timeouts.stall = "1 s"')) == ["rig-busy"]
            rows = check(rig, "--variant=candidate")
        finally:
            worker.kill()
    assert not causes(rows)
    assert "round trip" in row(rows, "link to far")["detail"]
    assert row(rows, "memory of")["state"] == "ok"


def test_an_attached_server_must_be_healthy(check):
    with service(200) as url:
        assert not causes(check(f'workers = []\nserver = {{ url = "{url}" }}'))
    assert causes(check(f'workers = []\nserver = {{ url = "{url}" }}')) == ["rig-unfit"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--mmproj", "bad-model"),
        ("-md", "bad-model"),
        ("--lora", "bad-model"),
        ("--chat-template-file", "bad-argument"),
        ("--api-key-file", "bad-argument"),
    ],
)
def test_a_missing_file_of_the_launch_is_a_problem(check, flag, cause):
    rows = check(f'args = "{flag} absent.file"')
    assert [(each["cause"], "absent.file does not exist" in each["detail"]) for each in rows if each["cause"]] == [
        (cause, True)
    ]


def test_a_file_that_a_variable_names_is_checked_too(check):
    assert causes(check('env.LLAMA_ARG_MMPROJ = "absent.gguf"')) == ["bad-model"]


def test_a_missing_shard_is_a_problem(check, sandbox):
    for number in (1, 3):
        (sandbox / f"m-0000{number}-of-00003.gguf").symlink_to(provision.builtin_model("tiny"))
    (problem,) = (each for each in check('model = "m-00001-of-00003.gguf"') if each["cause"])
    assert "m-00002-of-00003.gguf does not exist" in problem["detail"]


def test_the_key_in_a_key_file_is_used_and_masked(check, bench, sandbox):
    (sandbox / "keys.txt").write_text("# ours\nfirst-key-1234\nsecond-key-5678\n")
    assert not causes(check('args = "--api-key-file keys.txt"'))
    b = bench('args = "--api-key-file keys.txt"')
    assert b.serve().complete("Go", 2).generated == 2
    assert b.session.hosts.secrets.hide("first-key-1234 second-key-5678") == "*** ***"


@pytest.mark.parametrize("old", ["w1", "w2"])
def test_the_worker_of_another_rpc_version_is_named_before_anything_is_stopped(check, bench, old):
    rig = "workers = [{ name = 'w1' }, { name = 'w2' }]"
    rig = rig.replace(f"'{old}'", f"'{old}', bin.candidate = '{old_worker_bin()}'")
    (problem,) = (each for each in check(rig) if each["cause"])
    assert (problem["cause"], f"{old} speaks RPC v2.0.0" in problem["detail"]) == ("rpc-version-mismatch", True)
    b = bench(rig)
    assert (ending(b.serve).process, b.session.boots) == (old, [])


def test_a_candidate_that_is_a_copy_of_the_baseline_is_a_problem(check, sandbox):
    rig = f"build.same_binaries = false\nvariants.candidate.bin = '{copied_bin(sandbox / 'bin')}'"
    assert causes(check(rig)) == ["wrong-build"]
    with (sandbox / "bin/libggml-rpc.so").open("ab") as file:
        file.write(b"rebuilt")
    assert not causes(check(rig))


@pytest.mark.parametrize(("values", "state"), [("[1024, 4000000]", "warning"), ("[4000000]", "PROBLEM")])
def test_a_swept_value_that_cannot_fit_is_known(check, values, state):
    floor = f'floor = "{free_mib() - 3072} MiB"'  # that context takes about 8 GiB
    rows = check(
        f'predict = true\n{floor}\ncells.f.sweep = {{ flag = "-c", values = {values} }}', "--variant=candidate"
    )
    assert row(rows, "-c 4000000")["state"] == state
