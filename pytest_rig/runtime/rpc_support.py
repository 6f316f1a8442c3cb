"""Checks that a server which is given workers was built with RPC."""

from __future__ import annotations

import dataclasses
import re

from pytest_rig.core.outcomes import Cause, Finding, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.llama import programs
from pytest_rig.plan.launch import Launch

_NO_RPC = re.compile(r".*(RPC not supported|failed to find RPC|(invalid|unknown) argument: --rpc).*")


def missing_rpc(hosts: Hosts, launch: Launch) -> Finding | None:
    """Return a finding if the launch has workers and its server cannot use any.

    Newer builds list `--rpc` whether they have it or not, so the server itself is asked. Its endpoint is empty, so
    that it connects to nothing.
    """
    server = launch.server
    if not launch.workers and "--rpc" not in server.settings:
        return None
    # Some builds that have RPC abort on an empty endpoint. Those that came with a worker are spared the question.
    if hosts.programs.abilities(server).knows("--rpc") and hosts.programs.has(server, programs.WORKER):
        return None
    binding = hosts.programs.binding(server)
    refusal = _NO_RPC.search(hosts.programs.ask(server, binding, ["--rpc", "", "--help"]).output)
    if not refusal:
        return None
    problem = f"{hosts.rig.where(server.bin_key)}: {binding.program} was built without RPC, so it can use no worker"
    fix = "use a build that was made with -DGGML_RPC=ON"
    if server.image:
        fix += ", which llama.cpp's own images are not"
    finding = unfit(Cause.BAD_ARGUMENT, problem, server.name, [refusal[0]], fix=fix).finding
    return dataclasses.replace(finding, variant=launch.variant, key="flag[--rpc]")
