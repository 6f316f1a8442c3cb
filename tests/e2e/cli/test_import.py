"""`pytest-rig import` as a user runs it, with its output redirected."""

import os
import resource
import subprocess
import sys

import pytest
from support import free_port

from pytest_rig import provision
from pytest_rig.config.load import load_config

IMPORT = [sys.executable, "-m", "pytest_rig.cli", "import", "-", "--name=mine"]


@pytest.mark.parametrize("before", [None, "utf-8", "utf-16"])
def test_it_can_start_a_file_or_add_to_one_but_never_spoils_it(tmp_path, before):
    path = tmp_path / "rigs.toml"
    if before:
        path.write_text('format = 1\n[rigs.old]\nmodel = "m" # no newline', before)

    def add():
        with path.open("ab") as file:
            return subprocess.run(IMPORT, input=b"llama-server -m /m", stdout=file, stderr=subprocess.PIPE)

    assert add().returncode == 0
    assert b"has a rig 'mine' already" in add().stderr
    assert list(load_config(path).rigs) == ["old"] * bool(before) + ["mine"]


def test_an_imported_launch_boots(project, llama_bin):
    port = free_port()
    project.write(
        "start.sh",
        f"""
        cd {llama_bin}
        export CUDA_VISIBLE_DEVICES=
        ./ggml-rpc-server -p {port} -t 1 &
        ./llama-server -m {provision.builtin_model("tiny")} --rpc 127.0.0.1:{port} -ngl 99 -c 512 -t 1 \\
            -ot 'token_embd.*=RPC0[127.0.0.1:{port}]'
        """,
    )
    with (project.folder / "rigs.toml").open("w") as file:
        assert project.start_cli("import", "start.sh", stdout=file, stderr=subprocess.DEVNULL).wait() == 0
    project.tests(f"""
        def test_placed(llama_server):
            (worker,) = llama_server.workers
            assert worker.endpoint != "127.0.0.1:{port}"
            assert llama_server.placement[worker.endpoint].model_mib > 0
    """)
    assert project.run("rigtests", rig="start").verdicts == {"test_placed": "pass"}


def test_a_full_disk_leaves_the_file_as_it_was(tmp_path):
    path = tmp_path / "rigs.toml"
    before = b'format = 1\n[rigs.old]\nmodel = "m"\n'
    path.write_bytes(before)

    def leave_room_for_half_a_rig():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100, len(before) + 100))

    with path.open("ab") as file:
        done = subprocess.run(
            IMPORT,
            input=b"llama-server -m /m",
            stdout=file,
            stderr=subprocess.PIPE,
            preexec_fn=leave_room_for_half_a_rig,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        )
    assert done.returncode == 2
    assert done.stderr == b"pytest-rig: the output cannot be written: File too large; its file is left as it was\n"
    assert path.read_bytes() == before


@pytest.mark.parametrize(("target", "status", "message"), [("full", 2, b"No space left"), ("pipe", 141, b"closed")])
def test_a_stdout_that_takes_nothing_gives_one_line(target, status, message):
    if target == "full":
        stdout = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, stdout = os.pipe()
        os.close(reader)
    done = subprocess.run(IMPORT, input=b"llama-server -m /m", stdout=stdout, stderr=subprocess.PIPE)
    os.close(stdout)
    assert (done.returncode, done.stderr.count(b"\n")) == (status, 1)
    assert message in done.stderr
