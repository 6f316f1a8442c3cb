"""What llama.cpp's programs are called, and what they say about themselves."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_rig.llama.flags import Flags

SERVER = ("llama-server",)
WORKER = ("ggml-rpc-server", "rpc-server")
"""Newest name first."""

_OWN_FILE = re.compile(r"lib(ggml|llama|mtmd)")


def is_own_library(file_name: str) -> bool:
    return bool(_OWN_FILE.match(file_name))


@dataclass(frozen=True)
class Usage:
    """A program's `--help`. Build numbers say nothing about a fork's flags; this does."""

    text: str

    def knows(self, spelling: str) -> bool:
        entry = re.search(rf"^\s*(?:-[\w.-]+,\s*)*{re.escape(spelling)}(?![\w.-])(.*(?:\n {{20}}.*)?)", self.text, re.M)
        return bool(entry) and "has been removed" not in entry[1]  # type: ignore[index]

    def lacks(self, flags: Flags) -> list[str]:
        return list(dict.fromkeys(flag.spelling for flag in flags if not self.knows(flag.spelling)))

    @property
    def has_trace_level(self) -> bool:
        """Such builds print buffer sizes only from level 4 on. In the others, 4 means a line for every token.

        The first of them, such as 9222, still call that level "debug", but can already turn their log's prefix off.
        """
        return bool(re.search(r"\b4: trace", self.text)) or self.knows("--no-log-prefix")

    @property
    def flash_attention_on(self) -> list[str]:
        """Old builds take the flag bare."""
        return ["-fa"] if re.search(r"--flash-attn {2,}enable", self.text) else ["-fa", "on"]


def commit_in(version: str) -> str | None:
    """From the output of `--version`, or a running server's `build_info`."""
    match = re.search(r"(?:^version: .*?(?:commit |\()|^b\d+-)([0-9a-f]{7,40})\b", version, re.M)
    return match[1] if match else None


def same_commit(one: str, other: str) -> bool:
    """Either may be abbreviated."""
    return one.lower().startswith(other.lower()) or other.lower().startswith(one.lower())


TESTS_PASSED = r"(\d+)/\d+ tests passed|, 0 tests failed out of (\d+)|100% tests passed out of (\d+)|\b(\d+) passed"
"""As test-backend-ops, ctest and pytest count them."""


@dataclass(frozen=True)
class Estimate:
    model_mib: int
    context_mib: int
    compute_mib: int


def estimates_in(output: str) -> dict[str, Estimate]:
    """By device, from `llama-fit-params -fitp on`. Workers' devices are RPC0, RPC1... and host memory is Host."""
    rows = re.findall(r"^(\S+) (\d+) (\d+) (\d+) *$", output, re.M)
    return {name: Estimate(*map(int, sizes)) for name, *sizes in rows}
