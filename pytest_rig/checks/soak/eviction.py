"""Whether the prompt cache in host memory keeps to its limit, which a soak's own traffic may take days to reach."""

from __future__ import annotations

import itertools
import random
import time

from pytest_rig.checks.common import prose
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause
from pytest_rig.hosts.devices import Device
from pytest_rig.judge.results import Result
from pytest_rig.llama.reading import CacheState
from pytest_rig.runtime.server import Server

_OVER = 1.1
"""Of the limit. Some builds keep their last prompt whatever its size, so one prompt alone is never too much."""


def overfill_cache(server: Server, result: Result, seconds: float) -> None:
    """Sends new prompts until the cache stops growing, where that takes `seconds` at most and spares the floor."""
    rng, end = server.test.random("overfill"), time.monotonic() + seconds
    if (state := _add(server, rng)) is None or (limit := server.flags.number("--cache-ram") or state.limit_mib) <= 0:
        return
    for sent in itertools.count(1):
        start, before = time.monotonic(), state
        state, now = _add(server, rng) or before, time.monotonic()
        left, gained = _OVER * limit - state.mib, state.mib - before.mib
        if left < 0 and state.prompts > 1:
            said = f"the cache in host memory holds {state.mib:.0f} MiB, and --cache-ram is {limit}"
            result.find(Cause.MEMORY_GROWTH, said)
            return
        is_saving = sent > server.slots  # a prompt is saved only when another takes its slot
        if is_saving and gained <= 0:
            return
        if now > end or 2 * left > _room(server) or (is_saving and left * (now - start) > gained * (end - now)):
            result.notes.append(f"the cache in host memory was not filled to {limit} MiB, so eviction is not shown")
            return


def _add(server: Server, rng: random.Random) -> CacheState | None:
    """The cache after one more prompt, if the build logs it."""
    server.complete(prose.prompt(server, rng, min(server.sizes.prompt, server.context // server.slots // 2)), 1)
    server.log.catch_up()
    return server.log.reading.host_cache


def _room(server: Server) -> float:
    """MiB above the floor of the server's host."""
    hosts = server.deployment.hosts
    hosts.sample()
    reading = hosts.telemetry.latest[Device(server.launch.server.host).name]
    return float(reading["free"] - reading["floor"]) / MIB
