"""A real router's log is read child by child."""

import subprocess

import requests
from support import eventually, free_port

from pytest_rig import provision
from pytest_rig.llama.explain import findings
from pytest_rig.llama.log_files import read_log


def test_a_real_routers_log(tmp_path, llama_bin):
    (tmp_path / "models").mkdir()
    model = provision.builtin_model("tiny")
    (tmp_path / "models/good.gguf").symlink_to(model)
    (tmp_path / "models/cut.gguf").write_bytes(model.read_bytes()[:200_000])
    port, path = free_port(), tmp_path / "log"
    argv = [
        llama_bin / "llama-server",
        "--models-dir",
        tmp_path / "models",
        "--port",
        str(port),
        "-lv",
        "4",
        "-c",
        "256",
    ]
    env = {"HOME": str(tmp_path), "LLAMA_CACHE": str(tmp_path)}
    with path.open("w") as file, subprocess.Popen(argv, stdout=file, stderr=file, env=env) as router:
        try:
            eventually(lambda: "listening" in path.read_text())
            with requests.Session() as session:
                session.trust_env = False
                for name in ("cut", "good"):
                    body = {"model": name, "prompt": "Go", "n_predict": 1}
                    session.post(f"http://127.0.0.1:{port}/completion", json=body, timeout=60)
        finally:
            router.terminate()
    log = read_log(path)
    assert (log.children[0].name, log.children[0].exit_code) == ("cut", 1)
    assert (log.children[1].name, log.placement["host"].model_mib > 0, log.own.began_loading) == ("good", True, False)
    assert [each.message.split(":")[0] for each in findings({"log": log})] == ["model cut"]
