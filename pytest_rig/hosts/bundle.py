"""Packs the agent so that a host needs nothing but Python."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path

from pytest_rig import agent

# What a host's Python is started with. It reads the bundle from the first line of stdin, and runs the agent.
BOOTSTRAP = (
    "sys.version_info<(3,9) and sys.exit('Python 3.9 or newer is needed, not '+sys.version.split()[0]);"
    "import json;b=json.loads(sys.stdin.buffer.readline());"
    "exec(b['modules']['rig_agent.loader']);start(**b)"
)


def python_argv(python: str, code: str) -> list[str]:
    """Return the command that runs `code`, with `sys` imported, in a Python that ignores the user's own modules.

    It does not use -I, since a Python that is too old must get far enough to say so.
    `code` must pass between double quotes through any login shell, cmd.exe and PowerShell too. So it is one line,
    and has none of "$`\\!%^.
    """
    return [python, "-E", "-S", "-c", f"import sys;sys.path[:]=filter(None,sys.path);{code}"]


def bundle(settings: dict[str, float], *, with_nvml: bool) -> bytes:
    """Return the line that BOOTSTRAP reads: the text of every module of the agent, and its settings, as JSON."""
    folder = Path(agent.__file__).parent
    paths = {}
    for path in folder.rglob("*.py"):
        name = ".".join(["rig_agent", *path.relative_to(folder).with_suffix("").parts])
        paths[name.removesuffix(".__init__")] = path
    if with_nvml:
        spec = importlib.util.find_spec("pynvml")
        if spec and spec.origin:
            paths["pynvml"] = Path(spec.origin)
    modules = {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    return json.dumps({"modules": modules, "settings": settings}).encode() + b"\n"
