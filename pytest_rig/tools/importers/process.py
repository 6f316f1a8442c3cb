"""One program's flags and environment, sorted into the keys of its table in rigs.toml."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

from pytest_rig.llama import model_cache
from pytest_rig.llama.flags import Flag, Flags, is_flag, stock_flags
from pytest_rig.llama.preset import setting_as_flag
from pytest_rig.plan.cards import ALL
from pytest_rig.tools.importers import cards
from pytest_rig.tools.importers.llama_swap import ANY_PORT
from pytest_rig.tools.importers.statement import Program
from pytest_rig.tools.importers.words import OPEN_VARIABLE, is_relative, path_from, with_defaults

Keys = dict[str, Any]
"""A table of rigs.toml. Empty values are not written."""

_DEFAULT_SERVER_PORT = "8080"
_DEFAULT_WORKER_PORT = "50052"
_TAKES_A_PATH = re.compile(
    r"--((?!hf-).*-(file|path|dir)|model|models-preset|mmproj|lora|control-vector|spec-draft-model|path|lookup-cache-.*)"
)
_TAKES_FREE_TEXT = re.compile(
    r"prompt|template$|kwargs|grammar$|message|breaker|bias|schema$|override|config$|alias|json$"
)
"""In the values of these flags, `<end>` and `{{` are ordinary text."""
_MAY_TAKE_TWO_VALUES = re.compile("-scaled|-layer-range")
_FLAGS_THAT_WRITE = ("--slot-save-path", "--log-file", "--log-prompts-dir", "--lookup-cache-dynamic")
_FLAGS_THAT_BECOME_KEYS = ("--model", "--rpc", "--host", "--port")
_SWITCH_VALUES = ("1", "true", "on", "0", "false", "off")


class Process:
    """A server or a worker, with the host's paths. `local_cards` are the GPUs of this machine."""

    def __init__(self, program: Program, local_cards: Sequence[str]) -> None:
        self.program = program
        self._local_cards = list(local_cards)
        self.extra_mounts: list[str] = []
        """The host's paths that a run would not know to mount, since no stock flag names them."""
        self.used_mounts: set[str] = set()
        """The container's mounts that a flag or a variable refers to."""
        self.env = {name: value for name, value in program.env.items() if re.fullmatch(r"[^=\s\0]+", name)}
        self.flags = self._read_flags()
        self._use_host_paths()
        self.cards = self._pop_cards()
        """The GPUs that it sees. None if it names none, and so sees all that its host has."""

        self.listen_address = self.pop_flag("--host")
        given_port = self.pop_flag("--port")
        self.listen_port = given_port or (_DEFAULT_WORKER_PORT if program.is_worker else _DEFAULT_SERVER_PORT)
        """The port on which the program listens, inside its container if it has one."""
        self.host_port = self.listen_port if program.is_worker else given_port or ""
        """The port on its host. Empty for a server that names none."""
        self.is_published = True
        """Whether it can be reached from outside its container's network."""
        container = program.container
        if container and container.network != "host":
            published = container.ports.get(with_defaults(self.listen_port))
            self.is_published = published is not None
            if published:
                _, self.host_port = published
        if self.host_port == ANY_PORT:
            self.host_port = ""
        if any(ANY_PORT in word for word in (*self.flags.argv, *self.env.values())):
            raise program.refuse("llama-swap's ${PORT} is followed only as the server's port")

    def note(self, text: str) -> None:
        self.program.note(text)

    def pop_flag(self, spelling: str) -> str | None:
        """Remove a flag in all its spellings, and return its value. None if it is not given."""
        value = self.flags.value(spelling)
        self.flags = self.flags.without([spelling])
        return value

    def table(self, host: str | None, address: str | None) -> Keys:
        """Return the keys of the process's table."""
        visible = self.cards
        if visible is None and (host or self._local_cards or cards.names_a_card(self.flags)):
            self.note("no GPU is named, so this process sees all of its host's; for a CPU build, remove its `gpu`")
            visible = cards.Cards([ALL])
        elif visible is None:
            self.note(
                f'no GPU is named or found here, so this process runs on the CPU; if it should not, add gpu = "{ALL}"'
            )
            visible = cards.Cards()
        flags = self.flags
        port = None
        if _is_port_number(self.host_port):
            port = int(self.host_port)
        elif self.host_port:  # `port` must be a number, so an open variable stays among the flags
            flags = flags.then(Flags.parse(["--port", self.host_port], worker=flags.worker))
        return {
            "host": host,
            "address": address,
            "port": port,
            "gpu": visible.names[0] if len(visible.names) == 1 else visible.names,
            "gpu_order": "cuda" if visible.is_in_cuda_order else None,
            "args": flags,
            "env": self.env,
        }

    # Flags

    def _read_flags(self) -> Flags:
        """Return the flags of the command line, after those that LLAMA_ARG_* variables stand for."""
        is_worker = self.program.is_worker
        stray_words = list(itertools.takewhile(lambda word: not is_flag(word), self.program.words))
        for word in stray_words:
            self._check_stray_word(word)
        if stray_words:
            self.note(f"{len(stray_words)} word(s) between the program and its first flag are left out")
        parsed = Flags.parse(self.program.words[len(stray_words) :], worker=is_worker)
        given = tuple(self._without_surplus(flag) for flag in parsed)

        from_env = Flags.parse([] if is_worker else self._pop_flags_from_env())
        from_env = from_env.without(flag.spelling for flag in given)
        return Flags(from_env.items + given, is_worker)

    def _check_stray_word(self, word: str) -> None:
        """Refuse a word that is no flag and no flag's value, if it shows that flags are hidden from us."""
        program = self.program
        if variable := OPEN_VARIABLE.fullmatch(word):
            name = variable["name"]
            if program.source.missing_includes:
                raise program.source.refuse_missing(program.line, f"${name} from {program.source.missing_includes[0]}")
            # The shell readers call a command's output PROGRAM_LINE or VALUE_LINE.
            if re.fullmatch(r"[A-Z0-9]+_[0-9]+", name) and not name.startswith("ARGUMENT"):
                raise program.refuse("some flags come from a command or an operator, which is not run; write them out")
        first_part = word.strip().partition(" ")[0]
        if first_part in stock_flags(program.is_worker):
            raise program.refuse(f"{first_part} shares one argument with a space, which llama.cpp refuses")
        if re.fullmatch(r"(?i)rem|::.*|\s+#.*", word):
            raise program.refuse("a comment inside a continued command would be an argument; take it out")
        if re.fullmatch(r"#.*|[0-9&]?>.*|[|&]{1,2}", word):
            raise program.refuse("no shell reads this command, so its remark or redirection would be an argument")
        if re.fullmatch(r"\.\.\.|\u2026|\[[\w. -]*\]?", word):
            raise program.refuse("a placeholder stands for further flags; write them out, or remove it")

    def _without_surplus(self, flag: Flag) -> Flag:
        """Return a flag with `--flag=value` split up, after checking the words beyond the value that it takes."""
        stock = stock_flags(self.program.is_worker).get(flag.spelling)
        if not stock:
            return flag
        words = list(flag.words)
        if stock.takes_value:
            words[:1] = words[0].split("=", 1)  # llama.cpp itself refuses --flag=value
        if _MAY_TAKE_TWO_VALUES.search(stock.name):
            return Flag(flag.name, tuple(words))

        length = 2 if stock.takes_value else 1
        kept = words[:length]
        for word in words[length:]:
            self._check_stray_word(word)
            if variable := OPEN_VARIABLE.fullmatch(word):
                # It may hold any number of flags, but a variable in `args` is always one word.
                self.note(f"${variable['name']} is the value of no flag; left out")
            elif flag.name in _FLAGS_THAT_BECOME_KEYS:
                self.note(f"more follows {flag.spelling} than it takes (left out); are quotes missing?")
            else:
                outcome = "kept, in case this is a fork's flag"
                self.note(f"more follows {flag.spelling} than it takes ({outcome}); are quotes missing?")
                kept.append(word)
        return Flag(flag.name, tuple(kept))

    def _pop_flags_from_env(self) -> list[str]:
        """Remove the LLAMA_ARG_* variables, and return the words of the flags that say the same.

        As flags they can be overridden by a cell, and they tell us the model, the workers and the port.
        """
        words = []
        for name, value in list(self.env.items()):
            if not name.startswith("LLAMA_ARG_"):
                continue
            flag_name, flag_words = setting_as_flag(name, value)
            stock = stock_flags().get(flag_name)
            if stock and stock.variable == name and (stock.takes_value or value in _SWITCH_VALUES):
                del self.env[name]
                words += flag_words
        return words

    # Paths

    def _use_host_paths(self) -> None:
        """Rewrite the paths in the flags and the environment to hold outside the container and the working folder."""
        if self.program.image:
            writing_flags = [name for name in _FLAGS_THAT_WRITE if name in self.flags]
            self.flags = self.flags.without(writing_flags)
            if writing_flags:
                self.note(f"{', '.join(writing_flags)} left out: a run keeps what it writes in folders of its own")
        self.flags = Flags(tuple(self._flag_on_host(flag) for flag in self.flags), self.program.is_worker)
        for name, value in self.env.items():
            # A run mounts only the files that it takes from the cache.
            self.env[name] = self.word_on_host(value, needs_mount=name not in model_cache.VARIABLES)

    def _flag_on_host(self, flag: Flag) -> Flag:
        """Return a flag with the host's paths, and with open variables in place of placeholders."""
        program = self.program
        first_word, *values = flag.words
        is_stock = flag.spelling in stock_flags(program.is_worker)
        if is_stock and not _TAKES_FREE_TEXT.search(flag.name):
            values = [program.without_placeholders(value) for value in values]
            if any("{{" in value for value in values):
                raise program.refuse(f"the value of {flag.spelling} is a template's; import what it renders")
        is_in_a_repository = flag.name == "--spec-draft-model" and "-hfd" in self.flags
        if len(values) == 1 and _TAKES_A_PATH.fullmatch(flag.name) and not is_in_a_repository:
            values = [self._full_path(flag.spelling, values[0])]
        words = [self.word_on_host(word, needs_mount=not is_stock) for word in (first_word, *values)]
        return Flag(flag.name, tuple(words))

    def _full_path(self, spelling: str, path: str) -> str:
        """Return a flag's path, resolved against the program's working folder. In a container it is still inside."""
        path = path_from(self.program.folder, path)
        container = self.program.container
        if not container or container.mounts_in(path):
            return path
        default_path = with_defaults(path)
        if container.mounts_in(default_path):
            return default_path
        if not is_relative(default_path):
            self.note(
                f"the path of {spelling} is in none of the container's mounts; it is kept, but must be the host's"
            )
            return path
        for folder in ("/app", "/"):  # where llama.cpp's images start, and where its older ones did
            candidate = path_from(folder, default_path)
            if container.mounts_in(candidate):
                return candidate
        raise self.program.refuse(f"the path of {spelling} is relative, and leads into none of the container's mounts")

    def word_on_host(self, word: str, needs_mount: bool) -> str:
        """Return a word with the host's paths for the container's, and record the mounts that it uses."""
        container = self.program.container
        if not container:
            return word
        mounts = container.mounts_in(word)
        self.used_mounts.update(mounts)
        if needs_mount:
            self.extra_mounts += [container.mounts[inner] for inner in mounts]
        word = container.with_host_paths(word)
        for variable, volume in container.volumes.items():
            if f"{{{variable}}}" in word:
                self.note(f"{volume} is a volume or a secret, not a path; export {variable} as its path on the host")
        return word

    # GPUs

    def _pop_cards(self) -> cards.Cards | None:
        """Remove the variables that choose GPUs, and return the cards that the process sees. None if it sees all."""
        variables = {name: self.env.pop(name) for name in cards.VARIABLES if name in self.env}
        visible = cards.from_variables(variables, self.note)
        if visible and not visible.names:
            return visible
        container = self.program.container
        if container and not container.has_gpus and "NVIDIA_VISIBLE_DEVICES" not in variables:
            self.note("the container is given no GPU, so this process runs on the CPU; if it should not, add gpu = 0")
            return cards.Cards()
        self._inherit_cuda_order()
        if visible:
            return visible
        if not self.program.is_worker:
            return cards.of_server(self.flags)
        offered = cards.of_worker(self.flags)
        if offered and offered.names:  # it will be shown only these cards, and a worker offers all that it sees
            self.pop_flag("--device")
        return offered

    def _inherit_cuda_order(self) -> None:
        """Take CUDA_DEVICE_ORDER from this shell, as a script that the user starts here does."""
        program = self.program
        order = os.environ.get("CUDA_DEVICE_ORDER")
        has_own_environment = program.host or program.container or program.service or program.user
        if order and not has_own_environment and "CUDA_DEVICE_ORDER" not in self.env:
            self.env["CUDA_DEVICE_ORDER"] = order
            self.note("CUDA_DEVICE_ORDER is taken from this shell; remove it from `env` if production does not have it")


def _is_port_number(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,5}", text)) and 0 < int(text) < 65536
