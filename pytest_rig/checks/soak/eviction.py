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

_TOO_FULL = 1.1
"""Times the limit. A cache that holds more has failed to evict."""


def overfill_cache(server: Server, result: Result, seconds: float) -> None:
    """Sends new prompts until the cache stops growing, and fails the result if it passes its limit instead.

    It gives up, with a note, if that would take more than `seconds` or half of the memory above the floor.
    """
    rng = server.test.random("overfill")
    end = time.monotonic() + seconds
    cache = _send_new_prompt(server, rng)
    if cache is None:
        return
    limit = server.flags.number("--cache-ram") or cache.limit_mib
    if limit <= 0:
        return

    for sent in itertools.count(1):
        before = cache
        sent_at = time.monotonic()
        cache = _send_new_prompt(server, rng) or before
        now = time.monotonic()
        mib_to_go = _TOO_FULL * limit - cache.mib
        gained = cache.mib - before.mib

        # Some builds keep their last prompt whatever its size, so one prompt alone is never too much.
        if mib_to_go < 0 and cache.prompts > 1:
            message = f"the cache in host memory holds {cache.mib:.0f} MiB, and --cache-ram is {limit}"
            result.find(Cause.MEMORY_GROWTH, message, key="cache-passes-its-limit")
            return
        is_saving = sent > server.slots  # a prompt is saved only when another takes its slot
        if is_saving and gained <= 0:
            return
        is_too_slow = is_saving and mib_to_go / gained * (now - sent_at) > end - now
        if now > end or is_too_slow or 2 * mib_to_go > _mib_above_floor(server):
            result.notes.append(f"the cache in host memory was not filled to {limit} MiB, so eviction is not shown")
            return


def _send_new_prompt(server: Server, rng: random.Random) -> CacheState | None:
    """Returns the state of the cache afterwards, or None if the build does not log it."""
    length = min(server.sizes.prompt, server.context // server.slots // 2)
    server.complete(prose.prompt(server, rng, length), 1)
    server.log.catch_up()
    return server.log.reading.host_cache


def _mib_above_floor(server: Server) -> float:
    """The memory that the server's host has free above its floor."""
    hosts = server.deployment.hosts
    hosts.sample()
    reading = hosts.telemetry.latest[Device(server.launch.server.host).name]
    return float(reading["free"] - reading["floor"]) / MIB
