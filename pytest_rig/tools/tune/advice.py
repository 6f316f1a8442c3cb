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

_SERVER_PORT = 8080
_FIRST_WORKER_PORT = 50052

TablePath = tuple[str, ...]
"""Of a table in rigs.toml, below its rig: `("variants", "candidate")`."""


def toml_lines(hosts: Hosts, launch: Launch, change: Change) -> str:
    """The lines to replace in rigs.toml, each under its table's header. A line has the key's whole new value."""
    tables: dict[TablePath, dict[str, object]] = {}
    for key, flags in (("args", change.flags), ("worker_args", change.worker_flags)):
        if flags.items:
            path, words = _deciding_table(launch, key, flags)
            tables.setdefault(path, {})[key] = _toml_value(hosts, _parsed(words, flags.worker).then(flags).argv[1:])
    blocks = []
    for path, table in tables.items():
        header = ".".join(tomlkit.key(name).as_string() for name in ("rigs", launch.rig.name, *path))
        blocks.append(f"[{header}]\n{tomlkit.dumps(table)}")
    return "\n".join(blocks)


def _deciding_table(launch: Launch, key: str, flags: Flags) -> tuple[TablePath, Sequence[str]]:
    """The table in which these flags must be set so that no later one overrides them, and its words for `key`.

    Later tables win: the rig, then a process's own table, then the variant, and last the cell.
    """
    rig = launch.rig
    if launch.cell:
        return ("cells", launch.cell), getattr(rig.cells[launch.cell], key)
    variant = rig.variants.get(launch.variant)
    # A worker's own table cannot be named for all the workers, so the variant overrides it instead.
    is_set_by_a_worker = flags.worker and any(_sets_one_of(worker.args, flags) for worker in rig.workers)
    if is_set_by_a_worker or (variant and _layer_sets_one_of(variant, key, flags)):
        return ("variants", launch.variant), getattr(variant, key, ())
    if not flags.worker and _sets_one_of(rig.server.args, flags):
        return ("server",), rig.server.args
    return (), getattr(rig, key)


def _toml_value(hosts: Hosts, words: Sequence[str]) -> str | list[str]:
    """The words with their secrets masked: as one string, or as a list if one has a space or a quote."""
    shown = []
    for word, masked in zip(words, hosts.secrets.masked_argv(words), strict=True):
        is_variable = re.fullmatch(r"\$\{\w+\}", word)  # which gives no secret away
        shown.append(word if is_variable else masked)
    is_plain = all(re.fullmatch(r"""[^\s'"]+""", word) for word in shown)
    return " ".join(shown) if is_plain else shown


def _parsed(words: Sequence[str], worker: bool) -> Flags:
    """Words of rigs.toml as flags. The first may be a `${VARIABLE}`, so a made-up flag is put in front of them."""
    return Flags.parse(["--first", *words], worker=worker)


def _sets_one_of(words: Sequence[str], flags: Flags) -> bool:
    return any(flag.spelling in _parsed(words, flags.worker) for flag in flags)


def _layer_sets_one_of(layer: Layer, key: str, flags: Flags) -> bool:
    """Whether a table, or one that it extends, sets or unsets one of the flags."""
    words: list[str] = []
    for edits in layer.edits:
        words += [*getattr(edits, key), *edits.unset]
    return _sets_one_of(words, flags)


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
