"""What the host is, and how the agent's process is set up on it."""

from __future__ import annotations

import contextlib
import msvcrt
import os
import signal
import sys
import time
import winreg

from ..wire import Conventions
from . import api

EXIT_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGBREAK)
INHERITED_VARIABLES = (
    *("PATH", "PATHEXT", "COMSPEC", "SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "PROGRAMFILES"),
    *("USERNAME", "USERPROFILE", "LOCALAPPDATA", "TEMP", "TMP"),
)
CONVENTIONS: Conventions = {
    "program_suffix": ".exe",
    "program_magic": "MZ",
    "library_path": "PATH",
    "config_home": "APPDATA",
    "folds_case": True,
    "gpu_caveat": "what the driver spills from the card into shared memory is not measured on Windows",
}
_NO_DIALOGS = 0x1 | 0x2 | 0x8000
"""SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX and SEM_NOOPENFILEERRORBOX."""
_STD_INPUT_HANDLE = -10 & 0xFFFFFFFF
_CLOCK_STEP = 20
"""Seconds by which the clock may be set, within one boot."""


def prepare_process() -> None:
    """Set what our processes inherit: no dialog for a crash or a missing DLL, and Ctrl-C is not ignored."""
    if sys.maxsize < 1 << 32:
        sys.exit("a 64-bit Python is needed, since a 32-bit one cannot see what llama.cpp has loaded")
    api.SetErrorMode(_NO_DIALOGS)
    api.SetConsoleCtrlHandler(None, False)
    # A DLL with its own C runtime looks at standard input as it loads, and would wait for our read of that to end.
    api.SetStdHandle(_STD_INPUT_HANDLE, msvcrt.get_osfhandle(os.open(os.devnull, os.O_RDONLY)))


def forward_slashes(path: str) -> str:
    """Return a path with forward slashes. Windows takes them too, and pytest can then treat all hosts alike."""
    return path.replace("\\", "/")


def user() -> str:
    """Return the name of the user that we run as."""
    return os.environ.get("USERNAME", "?")


def aliases(paths: list[str], folder: str) -> list[str]:
    """Return no links to these libraries, since a DLL has only one name."""
    return []


def boot_id() -> str:
    """Return a text that differs after every reboot. Windows documents no such id, so it is the time of the boot."""
    return f"{time.time() - api.GetTickCount64() / 1000:.0f}"


def is_this_boot(boot: str) -> bool:
    """Tell whether the host has not rebooted since `boot_id` returned this."""
    return abs(float(boot) - float(boot_id())) < _CLOCK_STEP


def platform_facts() -> dict[str, str]:
    """Return the architecture and the version of Windows, for the record."""
    # Not through `platform`, which from Python 3.12 on asks WMI, and that may refuse an ssh login or hang.
    version = ".".join(map(str, sys.getwindowsversion()[:3]))
    return {"machine": os.environ.get("PROCESSOR_ARCHITECTURE", "AMD64"), "system": f"Windows {version}"}


def cpu_model() -> str:
    """Return the CPU's name from the registry, or "" if it is not there."""
    name = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    return ""
