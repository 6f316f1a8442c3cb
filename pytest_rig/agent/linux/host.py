"""What the host is, and what its shared libraries are."""

from __future__ import annotations

import os
import platform
import pwd
import signal
import struct
import sys

from ..wire import Conventions

EXIT_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
INHERITED_VARIABLES = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "TMPDIR")
CONVENTIONS: Conventions = {
    "program_suffix": "",
    "program_magic": "\x7fELF",
    "library_path": "LD_LIBRARY_PATH",
    "config_home": "XDG_CONFIG_HOME",
    "folds_case": False,
    "gpu_caveat": "",
}
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SYMBOL_TABLES = (2, 11)
"""The section types SHT_SYMTAB and SHT_DYNSYM."""


def prepare_process() -> None:
    """Exit with a message unless this is Linux: macOS and the BSDs can import this package too."""
    if not sys.platform.startswith("linux"):
        sys.exit("pytest-rig starts processes on Linux and Windows; attach this machine by `url` or `endpoint` instead")


def forward_slashes(path: str) -> str:
    """Return a path as pytest wants it. On Linux it is so already."""
    return path


def platform_facts() -> dict[str, str]:
    """Return the architecture and the kernel's version, for the record."""
    return {"machine": platform.machine(), "system": f"{platform.system()} {platform.release()}"}


def user() -> str:
    """Return the name of the user that we run as."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return f"uid {os.geteuid()}"


def aliases(paths: list[str], folder: str) -> list[str]:
    """Return the links to these libraries that lie beside them or in `folder`. A new build moves such links."""
    links = []
    for searched in {folder, *map(os.path.dirname, paths)}:
        for entry in os.scandir(searched):
            if ".so" in entry.name and entry.path not in paths and os.path.realpath(entry.path) in paths:
                links.append(entry.path)
    return sorted(links)


def defined_symbols(path: str, wanted: list[str]) -> list[str]:
    """Return those of the C or C++ names that a 64-bit ELF file defines. Merely using a symbol does not count."""
    with open(path, "rb") as file:
        names = _defined_names(file.fileno(), wanted)
    # A C++ symbol begins with _Z, and spells each part of its name with the length in front: _Z3foov.
    mangled = b"\n".join(name for name in names if name.startswith(b"_Z"))
    return [name for name in wanted if name.encode() in names or f"{len(name)}{name}".encode() in mangled]


def _defined_names(descriptor: int, wanted: list[str]) -> set[bytes]:
    """Return the defined names from each symbol table that mentions a wanted name at all: see elf(5)."""
    header = os.pread(descriptor, 64, 0)
    if not header.startswith(_ELF_64_LITTLE_ENDIAN):
        return set()
    table_offset, entry_size, count = struct.unpack_from("<Q10xHH", header, 40)  # e_shoff, e_shentsize, e_shnum
    sections = []
    for number in range(count):
        entry = os.pread(descriptor, 44, table_offset + number * entry_size)
        sections.append(struct.unpack("<4xI16xQQI", entry))  # sh_type, sh_offset, sh_size, sh_link

    names = set()
    for kind, offset, size, link in sections:
        if kind not in _SYMBOL_TABLES:
            continue
        _, strings_offset, strings_size, _ = sections[link]
        strings = os.pread(descriptor, strings_size, strings_offset)
        if not any(name.encode() in strings for name in wanted):
            continue
        for name_offset, section in struct.iter_unpack("<I2xH16x", os.pread(descriptor, size, offset)):
            if section != 0:  # 0 marks a symbol that another file defines
                names.add(strings[name_offset : strings.index(b"\0", name_offset)])
    return names
