"""The first code that a host runs: makes the modules that came with it importable from memory."""

from __future__ import annotations

import marshal
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Bundle:
    def __init__(self, modules: dict[str, dict[str, str]]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name == "rig_agent") if name in self.modules else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sent = self.modules[module.__name__]
        if "code" in sent:
            exec(marshal.loads(bytes.fromhex(sent["code"])), vars(module))
        else:
            exec(compile(sent["source"], f"<{module.__name__}>", "exec"), vars(module))


def start(modules: dict[str, dict[str, str]], settings: dict[str, float]) -> None:
    sys.meta_path.insert(0, _Bundle(modules))
    __import__("rig_agent.main").main.main(settings)
