"""A new user's first commands, while the server of the same script is running."""

import os
import subprocess

from support import eventually, free_port

from pytest_rig import provision
from pytest_rig.llama.client import Client


def state_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_import_check_and_smoke_leave_the_running_server_and_its_files_alone(project, sandbox, llama_bin):
    theirs, port = sandbox / "production", free_port()
    (theirs / "slots").mkdir(parents=True)
    script = project.write(
        "start.sh",
        f"""\
        #!/bin/sh
        exec {llama_bin}/llama-server -m {provision.builtin_model("tiny-recall")} -c 8192 -np 1 -t 1 \\
            --host 127.0.0.1 --port {port} --log-file {theirs}/server.log --slot-save-path {theirs}/slots --metrics
        """,
    )
    client, request = Client(f"http://127.0.0.1:{port}"), {"prompt": list(range(100, 200)), "n_predict": 1}
    server = subprocess.Popen(["sh", script], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        eventually(client.is_healthy)
        client.stream(request)
        client.call("/slots/0?action=save", {"filename": "theirs.bin"})
        last_task = client.call("/slots")[0]["id_task"]
        eventually(lambda: "release" in (theirs / "server.log").read_text())
        before = state_of(theirs)

        imported = project.start_cli("import", "start.sh", "--name=mine", stderr=subprocess.DEVNULL)
        rigs = project.finish(imported).output
        assert str(port) in rigs
        project.write("rigs.toml", rigs)
        project.shipped_tests()
        assert project.cli("check", "--rig=mine").code == 0
        smoke = project.run("-m", "smoke", rig="mine")
        assert (smoke.code, smoke.record["verdict"]) == (0, "pass")

        assert state_of(theirs) == before
        assert os.listdir(theirs / "slots") == ["theirs.bin"]
        assert server.poll() is None
        assert client.call("/slots")[0]["id_task"] == last_task, "it was sent no work"
        assert client.stream(request).cached == 99
    finally:
        server.kill()
        server.wait()
