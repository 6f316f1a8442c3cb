"""What a boot is given to do: every slot filled, or a mix of prefill and decode to time.

A fill sends every slot a prompt of nearly its whole length, all at once. It then sends a whole batch at the end of one,
and starts a new conversation, at which the server copies its slots to the host's prompt cache. It sends only text.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_rig.agent.threads import future_of, is_done_within, side_by_side
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.checks.speed.samples import SpeedCase
from pytest_rig.checks.speed.workload import Prompts, Stopwatch
from pytest_rig.config.checks import Workload
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.judge.bars import rule
from pytest_rig.judge.results import Result
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

Rates = tuple[float | None, float | None]
"""The tokens a second of prefill and of decode. None was not measured."""

# A filled slot keeps room for the two replies, and for a few tokens more.
_FIRST_REPLY = 4
_LAST_REPLY = 16
_SPARE_TOKENS = 12
_DEFAULT_BATCH = 512
_SECONDS_BETWEEN_REPORTS = 20
_LEAST_TIMED_TOKENS = 8
_MOST_TIMED_TOKENS = 128
_PROGRESS = re.compile(r"id +(\d+) .*progress = (\d\.\d+)")
"""A log line with a slot, and the share of its prompt that is done."""


@scenario
def _every_slot_filled(server: Server) -> Result:
    """Takes a server to its peak of memory, and measures its rates on the way."""
    result = Result("Every slot filled")
    rng = server.test.random("fill")
    length = min(server.slot_context, server.context // server.slots) - _FIRST_REPLY - _LAST_REPLY - _SPARE_TOKENS
    prompts = [prose.prompt(server, rng, length) for _ in range(server.slots)]
    server.test.say(f"filling {server.slots} x {length} tokens")
    replies = _send_all_at_once(server, prompts)
    held = min(reply.cached + reply.prefilled for reply in replies)
    if held < length:
        message = f"a slot was sent {length} tokens, and took {held}"
        result.find(Cause.KV_LOST, message, key="slot-not-filled", size=length - held)

    # The fill's own last batch is only a remainder. A whole batch at the very end touches all the compute buffer.
    batch = min(server.launch.server.settings.number("-ub") or _DEFAULT_BATCH, length // 2)
    edited = prompts[-1][:-batch] + prose.filler(server, rng, batch + _FIRST_REPLY)
    deepest = server.complete(edited, _LAST_REPLY, cache_prompt=True, ignore_eos=True)
    # A new conversation makes the server copy its slots to the host cache.
    server.complete(prose.prompt(server, rng, 16), 1, cache_prompt=True)

    seconds = max(reply.arrivals[0] for reply in replies) - min(reply.sent_at for reply in replies)
    result.measure("prefill_rate", sum(reply.prefilled for reply in replies) / seconds)
    result.measure("decode_rate", deepest.decode_rate)
    return result


def _send_all_at_once(server: Server, prompts: list[list[int]]) -> list[Reply]:
    """Sends each slot its prompt, and reports the progress while that lasts."""

    def send(slot: int) -> Reply:
        return server.complete(prompts[slot], _FIRST_REPLY, id_slot=slot, cache_prompt=True, ignore_eos=True)

    filling = future_of(side_by_side, send, range(server.slots))
    while not is_done_within(_SECONDS_BETWEEN_REPORTS, filling):
        progress = _PROGRESS.findall("\n".join(server.log.reading.tail.copy()))
        if progress:
            slot, share = progress[-1]
            server.test.say(f"still filling: slot {slot} is at {float(share):.0%}")
        else:
            server.test.say("still filling")
    return filling.result()


def fill(server: Server) -> Rates:
    """Fills every slot, and raises if that fails. Returns the prefill rate of all, and one's decode at full depth."""
    result = _every_slot_filled(server)
    _, findings = rule(result, {}, {})
    if findings:
        raise RigFault(*findings)
    decode_rate = result["decode_rate"] if "decode_rate" in result.metrics else None
    return result["prefill_rate"], decode_rate


@dataclass(frozen=True)
class Mix:
    """The tokens of a typical request."""

    prompt: int
    generated: int

    def __str__(self) -> str:
        return f"{self.prompt}:{self.generated}"

    def seconds(self, rates: Rates) -> float:
        """How long such a request takes at these rates."""
        prefill_rate, decode_rate = rates
        seconds = 0.0
        if prefill_rate:
            seconds += self.prompt / prefill_rate
        if decode_rate:
            seconds += self.generated / decode_rate
        return seconds

    def time(self, server: Server, seed: int) -> Rates:
        """Measures the rates that matter to this mix. The decode follows a prompt of the mix's length."""
        timed_tokens = min(max(self.generated, _LEAST_TIMED_TOKENS), _MOST_TIMED_TOKENS)
        prefill = SpeedCase("prefill", self.prompt)
        decode = SpeedCase("decode", timed_tokens, depth=self.prompt)
        cases = []
        if self.prompt:
            cases.append(prefill)
        if self.generated:
            cases.append(decode)

        watch = Stopwatch(server, Workload(generated=timed_tokens), cases, Prompts(seed))
        for case in cases:
            for _ in range(server.launch.rig.perf.repeats):
                watch.time(case)
        watch.check()
        rates = {case: watch.sample[case] for case in cases}
        if not all(rates.values()):
            raise RigFault.of(Cause.NOT_MEASURED, "the server reports no speed", server.name)
        return rates.get(prefill), rates.get(decode)
