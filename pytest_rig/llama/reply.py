"""One answer of the server, with what it and our own clock say about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Reply:
    """A streamed answer from /completion."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    """Their ids. A stream leaves out a token that ends inside a character, so count by `generated`."""
    timings: dict[str, Any] = field(default_factory=dict)
    """As the server sent them."""
    logprobs: list[dict[int, float]] = field(default_factory=list)
    """The likeliest ids at each step, if `n_probs` was asked for. A step that speculation drafted has none."""
    slot: int | None = None
    prompt_length: int = 0
    truncated: bool = False
    forced: bool = False
    """The request was greedy and did not allow the model to end, so the text may loop."""
    sent_at: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each token came, on the monotonic clock."""
    pieces: list[str] = field(default_factory=list)
    piece_logprobs: list[dict[str, float]] = field(default_factory=list)
    """Like `tokens` and `logprobs`, but as text. Builds such as ik_llama.cpp give no ids."""

    @property
    def prefilled(self) -> int:
        """How many of the prompt's tokens the server processed."""
        return int(self.timings["prompt_n"])

    @property
    def cached(self) -> int:
        """How many of the prompt's tokens came from the cache. For old builds, which do not say, it is derived."""
        return int(self.timings.get("cache_n", self.prompt_length - self.prefilled))

    @property
    def generated(self) -> int:
        """How many tokens the server generated."""
        return int(self.timings["predicted_n"])

    @property
    def is_cold(self) -> bool:
        """Whether the whole prompt was processed, with nothing from the cache."""
        return self.cached == 0 and self.prefilled == self.prompt_length > 0

    @property
    def prefill_rate(self) -> float | None:
        """Tokens per second by the server's clock, over the prompt tokens that were really processed."""
        return self._rate("prompt_per_second")

    @property
    def decode_rate(self) -> float | None:
        """Tokens per second by the server's clock. None for a single token, which comes out of the prefill."""
        return self._rate("predicted_per_second") if self.generated > 1 else None

    def _rate(self, key: str) -> float | None:
        """A rate from the timings, or None if it is missing or 0."""
        return float(self.timings.get(key) or 0) or None

    @property
    def ttft(self) -> float | None:
        """Seconds from sending the request to the first token, by our clock."""
        return self.arrivals[0] - self.sent_at if self.arrivals else None

    @property
    def client_decode_rate(self) -> float | None:
        """Tokens per second between the first token and the last, by our clock."""
        span = self.arrivals[-1] - self.arrivals[0] if self.arrivals else 0
        return (self.generated - 1) / span if span > 0 else None
