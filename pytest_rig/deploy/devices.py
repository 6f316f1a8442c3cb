"""Which GPU a rig means, and which memory each floor guards."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_rig.agent.wire import Json

_PCI = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.([0-7]))?")


def _pci(text: str) -> tuple[int, str, str] | None:
    match = _PCI.fullmatch(text.lower())
    return (int(match[1] or "0", 16), match[2], match[3] or "0") if match else None


def find_gpu(wanted: str, gpus: Sequence[Json]) -> Json:
    """By UUID, PCI address, index or a unique part of the name. Raises LookupError with the reason."""
    if wanted.upper().startswith(("GPU-", "AMD-")):
        found = [gpu for gpu in gpus if gpu["uuid"].upper().startswith(wanted.upper())]
    elif _pci(wanted):
        found = [gpu for gpu in gpus if _pci(gpu["pci"]) == _pci(wanted)]
    elif re.fullmatch(r"[0-9]{1,2}", wanted):
        found = [gpu for gpu in gpus if gpu["index"] == int(wanted)]
    else:
        found = [gpu for gpu in gpus if wanted.lower() in gpu["name"].lower()]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{gpu['index']}: {gpu['name']} ({gpu['uuid']})" for gpu in found or gpus)
    if found:
        raise LookupError(f"{wanted!r} fits {len(found)} GPUs; name one by its UUID: {listed}")
    raise LookupError(f"no GPU is {wanted!r}; the host has {listed or 'none'}")


def visibility(gpus: Sequence[Json]) -> dict[str, str]:
    """By UUID, because NVML's index is not CUDA's."""
    nvidia = [gpu["uuid"] for gpu in gpus if gpu["vendor"] == "nvidia"]
    amd = [
        gpu["uuid"] if gpu["uuid"].startswith("GPU-") else str(gpu["index"]) for gpu in gpus if gpu["vendor"] == "amd"
    ]
    return {"CUDA_VISIBLE_DEVICES": ",".join(nvidia)} if nvidia else {"ROCR_VISIBLE_DEVICES": ",".join(amd)}


@dataclass(frozen=True)
class Device:
    """Memory under a floor: a GPU's own, or a host's."""

    host: str | None
    gpu: Json | None = None

    @property
    def name(self) -> str:
        if self.gpu is None:
            kind = "host"
        else:
            kind = f"{'gpu' if self.gpu['vendor'] == 'nvidia' else 'amd'}{self.gpu['index']}"
        return f"{kind}@{self.host}" if self.host else kind
