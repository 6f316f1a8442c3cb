"""Validates llama.cpp builds on real hardware rigs.

The names are those of `api`. They load on first use, because every pytest run on the machine imports this module.
"""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_rig.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Python also asks here for a submodule that is not loaded yet. That must not load all of `api`.
        may_be_public = not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}") is None
        if name == "__all__" or (may_be_public and name in __dir__()):
            return getattr(importlib.import_module(f"{__name__}.api"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return importlib.import_module(f"{__name__}.api").__all__
