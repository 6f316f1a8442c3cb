"""The built-in models, run by the real server."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import needs
import pytest
import requests
from gguf import GGUFReader

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision import builtin_bin, builtin_model

TEXT = " ".join(f"Crate {number} weighs {number * 37 % 101} kg." for number in range(20))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_RIG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextmanager
def serve(spec, *args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    argv = [builtin_bin() / "llama-server", "-m", builtin_model(spec), "--port", str(port), *args]
    argv += ["-c", "2048", "-np", "1", "-t", "1", "--fit", "off"]

    def post(path, **body):
        reply = requests.post(f"http://127.0.0.1:{port}/{path}", json=body, timeout=60)
        reply.raise_for_status()
        return reply.json()

    with subprocess.Popen(argv, env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None
                try:
                    post("tokenize", content="")
                    break
                except requests.RequestException:
                    time.sleep(0.02)
            yield post
        finally:
            server.kill()


def greedy(post, prompt, count=32, cache=False):
    return post("completion", prompt=prompt, n_predict=count, temperature=0, cache_prompt=cache, return_tokens=True)


@pytest.fixture(scope="module", params=["tiny", "tiny-hybrid", "tiny-swa", "tiny-moe"])
def tiny(request):
    with serve(request.param) as post:
        post.spec = request.param
        yield post


def test_any_text_survives_the_tiny_tokenizer(tiny):
    text = "".join(map(chr, range(1, 0x180))) + " naïve 日本語 😀\r\n\t bal  bal"
    assert tiny("detokenize", **tiny("tokenize", content=text))["content"] == text


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_tiny_output_is_words_that_tokenise_back(tiny, temperature):
    reply = tiny("completion", prompt="Hi", n_predict=200, temperature=temperature, top_k=0, min_p=0, seed=1)
    words = reply["content"].split()
    assert len(words) == 200
    assert all(len(word) == 3 and word.isascii() and word.isalpha() for word in words)
    assert len(tiny("tokenize", content=reply["content"])["tokens"]) == 200


@pytest.mark.parametrize("prompt", ["Hello", "a" * 200, TEXT], ids=["short", "repetitive", "long"])
def test_tiny_output_does_not_loop(tiny, prompt):
    ids = greedy(tiny, prompt, 128)["tokens"]
    assert len(set(zip(ids, ids[1:], ids[2:], strict=False))) > len(ids) / 2


def test_tiny_output_depends_on_the_first_token_and_on_the_rope_base(tiny):
    usual = greedy(tiny, "A" + TEXT, 64)["tokens"]
    assert greedy(tiny, "A" + TEXT, 64)["tokens"] == usual
    assert greedy(tiny, "B" + TEXT, 64)["tokens"] != usual
    with serve(tiny.spec, "--rope-freq-base", "1000") as changed:
        assert greedy(changed, "A" + TEXT, 64)["tokens"] != usual


def test_the_next_turn_finds_a_tiny_reply_in_the_cache(tiny):
    messages = [{"role": "user", "content": "Hello"}]
    first = tiny("v1/chat/completions", messages=messages, max_tokens=80, temperature=0)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "Go on"}]
    second = tiny("v1/chat/completions", messages=messages, max_tokens=1)
    assert second["timings"]["cache_n"] == first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize(("args", "same"), [((), False), (("--ctx-checkpoints", "0"), True)])
def test_the_hybrid_shows_the_pinned_builds_stale_checkpoint(args, same):
    with serve("tiny-hybrid", *args) as post:
        greedy(post, [400, 401, 402, 403, 404], 8, cache=True)
        first, second = (greedy(post, [600, 601, 602], 8, cache=True)["tokens"] for _ in range(2))
    assert (first == second) is same


def test_smollm2_chats():
    needs.language()
    with serve("smollm2") as post:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = post("v1/chat/completions", messages=messages, max_tokens=16, temperature=0)["choices"][0]
    assert "Paris" in reply["message"]["content"]
    assert reply["finish_reason"] == "stop"


def test_sizes_reach_the_file(empty_cache):
    fields = GGUFReader(builtin_model("tiny?width=256&layers=3&ctx=512")).fields
    sizes = [fields[f"llama.{key}"].contents() for key in ("embedding_length", "block_count", "context_length")]
    assert sizes == [256, 3, 512]


def test_the_seed_decides_the_bytes(empty_cache):
    path = builtin_model("tiny?seed=1")
    first = path.read_bytes()
    path.unlink()
    assert builtin_model("tiny?layers=4&seed=1") == path
    assert path.read_bytes() == first
    assert builtin_model("tiny?seed=2").read_bytes() != first


def test_a_model_larger_than_the_disk_is_refused(empty_cache, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="PYTEST_RIG_CACHE to a larger disk"):
        builtin_model("tiny")
    assert not builtin_model("tiny", make=False).exists()


def test_a_failed_download_names_the_model_and_the_way_round(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    code = "from pytest_rig.provision import builtin_model; builtin_model('smollm2')"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "InputError: cannot download HuggingFaceTB/SmolLM2-135M-Instruct" in stderr
    assert "builtin:tiny" in stderr


def test_importing_loads_no_library():
    code = "import sys, pytest_rig.provision; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "gguf", "rich", "huggingface_hub", "filelock"} & set(loaded)
