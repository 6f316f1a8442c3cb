"""Checks that a process's container would work on its host, before production is stopped."""

from __future__ import annotations

from pytest_rig.hosts import Hosts
from pytest_rig.hosts.images import Image
from pytest_rig.llama import paths
from pytest_rig.plan.commands import NO_GPU, Command, environment
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.runtime import inputs


def require_working_container(hosts: Hosts, launch: Launch, process: ProcessPlan) -> str:
    """Raise unless the engine gives the process its cards, the host's network and the launch's files.

    Returns a line for `pytest-rig check`.
    """
    image = hosts.programs.launcher(process)
    assert isinstance(image, Image)
    files = []
    if not process.flags.worker:
        files = list(inputs.files_of(hosts, launch))
        files += [path for _, path in paths.named(process.settings, paths.READ)]
        if launch.router and launch.router.models_dir:
            files.append(launch.router.models_dir)
    binding = hosts.programs.binding(process)
    command = Command(process.name, process.host, binding.argv([]), environment(process, binding) | NO_GPU)
    return image.inspect_container(process, command, files)
