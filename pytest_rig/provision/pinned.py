"""`bin = "builtin"`: one known llama.cpp, built once for this machine's CPU."""

from __future__ import annotations

from pathlib import Path

from pytest_rig.provision.cache import cache_dir

PINNED_COMMIT = "0c1e57098"


def builtin_bin(*, make: bool = True) -> Path:
    return cache_dir() / f"llama.cpp-{PINNED_COMMIT}"
