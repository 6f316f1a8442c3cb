"""The names of the built-in models, and their places in the cache."""

import sys

import pytest

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision import MODELS, builtin_bin, builtin_model, cache_dir, is_random


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_RIG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        ("", "builtin:smollm2, builtin:tiny, builtin:tiny-hybrid"),
        ("Tiny", "no such built-in model"),
        ("smollm2?width=128", "only the tiny models"),
        ("tiny?depth=2", "width, layers, ctx, seed"),
        ("tiny?width=100", "multiple of 128"),
        ("tiny?width", "multiple of 128"),
        ("tiny?layers=0", "from 1 to 256"),
        ("tiny?seed=-1", "whole number"),
        ("tiny?seed=1&seed=2", "twice"),
        ("tiny-hybrid?layers=3", "at least 4"),
        ("tiny-recall?seed=1", "has no seed"),
    ],
)
def test_a_bad_spec_names_its_fix(spec, fix):
    with pytest.raises(InputError, match=fix):
        builtin_model(spec, make=False)


def test_asking_where_makes_nothing(empty_cache):
    paths = [builtin_bin(make=False), *(builtin_model(name, make=False) for name in MODELS)]
    assert all(empty_cache in path.parents for path in paths)
    assert not empty_cache.exists()
    assert [is_random(name) for name in MODELS] == [False, *[True] * 6]


def test_a_missing_library_names_the_extra(empty_cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(InputError, match=r"needs safetensors.*pytest-rig\[local\]"):
        builtin_model("smollm2")


def test_the_cache_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("PYTEST_RIG_CACHE", "")
    assert cache_dir() == tmp_path / ".cache/pytest-rig"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_dir() == tmp_path / "xdg/pytest-rig"
    monkeypatch.setenv("PYTEST_RIG_CACHE", "~/mine")
    assert cache_dir() == tmp_path / "mine"
