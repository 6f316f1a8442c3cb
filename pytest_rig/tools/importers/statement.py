"""What every reader hands on: a command, with where and how it is run."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_rig.tools.importers.source import Source, Unreadable
from pytest_rig.tools.importers.words import PLACEHOLDER, live, under, variable_for


@dataclass(frozen=True)
class Service:
    """`stop` and `start` are commands that lack only the names of one or more services."""

    stop: str
    start: str
    name: str


@dataclass(frozen=True)
class Proxy:
    """llama-swap, which starts the server when a request names its model."""

    listen: str
    model: str


@dataclass
class Container:
    image: str
    engine: str | None = None
    options: dict[str, list[str]] = field(default_factory=dict)
    """Those of `run` that change how the program runs."""
    mounts: dict[str, str] = field(default_factory=dict)
    """The host's path for each of the container's."""
    volumes: dict[str, str] = field(default_factory=dict)
    """The volume for whose folder each variable stands."""
    ports: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The host's address and port for each of the container's."""
    network: str = ""
    """"host", or a name that is equal for containers which share their loopback."""
    names: list[str] = field(default_factory=list)
    """By which other containers reach it."""
    neighbours: list[str] = field(default_factory=list)
    """The names of the containers that it reaches."""
    has_gpus: bool = False

    def _mounted(self, word: str) -> list[re.Match[str]]:
        inner = "|".join(map(re.escape, sorted(self.mounts, key=len, reverse=True)))
        return list(re.finditer(rf"(?<![^,:=])(?:{inner})(?![^/,:])", word)) if inner else []

    def mounts_in(self, word: str) -> list[str]:
        return [found[0] for found in self._mounted(word)]

    def outside(self, word: str) -> str:
        """With the host's paths, also in a list such as a.gguf:0.5,b.gguf:1."""
        for found in reversed(self._mounted(word)):
            word = word[: found.start()] + self.mounts[found[0]] + word[found.end() :]
        return word


@dataclass
class Statement:
    source: Source
    line: int = 0
    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    folder: str = ""
    """Where `cd` has led."""
    prompt: str | None = None
    """The user@host in the prompt that was pasted with it."""
    stdin: str | None = None
    doubt: str | None = None
    """Why it must be refused, should it turn out to be a launch."""
    host: str | None = None
    ssh_args: list[str] = field(default_factory=list)
    container: Container | None = None
    service: Service | None = None
    proxy: Proxy | None = None
    title: str | None = None
    origin: Source | None = None
    """The given file that led to it."""

    def __post_init__(self) -> None:
        self.origin = self.origin or self.source

    def note(self, text: str) -> None:
        self.source.note(self.line, text)

    def refuse(self, problem: str) -> Unreadable:
        return self.source.refuse(self.line, problem)

    def find(self, path: str) -> Source | None:
        """A file that the command names. Of another host's or an image's own, we can only have been given a copy."""
        files, path = self.source.files, under(self.folder, path)
        if self.host or (self.container and not self.container.mounts_in(path)):
            return files.named(path)
        return files.find(under(self.source.folder, self.container.outside(path) if self.container else path))

    def without_placeholders(self, text: str) -> str:
        def variable(found: re.Match[str]) -> str:
            name = variable_for("YOUR_", found[0])
            self.note(f"a <placeholder> is no value; ${{{name}}} stands for it")
            return live(name)

        return re.sub(PLACEHOLDER, variable, text)


@dataclass
class Program(Statement):
    """One start of llama-server or of a worker. `words` are its arguments."""

    is_worker: bool = False
    bin: str | None = None

    @property
    def image(self) -> str | None:
        """None too if the container runs binaries that are mounted from the host."""
        return self.container.image if self.container and not self.bin else None
