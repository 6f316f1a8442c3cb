"""The model's layers and the launch's devices, and the flags that put whole layers on each.

llama.cpp deals out `-ngl` whole layers in the proportions of `-ts`: to the workers first and then to the server's own
cards, or in the order of `-dev`. The last is the output layer, which has weights but no cache. This holds only for
`-sm layer`, and the launch's `-ot` rules are left as they are.
"""

from __future__ import annotations

import base64
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_rig.core.outcomes import InputError
from pytest_rig.hosts.devices import Device
from pytest_rig.hosts.link import Link
from pytest_rig.llama.placement import layers_by_device
from pytest_rig.runtime.inputs import files_of
from pytest_rig.runtime.predict import split_devices
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.trials import Trials

_PAD = 256
"""llama.cpp rounds each cache up to this many tokens."""
_LEAST_SLOT = 64
_HEADER_BYTES = (1 << 16, 1 << 25)
"""How much of a model to read: first a little, as its sizes come first; then more, in case its vocabulary does."""
_SIZE_IN_HEADER = re.compile(rb"(?s)\0[\w-]+\.(block_count|context_length|expert_count)[\4\5\12]\0\0\0(.{4})")
"""A GGUF key such as `llama.block_count`, the code of an integer type, and the low four bytes of its value."""


@dataclass(frozen=True)
class Split:
    """Where the model's layers lie. Those that no device has are on the CPU."""

    counts: tuple[int, ...]
    """Layers by device, in the order of `-ts`. The last of them is the output layer, which has no cache."""
    cpu_experts: int = 0
    """The layers whose experts are on the CPU."""

    def moved(self, source: int, target: int, layers: int = 1) -> Split:
        """This split with some layers moved from one device to another, each given by its place."""
        counts = list(self.counts)
        counts[source] -= layers
        counts[target] += layers
        return Split(tuple(counts), self.cpu_experts)


class Layout:
    """Translates between flags and splits. A split's `spill` is how much it leaves to the CPU; see `spills`."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        launch = trials.today
        hosts = trials.rig.session.hosts
        self.flags = launch.server.settings
        self.host = Device(launch.server.host).name
        try:
            self.devices = [device.name for device in split_devices(hosts, launch) if device]
        except LookupError:
            problem = f"-dev {self.flags.value('-dev')} is not among its devices"
            raise InputError(f"{launch.rig.where()}: {problem}") from None

        link = hosts.links[launch.server.host]
        shards = [path for path, flag in files_of(hosts, launch).items() if flag == "-m"]
        self.weights = sum(facts["size"] for facts in link.agent.inspect(paths=shards) if facts)
        """In bytes."""
        sizes = _sizes_of_model(link, shards[0])
        self.layers = sizes["block_count"]
        """Without the output layer."""
        self._trained = sizes["context_length"]
        can_move_experts = sizes.get("expert_count") and trials.rig.session.abilities(launch).knows("--n-cpu-moe")
        self._with_experts = self.layers if can_move_experts else 0

        self.slots = max(1, self.flags.number("-np") or 1)
        """Those that the launch asks for. The server's own four share what one could hold."""
        self.grain = _PAD if self.flags.switch("-kvu") else _PAD * self.slots
        """Every context is a multiple of this."""
        self.shortest = math.ceil(_LEAST_SLOT * self.slots / self.grain) * self.grain

    @property
    def longest(self) -> int:
        """The most context that is of use: the server gives a slot no more than the model is trained for."""
        reported = [trial.trained for trial in self._trials.all if trial.trained]
        trained = reported[0] if reported else self._trained
        return min(trained, self.flags.number("--kv-unified-per-slot") or trained) * self.slots

    @property
    def pinned(self) -> Change:
        """Today's placement, with `-ngl` set if it was open. `--fit` would make room by moving layers to the CPU."""
        if self.devices and "-ngl" in self._trials.today.server.left_to_fit:
            return Change(("-ngl", str(self.layers + 1)))
        return Change()

    @property
    def spills(self) -> range:
        """The steps of leaving more to the CPU: first each layer's experts, and then whole layers."""
        if set(self.devices) <= {self.host}:
            return range(1)
        layers_that_can_go = self.layers + 1 - len(self.devices)
        return range(self._with_experts + layers_that_can_go + 1)

    def spill_of(self, split: Split) -> int:
        return split.cpu_experts + self.layers + 1 - sum(split.counts)

    def spread(self, spill: int, shares: Sequence[float]) -> Split:
        """The split with this spill whose layers are nearest to these shares.

        Each device gets at least one layer, since a run fails for a device that is unused.
        """
        cpu_experts = min(spill, self._with_experts)
        offloaded = self.layers + 1 - (spill - cpu_experts)
        counts = [1] * len(shares)
        while sum(counts) < offloaded:
            most_behind = max(range(len(shares)), key=lambda place: shares[place] / (counts[place] + 0.5))
            counts[most_behind] += 1
        return Split(tuple(counts), cpu_experts)

    def split_of(self, change: Change) -> Split:
        """Where llama.cpp puts the layers of today's launch with this change."""
        flags = self.flags.then(change.flags)
        offloaded = self.layers + 1
        asked = flags.number("-ngl")
        if asked is not None and asked >= 0:
            offloaded = min(asked, offloaded)

        shares = self._shares(flags.value("-ts") or "")
        counts = layers_by_device(shares, self.layers, offloaded)
        if offloaded and shares:
            # The output layer is the last to be dealt out, and `layers_by_device` does not count it.
            for place, so_far in enumerate(itertools.accumulate(shares)):
                if so_far / sum(shares) > (offloaded - 1) / offloaded:
                    counts[place] += 1
                    break

        cpu_experts = self.layers if "--cpu-moe" in flags else flags.number("--n-cpu-moe") or 0
        return Split(tuple(counts), min(cpu_experts, self._with_experts))

    def _shares(self, tensor_split: str) -> list[float]:
        """Each device's share by a value of `-ts`. With none, llama.cpp goes by free memory."""
        shares = [float(share) for share in re.findall(r"[\d.]+", tensor_split)][: len(self.devices)]
        if not any(shares):
            return [self._trials.memory.idle[device] for device in self.devices]
        return shares + [0.0] * (len(self.devices) - len(shares))

    def change_for(self, split: Split) -> Change:
        """The flags that give this split. `-ts` gives whole layers exactly when its numbers add up to `-ngl`."""
        words = ["-ngl", str(sum(split.counts))]
        if len(split.counts) > 1:
            words += ["-ts", ",".join(map(str, split.counts))]
        if split.cpu_experts or "--n-cpu-moe" in self.flags:
            words += ["--n-cpu-moe", str(split.cpu_experts)]
        return Change(tuple(words))


def _sizes_of_model(link: Link, path: str) -> dict[str, int]:
    """The `block_count`, the `context_length` and any `expert_count` in the header of a GGUF file on a host."""
    for size in _HEADER_BYTES:
        header = base64.b64decode(link.agent.read_bytes(path=path, offset=0, size=size))
        sizes = {key.decode(): int.from_bytes(value, "little") for key, value in _SIZE_IN_HEADER.findall(header)}
        if "block_count" in sizes and "context_length" in sizes:
            return sizes
    raise InputError(f"{path} does not say how many layers and how much context it has")
