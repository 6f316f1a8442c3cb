"""Packs the agent so that a host needs nothing but Python."""

from __future__ import annotations

import functools
import importlib.util
import json
import marshal
from importlib.machinery import SourceFileLoader
from pathlib import Path

from pytest_rig import agent

BOOTSTRAP = (
    'sys.version_info<(3,9) and sys.exit("Python 3.9 or newer is needed, not "+sys.version.split()[0]);'
    "import json;b=json.loads(sys.stdin.buffer.readline());"
    'exec(b["modules"]["rig_agent.loader"]["source"]);start(**b)'
)


def python_argv(python: str, code: str) -> list[str]:
    """Isolated as by -I, but in words that an old Python knows too, so that it can say what is wrong.

    `code` must pass through any login shell: one line, with no single quote, backslash or exclamation mark.
    """
    return [python, "-E", "-S", "-c", f'import sys;sys.path.remove("");{code}']


@functools.cache
def _modules(with_nvml: bool, compiled: bool) -> dict[str, dict[str, str]]:
    paths = {
        "rig_agent" if path.stem == "__init__" else f"rig_agent.{path.stem}": path
        for path in Path(agent.__file__).parent.glob("*.py")
    }
    if with_nvml and (spec := importlib.util.find_spec("pynvml")) and spec.origin:
        paths["pynvml"] = Path(spec.origin)
    return {
        name: {"code": marshal.dumps(SourceFileLoader(name, str(path)).get_code(name)).hex()}
        if compiled and name != "rig_agent.loader"
        else {"source": path.read_text(encoding="utf-8")}
        for name, path in paths.items()
    }


def bundle(settings: dict[str, float], *, with_nvml: bool, compiled: bool) -> bytes:
    """`compiled` spares the agent that work, but fits only the Python that runs us."""
    return json.dumps({"modules": _modules(with_nvml, compiled), "settings": settings}).encode() + b"\n"
