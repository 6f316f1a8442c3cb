"""llama-perplexity: its arguments for a server's flags, and its results. It exits with 0 even if it has none."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags

PROGRAM = ("llama-perplexity",)

_NOT_PASSED_ON = ("-c", "-np", "-lv", "-v", "--log-file", "--log-disable", "--log-jsonl", "--port", "--api-key")
"""The server's flags that we set ourselves for the tool, or that would hide its output."""

_NUMBER = r"(-?(?:[\d.]+|nan|inf))"
_PERPLEXITY = re.compile(rf"(?:Final estimate: PPL (?:over [^=]*=\d+ )?=|Mean PPL\(Q\) +:) +{_NUMBER}")
_RUNNING_PERPLEXITY = re.compile(rf"\[\d+\]{_NUMBER},")
_MEAN_KLD = re.compile(rf"Mean +KLD: +{_NUMBER}")
_KLD_P99 = re.compile(rf"99\.0% +KLD: +{_NUMBER}")
_SAME_TOP_PERCENT = re.compile(rf"Same top p: +{_NUMBER}")


@dataclass(frozen=True)
class Scores:
    """The results of one run. The last three are there only if it was compared with a base file."""

    perplexity: float
    tokens: int
    """How many were scored; 0 in a comparison by an old build, which does not say."""
    kld: float | None = None
    kld_p99: float | None = None
    same_top: float | None = None
    """The share of positions at which the likeliest token is the base's."""


def translate(flags: Flags, abilities: Abilities, context: int) -> tuple[list[str], Flags]:
    """Returns the tool's arguments for a server's flags, and those of the flags that the tool does not take."""
    flags = flags.without(_NOT_PASSED_ON)
    known = Flags(tuple(flag for flag in flags if abilities.knows(flag.spelling)))
    unknown = Flags(tuple(flag for flag in flags if not abilities.knows(flag.spelling)))

    defaults = []
    if abilities.fits_unasked:
        defaults += ["--fit", "off"]
    if abilities.has_trace_level:
        defaults += ["-lv", "4"]
    # A batch beyond the context would be filled with further sequences, and take memory that the server does not.
    batch = min(flags.number("-b") or context, context)
    sizes = Flags.parse(["-c", str(context), "-b", str(batch)])
    return Flags.parse(defaults).then(known).then(sizes).argv, unknown


def scores_in(output: str) -> Scores | None:
    """The scores in the tool's output, or None if it has no perplexity.

    A comparison also prints the base's perplexity. That is not read: the file clips unlikely tokens, which lowers it.
    """
    perplexity = _number(_PERPLEXITY, output)
    if perplexity is None:
        running = _RUNNING_PERPLEXITY.findall(output)
        if not running or "nan" not in running[-1]:
            return None
        perplexity = math.nan  # for which the tool prints no final estimate
    same_top_percent = _number(_SAME_TOP_PERCENT, output)
    return Scores(
        perplexity=perplexity,
        tokens=_scored_tokens(output),
        kld=_number(_MEAN_KLD, output),
        kld_p99=_number(_KLD_P99, output),
        same_top=None if same_top_percent is None else same_top_percent / 100,
    )


def _number(pattern: re.Pattern[str], output: str) -> float | None:
    """The number that the pattern's first match captures, or None."""
    match = pattern.search(output)
    return float(match[1]) if match else None


def _scored_tokens(output: str) -> int:
    """How many tokens were scored, or 0 if the output does not say. The first half of each chunk is only context."""
    match = re.search(r"over (\d+) chunks, n_ctx=(\d+)", output)
    if not match:
        return 0
    chunks = int(match[1])
    context = int(match[2])
    return chunks * (context - 1 - context // 2)


def is_cut_short(output: str) -> bool:
    """Whether the results are missing for no stated reason.

    The tool exits without flushing its log, so on a busy machine its last lines can be lost.
    """
    if shortage_in(output) or rejects_base(output):
        return False
    scores = scores_in(output)
    if scores is None:
        return True
    is_comparison = "kl_divergence:" in output
    return is_comparison and scores.same_top is None


def shortage_in(output: str) -> tuple[int, int] | None:
    """If the tool says that the text is too short: how many tokens it has, and how many are needed. Else None."""
    has = re.search(r"to only (\d+) tokens", output)
    needs = re.search(r"you need at least (\d+) tokens", output)
    return (int(has[1]), int(needs[1])) if has and needs else None


def rejects_base(output: str) -> bool:
    """Whether the tool says that it cannot read the base file."""
    return bool(re.search(r"kl_divergence: (?:failed (?:to open|reading)|.* does not look like)", output))
