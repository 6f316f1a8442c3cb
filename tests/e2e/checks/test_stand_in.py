"""No download stands in the way: where SmolLM2 cannot be had, a generated model proves recall."""

import json

import pytest
from support import REPOSITORY

from pytest_rig import provision


@pytest.fixture
def offline(project, llama_bin):
    """A cache that holds the binaries, and no model."""
    cache = project.folder / "cache"
    cache.mkdir()
    build = llama_bin.relative_to(provision.cache_dir()).parts[0]
    (cache / build).symlink_to(provision.cache_dir() / build)
    project.env = {"PYTEST_RIG_CACHE": str(cache), "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache / "hub")}
    return project


def test_setup_says_so_in_a_line_and_makes_the_rest(offline):
    done = offline.cli("setup", "--json")
    assert done.code == 0
    assert done.output.count("builtin:tiny-recall stands in for builtin:smollm2") == 1
    assert list(json.loads(done.output[done.output.index("{") :])["models"]) == list(provision.MODELS[1:])


def test_the_smoke_run_proves_recall_and_skips_only_what_needs_language(offline):
    offline.shipped_tests()
    offline.tests(
        """
        @pytest.mark.smoke
        @pytest.mark.requires("language")
        def test_speaks(llama_server): assert False
        """
    )
    offline.write("rigs.toml", (REPOSITORY / "rigs.toml").read_text())
    run = offline.run("-m", "smoke", "-k", "recalled or speaks", rig="local")
    assert run.verdicts == {"test_markers_are_recalled_from_the_cache": "pass", "test_speaks": "skipped"}
    assert "knows no language" in run.test("test_speaks")["message"]
    assert any("stands in for builtin:smollm2" in note for note in run.test("recalled")["notes"])
    assert all("tiny-recall" in boot["model"]["path"] for boot in run.record["rigs"]["local"]["launches"])
