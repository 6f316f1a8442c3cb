"""The `pytest-rig` command. Each subcommand is a module here with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from pytest_rig.core.outcomes import InputError, RigFault

_COMMANDS = {
    "init": "init",
    "import": "importing",
    "setup": "setup",
    "plan": "plan",
    "check": "check",
    "up": "up",
    "tune": "tune",
    "status": "status",
    "recover": "recover",
    "sanity": "sanity",
    "explain": "explain",
    "report": "report",
    "history": "history",
    "compare": "compare",
    "bisect": "bisect",
    "prune": "prune",
    "schema": "schema",
}
"""The module of each, in the order of `--help`."""


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pytest-rig", description="Validate llama.cpp builds on real hardware rigs.")
    parser.add_argument("--version", action="version", version=f"pytest-rig {version('pytest-rig')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [name for name in argv[:1] if name in _COMMANDS] or _COMMANDS:  # import no more than is needed
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        about = (module.__doc__ or "").strip()
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parser(argv).parse_args(argv)
    try:
        return int(args.run(args))
    except (InputError, RigFault) as error:
        print(f"pytest-rig: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
