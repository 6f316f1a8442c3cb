"""How one launch differs from another, apart from its binaries, and what such a difference is expected to change."""

from __future__ import annotations

import os
from dataclasses import dataclass

from pytest_rig.llama.flags import Flags
from pytest_rig.plan.launch import Launch

MODEL = "the model"

_CHANGE_PREDICTIONS = """
    -ctk -ctv --rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor
    --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast --override-kv --lora --lora-scaled --control-vector
    --control-vector-scaled --control-vector-layer-range
""".split()  # noqa: SIM905
_CHANGE_THE_PROMPT = """
    --chat-template --chat-template-file --chat-template-kwargs --jinja --reasoning --reasoning-effort
    --reasoning-budget --reasoning-preserve --override-kv
""".split()  # noqa: SIM905
_CHANGE_MEMORY = """
    -c -np -b -ub -ctk -ctv -fa -ngl -ts -sm -dev -ot -cmoe -ncmoe -ncffn -kvu -kvo --kv-unified-per-slot --swa-full
    --ctx-checkpoints --cache-ram --repack --mmap --mmproj --lora --lora-scaled -md --spec-type -ngld -ctkd -ctvd
""".split()  # noqa: SIM905
_CHANGE_TRAFFIC = """
    -b -ub -fa -ngl -ts -sm -dev -ot -cmoe -ncmoe -ncffn -kvo -md --spec-type -ngld
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Differences:
    """What the user has changed between two launches.

    A flag that llama.cpp does not have, such as a fork's own, is listed and excuses nothing.
    """

    changes: dict[str, str]
    """A description for each flag that differs, by its usual name, and for MODEL."""

    @classmethod
    def between(cls, old: Launch, new: Launch) -> Differences:
        changes = {}
        if old.model != new.model:
            changes[MODEL] = f"the model {os.path.basename(old.model)} -> {os.path.basename(new.model)}"
        before, after = old.server.settings, new.server.settings
        for name in dict.fromkeys(flag.name for flag in (*before, *after)):
            if _values(before, name) != _values(after, name):
                changes[name] = f"{_typed(before, name)} -> {_typed(after, name)}"
        return cls(changes)

    @property
    def change_model(self) -> bool:
        return MODEL in self.changes

    @property
    def change_predictions(self) -> bool:
        """Whether the same tokens are meant to get other probabilities, beyond rounding."""
        return self._include(_CHANGE_PREDICTIONS)

    @property
    def change_the_prompt(self) -> bool:
        """Whether the same chat is meant to become another prompt."""
        return self._include(_CHANGE_THE_PROMPT)

    @property
    def change_memory(self) -> bool:
        """Whether the launch is meant to take other amounts of memory."""
        return self._include(_CHANGE_MEMORY)

    @property
    def change_traffic(self) -> bool:
        """Whether the server is meant to exchange other amounts of data with its workers."""
        return self._include(_CHANGE_TRAFFIC)

    def _include(self, spellings: list[str]) -> bool:
        return self.change_model or any(Flags().name_of(spelling) in self.changes for spelling in spellings)


def _values(flags: Flags, name: str) -> object:
    """What a flag is set to, whichever of its spellings was used."""
    return flags.switch(name), [flag.words[1:] for flag in flags.all(name)]


def _typed(flags: Flags, name: str) -> str:
    words = [word for flag in flags.all(name) for word in flag.words]
    return " ".join(words) or f"no {name}"
