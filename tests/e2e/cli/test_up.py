"""`pytest-rig up`: a launch held for work by hand."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest
import requests
from support import eventually, free_port, is_alive

from pytest_rig.cli import main


def up(project, *options):
    process = project.start_cli("up", "--rig=t", *options, stderr=subprocess.PIPE)
    url = process.stdout.readline().strip()
    assert url.startswith("http://127.0.0.1:"), process.communicate()[1]
    pids = {}
    while not (line := process.stderr.readline()).startswith("ready"):
        pids |= {name: int(pid) for name, pid in re.findall(r"(\w+): pid (\d+)", line)}
    return process, url, pids


def state_of(project, capsys):
    main(["status", "--rig=t", f"--config={project.folder / 'rigs.toml'}"])
    return capsys.readouterr().out


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_under_the_lock_and_gives_everything_back(project, capsys, ending):
    project.rig('cells.small.args = "-c 1024"')
    process, url, pids = up(project, "--variant=baseline", "--cell=small")
    assert requests.get(f"{url}/props", timeout=30).json()["default_generation_settings"]["n_ctx"] == 512
    assert f"pid {process.pid}" in state_of(project, capsys)
    process.send_signal(ending)
    process.communicate(timeout=60)
    assert process.returncode == 0
    assert set(pids) == {"server", "w1", "w2"}
    assert not any(map(is_alive, pids.values()))
    assert state_of(project, capsys).endswith(": free\n")
    assert list(project.folder.glob("rig-runs/up/*/boot-001/server.log"))


def test_a_fault_is_reported_when_it_happens_and_production_comes_back(project):
    port = free_port()
    project.write("health", "ok")
    serve = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", str(port)]
    with subprocess.Popen(serve, cwd=project.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as service:
        try:
            project.rig(
                f'production = {{ health = "http://127.0.0.1:{port}/health", stop = "rm health", start = ">health" }}'
            )
            with socket.socket() as probe:
                eventually(lambda: probe.connect_ex(("127.0.0.1", port)) == 0)
            process, _, pids = up(project)
            assert not (project.folder / "health").exists()
            os.kill(pids["w2"], signal.SIGKILL)
            _, said = process.communicate(timeout=60)
        finally:
            service.kill()
    assert process.returncode == 1
    assert said.index("worker-died [w2]") < said.index("restoring production")
    assert (project.folder / "health").exists()
    assert not is_alive(pids["server"])


def test_a_launch_under_its_floor_is_not_started(project):
    project.rig('floor = "100 TiB"')
    done = project.cli("up", "--rig=t")
    assert (done.code, "floor-breached" in done.output, "http://" in done.output) == (1, True, False)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ("", ["--rig=t,base"], "one rig"),
        ("cells.small = {}", ["--rig=t", "--cell=smal"], "did you mean 'small'"),
        ("", ["--rig=t", "--variant=control"], "variants.control is missing"),
        ('workers = []\nserver = { url = "http://127.0.0.1:1" }', ["--rig=t"], "nothing to start"),
        ("", ["--rig=t", "--out=rigs.toml/logs"], "cannot be made"),
    ],
)
def test_what_cannot_be_held_is_refused(project, capsys, monkeypatch, changes, options, message):
    monkeypatch.chdir(project.rig(changes).parent)
    assert main(["up", *options]) == 2
    assert message in capsys.readouterr().err
