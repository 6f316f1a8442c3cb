"""How much work a check may ask of a server, where rig time is short."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Allowance:
    """The seconds that a check may spend on one boot, and the rates that turn them into tokens.

    It is the same for every boot of both builds, so that all get the same work. The default has no limit.
    The rates are those of one stream near the start of the context. Deeper in, a server is slower.
    """

    seconds: float = math.inf
    prefill_rate: float = math.inf
    """Prompt tokens a second."""
    decode_rate: float = math.inf
    """Generated tokens a second."""

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.seconds)

    def seconds_for(self, prompt: float = 0, generated: float = 0) -> float:
        """How long it takes to prefill and to generate that many tokens."""
        return prompt / self.prefill_rate + generated / self.decode_rate

    def prompt_tokens(self, wanted: int, share: float = 1.0) -> int:
        """`wanted`, or as many prompt tokens as that share of the time can prefill, if those are fewer."""
        return int(min(wanted, self.seconds * share * self.prefill_rate))

    def generated_tokens(self, wanted: int, share: float = 1.0) -> int:
        """`wanted`, or as many tokens as that share of the time can generate, if those are fewer."""
        return int(min(wanted, self.seconds * share * self.decode_rate))
