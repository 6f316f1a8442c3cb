"""The order in which CUDA numbers a host's NVIDIA cards, which is what `CUDA1` and `-ts` mean in production.

CUDA numbers the fastest card first, while nvidia-smi goes by slot. So CUDA itself is asked, on the host, unless the
process's variables set CUDA_DEVICE_ORDER=PCI_BUS_ID.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Sequence

from pytest_rig.agent import cuda as lister
from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.variables import expand
from pytest_rig.core.outcomes import RigFault
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Processes
from pytest_rig.plan.commands import Command, expand_home

_ORDER_VARIABLE = "CUDA_DEVICE_ORDER"


def cuda_order(
    rig: RigConfig, process: ServerProcess | WorkerProcess, gpus: Sequence[Json], link: Link, processes: Processes
) -> list[str] | str:
    """Return the UUIDs of the NVIDIA cards among `gpus` as CUDA numbers them for a process, or why that is unknown."""
    cards = [gpu for gpu in gpus if gpu["vendor"] == "nvidia"]
    by_address = [gpu["uuid"] for gpu in sorted(cards, key=lambda gpu: gpu["pci"].lower())]
    env = _deciding_variables(rig, process, link)
    if len(cards) < 2 or env.get(_ORDER_VARIABLE) == "PCI_BUS_ID":
        return by_address

    argv = [link.facts["python"], "-I", "-S", "-c", inspect.getsource(lister)]
    try:
        output = processes.run(Command(process.name, process.host, argv, link.facts["env"] | env), timeout=60).output
    except RigFault as fault:
        output = fault.finding.message
    if answer := re.search(r"^cuda devices: (\[.*\])", output, re.MULTILINE):
        listed = [uuid for uuid in json.loads(answer[1]) if uuid in by_address]
        return listed + [uuid for uuid in by_address if uuid not in listed]
    if len({gpu["name"] for gpu in cards}) == 1:  # none is the fastest
        return by_address
    return output.strip().rpartition("\n")[2] or "it gave no answer"


def _deciding_variables(rig: RigConfig, process: ServerProcess | WorkerProcess, link: Link) -> dict[str, str]:
    """Return those of a process's variables that decide which CUDA it loads, and how that sorts the cards."""
    declared = rig.env | (rig.worker_env if isinstance(process, WorkerProcess) else {}) | process.env
    variables = {}
    for name in (_ORDER_VARIABLE, link.facts["conventions"]["library_path"]):
        if name in declared:
            variables[name] = expand_home(expand(rig, f"env.{name}", declared[name]), link.facts["home"])
    return variables
