"""A change as the user applies it: lines for rigs.toml, and plain command lines."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tomlkit

from pytest_rig.config.layers import Layer
from pytest_rig.hosts import Hosts
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.commands import Command, at_home, model_flags, wanted_port, worker_command
from pytest_rig.plan.launch import Launch
from pytest_rig.tools.tune.change import Change

_SERVER_PORT, _FIRST_WORKER_PORT = 8080, 50052


def toml_lines(hosts: Hosts, launch: Launch, change: Change) -> str:
    """Whole values, each for the last table that sets one of its flags: an earlier one would be overridden."""
    rig, tables = launch.rig, dict[tuple[str, ...], dict[str, object]]()
    later: list[tuple[tuple[str, str], Layer | None]] = [
        (("variants", launch.variant), rig.variants.get(launch.variant))
    ]
    later += [(("cells", launch.cell), rig.cells[launch.cell])] if launch.cell else []
    for key, flags in (("args", change.flags), ("worker_args", change.worker_flags)):
        if not flags.items:
            continue
        path: tuple[str, ...] = ()
        words = getattr(rig, key)
        own = [word for process in (rig.workers if flags.worker else [rig.server]) for word in process.args]
        if _sets(own, flags):
            path, words = (later[0][0], getattr(later[0][1], key, ())) if flags.worker else (("server",), tuple(own))
        for place, layer in later:
            said = [word for edits in (layer.edits if layer else ()) for word in (*getattr(edits, key), *edits.unset)]
            if place[0] == "cells" or _sets(said, flags):
                path, words = place, getattr(layer, key)
        whole = _parsed(words, flags.worker).then(flags).argv[1:]
        pairs = zip(whole, hosts.secrets.masked_argv(whole), strict=True)
        merged = [word if re.fullmatch(r"\$\{\w+\}", word) else masked for word, masked in pairs]
        is_plain = all(re.fullmatch(r"""[^\s'"]+""", word) for word in merged)
        tables.setdefault(path, {})[key] = " ".join(merged) if is_plain else merged
    return "\n".join(
        f"[{'.'.join(tomlkit.key(name).as_string() for name in ('rigs', rig.name, *path))}]\n{tomlkit.dumps(table)}"
        for path, table in tables.items()
    )


def _parsed(words: Sequence[str], worker: bool) -> Flags:
    """As rigs.toml has them, where the first word may be a `${VARIABLE}`. The first word that comes out is ours."""
    return Flags.parse(["--first", *words], worker=worker)


def _sets(words: Sequence[str], flags: Flags) -> bool:
    return any(flag.spelling in _parsed(words, flags.worker) for flag in flags)


def command_lines(hosts: Hosts, launch: Launch) -> list[str]:
    """Without the flags that only pytest-rig needs. The workers come first."""
    endpoints, commands = {}, []
    for number, worker in enumerate(launch.workers):
        endpoints[worker.name] = worker.endpoint
        if not worker.attached:
            binding = hosts.programs.binding(worker, port=wanted_port(worker) or _FIRST_WORKER_PORT + number)
            endpoints[worker.name] = f"{binding.address}:{binding.port}"
            commands.append((worker, binding, worker_command(worker, binding).argv))
    binding = hosts.programs.binding(launch.server, port=wanted_port(launch.server) or _SERVER_PORT)
    flags = Flags.parse(["--host", binding.address, "--port", binding.port]).then(model_flags(launch, endpoints))
    commands.append((launch.server, binding, [binding.program, *(at_home(word, binding.home) for word in flags.argv)]))
    lines = []
    for plan, binding, argv in commands:
        env = {**(binding.gpu_env if plan.config.gpu else {}), **plan.env}
        command = Command(plan.name, plan.host, argv, env).masked(hosts.secrets)
        lines.append(f"{command}  # on {plan.host}" if plan.host else str(command))
    return lines
