"""The first code that a host runs: makes the modules that came with it importable from memory."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Bundle:
    """A finder and loader for Python's import system. `sources` holds each module's text, by its full name."""

    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        is_package = any(other.startswith(f"{name}.") for other in self.sources)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


def install(modules: dict[str, str]) -> None:
    """Make these modules importable, ahead of any on the host's disk."""
    sys.meta_path.insert(0, _Bundle(modules))


def start(modules: dict[str, str], settings: dict[str, float]) -> None:
    """Install the modules and run the agent."""
    install(modules)
    __import__("rig_agent.main").main.main(settings)
