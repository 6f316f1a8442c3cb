"""The model's layers and the launch's devices, and the flags that put whole layers on each."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_rig.core.outcomes import InputError
from pytest_rig.hosts.devices import Device
from pytest_rig.llama.placement import layers_by_device
from pytest_rig.runtime.inputs import files_of
from pytest_rig.runtime.predict import split_devices
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.trials import Trials

_PAD = 256
"""llama.cpp rounds each cache up to this many tokens."""
_LEAST_SLOT = 64
_HEADER = (1 << 16, 1 << 25)
"""A model's sizes come first, unless its vocabulary does."""


@dataclass(frozen=True)
class Split:
    counts: tuple[int, ...]
    """Layers by device, in the order of `-ts`. The last of them is the output layer, which has no cache."""
    cpu_experts: int = 0

    def moved(self, source: int, target: int, layers: int = 1) -> Split:
        counts = (count + layers * ((n == target) - (n == source)) for n, count in enumerate(self.counts))
        return Split(tuple(counts), self.cpu_experts)


class Layout:
    def __init__(self, trials: Trials) -> None:
        self._trials, launch, hosts = trials, trials.today, trials.rig.session.hosts
        self.flags = flags = launch.server.settings
        self.host = Device(launch.server.host).name
        try:
            self.devices = [device.name for device in split_devices(hosts, launch) if device]
        except LookupError:
            raise InputError(f"{launch.rig.where()}: -dev {flags.value('-dev')} is not among its devices") from None
        agent = hosts.links[launch.server.host].agent
        paths = [path for path, flag in files_of(hosts, launch).items() if flag == "-m"]
        self.weights = sum(facts["size"] for facts in agent.inspect(paths=paths) if facts)
        for size in _HEADER:
            head = base64.b64decode(agent.read_bytes(path=paths[0], offset=0, size=size))
            found = re.findall(rb"(?s)\0[\w-]+\.(block_count|context_length|expert_count)[\4\5\12]\0\0\0(.{4})", head)
            sizes = {key.decode(): int.from_bytes(value, "little") for key, value in found}
            if sizes.keys() >= {"block_count", "context_length"}:
                break
        else:
            raise InputError(f"{paths[0]} does not say how many layers and how much context it has")
        self.layers, self._trained = sizes["block_count"], sizes["context_length"]
        knows = trials.rig.session.abilities(launch).knows
        self._with_experts = self.layers if sizes.get("expert_count") and knows("--n-cpu-moe") else 0
        self.slots = max(1, flags.number("-np") or 1)
        """Those that the launch asks for. The server's own four share what one could hold."""
        self.grain = _PAD * (1 if flags.switch("-kvu") else self.slots)
        self.shortest = math.ceil(_LEAST_SLOT * self.slots / self.grain) * self.grain

    @property
    def longest(self) -> int:
        """The server gives a slot no more."""
        trained = next((trial.trained for trial in self._trials.all if trial.trained), self._trained)
        return min(trained, self.flags.number("--kv-unified-per-slot") or trained) * self.slots

    @property
    def pinned(self) -> Change:
        """`--fit` would make room for any context, by taking layers off the devices."""
        is_open = self.devices and "-ngl" in self._trials.today.server.left_to_fit
        return Change(("-ngl", str(self.layers + 1)) if is_open else ())

    @property
    def spills(self) -> range:
        """Steps of leaving more to the CPU: each layer's experts first, and then whole layers."""
        if set(self.devices) <= {self.host}:
            return range(1)
        return range(self._with_experts + self.layers + 2 - len(self.devices))

    def spill_of(self, split: Split) -> int:
        return split.cpu_experts + self.layers + 1 - sum(split.counts)

    def spread(self, spill: int, shares: Sequence[float]) -> Split:
        """Each device gets a layer at least, since a run fails for one that is unused."""
        experts, counts = min(spill, self._with_experts), [1] * len(shares)
        for _ in range(self.layers + 1 - (spill - experts) - len(shares)):
            counts[max(range(len(shares)), key=lambda n: shares[n] / (counts[n] + 0.5))] += 1
        return Split(tuple(counts), experts)

    def split_of(self, change: Change) -> Split:
        flags, idle = self.flags.then(change.flags), self._trials.scale.idle
        asked = flags.number("-ngl")
        offloaded = self.layers + 1 if asked is None or asked < 0 else min(asked, self.layers + 1)
        given = [float(share) for share in re.findall(r"[\d.]+", flags.value("-ts") or "")]
        given = [*given, *[0.0] * len(self.devices)][: len(self.devices)]
        shares = given if any(given) else [idle[name] for name in self.devices]
        counts = layers_by_device(shares, self.layers, offloaded)
        if offloaded and shares:
            bounds = (sum(shares[: n + 1]) / sum(shares) for n in range(len(shares)))
            counts[next(n for n, bound in enumerate(bounds) if bound > (offloaded - 1) / offloaded)] += 1
        experts = self.layers if "--cpu-moe" in flags else flags.number("--n-cpu-moe") or 0
        return Split(tuple(counts), min(experts, self._with_experts))

    def change_for(self, split: Split) -> Change:
        """`-ts` gives whole layers exactly when its numbers add up to `-ngl`."""
        words = ["-ngl", str(sum(split.counts))]
        words += ["-ts", ",".join(map(str, split.counts))] * (len(split.counts) > 1)
        words += ["--n-cpu-moe", str(split.cpu_experts)] * bool(split.cpu_experts or "--n-cpu-moe" in self.flags)
        return Change(tuple(words))
