"""The systemd service and timer of a nightly upgrade: see systemd.service(5) and systemd.timer(5)."""

from __future__ import annotations

import math
import os
import re
import sys
from pathlib import Path

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.tools.upgrade.switching import can_restart

_SERVICE = """\
# Written by `pytest-rig init --timer`. It is yours to edit.
[Unit]
Description=Test a new llama.cpp build on the rig {rig}

[Service]
Type=oneshot
WorkingDirectory={folder}
ExecStart={command}
# Production's `start` may need these. systemd gives a service a PATH of its own, and a system service no HOME.
Environment={environment}
# Variables that rigs.toml names, or GH_TOKEN, go in this file if you need any.
EnvironmentFile=-{folder}/upgrade.env
# When the unit is stopped, only pytest-rig is signalled, and it has this long to bring production back.
KillMode=mixed
TimeoutStopSec={seconds}
# A build that the kernel kills for lack of memory is to get its verdict, and not to stop the unit.
OOMPolicy=continue
"""
_TIMER = """\
# Written by `pytest-rig init --timer`. It is yours to edit.
[Unit]
Description=Nightly upgrade of the rig {rig}

[Timer]
# A night on which the machine was off is not made up for, since a test stops production. One that it slept through is.
OnCalendar=*-*-* {at}

[Install]
WantedBy=timers.target
"""


def switches(rig: RigConfig) -> bool:
    """Whether the nightly upgrade of this rig also moves production. It does only where it can check the result."""
    return rig.upgrade.link is not None and can_restart(rig)


def unit_files(rig: RigConfig, at: str, notify: str | None) -> dict[str, str]:
    """The text of the service and of the timer, by their file names. `at` is a time of day, such as 03:00."""
    if not re.fullmatch(r"([01]?\d|2[0-3]):[0-5]\d", at):
        raise InputError(f"--at: {at!r} is no time of day; write it like 03:00")
    folder = str(rig.file.parent)
    if not folder.isprintable() or folder != folder.rstrip("\\ "):
        raise InputError(f"a systemd unit cannot name the folder {folder!r}; rename it")

    words = ["-m", "pytest_rig.cli", "upgrade", f"--rig={rig.name}", f"--config={rig.file}"]
    words += ["--wait=30min", "--skip-refused"]
    if switches(rig):
        words.append("--switch")
    if notify:
        words.append(f"--notify={notify}")
    # systemd expands variables in the arguments, and not in the program's path.
    command = " ".join([_quoted(sys.executable), *(_quoted(word.replace("$", "$$")) for word in words)])
    seconds = math.ceil(rig.timeouts.clean_up)
    name = "pytest-rig-upgrade-" + re.sub(r"[^A-Za-z0-9_.-]", "_", rig.name)
    environment = " ".join(map(_quoted, [f"HOME={Path.home()}", f"PATH={os.environ.get('PATH', os.defpath)}"]))
    service = _SERVICE.format(
        rig=rig.name, folder=folder.replace("%", "%%"), command=command, environment=environment, seconds=seconds
    )
    return {f"{name}.service": service, f"{name}.timer": _TIMER.format(rig=rig.name, at=at.zfill(5))}


def _quoted(word: str) -> str:
    """A word as a unit's command line or list of variables must have it: see systemd.syntax(7)."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w%=/.,:+@-]+", word):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub(r"[\0-\x1f]", lambda match: f"\\x{ord(match[0]):02x}", escaped) + '"'
