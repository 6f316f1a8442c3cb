"""What every reader produces: a command, with where and how it is run."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_rig.tools.importers.source import Source, Unreadable
from pytest_rig.tools.importers.words import PLACEHOLDER, open_variable, path_from, variable_name


@dataclass(frozen=True)
class Service:
    """The service that runs a command. `stop` and `start` are commands to which the names of services are appended."""

    stop: str
    start: str
    name: str


@dataclass(frozen=True)
class Proxy:
    """llama-swap, which listens at `listen` and starts the server when a request names `model`."""

    listen: str
    model: str


@dataclass
class Container:
    """The container in which a command runs."""

    image: str
    engine: str | None = None
    options: dict[str, list[str]] = field(default_factory=dict)
    """The options of `docker run` that change how the program runs."""
    mounts: dict[str, str] = field(default_factory=dict)
    """The host's path for each mounted path in the container."""
    volumes: dict[str, str] = field(default_factory=dict)
    """Named volumes, by the open variable that stands for the volume's folder."""
    ports: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The host's address and port for each published port of the container."""
    network: str = ""
    """Either "host", or a name that is equal for containers that share their loopback interface."""
    names: list[str] = field(default_factory=list)
    """The names by which other containers reach this one."""
    neighbours: list[str] = field(default_factory=list)
    """The names of the containers that this one reaches."""
    has_gpus: bool = False

    def mounts_in(self, word: str) -> list[str]:
        """Return the container's path of each mount that the word refers to."""
        return [match[0] for match in self._find_mounts(word)]

    def with_host_paths(self, word: str) -> str:
        """Return the word with the host's path in place of each mounted path."""
        for match in reversed(self._find_mounts(word)):
            word = word[: match.start()] + self.mounts[match[0]] + word[match.end() :]
        return word

    def _find_mounts(self, word: str) -> list[re.Match[str]]:
        """Find mounted paths at the start of the word, or of an item in a list such as a.gguf:0.5,b.gguf:1."""
        if not self.mounts:
            return []
        longest_first = sorted(self.mounts, key=len, reverse=True)
        any_mount = "|".join(map(re.escape, longest_first))
        return list(re.finditer(rf"(?<![^,:=])(?:{any_mount})(?![^/,:])", word))


@dataclass
class Statement:
    """One command in a user's file."""

    source: Source
    line: int = 0
    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    folder: str = ""
    """Its working folder; empty if the file does not change or name it."""
    prompt: str | None = None
    """The user@host in the prompt that was pasted with it."""
    stdin: str | None = None
    windows_line: str = ""
    """The command as one text with its quotes, if Windows runs it. `start` and `cmd /c` depend on the quotes."""
    doubt: str | None = None
    """Why the words or the environment are not certain. A launch with a doubt is refused; other commands are not."""
    user: str | None = None
    """Who runs it, if that is not whoever starts the file."""
    host: str | None = None
    ssh_args: list[str] = field(default_factory=list)
    container: Container | None = None
    service: Service | None = None
    proxy: Proxy | None = None
    title: str | None = None
    """The name that the file gives the model or the service."""
    origin: Source | None = None
    """The given file that led to this command. It differs from `source` in an included file."""

    def __post_init__(self) -> None:
        self.origin = self.origin or self.source

    def note(self, text: str) -> None:
        """Record a remark on this command's line."""
        self.source.note(self.line, text)

    def refuse(self, problem: str) -> Unreadable:
        """Return the error to raise for a problem with this command."""
        return self.source.refuse(self.line, problem)

    def find_file(self, path: str) -> Source | None:
        """Return a file that the command names, or None if it is not here."""
        files = self.source.files
        path = path_from(self.folder, path)
        is_inside_image = self.container and not self.container.mounts_in(path)
        if self.host or is_inside_image:
            # This machine's file at the same path would be a different file.
            return files.given_copy_of(path)
        if self.container:
            path = self.container.with_host_paths(path)
        return files.find(path_from(self.source.folder, path))

    def without_placeholders(self, text: str) -> str:
        """Return the text with an open variable in place of each `<placeholder>`, and note each."""

        def variable_for(placeholder: re.Match[str]) -> str:
            name = variable_name("YOUR_", placeholder[0])
            self.note(f"a <placeholder> is no value; ${{{name}}} stands for it")
            return open_variable(name)

        return re.sub(PLACEHOLDER, variable_for, text)


@dataclass
class Program(Statement):
    """One start of llama-server or of an RPC worker. `words` are its arguments, without the program itself."""

    is_worker: bool = False
    is_unified: bool = False
    """Whether it is started as `llama serve`."""
    bin: str | None = None
    """The program's folder, if the file names it."""

    @property
    def image(self) -> str | None:
        """The image that holds the program. None if there is no container, or the program is mounted into it."""
        if self.container and not self.bin:
            return self.container.image
        return None
