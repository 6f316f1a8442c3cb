"""llama-bench: a server's flags in its spelling, and its results."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flag, Flags, stock_flags
from pytest_rig.llama.overrides import PLACING, rules_in

PROGRAM = ("llama-bench",)

# To llama-bench a comma means a sweep, so lists are joined otherwise.
_SEPARATORS = {"--tensor-split": "/", "--device": "/", "--override-tensor": ";"}
# A server's switch is an option with a value here: its spelling, and the state of the switch that makes it 1.
_SWITCHES = {
    "--kv-offload": ("--no-kv-offload", False),
    "--op-offload": ("--no-op-offload", False),
    "--no-host": ("--no-host", False),
    "--mmap": ("--mmap", True),
    "--repack": ("--repack", True),
}
# These have the same spelling and the same values in both programs.
_SAME = (
    "--model",
    "--rpc",
    "--numa",
    "--prio",
    "--poll",
    "--threads",
    "--cpu-mask",
    "--cpu-strict",
    "--batch-size",
    "--ubatch-size",
    "--cache-type-k",
    "--cache-type-v",
    "--split-mode",
    "--main-gpu",
    "--load-mode",
    "--lazy-mode",
)
_EVERY_LAYER = "999"


@dataclass(frozen=True)
class Timing:
    """One result of llama-bench: a prompt or a reply of so many tokens, at a depth."""

    prompt: int
    generated: int
    depth: int
    rates: list[float]
    """Tokens a second, one for each repetition."""


def translate(flags: Flags, abilities: Abilities) -> tuple[list[str], Flags]:
    """A server's flags as words for llama-bench, and those of them that it does not take.

    Each option is given once, since llama-bench would sweep over one that is repeated.
    """
    # All the flags that place tensors become one -ot: their order decides, and llama-bench lacks some of them.
    rules = rules_in(flags)
    if rules:
        flags = flags.without(PLACING).then(Flags.parse(["-ot", ",".join(map(str, rules))]))
    words: list[str] = []
    left_out: list[Flag] = []
    for name in dict.fromkeys(flag.name for flag in flags):
        option = _option(flags, name, abilities)
        if option and abilities.knows(option[0]):
            words += option
        else:
            left_out += flags.all(name)
    return words, Flags(tuple(left_out))


def _option(flags: Flags, name: str, abilities: Abilities) -> list[str]:
    """The words for llama-bench that say what the server's flag `name` says. Empty if there are none."""
    last = flags.all(name)[-1]
    if name in _SEPARATORS:
        values = [flag.value for flag in flags.all(name)] if flags.adds_up(name) else [last.value]
        return [name, ",".join(values).replace(",", _SEPARATORS[name])]
    if name in _SWITCHES and not last.value:
        spelling, means_one = _SWITCHES[name]
        return [spelling, "1" if flags.switch(last.spelling) is means_one else "0"]
    if name == flags.name_of("-ngl"):
        return ["-ngl", _EVERY_LAYER if last.value in ("all", "auto", "-1") else last.value]
    if name == "--flash-attn":
        if "--flash-attn <0|1>" in abilities.text:  # an older build, which has no `auto`
            return [name, "0" if last.value in ("off", "0", "false", "disabled") else "1"]
        return [name, last.value or "on"]
    if name in _SAME:
        return [name, last.value]
    if last.spelling not in stock_flags():  # a fork's own flag, which its llama-bench may know too
        return list(last.words)
    return []


def request(prompts: Sequence[int], generated: int, depths: Sequence[int], repeats: int) -> list[str]:
    """The words that ask llama-bench for these prompts and this reply at each depth, as JSON lines."""
    words = ["-p", ",".join(map(str, prompts or [0])), "-n", str(generated), "-r", str(repeats)]
    if any(depths):
        words += ["-d", ",".join(map(str, depths))]
    return [*words, "-o", "jsonl", "-v", "--progress"]  # only a verbose log shows where the model lies


def timings_in(lines: Iterable[str]) -> list[Timing]:
    """The results in llama-bench's output. Its log goes to the same file, so one may begin in the middle of a line."""
    found = []
    for line in lines:
        start = line.find('{"build_commit"')
        if start < 0:
            continue
        with contextlib.suppress(ValueError, KeyError):
            row = json.loads(line[start:])
            found.append(Timing(row["n_prompt"], row["n_gen"], row.get("n_depth", 0), row["samples_ts"]))
    return found
