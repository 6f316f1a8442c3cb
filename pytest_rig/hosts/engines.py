"""Tells a failure of `docker run` or `podman run` itself from one of the program in the container."""

from __future__ import annotations

import re
from collections.abc import Iterable

_ENGINE_FAILED = 125
_PROGRAM_DID_NOT_START = (126, 127)
"""The engine's statuses if it could not start the program. The dynamic loader exits with 127 too."""
_ERROR_PREFIXES = ("docker: ", "Error: ")
_NO_DAEMON = re.compile(r"(failed|permission denied while trying) to connect to the docker API at ")
"""From Docker 29 on, the client exits with 1 and not 125 if it cannot reach its daemon."""
_USAGE_HINT = re.compile(r"(Run|See) '.* --help'|Usage: ")

SHARE_FILES = (
    "keep it where the engine sees this host's files: Docker from a snap has a /tmp of its own and no /srv or /opt, "
    "but shares /home, /mnt and /var/tmp. TMPDIR moves our scratch folder"
)
"""The fix for a path that exists on the host and not for its engine."""

_FIXES = {
    r"bind source path does not exist|statfs .*: no such file": SHARE_FILES,
    r"could not select device driver|no known GPU vendor": "install the NVIDIA Container Toolkit, and restart Docker",
    r"unresolvable CDI devices": "describe the cards by UUID with `nvidia-ctk cdi generate`",
}


def engine_error(status: int | None, last_lines: Iterable[str]) -> str | None:
    """Return the engine's own error, from the status and the last lines of its `run`. None if it had none."""
    lines = [line.strip() for line in last_lines if line.strip() and not _USAGE_HINT.match(line)]
    if status == 1 and lines and _NO_DAEMON.match(lines[-1]):
        return lines[-1]
    if status not in (_ENGINE_FAILED, *_PROGRAM_DID_NOT_START):
        return None
    for index in reversed(range(len(lines))):
        if lines[index].startswith(_ERROR_PREFIXES):
            return " ".join(lines[index:])  # the error of a runtime's hook goes on for several lines
    if status != _ENGINE_FAILED:
        return None
    return lines[-1] if lines else f"it exited with status {status}"


def says_program_is_missing(error: str, program: str) -> bool:
    """Tell whether an engine's error is that the image has no such program, in runc's words or in crun's."""
    return f'exec: "{program}"' in error or re.search(r"executable file (`.*` )?not found", error) is not None


def fix_for(error: str) -> str | None:
    """Return what the user can do about an engine's error, if that is known."""
    for pattern, fix in _FIXES.items():
        if re.search(pattern, error):
            return fix
    return None
