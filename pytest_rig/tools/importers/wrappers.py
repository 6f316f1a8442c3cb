"""Finds llama.cpp's programs behind ssh, docker, numactl and the like."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator

from pytest_rig.llama.flags import is_flag, stock_flags
from pytest_rig.tools.importers import containers, swap
from pytest_rig.tools.importers.containers import MODEL_FLAGS
from pytest_rig.tools.importers.flow import Shell
from pytest_rig.tools.importers.script import MOST
from pytest_rig.tools.importers.statement import Program, Statement
from pytest_rig.tools.importers.windows import split_as_windows
from pytest_rig.tools.importers.words import ASSIGNMENT, LIVE, REFERENCE, at_home, is_windows_path, settled, under

_PROGRAM = re.compile(r"[\w.-]*(llama|rpc)[-_]server[\w-]*", re.I)
_LAUNCH = re.compile(r"(llama|rpc)[-_]server(\.exe)?\"? +(-[mHp]|--(model|host|port)) ", re.I)
_WITHOUT_EFFECT = (
    *("exec", "nohup", "env", "time", "setsid", "stdbuf", "command", "call", "start", "screen", "wsl", "sshpass"),
    *("cmd", "caffeinate", "tini", "dumb-init"),
)
_WITH_EFFECT = ("numactl", "taskset", "nice", "ionice", "chrt", "sudo", "doas", "timeout", "prime-run", "systemd-run")
_CHORES = (
    *("echo", "printf", "sleep", "wait", "set", "pause", "trap", "write-host", "start-sleep", "log", "logger", "cat"),
    *("pkill", "pgrep", "killall", "grep", "sed", "cp", "mv", "ln", "rm", "install", "chmod", "systemctl", "tee"),
    *("journalctl", "which", "make", "cmake", "ldd", "ls", "test", "[", "[[", "read", "alias", "taskkill"),
)
_REPEATERS = ("xargs", "parallel", "pdsh", "pssh", "parallel-ssh", "clush", "mpirun", "ansible")
_ENGINES = ("docker", "podman", "nerdctl")
_SHELLS = ("sh", "bash", "zsh", "dash", "ash", "tmux", "su", "runuser")
_SSH_WITH_VALUE = "BbcDEeFIiJLlmOoPpRSWw"
_ONLY_ASKS = {"--version", "-h", "--help", "--usage", "--list-devices", "-cl", "--cache-list", "--completion-bash"}


def _split(path: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"(?:(.*)[/\\])?(.*?)(?:\.exe)?", path, re.I | re.DOTALL)
    assert match
    return ("/" if match[1] == "" else match[1]), match[2]


def _whole(path: str) -> str:
    """A variable that holds a program's name gives way to its default, since a rig names only the folder."""
    last = [*REFERENCE.finditer(path)][-1:]
    return path[: last[0].start()] + settled(last[0][0]) if last and last[0].end() == len(path) else path


def _name(path: str) -> str:
    return _split(_whole(path))[1].lower()


def _plain_dash(word: str) -> str:
    """Word processors turn both - and -- into a dash."""
    if not re.match("[\u2010-\u2014\u2212][A-Za-z]", word):
        return word
    return "-" + word[1:] if "-" + word[1:] in stock_flags() | stock_flags(worker=True) else "--" + word[1:]


def programs_in(commands: Iterable[Statement]) -> list[Program]:
    found: list[Program] = []
    last: Program | None = None
    for command in commands:
        if len(command.words) > MOST:
            raise command.refuse(f"has more than {MOST} words; is it a launch command?")
        words = list(map(_plain_dash, command.words))
        if words != command.words:
            command.note("a typographic dash was read as a plain one")
        command = dataclasses.replace(command, words=words)
        if not is_flag(words[0]):
            new = list(_unwrap(command))
            # A function or a loop may start the same launch again.
            found += [each for each in new if dataclasses.replace(each, doubt=None) not in found]
            last = new[-1] if new else None
        elif last:
            command.note("the line before does not continue into these flags; they were added to it anyway")
            last.words += words
            last.doubt = last.doubt or command.doubt
        elif MODEL_FLAGS & set(words):
            found.append(last := Program(**vars(command)))
        else:
            command.note("these flags follow no llama.cpp program; left out")
        if len(found) > 500:
            raise command.refuse("has more than 500 launches")
    return found


def _unwrap(command: Statement) -> Iterator[Program]:
    words, env = command.words, dict(command.env)
    head, is_wrapped = _name(words[0]), True
    for at, word in enumerate(words):
        if not (is_wrapped or ASSIGNMENT.fullmatch(word) or "server" in word.lower()):
            continue
        name, rest = _name(word), words[at + 1 :]
        if at and (assignment := ASSIGNMENT.fullmatch(word)):
            env[assignment[1]] = assignment[3]
            continue
        is_a_value = at and words[at - 1].startswith("-") and _LAUNCH.search(" ".join(rest))
        if is_wrapped and not is_a_value and (name in _CHORES or (name == "command" and rest[:1] in (["-v"], ["-V"]))):
            head = name
            break
        if (
            is_wrapped
            and rest
            and _PROGRAM.fullmatch(name)
            and not is_flag(rest[0])
            and at
            and words[at - 1][:1] in "-/"
        ):
            continue  # the name of a session
        if is_wrapped and head == "start" and at == 1 and any(_PROGRAM.fullmatch(_name(each)) for each in rest[:3]):
            continue  # the title of a window
        found = _behind(dataclasses.replace(command, words=words[at:], env=env), is_wrapped)
        if found is not None:
            for wrapper in dict.fromkeys(map(_name, words[:at])):
                if wrapper in (*_REPEATERS, *_ENGINES, "kubectl", "apptainer", "singularity"):
                    raise command.refuse(f"a launch through this use of `{wrapper}` cannot be followed")
                if wrapper in _WITH_EFFECT or (wrapper == head and head not in _WITHOUT_EFFECT):
                    fix = "to keep it, let `bin` name a folder with a script that execs the program under it"
                    command.note(f"`{wrapper}` is left out; {fix}")
            yield from found
            return
        is_option = at and (head in ("start", "cmd") or re.match(r"[-0-9\0]", word) or words[at - 1].startswith("-"))
        is_wrapped &= bool(is_option or name in (*_WITHOUT_EFFECT, *_WITH_EFFECT))
    shown = f"`{head}`" if re.fullmatch(r"[a-z][a-z_.-]{0,19}", head) else "this command"
    if head not in _CHORES and _LAUNCH.search(" ".join(words)):
        raise command.refuse(command.doubt or f"a launch through {shown} cannot be followed; write out each launch")
    if command.stdin and _LAUNCH.search(command.stdin):
        command.note("a here-document that no shell reads is left out")
    command.note(f"{shown} is neither llama-server nor an RPC worker; left out")


def _behind(command: Statement, is_wrapped: bool) -> Iterable[Program] | None:
    """None if its first word starts no launch. `is_wrapped`: the words before that one are known to run it."""
    name, rest = _name(command.words[0]), command.words[1:]
    has_model = bool(MODEL_FLAGS & set(rest)) and is_flag(rest[0])
    if _PROGRAM.fullmatch(name) and (is_wrapped or has_model):
        return _program(command)
    if not is_wrapped:
        return None
    if name in _ENGINES and (verb := next((each for each in rest[:4] if each in ("run", "create")), None)):
        before, after = rest[: rest.index(verb)], rest[rest.index(verb) + 1 :]
        if before in ([], ["container"]):
            return programs_in(containers.run(command, name, after))
    if re.fullmatch(r"(docker|podman)-compose", name) or (name in _ENGINES and rest[:1] == ["compose"]):
        command.note("compose is not followed from here; import the compose file itself")
        return []
    if name == "ssh":
        return _ssh(command)
    if name == "start-process":
        return _start_process(command)
    if name.startswith("llama-swap"):
        return _swap(command)
    if name == "eval":
        return _nested(" ".join(rest), command)
    if name in _SHELLS:
        return _shell(command)
    if (has_model and name == "server") or (name.startswith(LIVE) and (has_model or containers.are_a_workers(rest))):
        return _program(command) if is_flag(rest[0]) else None
    return _script(command)


def _program(command: Statement) -> Iterator[Program]:
    path, *words = map(at_home, [_whole(command.words[0]), *command.words[1:]])
    if asks := _ONLY_ASKS & set(words):
        command.note(f"with {min(asks)} the program only answers and ends; left out")
        return
    folder, name = _split(command.without_placeholders(path))
    if name.lower() not in ("llama-server", "rpc-server", "ggml-rpc-server"):
        command.note(f"`{name}` is taken for llama.cpp's; it must have its usual name in the `bin` folder")
    if folder is None and is_windows_path(command.folder):  # where cmd.exe looks before PATH
        folder = "."
    folder = None if folder is None else under(at_home(command.folder), folder)
    if (container := command.container) and folder:
        if container.mounts_in(whole := f"{folder}/{name}"):
            command.note("the binaries are mounted from the host, so they are run there; the container is left out")
        elif not re.fullmatch(r"/app|\.|(/usr(/local)?)?/s?bin", folder):
            command.note(f"in the image, {folder} must be the entrypoint's folder or on PATH")
        folder = _split(container.outside(whole))[0] if container.mounts_in(whole) else None
    is_worker = bool(re.search("rpc[-_]server", name, re.I)) or (LIVE in name and containers.are_a_workers(words))
    env = {variable: at_home(value) for variable, value in command.env.items()}
    command = dataclasses.replace(command, words=words, env=env, stdin=None)
    yield Program(**vars(command), is_worker=is_worker, bin=folder)


def _nested(text: str, outer: Statement, arguments: list[str] | None = None) -> list[Program]:
    return programs_in(Shell(outer.source.reread(outer.line, text), outer, arguments))


def _shell(command: Statement) -> list[Program] | None:
    rest = command.words[1:]
    after_c = [at + 1 for at, word in enumerate(rest[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word)]
    spaced = [at for at, word in enumerate(rest) if re.search(r"\s", word)]
    is_tmux = _name(command.words[0]) == "tmux"
    if places := spaced if is_tmux else after_c:
        return _nested(rest[places[0]], command, rest[places[0] + 2 :] or None)
    operands = [word for word in rest if not word.startswith("-")]
    if command.stdin and ("-s" in rest or not operands or _name(command.words[0]) == "su"):
        return _nested(command.stdin, dataclasses.replace(command, stdin=None), operands if "-s" in rest else None)
    if is_tmux or not operands:
        return None
    return _script(dataclasses.replace(command, words=rest[rest.index(operands[0]) :]))


def _script(command: Statement) -> list[Program] | None:
    """One that a service runs is looked for. One that a script runs is followed only if it is given too."""
    path, container = command.words[0], command.container
    is_sought = path.endswith(".sh") and (container or command.service)
    source = (
        command.find(path) if is_sought else command.source.files.named(path) if "/" in path or "." in path else None
    )
    if source is command.source:
        source.is_used = False
    elif source:
        return _nested(source.text, dataclasses.replace(command, source=source, line=1), command.words[1:])
    elif is_sought and container and containers.is_ours(container.image):
        raise command.source.lacks(command.line, path)
    elif path.endswith(".sh"):
        command.note(f"{_split(path)[1]} is not read; if it starts the server or a worker, give that file too")
        return []
    return None


def _swap(command: Statement) -> list[Program]:
    options = dict(re.findall(r"\n--?(config|listen)[=\n](.*)", "\n".join(command.words)))
    if not (source := command.find(path := options.get("config", "config.yaml"))):
        raise command.source.lacks(command.line, f"llama-swap's {path}")
    return programs_in(swap.statements(source, command, options.get("listen", ":8080")))


def _ssh(command: Statement) -> list[Program]:
    words, options, host = command.words[1:], [], None
    while words and (words[0].startswith("-") or host is None):
        option = words.pop(0)
        if not option.startswith("-"):
            host = command.without_placeholders(option)
        elif found := re.fullmatch(rf"-[^-{_SSH_WITH_VALUE}]*([{_SSH_WITH_VALUE}])(.*)", option):
            given = [f"-{found[1]}{found[2]}", *([words.pop(0)] if not found[2] and words else [])]
            if found[1] in "FiJlop":
                options += given
            else:
                command.note(f"ssh's -{found[1]} is left out")
    if not words and not command.stdin:
        command.note("`ssh` runs no command here; if later lines ran on that host, give them its `host`")
        return []
    far = dataclasses.replace(command, env={}, folder="", prompt=None, host=host, ssh_args=options, container=None)
    return _nested(" ".join(words) or "sh", dataclasses.replace(far, service=None))


def _start_process(command: Statement) -> Iterator[Program]:
    values: dict[str, list[str]] = {}
    known = r"(?i)-(FilePath|ArgumentList|Args|WorkingDirectory|NoNewWindow|Wait|PassThru|WindowStyle|Redirect\w+|Verb)"
    key = "-filepath"
    for word in command.words[1:]:
        if re.fullmatch(known, word):
            key = word.lower()
        else:
            values.setdefault(key, []).append(word)
    words = values.get("-filepath", ["start"])
    arguments = split_as_windows(" ".join([*words[1:], *values.get("-argumentlist", []), *values.get("-args", [])]))
    folder = under(command.folder, values["-workingdirectory"][0]) if "-workingdirectory" in values else command.folder
    yield from _unwrap(dataclasses.replace(command, words=[words[0], *arguments], folder=folder))
