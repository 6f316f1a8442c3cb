"""Packs the agent so that a host needs nothing but Python."""

from __future__ import annotations

import functools
import importlib.util
import json
from pathlib import Path

from pytest_rig import agent

BOOTSTRAP = (
    'sys.version_info<(3,9) and sys.exit("Python 3.9 or newer is needed, not "+sys.version.split()[0]);'
    "import json;b=json.loads(sys.stdin.buffer.readline());"
    'exec(b["sources"]["rig_agent.loader"]);start(**b)'
)


def python_argv(python: str, code: str) -> list[str]:
    """Isolated as by -I, but in words that an old Python knows too, so that it can say what is wrong.

    `code` must pass through any login shell: one line, with no single quote, backslash or exclamation mark.
    """
    return [python, "-E", "-S", "-c", f'import sys;sys.path.remove("");{code}']


@functools.cache
def _sources(with_nvml: bool) -> dict[str, str]:
    sources = {
        "rig_agent" if path.stem == "__init__" else f"rig_agent.{path.stem}": path.read_text(encoding="utf-8")
        for path in Path(agent.__file__).parent.glob("*.py")
    }
    if with_nvml and (spec := importlib.util.find_spec("pynvml")) and spec.origin:
        sources["pynvml"] = Path(spec.origin).read_text(encoding="utf-8")
    return sources


def bundle(settings: dict[str, float], *, with_nvml: bool) -> bytes:
    return json.dumps({"sources": _sources(with_nvml), "settings": settings}).encode() + b"\n"
