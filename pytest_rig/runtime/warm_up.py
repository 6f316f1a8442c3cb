"""The first requests of a shared boot. They warm the server, and show how fast it is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_rig.runtime.server import Server

_LENGTHS = (64, 256, 1024, 4096)
_QUICK_SECONDS = 0.4
"""The next longer prompt is sent only after one that took less than this."""
_GENERATED = 12
_TEXT = "The pilot boat went out at six to meet the grain ship, and came back with the morning tide. "


def warm_up(server: Server, lengths: Sequence[int] | None) -> tuple[list[int], float, float]:
    """Sends cold prompts of these lengths or, with None, ever longer ones while that is quick.

    Returns their lengths, and the last one's rates of prefill and decode. A rate that is unknown is infinite.
    """
    sent: list[int] = []
    prefill_rate = decode_rate = None
    if server.deployment.generates:
        tokens = server.tokenize(_TEXT)
        for length in _LENGTHS if lengths is None else lengths:
            if length + _GENERATED >= server.slot_context:
                break
            prompt = (tokens * length)[:length]
            reply = server.complete(prompt, _GENERATED, ignore_eos=True, cache_prompt=False)
            sent.append(length)
            prefill_rate = reply.prefill_rate
            decode_rate = reply.decode_rate
            # A GPU's very first prefill is slow, so the shortest prompt does not count.
            is_slow = len(sent) > 1 and length / (prefill_rate or math.inf) > _QUICK_SECONDS
            if lengths is None and is_slow:
                break
    return sent, prefill_rate or math.inf, decode_rate or math.inf
