"""`import` notices the symbolic link that a launch starts from."""

import tomllib

import pytest

from pytest_rig.tools import importers


@pytest.mark.parametrize(
    ("program", "model", "link"),
    [
        ("{}/current/llama-server", "/m.gguf", "{}/current"),
        ("{}/current/build/bin/llama-server", "/m.gguf", "{}/current"),
        ("./current/bin/llama-server", "/m.gguf", "current"),
        ("{}/tools/llama-server", "/m.gguf", "{}/tools/llama-server"),
        ("{}/b1/llama-server", "/m.gguf", None),
        ("{}/current/elsewhere/llama-server", "/m.gguf", None),
        ("{}/current/llama-server", "{}/current/models/m.gguf", None),
        ("ssh box {}/current/llama-server", "/m.gguf", None),
    ],
)
def test_the_link(tmp_path, monkeypatch, program, model, link):
    monkeypatch.chdir(tmp_path)
    for folder in ("b1", "tools"):
        (tmp_path / folder).mkdir()
    (tmp_path / "current").symlink_to("b1")
    (tmp_path / "tools/llama-server").symlink_to("../b1/llama-server")
    script = f"#!/bin/sh\n{program} -m {model}\n".replace("{}", str(tmp_path))
    (draft,) = importers.read(importers.Files([(tmp_path / "start.sh", script)]))
    found = tomllib.loads(draft.toml("t"))["rigs"]["t"].get("upgrade", {}).get("link")
    assert found == (link and link.format(tmp_path))
