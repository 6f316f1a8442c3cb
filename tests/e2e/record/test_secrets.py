"""However a key is given, it reaches the server, and no file of the run folder and no terminal."""

import base64
import http.server
import re
import threading

import pytest
import requests
from support import free_port, wrapper_bin

KEYS = {
    "argument": "sk-argument-51c7e0",
    "cell": "sk-cell-0b93aa",
    "environment": "hf_environment77d1",
    "worker": "sk-worker-e4f602",
    "password": "pw-in-a-url-9c31",
    "query": "tk-in-a-query-40be",
    "api_key": "sk-attached-d8a715",
    "bearer": "sk-production-62fe1b",
    "command": "sk-command-line-3a0c",
}
TELLTALE = """
echo "argv: $*"; env
case " $* " in *" refused "*) all="$*"; echo "error: invalid argument: ${all##*--api-key }"; exit 1;; esac
exec "$REAL" "$@"
"""


def leaks(*outputs, folder=None):
    """Where each key was found. A page holds its data in base64, so that is searched too."""
    texts = {f"output {number}": output.encode() for number, output in enumerate(outputs)}
    for path in (path for path in folder.rglob("*") if path.is_file()) if folder else ():
        data = path.read_bytes()
        packed = re.findall(rb"[A-Za-z0-9+/]{40,}", data) if path.suffix == ".html" else ()
        unpacked = (base64.b64decode(run[: len(run) // 4 * 4]) for run in packed)
        texts[str(path.relative_to(folder))] = b"\n".join([str(path).encode(), data, *unpacked])
    return sorted((kind, place) for place, text in texts.items() for kind, key in KEYS.items() if key.encode() in text)


@pytest.fixture
def production(project):
    """The URL of a service that is healthy as long as the file `up` exists."""
    project.write("up", "")

    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if (project.folder / "up").exists():
                self.send_response(200)
                self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Health) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_search_finds_a_key(tmp_path):
    (tmp_path / "page.html").write_bytes(base64.b64encode(f"{KEYS['cell']:>60}".encode()))
    assert leaks(KEYS["query"], folder=tmp_path) == [("cell", "page.html"), ("query", "output 0")]


def test_keys_in_arguments_and_environment_stay_out(project, llama_bin):
    binaries = wrapper_bin(project.folder / "bin", llama_bin, server=TELLTALE, worker=TELLTALE)
    project.rig(f"""
        args = "-ngl 99 -ts 1,1 -np 2 -c 8192 -t 1 --api-key {KEYS["argument"]}"
        worker_env = {{ CLUSTER_SECRET = "{KEYS["worker"]}" }}
        env.HF_TOKEN = "{KEYS["environment"]}"
        env.MIRROR = "http://me:{KEYS["password"]}@127.0.0.1:9/models?token={KEYS["query"]}&x=1"
        variants.candidate.bin = "{binaries}"
        cells.later.args = "--api-key {KEYS["cell"]}"
        cells.refused.args = "--alias refused --api-key {KEYS["cell"]}"
    """)
    project.tests("""
        import allure

        def test_prints_and_attaches(llama_server, rig, judge):
            judge(prefill(llama_server))
            assert "argv:" in llama_server.log and "HF_TOKEN=***" in llama_server.log
            print(rig.config)
            allure.attach(repr(rig.config), "as text")
            allure.attach(repr(rig.config).encode(), "as bytes")
            raise ValueError(repr(rig.config))

        def test_passes_and_prints(llama_server, rig):
            print(rig.config)

        @pytest.mark.launch(cell="later")
        def test_in_a_cell(llama_server, judge):
            judge(prefill(llama_server))

        @pytest.mark.launch(cell="refused")
        def test_does_not_boot(llama_server):
            pass
    """)
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--hub-token')")
    manifest = project.folder / "run1" / "manifest.json"
    run = project.run("-rA", "--showlocals", f"--rig-manifest={manifest}", f"--hub-token={KEYS['command']}")
    report = project.cli("report", run.folder)
    plan, check = project.cli("plan", "--rig=t"), project.cli("check", "--rig=t")

    assert run.verdicts["test_passes_and_prints"] == run.verdicts["test_in_a_cell"] == "pass"
    assert run.verdicts["test_prints_and_attaches"] == run.verdicts["test_does_not_boot"] == "error"
    assert "--api-key '***'" in (run.folder / "summary.md").read_text()
    assert leaks(run.output, report.output, plan.output, check.output, folder=run.folder) == []


def test_keys_of_a_running_server_and_of_production_stay_out(bench, project, production):
    server = bench().serve(args=f"--api-key {KEYS['api_key']}")
    assert requests.post(f"{server.url}/completion", json={"prompt": "a"}, timeout=30).status_code == 401
    project.env["PYTEST_RIG_STATE_DIR"] = str(project.folder / "state")
    project.write(
        "rigs.toml",
        f"""
        format = 1
        [rigs.t]
        floor = "256 MiB"
        timeouts = {{ restore = "1 s", drain = "1 s" }}
        server = {{ url = "{server.url}", api_key = "{KEYS["api_key"]}" }}

        [rigs.t.production]
        health = "{production}/up?token={KEYS["query"]}"
        stop = "rm up"
        start = "echo curl -H 'Authorization: Bearer {KEYS["bearer"]}'; false"

        [rigs.gone]
        server.url = "http://me:{KEYS["password"]}@127.0.0.1:{free_port()}/?key={KEYS["query"]}"
        """,
    )
    project.tests("""
        def test_answers(llama_server):
            assert llama_server.complete("Once", n_predict=2).tokens

        def test_fails(llama_server, rig):
            assert not rig.config.server.api_key
    """)
    run = project.run(rig="t,gone")

    assert run.test("test_answers[rig=t]")["verdict"] == "pass"
    assert run.test("test_fails[rig=t]")["verdict"] == "fail"
    assert run.test("test_answers[rig=gone]")["verdict"] == "error"
    assert run.test("giving_back")["cause"] == "restore-failed"
    assert leaks(run.output, folder=run.folder) == []


@pytest.mark.parametrize(
    "mistake",
    [
        f'server = {{ api_key = ["{KEYS["api_key"]}"] }}',
        f'args = "--api-key {KEYS["argument"]} \'unclosed"',
        f'env = {{ HF_TOKEN = "{KEYS["environment"]}" oops }}',
        f'server = {{ url = "ftp://me:{KEYS["password"]}@127.0.0.1" }}',
    ],
    ids=["type", "quote", "syntax", "url"],
)
def test_a_complaint_about_the_config_does_not_quote_a_key(project, mistake):
    project.rig(mistake)
    plan = project.cli("plan", "--rig=t")
    assert plan.code == 2
    assert "rigs.toml" in plan.output
    assert leaks(plan.output) == []
