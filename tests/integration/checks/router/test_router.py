"""The real router, launched and attached, and a planted fault for each of its checks."""

import http.server
import os
import signal
import threading
import urllib.request

import pytest
from faults import encoder_model, router_faults
from support import ending, eventually, free_port, wrapper_bin

from pytest_rig import (
    chat_streaming,
    provision,
    router_arguments,
    router_isolation,
    router_memory,
    router_routing,
)
from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.llama.client import Client
from pytest_rig.runtime.allowance import Allowance

PRESET = """
version = 1

[*]
c = 4096
temp = 0.5
load-on-startup = true

[small one]
model = builtin:tiny
n-gpu-layers = 99 ; over the worker
parallel = 2

[other]
model = builtin:tiny?seed=1
no-warmup = true
"""
ROUTER = """
router.preset = "models.ini"
served_model = "small one"
unset = "-ngl -ts -np -c"
workers = [{ name = "w1" }]
"""


@pytest.fixture
def routed(bench, sandbox):
    def make(changes="", preset=PRESET, rig=ROUTER):
        (sandbox / "models.ini").write_text(preset)
        return bench(rig + changes)

    return make


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    path = router_faults(tmp_path_factory.mktemp("router"))
    model = provision.builtin_model("tiny")
    return lambda fault: f'server.env = {{ LD_PRELOAD = "{path}", FAULT = "{fault}", MODEL = "{model}" }}\n'


def test_the_gates_run_through_a_router_with_a_worker(project):
    project.shipped_tests()
    project.write("models.ini", PRESET)
    project.rig(ROUTER + "build.same_binaries = true")
    run = project.run("-m", "smoke or gate_router or gate_cost")
    assert run.code == 0
    assert {name for name, verdict in run.verdicts.items() if verdict != "pass"} == {
        "test_markers_are_recalled_from_the_cache",
        "test_embeddings_and_ranks_are_the_same_in_a_batch_and_on_the_baseline",
    }
    assert run.test("reaches_the_model")["metrics"]["model_distance[other]"]["value"] == 0
    assert run.test("holds_its_share")["metrics"]["model_mib[w1]"]["value"]
    assert "spawning server instance with name=small one" in next(run.folder.rglob("server.log")).read_text()


def test_arguments_that_are_not_the_presets_are_found(routed, sandbox, llama_bin):
    wrapper_bin(sandbox / "bin", llama_bin, 'exec "$REAL" "$@" --temp 0.9')
    made = routed('variants.candidate.bin = "bin"')
    finding = ending(made.judge, router_arguments(made.serve()))
    assert (finding.cause, finding.message) == ("config-drift", "model small one: --temp is '0.9', and should be '0.5'")


@pytest.mark.parametrize(
    ("fault", "check", "cause", "said"),
    [
        ("lingers", router_memory, "memory-growth", "more process(es) are left"),
        ("confused", router_routing, "api-broken", "a request for model other was answered from"),
        ("fragile", router_isolation, "server-died", "SIGABRT"),
    ],
)
def test_each_check_finds_its_fault(routed, planted, fault, check, cause, said):
    made = routed(planted(fault))
    finding = ending(lambda: made.judge(check(made.rig)))
    assert finding.cause == cause
    assert said in finding.message


FIVE_MODELS = """
[small one]
model = builtin:tiny

[experts]
model = builtin:tiny-moe
ctk = q4_0

[encoder]
model = {folder}/encoder.gguf
embeddings = true

[ranker]
model = {folder}/encoder.gguf
reranking = true

[largest]
model = {folder}/largest.gguf
"""


def test_every_model_is_compared_one_at_a_time_and_rounding_is_no_fault(routed, sandbox, llama_bin, monkeypatch):
    encoder_model(sandbox / "encoder.gguf")
    (sandbox / "largest.gguf").symlink_to(provision.builtin_model("tiny-hybrid"))
    wrapper_bin(sandbox / "bin", llama_bin, 'exec "$REAL" "$@" -fa off')
    models, at_once = Client.models, []

    def counting(client):
        statuses = models(client)
        at_once.append(sum(status["value"] != "unloaded" for status in statuses.values()))
        return statuses

    monkeypatch.setattr(Client, "models", counting)
    made = routed('variants.candidate.bin = "bin"', preset="[*]\nc = 512\n" + FIVE_MODELS.format(folder=sandbox))
    made.judge(result := router_routing(made.rig))
    (comparison,) = result.parts
    assert all(comparison[f"model_distance[{name}]"] > 0 for name in ("small one", "experts", "largest"))
    assert {"embedding_distance[encoder]", "embedding_distance[ranker]"} <= comparison.metrics.keys()
    assert [comparison.bars[f"model_distance[{name}]"].highest for name in ("small one", "experts")] == [0.2, 0.5]
    assert max(at_once) == 1


def test_a_model_that_cannot_be_compared_is_named_as_not_shown(routed, sandbox):
    (sandbox / "broken.gguf").write_bytes(b"GGUF")
    more = f"[broken]\nmodel = {sandbox}/broken.gguf\n[far]\nmodel = builtin:tiny\nrpc = 127.0.0.1:{free_port()}\n"
    made = routed(preset=PRESET + more)
    findings = made.judge.rule(router_routing(made.rig).parts[0], {})
    assert {finding.verdict for finding in findings} == {Verdict.INCONCLUSIVE}
    assert sorted(finding.key for finding in findings) == ["model-not-shown[broken]", "model-not-shown[far]"]
    assert "model broken is not shown" in findings[0].message


def test_a_child_that_still_holds_the_routers_socket_is_not_taken_for_the_router(routed, planted):
    made = routed(planted("slow-to-exec"), preset=PRESET.replace("load-on-startup = true", ""))
    made.judge(result := router_memory(made.rig))
    assert result["models_checked"] == 2


def test_a_model_that_the_router_begins_to_load_just_before_we_ask_is_served(routed, monkeypatch):
    call, refused = Client.call, []

    def beaten_to_it(client, path, body=None, **more):
        if path == "/models/load":
            call(client, path, body)
            refused.append(body["model"])
        return call(client, path, body, **more)

    monkeypatch.setattr(Client, "call", beaten_to_it)
    made = routed(preset=PRESET.replace("load-on-startup = true", ""))
    made.judge(router_isolation(made.rig))
    assert set(refused) == {"small one", "other"}


def test_a_refusal_to_load_a_model_is_a_failure(routed, monkeypatch):
    call = Client.call

    def misnamed(client, path, body=None, **more):
        return call(client, path, {"model": "nobody"} if path == "/models/load" else body, **more)

    monkeypatch.setattr(Client, "call", misnamed)
    finding = ending(routed(preset=PRESET.replace("load-on-startup = true", "")).serve)
    assert (finding.cause, "/models/load answered 404" in finding.message) == ("request-failed", True)


def test_a_fault_names_its_child(routed, sandbox):
    server = routed().serve()
    assert b"small one" in open(f"/proc/{server.pid}/cmdline", "rb").read()  # noqa: SIM115
    os.kill(server.pid, signal.SIGSEGV)
    finding = ending(server.complete, "Hello")
    assert (finding.cause, finding.message.partition(":")[0]) == ("server-died", "model small one")


def test_a_childs_crash_is_found_after_the_router_has_replaced_it(routed):
    server = routed().serve()
    client = server.deployment.client
    os.kill(server.pid, signal.SIGSEGV)
    eventually(lambda: client.models()["small one"]["value"] == "unloaded")
    assert client.call("/completion", {"prompt": "Hello", "n_predict": 1})["tokens_predicted"] == 1
    eventually(lambda: [child.name for child in server.log.router.children].count("small one") == 2)
    finding = ending(server.complete, "Hello")
    assert (finding.cause, finding.message.partition(":")[0]) == ("server-died", "model small one")


def test_a_child_that_does_not_boot_has_its_cause(routed):
    finding = ending(routed(preset=PRESET.replace("parallel = 2", "split-mode = row")).serve)
    assert (finding.cause, finding.message.partition(":")[0]) == ("unsupported", "model small one")


def test_a_folder_of_models_is_served_and_a_test_may_bring_its_own(routed, sandbox):
    (sandbox / "models").mkdir()
    (sandbox / "models/only.gguf").symlink_to(provision.builtin_model("tiny"))
    made = routed(rig='router.models_dir = "models"')
    server = made.serve()
    made.judge(router_arguments(server), chat_streaming(server))
    assert server.workers[1].endpoint in server.placement
    assert made.rig.plan(model="builtin:tiny-moe").router is None


@pytest.mark.parametrize(
    ("rig", "said"),
    [
        ('router.preset = "models.ini"', "name the model under test: small one, other"),
        (ROUTER.replace("small one", "smal one"), "did you mean 'small one'"),
        ('router.preset = "absent.ini"', "cannot be read"),
        ('args = "--models-preset models.ini"', "give it as the rig's `router`"),
    ],
)
def test_a_router_that_cannot_be_meant_is_refused(routed, rig, said):
    with pytest.raises(InputError, match=said):
        routed(rig=rig)


def swapper(target):
    """As llama-swap: a model's own endpoints are under /upstream/NAME, and the rest want its name."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            path = self.path.removeprefix("/upstream/mine")
            if path == self.path != "/health" and not (path.startswith("/v1/") and b'"model": "mine"' in (body or b"")):
                return self.send_error(404)
            with urllib.request.urlopen(target + path, body) as answer:
                self.send_response(200)
                self.send_header("Content-Type", answer.headers["Content-Type"])
                self.end_headers()
                return self.wfile.write(answer.read())

        do_POST = do_GET

    proxy = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    return proxy


def test_a_router_and_a_proxy_are_attached_by_the_models_name(routed, bench, monkeypatch, sandbox):
    owner = routed()
    router = owner.serve()
    port = next(child.port for child in router.log.router.children if child.name == "small one")
    monkeypatch.setenv("PYTEST_RIG_STATE_DIR", str(sandbox / "other"))

    def attach(url, name=""):
        made = bench(f'workers = []\nserver.url = "{url}"\n' + f'served_model = "{name}"' * bool(name))
        try:
            made.judge(chat_streaming(server := made.serve()))
            return server.slots
        finally:
            made.session.release()

    assert attach(router.url, "small one") == 2
    assert "name one of its models: other, small one" in ending(attach, router.url).message
    assert "'nobody' not found" in ending(attach, router.url, "nobody").message
    with swapper(f"http://127.0.0.1:{port}") as proxy:
        assert attach(f"http://127.0.0.1:{proxy.server_port}", "mine") == 2
        proxy.shutdown()


def test_where_time_is_short_the_running_router_is_used_and_its_fault_still_found(routed, planted):
    made = routed(planted("lingers"))
    made.test.allowance = Allowance(seconds=0.01, prefill_rate=600, decode_rate=25)
    made.serve()
    result = router_memory(made.rig)
    assert (result.findings[0].cause, result["models_checked"], len(made.session.boots)) == ("memory-growth", 1, 1)
