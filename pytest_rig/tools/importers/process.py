"""One program's flags, sorted into the keys of its table."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_rig.llama.flags import Flag, Flags, is_flag, stock_flags
from pytest_rig.llama.preset import setting_as_flag
from pytest_rig.tools.importers.statement import Program
from pytest_rig.tools.importers.swap import ANY_PORT
from pytest_rig.tools.importers.words import (
    EVERYWHERE,
    REFERENCE,
    host_and_port,
    is_loopback,
    is_relative,
    settled,
    under,
)

Keys = dict[str, Any]

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_LISTED = r"(?:\0\{[^}]*\}|[^,\s])+"
_TAKES_A_PATH = re.compile(
    r"--((?!hf-).*-(file|path|dir)|model|models-preset|mmproj|lora|control-vector|spec-draft-model|path|lookup-cache-.*)"
)
_TAKES_TEXT = re.compile(r"prompt|template$|kwargs|grammar$|message|breaker|bias|schema$|override|config$|alias|json$")
_WRITES = ("--slot-save-path", "--log-file", "--log-prompts-dir", "--lookup-cache-dynamic")
_THE_HOST = ("host.docker.internal", "host.containers.internal", "172.17.0.1")
"""As a container calls it."""
_MAY_TAKE_TWO = re.compile("-scaled|-layer-range")
_OUR_KEYS = ("--model", "--rpc", "--host", "--port")
_CARD = r"\b(?:CUDA|ROCm)([0-9]{1,2})\b"


def _is_port(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,5}", text)) and 0 < int(text) < 65536


class Process:
    def __init__(self, program: Program, cards: Sequence[str]) -> None:
        self.program, self.note, self._cards_here = program, program.note, list(cards)
        self.env = {name: value for name, value in program.env.items() if re.fullmatch(r"[^=\s\0]+", name)}
        self.mounts: list[str] = []
        """Of the host's paths, those that a run would not know to mount."""
        self.used_mounts: set[str] = set()
        given = self._parse(program.words)
        implied = Flags.parse([] if program.is_worker else list(self._flags_in_env()))
        self.flags = Flags(implied.without(flag.spelling for flag in given).items + given.items, program.is_worker)
        if program.image and (writing := [name for name in _WRITES if self.pop(name) is not None]):
            self.note(f"{', '.join(writing)} left out: the host's folders are mounted read-only")
        self.flags = Flags(tuple(map(self._located, self.flags)), program.is_worker)
        self.env = {name: self._outside(value, mount=True) for name, value in self.env.items()}
        self.gpu = self._cards()
        self.listen = self.pop("--host")
        self._given_port = self.pop("--port")
        self.own_port = self._given_port or ("50052" if program.is_worker else "8080")
        self.port = self.own_port if program.is_worker else self._given_port or ""
        self.is_published = not program.container or program.container.network == "host"
        if program.container and not self.is_published and settled(self.own_port) in program.container.ports:
            self.is_published, self.port = True, program.container.ports[settled(self.own_port)][1]
        self.port = "" if self.port == ANY_PORT else self.port
        if any(ANY_PORT in word for word in (*self.flags.argv, *self.env.values())):
            raise program.refuse("llama-swap's ${PORT} is followed only as the server's port")

    def pop(self, spelling: str) -> str | None:
        value, self.flags = self.flags.value(spelling), self.flags.without([spelling])
        return value

    def _parse(self, words: list[str]) -> Flags:
        stray = list(itertools.takewhile(lambda word: not is_flag(word), words))
        for word in stray:
            self._refuse_hidden_flags(word)
        if stray:
            self.note(f"{len(stray)} word(s) between the program and its first flag are left out")
        flags = Flags.parse(words[len(stray) :], worker=self.program.is_worker)
        return Flags(tuple(map(self._tidied, flags)), flags.worker)

    def _refuse_hidden_flags(self, word: str) -> None:
        """`word` is the value of no flag."""
        variable, missing = REFERENCE.fullmatch(word), self.program.source.missing
        if variable and missing:
            raise self.program.source.lacks(self.program.line, f"${variable[1]} from {missing[0]}")
        if variable and re.fullmatch(r"[A-Z0-9]+_[0-9]+", variable[1]) and not variable[1].startswith("ARGUMENT"):
            raise self.program.refuse("some flags come from a command or an operator, which is not run; write them out")
        if (flag := word.strip().partition(" ")[0]) in stock_flags(self.program.is_worker):
            raise self.program.refuse(f"{flag} shares one argument with a space, which llama.cpp refuses")
        if re.fullmatch(r"#.*|[0-9&]?>.*|[|&]{1,2}", word):
            raise self.program.refuse("no shell reads this command, so its remark or redirection would be an argument")
        if re.fullmatch(r"\.\.\.|\u2026|\[[\w. -]*\]?", word):
            raise self.program.refuse("a placeholder stands for further flags; write them out, or remove it")

    def _tidied(self, flag: Flag) -> Flag:
        stock, words = stock_flags(self.program.is_worker).get(flag.spelling), list(flag.words)
        if stock and stock.takes_value:
            words[:1] = words[0].split("=", 1)  # llama.cpp itself refuses --flag=value
        size = 1 + stock.takes_value if stock and not _MAY_TAKE_TWO.search(stock.name) else len(words)
        words, surplus = words[:size], words[size:]
        for word in surplus:
            self._refuse_hidden_flags(word)
            if variable := REFERENCE.fullmatch(word):  # it holds any number of flags, where `args` has one word
                self.note(f"${variable[1]} is the value of no flag; left out")
            else:
                fate = "left out" if flag.name in _OUR_KEYS else "kept, in case this is a fork's flag"
                self.note(f"more follows {flag.spelling} than it takes ({fate}); are quotes missing?")
                words += [] if flag.name in _OUR_KEYS else [word]
        return Flag(flag.name, tuple(words))

    def _located(self, flag: Flag) -> Flag:
        """With the host's paths, and with variables for placeholders."""
        program, (head, *values) = self.program, flag.words
        is_stock = flag.spelling in stock_flags(program.is_worker)
        if is_stock and not _TAKES_TEXT.search(flag.name):
            values = list(map(program.without_placeholders, values))
            if any("{{" in value for value in values):
                raise program.refuse(f"the value of {flag.spelling} is a template's; import what it renders")
        if len(values) == 1 and _TAKES_A_PATH.fullmatch(flag.name):
            values = [self._path(flag.spelling, values[0])]
        return Flag(flag.name, tuple(self._outside(word, mount=not is_stock) for word in (head, *values)))

    def _path(self, flag: str, path: str) -> str:
        path, container = under(self.program.folder, path), self.program.container
        if not container or container.mounts_in(path):
            return path
        if container.mounts_in(settled(path)):
            return settled(path)
        if is_relative(settled(path)):  # llama.cpp's images start in /app, and its older ones in /
            for whole in filter(container.mounts_in, (under(top, settled(path)) for top in ("/app", "/"))):
                return whole
            raise self.program.refuse(f"the path of {flag} is relative, and leads into none of the container's mounts")
        self.note(f"the path of {flag} is in none of the container's mounts; it is kept, but must be the host's")
        return path

    def _outside(self, word: str, mount: bool) -> str:
        if not (container := self.program.container):
            return word
        used = container.mounts_in(word)
        self.used_mounts.update(used)
        self.mounts += [container.mounts[inner] for inner in used if mount]
        word = container.outside(word)
        for name, volume in container.volumes.items():
            if f"{{{name}}}" in word:
                self.note(f"{volume} is a volume or a secret, not a path; export {name} as its path on the host")
        return word

    def _flags_in_env(self) -> Iterator[str]:
        """As flags they can be overridden by a cell, and we learn the model, the workers and the port."""
        for name in [name for name in self.env if name.startswith("LLAMA_ARG_")]:
            flag, words = setting_as_flag(name, self.env[name])
            stock = stock_flags().get(flag)
            if (
                stock
                and stock.variable == name
                and (stock.takes_value or self.env[name] in ("1", "true", "on", "0", "false", "off"))
            ):
                del self.env[name]
                yield from words

    def _cards(self) -> list[str] | None:
        """None if it names none, and so saw all that its host has."""
        given = [(name, self.env.pop(name)) for name in _VISIBLE if name in self.env]
        cards = [re.findall(_LISTED, value) for _, value in given if value != "all"]
        if cards and (not cards[0] or cards[0][0] in ("-1", "none", "void")):
            return []
        for name, outer in [(name, value) for name, value in given if value != "all"][1:]:
            if name in _VISIBLE[2:]:  # CUDA and HIP count among the cards that the layer below lets them see
                inside = {str(number): card for number, card in enumerate(re.findall(_LISTED, outer))}
                cards[0] = [inside.get(card, card) for card in cards[0]]
        if (
            (container := self.program.container)
            and not container.has_gpus
            and "NVIDIA_VISIBLE_DEVICES" not in dict(given)
        ):
            self.note("the container is given no GPU, so this process is shown NONE; else add gpu = 0 to its table")
            return []
        if not cards and self.flags.value("--device") in ("CPU", "none"):
            return []
        found = cards[0] if cards else self._cards_in_flags()
        if any(card.isdigit() for card in found):
            self.note("`gpu` counts as nvidia-smi does, which CUDA may not; `pytest-rig check` names the cards")
        return found or None

    def _cards_in_flags(self) -> list[str]:
        named = re.findall(_CARD, " ".join(self.flags.argv))
        if not self.program.is_worker:
            return [str(number) for number in range(max(map(int, named), default=-1) + 1)]
        if named:  # it is shown these alone, and offers all that it sees
            self.pop("--device")
        return list(named)

    def keys(self, host: str | None, address: str | None) -> Keys:
        flags, gpu = self.flags, self.gpu
        if gpu is None:
            gpu = [] if host else self._cards_here
            given = "is given this machine's" if gpu else "is shown NONE; to give it one, add gpu = 0 to its table"
            self.note(f"no GPU is named, so this process {given}")
        if self.port and not _is_port(self.port):
            flags = flags.then(Flags.parse(["--port", self.port], worker=flags.worker))
        return {
            "host": host,
            "address": address,
            "port": int(self.port) if _is_port(self.port) else None,
            "gpu": gpu[0] if len(gpu) == 1 else gpu,
            "args": flags,
            "env": self.env,
        }

    def is_neighbour(self, endpoint: str, server: Program) -> bool:
        """Whether the server reaches it at that endpoint through the containers' own network."""
        (address, port), own = host_and_port(settled(endpoint)), self.program.container
        if not (own and server.container and self.program.host == server.host):
            return False
        if is_loopback(address):
            return own.network == server.container.network not in ("", "host") and port == settled(self.own_port)
        is_named = address in own.names or bool(
            re.search(r"\.svc\b|^[^.]+\.[^.]+$", address)
            and own.network.startswith("pod:")
            and address.partition(".")[0] in own.names
        )
        return is_named and (port == settled(self.own_port) or not self.program.words)

    def fit(self, endpoint: str, server: Program) -> int:
        """How surely this worker is the one at that endpoint; 0 if it cannot be."""
        if self.is_neighbour(endpoint, server):
            return 4
        address, port = host_and_port(settled(endpoint))
        own, listen = self.program, settled(self.listen or "127.0.0.1")
        neighbours = server.container.neighbours if server.container else []
        if (
            port != settled(self.port)
            or address in neighbours
            or (neighbours and not self.is_published and own.source is server.source)
        ):
            return 0
        if is_local(address, server):
            return (2 + (own.prompt == server.prompt)) * (own.host == server.host and is_loopback(listen))
        machine = settled(own.host or own.prompt or "").rpartition("@")[2]
        if address in (listen, machine) or address.startswith(f"{machine}."):
            return 3
        return int(listen in EVERYWHERE)


def is_local(address: str, server: Program) -> bool:
    return is_loopback(address) or bool(server.container and address in _THE_HOST)
