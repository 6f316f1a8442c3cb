"""The `pytest-rig` command. Each subcommand is a module here with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import contextlib
import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from pytest_rig.core.outcomes import InputError, RigFault

_COMMANDS = {
    "init": "init",
    "import": "importing",
    "upgrade": "upgrade",
    "rollback": "rollback",
    "setup": "setup",
    "guard": "guard",
    "plan": "plan",
    "check": "check",
    "up": "up",
    "tune": "tune",
    "status": "status",
    "recover": "recover",
    "sanity": "sanity",
    "explain": "explain",
    "report": "report",
    "accept": "accept",
    "history": "history",
    "compare": "compare",
    "bisect": "bisect",
    "prune": "prune",
    "schema": "schema",
}
"""The module of each command, in the order of `--help`."""

_FAULT_FOUND = 1
_CANNOT_WORK = 2
"""Bad input, or a file that cannot be read or written."""
# The statuses that a shell reports for a process that these signals have ended.
_INTERRUPTED = 128 + signal.SIGINT
_PIPE_CLOSED = 128 + signal.SIGPIPE


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """The parser for these arguments. If they name a command, only that command's module is imported."""
    parser = argparse.ArgumentParser(prog="pytest-rig", description="Validate llama.cpp builds on real hardware rigs.")
    parser.add_argument("--version", action="version", version=f"pytest-rig {version('pytest-rig')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [argv[0]] if argv and argv[0] in _COMMANDS else list(_COMMANDS)
    for name in names:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        description = (module.__doc__ or "").strip()
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error that is no bug of ours gets a message, and no traceback."""
    argv = sys.argv[1:] if argv is None else argv
    if sys.stdout is None:  # as after `>&-` in a shell
        return _fail("standard output is closed; to discard it, redirect it to /dev/null", _CANNOT_WORK)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(argv)
    except InputError as error:
        return _fail(str(error), _CANNOT_WORK)
    except RigFault as error:
        return _fail(str(error), _FAULT_FOUND)
    except BrokenPipeError:
        return _fail("the output is incomplete: the program that read it has closed the pipe", _PIPE_CLOSED)
    except OSError as error:
        return _fail(_describe(error), _CANNOT_WORK)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        _discard_unwritable_output()


def _run(argv: Sequence[str]) -> int:
    """Run the command, and flush its output so that a failure to write it is raised here and not at Python's exit."""
    try:
        args = _parser(argv).parse_args(argv)
    except SystemExit:  # as after --help
        sys.stdout.flush()
        raise
    status = int(args.run(args))
    sys.stdout.flush()
    return status


def _describe(error: OSError) -> str:
    """The message for a system error that the command did not handle itself."""
    reason = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.filename or 'the output'} cannot be written: {reason}; make room, and run the command again"
    return f"{error.filename}: {reason}" if error.filename else reason


def _fail(message: str, status: int) -> int:
    """Print an error message, if stderr can still be written, and return `status`."""
    with contextlib.suppress(OSError):
        print(f"pytest-rig: {message}", file=sys.stderr)
    return status


def _discard_unwritable_output() -> None:
    """Point stdout or stderr at /dev/null if it cannot be flushed.

    Python flushes both again as it exits. If that failed, it would print an exception and change the exit status.
    """
    for stream in (sys.stdout, sys.stderr):
        if stream is None:
            continue
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), stream.fileno())
