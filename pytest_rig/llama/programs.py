"""What llama.cpp's programs are called, and what they say about themselves."""

from __future__ import annotations

import re
from dataclasses import dataclass

SERVER = ("llama-server",)
WORKER = ("ggml-rpc-server", "rpc-server")
"""The names that a worker's program has had, the newest first."""
UNIFIED = ("llama",)
"""The one program that holds the server and the tools, each as a subcommand."""
SUBCOMMANDS = {
    "llama-server": "serve",
    "llama-bench": "bench",
    "llama-fit-params": "fit-params",
    "llama-perplexity": "perplexity",
}
"""The subcommand of `llama` that does the work of each separate program."""

RPC_BANNER = r"Starting RPC server(?: v([\d.]+))?"
"""Matches a worker's first line. The group is its RPC version, which the oldest workers do not give."""

TESTS_PASSED = r"(\d+)/\d+ tests passed|, 0 tests failed out of (\d+)|100% tests passed out of (\d+)|\b(\d+) passed"
"""Matches the count of passed tests, as test-backend-ops, ctest and pytest print it."""

_OWN_LIBRARY = re.compile(r"lib(ggml|llama|mtmd)|(?i:(ggml|llama|mtmd).*\.dll$)")


@dataclass(frozen=True)
class Estimate:
    """The memory that `llama-fit-params` expects a launch to take on one device."""

    model_mib: int
    context_mib: int
    compute_mib: int


def is_own_library(file_name: str) -> bool:
    """Return whether a file's name is that of one of llama.cpp's own shared libraries."""
    return bool(_OWN_LIBRARY.match(file_name))


def subcommands_in(help_text: str) -> list[str]:
    """Return the subcommands that `llama help all` lists. There are none for another program of that name."""
    _, _, table = help_text.partition("Available commands:")
    return re.findall(r"^  ([a-z-]+) {2,}\S", table, re.M)


def speak_together(server: str, worker: str) -> bool:
    """Return whether a server accepts a worker, given their RPC versions such as "7.0.0".

    The major versions must be equal, and the worker's minor version must not be the newer one.
    """
    server_parts = [int(part) for part in server.split(".")]
    worker_parts = [int(part) for part in worker.split(".")]
    return server_parts[0] == worker_parts[0] and server_parts[1:2] >= worker_parts[1:2]


def commit_in(version: str) -> str | None:
    """Return the commit in the output of `--version` or in a running server's `build_info`, if there is one."""
    match = re.search(r"(?:^version: .*?(?:commit |\()|^b\d+-)([0-9a-f]{7,40})\b", version, re.M)
    return match[1] if match else None


def same_commit(one: str, other: str) -> bool:
    """Return whether two hashes name the same commit. Either may be abbreviated."""
    return one.lower().startswith(other.lower()) or other.lower().startswith(one.lower())


def estimates_in(output: str) -> dict[str, Estimate]:
    """Return the estimates that `llama-fit-params -fitp on` printed, by device.

    Workers' devices are called RPC0, RPC1 and so on, and host memory is Host.
    """
    estimates = {}
    for device, model, context, compute in re.findall(r"^(\S+) (\d+) (\d+) (\d+) *$", output, re.M):
        estimates[device] = Estimate(int(model), int(context), int(compute))
    return estimates
