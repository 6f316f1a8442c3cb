"""What a 64-bit .exe or .dll exports and imports."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator, Mapping


class _Image:
    """A file in the Portable Executable format. Its tables refer to each other by address in the loaded image."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        (header,) = struct.unpack_from("<I", data, 0x3C)
        signature, section_count, optional_size, kind = struct.unpack_from("<4s2xH12xH2xH", data, header)
        if (signature, kind) != (b"PE\0\0", 0x20B):
            raise ValueError("not a 64-bit image")
        optional_header = header + 24
        self._exports, self._imports = struct.unpack_from("<I4xI", data, optional_header + 112)
        section_table = optional_header + optional_size
        self._sections = [struct.unpack_from("<12x3I", data, section_table + 40 * n) for n in range(section_count)]

    def _offset_of(self, address: int) -> int:
        """Return where in the file an address of the loaded image lies."""
        for start, size, offset in self._sections:
            if start <= address < start + size:
                return int(address - start + offset)
        raise ValueError("an address outside every section")

    def _number_at(self, address: int) -> int:
        return int(struct.unpack_from("<I", self._data, self._offset_of(address))[0])

    def _text_at(self, address: int) -> str:
        offset = self._offset_of(address)
        return self._data[offset : self._data.find(b"\0", offset)].decode("latin-1")

    def exports(self) -> Iterator[str]:
        """Yield the names that it exports."""
        if not self._exports:
            return
        count = self._number_at(self._exports + 24)
        name_table = self._number_at(self._exports + 32)
        for number in range(count):
            yield self._text_at(self._number_at(name_table + 4 * number))

    def imports(self) -> Iterator[str]:
        """Yield the names of the DLLs that it needs."""
        entry = self._imports
        while entry:
            name_address = self._number_at(entry + 12)
            if not name_address:  # an empty entry ends the table
                return
            yield self._text_at(name_address)
            entry += 20


def _exports_and_imports(path: str) -> tuple[list[str], list[str]]:
    """Return the names that a file exports and the DLLs that it needs. Both are empty if it is no 64-bit image."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            image = _Image(data)
            return list(image.exports()), list(image.imports())
    except (OSError, ValueError, struct.error):
        return [], []


def defined_symbols(path: str, wanted: list[str]) -> list[str]:
    """Return those of `wanted` that a file exports, as a C name or as one part of a C++ name.

    Only exports are read, since a release build has no symbol table. Empty if the file cannot be read.
    """
    names, _ = _exports_and_imports(path)
    # MSVC spells a C++ name as ?name@scope@@types, and MinGW as _Z and then each part after its length.
    msvc_parts = set()
    for name in names:
        if name.startswith("?"):
            msvc_parts.update(name.lstrip("?").partition("@@")[0].split("@"))
    mingw_names = "\n".join(name for name in names if name.startswith("_Z"))
    return [name for name in wanted if name in names or name in msvc_parts or f"{len(name)}{name}" in mingw_names]


def missing_libraries(program: str, env: Mapping[str, str]) -> list[str]:
    """Return the DLLs that a program needs, itself or through others, and that are nowhere that Windows looks.

    Windows itself says only that one is missing.
    """
    system_folder = os.path.join(os.environ["SYSTEMROOT"], "System32")
    folders = [os.path.dirname(program), system_folder]
    folders += [folder for folder in env.get("PATH", "").split(";") if folder]
    to_read = [program]
    seen = set()
    missing = []
    while to_read:
        _, imports = _exports_and_imports(to_read.pop())
        for name in map(str.lower, imports):
            if name in seen or name.startswith(("api-ms-", "ext-ms-")):  # these two kinds name no file
                continue
            seen.add(name)
            places = [folder for folder in folders if os.path.isfile(os.path.join(folder, name))]
            if not places:
                missing.append(name)
            elif places[0] != system_folder:
                to_read.append(os.path.join(places[0], name))
    return missing
