"""What a boot is given to do: every slot filled, or a mix of prefill and decode to time."""

from __future__ import annotations

import re
from dataclasses import dataclass
from statistics import median

from pytest_rig.agent.threads import future_of, is_done_within, side_by_side
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.checks.speed.workload import Prompts, SpeedCase, Stopwatch
from pytest_rig.config.checks import Workload
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.judge.bars import rule
from pytest_rig.judge.results import Result
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

Rates = tuple[float | None, float | None]
"""Of prefill and decode."""

_FIRST_REPLY, _LAST_REPLY, _SLACK = 4, 16, 12
_USUAL_BATCH = 512
_REPORT_EVERY = 20
_MOST_TIMED = 128


@scenario
def _every_slot_filled(server: Server) -> Result:
    """All at once; a whole batch at the very end of one; and a new conversation, which sends all to the host cache.

    The fill's own last batch is only a remainder, and so touches less of the compute buffer than a client's may.
    """
    result, rng = Result("Every slot filled"), server.test.random("fill")
    length = min(server.slot_context, server.context // server.slots) - _FIRST_REPLY - _LAST_REPLY - _SLACK
    prompts = [prose.prompt(server, rng, length) for _ in range(server.slots)]
    server.test.say(f"filling {server.slots} x {length} tokens")

    def send(slot: int) -> Reply:
        return server.complete(prompts[slot], _FIRST_REPLY, id_slot=slot, cache_prompt=True, ignore_eos=True)

    filling = future_of(side_by_side, send, range(server.slots))
    while not is_done_within(_REPORT_EVERY, filling):
        shares = re.findall(r"id +(\d+) .*progress = (\d\.\d+)", "\n".join(server.log.reading.tail.copy()))
        server.test.say("still filling" + "".join(f": slot {n} is at {float(at):.0%}" for n, at in shares[-1:]))
    replies = filling.result()
    if (held := min(reply.cached + reply.prefilled for reply in replies)) < length:
        result.find(Cause.KV_LOST, f"a slot was sent {length} tokens, and took {held}")
    batch = min(server.launch.server.settings.number("-ub") or _USUAL_BATCH, length // 2)
    edited = prompts[-1][:-batch] + prose.filler(server, rng, batch + _FIRST_REPLY)
    last = server.complete(edited, _LAST_REPLY, cache_prompt=True, ignore_eos=True)
    server.complete(prose.prompt(server, rng, 16), 1, cache_prompt=True)
    seconds = max(reply.arrivals[0] for reply in replies) - min(reply.sent_at for reply in replies)
    result.measure("prefill_rate", sum(reply.prefilled for reply in replies) / seconds)
    result.measure("decode_rate", last.decode_rate)
    return result


def fill(server: Server) -> Rates:
    """The prefill is that of all slots together, and the decode that of one at full depth."""
    result = _every_slot_filled(server)
    if findings := rule(result, {}, {})[1]:
        raise RigFault(*findings)
    return result["prefill_rate"], result["decode_rate"] if "decode_rate" in result.metrics else None


@dataclass(frozen=True)
class Mix:
    """The tokens of a typical request."""

    prompt: int
    generated: int

    def __str__(self) -> str:
        return f"{self.prompt}:{self.generated}"

    def seconds(self, rates: Rates) -> float:
        return sum(count / rate for count, rate in zip((self.prompt, self.generated), rates, strict=True) if rate)

    def time(self, server: Server, seed: int) -> Rates:
        """The decode follows a prompt of the mix's length."""
        timed = min(max(self.generated, 8), _MOST_TIMED)
        prefill, decode = SpeedCase("prefill", self.prompt), SpeedCase("decode", timed, self.prompt)
        cases = [prefill] * bool(self.prompt) + [decode] * bool(self.generated)
        watch = Stopwatch(server, Workload(generated=timed), cases, Prompts(seed))
        for case in cases:
            for _ in range(server.launch.rig.perf.repeats):
                watch.time(case)
        watch.check()
        rates = {case: median(watch.sample.rounds[case]) for case in cases}
        if not all(rates.values()):
            raise RigFault.of(Cause.NOT_MEASURED, "the server reports no speed", server.name)
        return rates.get(prefill), rates.get(decode)
