"""Which GPUs a launch uses and in what order, as the `gpu` and `gpu_order` of its table.

The layers count differently. A container's NVIDIA_VISIBLE_DEVICES is a set of nvidia-smi's numbers. Among the cards
that this leaves, CUDA_VISIBLE_DEVICES is a list of CUDA's numbers, and the flags count within that list.

A process that names no card gets "all", unless it runs on this machine and that has none. `-ot exps=CUDA0` hides no
card; -dev does. A container that is given no GPU gets none.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pytest_rig.llama.flags import Flags
from pytest_rig.plan.cards import ALL
from pytest_rig.tools.importers.words import OPEN

VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
"""The upper layers come first."""

_LIST_ITEM = re.compile(r"(?:\0\{[^}]*\}|[^,\s])+")
_DEVICE_NAME = re.compile(r"\b(CUDA|ROCm)([0-9]{1,2})\b")


@dataclass(frozen=True)
class Cards:
    names: list[str] = field(default_factory=list)
    is_in_cuda_order: bool = False
    """True if CUDA decides their order, and not `names`."""


def from_variables(variables: Mapping[str, str], note: Callable[[str], None]) -> Cards | None:
    """Return the cards that CUDA_VISIBLE_DEVICES and its kin leave visible. None if they leave all."""
    lists = {name: _LIST_ITEM.findall(variables[name]) for name in VARIABLES if variables.get(name, ALL) != ALL}
    if not lists:
        return None
    top = next(iter(lists))
    if lists[top] in ([], ["-1"]) and "HIP_VISIBLE_DEVICES" in lists:  # HIP obeys CUDA's only for lack of its own
        top = "HIP_VISIBLE_DEVICES"
    cards = lists[top]
    if not cards or cards[0] in ("-1", "none", "void"):
        return Cards()
    if "-1" in cards:  # CUDA stops reading at a number that no card has
        cards = cards[: cards.index("-1")]

    if given := lists.get("NVIDIA_VISIBLE_DEVICES"):
        takes_all_given = top == "NVIDIA_VISIBLE_DEVICES" or cards == [str(number) for number in range(len(given))]
        if takes_all_given:
            return Cards(given, is_in_cuda_order=len(given) > 1)
        if len(given) > 1 and any(card.isdigit() for card in cards):
            note("CUDA may number the container's cards in another order; read their names in `pytest-rig check`")
        return Cards(_among(cards, sorted(given)))

    if top != "ROCR_VISIBLE_DEVICES" and "ROCR_VISIBLE_DEVICES" in lists:
        cards = _among(cards, lists["ROCR_VISIBLE_DEVICES"])
    backend = "CUDA" if top == "CUDA_VISIBLE_DEVICES" else "ROCm"
    return Cards([_with_backend(card, backend) for card in cards])


def _among(cards: list[str], visible: list[str]) -> list[str]:
    """Return what the layer below calls these cards. The upper layer counts among those that the lower lets it see."""
    by_number = {str(number): card for number, card in enumerate(visible)}
    return [by_number.get(card, card) for card in cards]


def _with_backend(card: str, backend: str) -> str:
    """Return "CUDA1" for "1". A variable may hold a number too."""
    return backend + card if card.isdigit() or card.startswith(OPEN) else card


def names_a_card(flags: Flags) -> bool:
    return any(_DEVICE_NAME.search(word) for word in flags.argv)


def of_worker(flags: Flags) -> Cards | None:
    """Return the cards that a worker's `-d` names. None if it must see all."""
    devices = flags.value("--device") or ""
    if devices == "CPU":
        return Cards()
    names = re.split("[,/]+", devices)
    # With the CPU or another backend's device among them, `-d` has to stay, and its numbers to hold.
    return Cards(names) if all(map(_DEVICE_NAME.fullmatch, names)) else None


def of_server(flags: Flags) -> Cards | None:
    """Return the cards to which a server's flags keep it. None if it may use all.

    Only `-dev` keeps a model off a card: `-ot` moves some tensors, and the rest still spread over all.
    """
    devices = flags.value("--device")
    has_draft = "-md" in flags or "-hfd" in flags
    if devices is None or (has_draft and "-devd" not in flags):
        return None
    if not all(_DEVICE_NAME.fullmatch(name) or re.match("RPC|none|CPU", name) for name in devices.split(",")):
        return None  # a variable, or another backend's name
    named = _DEVICE_NAME.findall(" ".join(flags.argv))
    if not named:
        return Cards() if devices in ("none", "CPU") else None
    # The flags stay, so the server must see all lower cards too for their numbers to hold.
    backend = named[0][0]
    highest = max(int(number) for _, number in named)
    return Cards([f"{backend}{number}" for number in range(highest + 1)])
