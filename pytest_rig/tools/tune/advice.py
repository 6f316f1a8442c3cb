"""A change as the user applies it: lines for rigs.toml, and plain command lines."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tomlkit

from pytest_rig.config.layers import Layer
from pytest_rig.hosts import Hosts
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.commands import Binding, Command, flags_as_written
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.plan.listening import production_address, production_port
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


def _toml_value(hosts: Hosts, words: list[str]) -> str | list[str]:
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
    """The commands that would start this launch in production, the workers' first.

    They have production's addresses and files, and none of the flags that only pytest-rig needs.
    """
    lines = []
    endpoints = {}
    for number, worker in enumerate(launch.workers):
        if worker.attached:
            endpoints[worker.name] = worker.endpoint
            continue
        binding = hosts.programs.binding(worker, port=production_port(worker) or _FIRST_WORKER_PORT + number)
        endpoints[worker.name] = f"{binding.address}:{binding.port}"
        listening = Flags.parse(["-H", production_address(worker) or binding.address, "-p", binding.port], worker=True)
        lines.append(_command_line(hosts, worker, binding, listening.then(worker.flags)))

    server = launch.server
    binding = hosts.programs.binding(server, port=production_port(server) or _SERVER_PORT)
    listening = Flags.parse(["--host", production_address(server) or binding.address, "--port", binding.port])
    lines.append(_command_line(hosts, server, binding, listening.then(flags_as_written(launch, endpoints))))
    return lines


def _command_line(hosts: Hosts, process: ProcessPlan, binding: Binding, flags: Flags) -> str:
    """One process's variables, program and flags, with secrets masked, and its host in a comment."""
    argv = binding.argv(flags.argv)
    env = {**binding.gpu_env, **process.env} if process.config.gpu else dict(process.env)
    command = Command(process.name, process.host, argv, env).masked(hosts.secrets)
    return f"{command}  # on {process.host}" if process.host else str(command)
