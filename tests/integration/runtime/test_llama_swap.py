"""Attaching to llama-swap. The proxy is a stand-in, and the server behind it is real."""

from fakes.llama_swap import llama_swap
from support import ending


def test_a_models_own_routes_are_reached_though_props_is_answered(bench, sandbox, monkeypatch):
    real = bench("workers = []").serve()
    monkeypatch.setenv("PYTEST_RIG_STATE_DIR", str(sandbox / "other"))

    def tokens_through(url, name=None):
        made = bench(f'workers = []\nserver.url = "{url}"\n' + (f'served_model = "{name}"' if name else ""))
        try:
            return made.serve().call("/tokenize", {"content": "Hello"})["tokens"]
        finally:
            made.session.release()

    expected = real.call("/tokenize", {"content": "Hello"})["tokens"]
    with llama_swap({"org/wren:q4": real.url, "other": real.url}) as url:
        assert tokens_through(url, "org/wren:q4") == expected
        assert "name one of its models: org/wren:q4, other" in ending(tokens_through, url).message
        assert "served_model: /props answered 404" in ending(tokens_through, url, "nobody").message
    with llama_swap({"only": real.url}) as url:
        assert tokens_through(url) == expected
