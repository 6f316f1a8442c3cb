"""Finds llama.cpp's programs among commands, also behind wrappers such as ssh, docker, `bash -c` and numactl."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable

from pytest_rig.llama.flags import is_flag, stock_flags
from pytest_rig.tools.importers import containers, llama_swap, nssm, windows_launchers
from pytest_rig.tools.importers.batch import Batch
from pytest_rig.tools.importers.containers import MODEL_FLAGS
from pytest_rig.tools.importers.posix_flow import Shell
from pytest_rig.tools.importers.powershell import PowerShell
from pytest_rig.tools.importers.script import MAX_WORDS, Script
from pytest_rig.tools.importers.statement import Program, Statement
from pytest_rig.tools.importers.words import (
    ASSIGNMENT,
    OPEN,
    home_as_tilde,
    is_windows_path,
    path_from,
    program_name,
    program_path,
    split_program,
)

_MAX_LAUNCHES = 500
_LLAMA_PROGRAM = re.compile(r"[\w.-]*(llama|rpc)[-_]server[\w-]*", re.I)
_LAUNCH_IN_TEXT = re.compile(
    r"((llama|rpc)[-_]server(\.exe)?\"?|\bllama(\.exe)?\"? +server?) +(-[mHp]|-hf|--(model|hf-repo|host|port)) ", re.I
)
_HARMLESS_WRAPPERS = (
    *("exec", "nohup", "env", "time", "setsid", "stdbuf", "command", "call", "screen", "wsl", "sshpass"),
    *("caffeinate", "tini", "dumb-init"),
)
_WRAPPERS_WITH_EFFECT = (
    *("numactl", "taskset", "nice", "ionice", "chrt", "sudo", "doas", "timeout", "prime-run", "systemd-run"),
)
"""These change how the program runs, so the user is told that they are left out."""
_NEVER_LAUNCH = (
    *("echo", "printf", "sleep", "wait", "set", "pause", "trap", "write-host", "start-sleep", "log", "logger", "cat"),
    *("pkill", "pgrep", "killall", "grep", "sed", "cp", "mv", "ln", "rm", "install", "chmod", "systemctl", "tee"),
    *("journalctl", "which", "make", "cmake", "ldd", "ls", "test", "[", "[[", "read", "alias", "taskkill"),
)
"""Commands that may mention llama-server without running it."""
_ENGINES = ("docker", "podman", "nerdctl")
_OPAQUE_WRAPPERS = (
    *("xargs", "parallel", "pdsh", "pssh", "parallel-ssh", "clush", "mpirun", "ansible", "psexec"),
    *(*_ENGINES, "kubectl", "apptainer", "singularity"),
)
"""These run a program several times, or in a place that we cannot see. An engine's `run` is the exception."""
_CHANGE_THE_USER = ("sudo", "doas", "su", "runuser")
_SHELLS = ("sh", "bash", "zsh", "dash", "ash", "tmux", "su", "runuser")
_SCRIPT_READERS: dict[str, type[Script]] = {".sh": Shell, ".bat": Batch, ".cmd": Batch, ".ps1": PowerShell}
_SSH_OPTIONS_WITH_VALUE = "BbcDEeFIiJLlmOoPpRSWw"
_SSH_OPTIONS_TO_KEEP = "FiJlop"
_FLAGS_THAT_ONLY_PRINT = {
    *("--version", "-h", "--help", "--usage", "--list-devices", "-cl", "--cache-list", "--completion-bash"),
}
_FOLDERS_ON_AN_IMAGES_PATH = re.compile(r"/app|\.|(/usr(/local)?)?/s?bin")


def programs_in(commands: Iterable[Statement]) -> list[Program]:
    """Return each start of llama-server or of a worker that the commands make. Other commands are noted."""
    programs: list[Program] = []
    previous: Program | None = None  # the program of the command before, if it had one
    for command in nssm.with_services_merged(commands):
        if len(command.words) > MAX_WORDS:
            raise command.refuse(f"has more than {MAX_WORDS} words; is it a launch command?")
        command = _with_plain_dashes(command)
        if not is_flag(command.words[0]):
            found = _programs_behind_wrappers(command)
            # A function or a loop may start the same launch again.
            programs += [program for program in found if dataclasses.replace(program, doubt=None) not in programs]
            previous = found[-1] if found else None
        elif previous:
            command.note("the line before does not continue into these flags; they were added to it anyway")
            previous.words += command.words
            previous.doubt = previous.doubt or command.doubt
        elif MODEL_FLAGS & set(command.words):
            previous = Program(**vars(command))
            programs.append(previous)
        else:
            command.note("these flags follow no llama.cpp program; left out")
        if len(programs) > _MAX_LAUNCHES:
            raise command.refuse(f"has more than {_MAX_LAUNCHES} launches")
    return programs


def _with_plain_dashes(command: Statement) -> Statement:
    """Return a copy of the command with plain dashes. Word processors turn both - and -- into a typographic dash."""
    words = []
    for word in command.words:
        if re.match("[\u2010-\u2014\u2212][A-Za-z]", word):
            command.note("a typographic dash was read as a plain one")
            short_flag = "-" + word[1:]
            is_short = short_flag in stock_flags() or short_flag in stock_flags(worker=True)
            word = short_flag if is_short else "-" + short_flag
        words.append(word)
    return dataclasses.replace(command, words=words)


def _programs_behind_wrappers(command: Statement) -> list[Program]:
    """Return the programs that a command starts, by trying each of its words in turn as the real command."""
    words = command.words
    env = dict(command.env)
    follows_known_wrappers = True  # whether all the words so far are known wrappers, or their options
    user = command.user
    for index, word in enumerate(words):
        if index and (assignment := ASSIGNMENT.fullmatch(word)):  # as after `env` or `sudo`
            env[assignment["name"]] = assignment["value"]
            continue
        if (
            not follows_known_wrappers
            and "server" not in word.lower()
            and not _is_llama_serve(words[index : index + 2])
        ):
            continue
        if follows_known_wrappers and _never_launches(words, index):
            _note_left_out(command, program_name(word))
            return []
        if follows_known_wrappers and _is_session_name(words, index):
            continue
        inner = dataclasses.replace(command, words=words[index:], env=env, user=user)
        programs = _programs_of(inner) if follows_known_wrappers else _programs_after_unknown_wrapper(inner)
        if programs is not None:
            _check_wrappers(command, words[:index])
            return programs
        if program_name(word) in _CHANGE_THE_USER:
            user = _user_named_by(words[index:])
        if not _is_wrapper_or_its_option(words, index):
            follows_known_wrappers = False

    name = program_name(words[0])
    if _LAUNCH_IN_TEXT.search(" ".join(words)):
        problem = f"a launch through {_for_message(name)} cannot be followed; write out each launch"
        raise command.refuse(command.doubt or problem)
    if any(_LLAMA_PROGRAM.search(word) for word in words[1:]):
        command.note(f"{_for_message(name)} is given llama.cpp's program; if it starts it, write out that launch")
    else:
        _note_left_out(command, name)
    return []


def _is_llama_serve(words: list[str]) -> bool:
    """Return whether the words start the server of the unified program. A variable may hold that program's path."""
    if words[1:2] not in (["serve"], ["server"]):
        return False
    name = program_name(words[0])
    return name == "llama" or (name.startswith(OPEN) and _names_a_model(words[2:]))


def _user_named_by(words: list[str]) -> str:
    """Return the user as whom sudo, su or the like, which is the first word, runs its command."""
    name = program_name(words[0])
    for previous, word in itertools.pairwise(words):
        if re.fullmatch(r"-[A-Za-z]*u|--user", previous):
            return word
        if attached := re.fullmatch(r"(?:--user=|-u)(.+)", word):
            return attached[1]
        if not word.startswith("-") and previous not in ("-c", "-s", "-g"):
            return word if name in ("su", "runuser") else "root"
    return "root"


def _is_wrapper_or_its_option(words: list[str], index: int) -> bool:
    if program_name(words[index]) in (*_HARMLESS_WRAPPERS, *_WRAPPERS_WITH_EFFECT):
        return True
    is_option_or_number = re.match(r"[-0-9\0]", words[index])
    return index > 0 and bool(is_option_or_number or words[index - 1].startswith("-"))


def _never_launches(words: list[str], index: int) -> bool:
    """Return whether the word at `index` is a command such as `echo`, whose arguments are not run."""
    name = program_name(words[index])
    rest = words[index + 1 :]
    if index and words[index - 1].startswith("-") and _LAUNCH_IN_TEXT.search(" ".join(rest)):
        return False  # it is an option's value, as in `screen -S test llama-server ...`
    return name in _NEVER_LAUNCH or (name == "command" and rest[:1] in (["-v"], ["-V"]))


def _is_session_name(words: list[str], index: int) -> bool:
    """Return whether the word at `index` is like the first llama-server in `screen -S llama-server ./llama-server`."""
    if not 0 < index < len(words) - 1 or not _LLAMA_PROGRAM.fullmatch(program_name(words[index])):
        return False
    return words[index - 1].startswith(("-", "/")) and not is_flag(words[index + 1])


def _check_wrappers(command: Statement, words_before_program: list[str]) -> None:
    """Refuse a wrapper that hides where or how often the program runs, and note one that changes how it runs."""
    for index, name in enumerate(map(program_name, words_before_program)):
        if name in _OPAQUE_WRAPPERS:
            raise command.refuse(f"a launch through this use of `{name}` cannot be followed")
        if name in _WRAPPERS_WITH_EFFECT or (index == 0 and name not in _HARMLESS_WRAPPERS):
            fix = "to keep it, let `bin` name a folder with a script that execs the program under it"
            command.note(f"`{name}` is left out; {fix}")


def _for_message(name: str) -> str:
    """Return how a message calls a command. Only what looks like a program's name is shown: the rest may be secret."""
    return f"`{name}`" if re.fullmatch(r"[a-z][a-z_.-]{0,19}", name) else "this command"


def _note_left_out(command: Statement, name: str) -> None:
    if command.stdin and _LAUNCH_IN_TEXT.search(command.stdin):
        command.note("a here-document that no shell reads is left out")
    if OPEN in name and command.doubt:
        command.note(f"this command's program is not known: {command.doubt}")
    else:
        command.note(f"{_for_message(name)} is neither llama-server nor an RPC worker; left out")


def _names_a_model(arguments: list[str]) -> bool:
    return bool(MODEL_FLAGS & set(arguments)) and is_flag(arguments[0])


def _programs_after_unknown_wrapper(command: Statement) -> list[Program] | None:
    """Return the launch if the command is llama-server with a model, and otherwise None."""
    path, *arguments = command.words
    if _is_llama_serve(command.words):
        return _as_program(command) if _names_a_model(arguments[1:]) else None
    if not _LLAMA_PROGRAM.fullmatch(program_name(path)):
        return None
    if "--" in arguments:  # as in `pm2 start llama-server --name chat -- -m model.gguf`
        arguments = arguments[arguments.index("--") + 1 :]
    if not _names_a_model(arguments):
        return None
    return _as_program(dataclasses.replace(command, words=[path, *arguments]))


def _programs_of(command: Statement) -> list[Program] | None:
    """Return the programs that a command starts. None if its first word is nothing that we know how to follow."""
    name = program_name(command.words[0])
    arguments = command.words[1:]
    if _LLAMA_PROGRAM.fullmatch(name) or _is_llama_serve(command.words):
        return _as_program(command)
    if re.fullmatch(r"(docker|podman)-compose", name) or (name in _ENGINES and arguments[:1] == ["compose"]):
        command.note("compose is not followed from here; import the compose file itself")
        return []
    if name in _ENGINES:
        return _container_programs(command, name)
    if name == "ssh":
        return _ssh_programs(command)
    if name.startswith("llama-swap"):
        return _llama_swap_programs(command)
    if name == "eval":
        return _programs_in_text(" ".join(arguments), command)
    if name in _SHELLS:
        if name in _CHANGE_THE_USER:
            command = dataclasses.replace(command, user=_user_named_by(command.words))
        return _shell_programs(command)
    inner_commands = windows_launchers.commands_behind(command)
    if inner_commands is not None:
        return programs_in(inner_commands)

    # Old builds call the program `server`. And where a variable holds its name, only the flags can tell.
    if name == "server" and _names_a_model(arguments):
        return _as_program(command)
    if name.startswith(OPEN) and (_names_a_model(arguments) or containers.are_worker_flags(arguments)):
        return _as_program(command) if is_flag(arguments[0]) else None
    return _script_programs(command)


def _as_program(command: Statement) -> list[Program]:
    """Return a command that starts with llama-server, `llama serve` or a worker as a Program, unless it only prints."""
    is_unified = _is_llama_serve(command.words)
    path = home_as_tilde(program_path(command.words[0]))
    arguments = [home_as_tilde(word) for word in command.words[2 if is_unified else 1 :]]
    if printing_flags := _FLAGS_THAT_ONLY_PRINT & set(arguments):
        command.note(f"with {min(printing_flags)} the program only answers and ends; left out")
        return []
    folder, name = split_program(command.without_placeholders(path))
    if name.lower() not in ("llama", "llama-server", "rpc-server", "ggml-rpc-server"):
        command.note(f"`{name}` is taken for llama.cpp's; it must have its usual name in the `bin` folder")
    is_worker = bool(re.search("rpc[-_]server", name, re.I))
    if OPEN in name and containers.are_worker_flags(arguments):
        is_worker = True
    env = {variable: home_as_tilde(value) for variable, value in command.env.items()}
    launch = dataclasses.replace(command, words=arguments, env=env, stdin=None, windows_line="")
    return [Program(**vars(launch), is_worker=is_worker, is_unified=is_unified, bin=_bin_folder(command, folder, name))]


def _bin_folder(command: Statement, folder: str | None, name: str) -> str | None:
    """Return the host's folder of a program whose path has this folder. None if it is on PATH or in an image."""
    if folder is None and is_windows_path(command.folder):
        folder = "."  # cmd.exe looks there before it looks on PATH
    if folder is None:
        return None
    folder = path_from(home_as_tilde(command.folder), folder)
    container = command.container
    if not container:
        return folder
    path = f"{folder}/{name}"
    if container.mounts_in(path):
        command.note("the binaries are mounted from the host, so they are run there; the container is left out")
        host_folder, _ = split_program(container.with_host_paths(path))
        return host_folder
    if not _FOLDERS_ON_AN_IMAGES_PATH.fullmatch(folder):
        command.note(f"in the image, {folder} must be the entrypoint's folder or on PATH")
    return None


def _programs_in_text(text: str, outer: Statement, arguments: list[str] | None = None) -> list[Program]:
    """Return the programs in a text that `outer` hands to a POSIX shell."""
    outer.source.count_reread(outer.line, text)
    return programs_in(Shell(text, outer, arguments))


def _container_programs(command: Statement, engine: str) -> list[Program] | None:
    """Follow `docker run` or `docker create`. None for any other use of the engine."""
    words = command.words[1:]
    if words[:1] == ["container"]:
        words = words[1:]
    if words[:1] not in (["run"], ["create"]):
        return None
    return programs_in(containers.statements_of_run(command, engine, words[1:]))


def _shell_programs(command: Statement) -> list[Program] | None:
    """Follow a shell, tmux or su into the text, the stdin or the script that it runs. None if it has none."""
    name = program_name(command.words[0])
    arguments = command.words[1:]
    for index, word in enumerate(arguments):
        if name == "tmux":
            is_text = re.search(r"\s", word)
        else:
            is_text = re.fullmatch(r"-[a-z]*c[a-z]*", arguments[index - 1]) if index else None
        if is_text:
            # The word after the text becomes $0, and those after that $1 and so on.
            return _programs_in_text(word, command, arguments[index + 2 :] or None)

    operands = [word for word in arguments if not word.startswith("-")]
    if command.stdin and ("-s" in arguments or not operands or name == "su"):
        outer = dataclasses.replace(command, stdin=None)
        return _programs_in_text(command.stdin, outer, operands if "-s" in arguments else None)
    if name == "tmux" or not operands:
        return None
    return _script_programs(dataclasses.replace(command, words=arguments[arguments.index(operands[0]) :]))


def _script_programs(command: Statement) -> list[Program] | None:
    """Follow a command into the script that it runs. None if its first word is no script that we know of.

    A script that a service or a container runs is looked for on the disk. Any other is read only if it was given.
    """
    path = command.words[0]
    container = command.container
    is_looked_for = path.endswith(".sh") and (container or command.service)
    source = None
    if is_looked_for:
        source = command.find_file(path)
    elif "/" in path or "." in path:
        source = command.source.files.given_copy_of(path)

    if source is command.source:  # a script that mentions its own name
        source.is_included = False
        return None
    if source:
        source.count_reread(1, source.text)
        reader = _SCRIPT_READERS.get(source.path.suffix.lower(), Shell)
        return programs_in(reader(source.text, dataclasses.replace(command, source=source, line=1), command.words[1:]))
    if is_looked_for and container and containers.is_llama_cpp_image(container.image):
        raise command.source.refuse_missing(command.line, path)
    if path.lower().endswith(tuple(_SCRIPT_READERS)):
        _, name = split_program(path)
        command.note(f"{name} is not read; if it starts the server or a worker, give that file too")
        return []
    return None


def _llama_swap_programs(command: Statement) -> list[Program]:
    """Follow llama-swap into its configuration."""
    options = dict(re.findall(r"\n--?(config|listen)[=\n](.*)", "\n".join(command.words)))
    path = options.get("config", "config.yaml")
    source = command.find_file(path)
    if not source:
        raise command.source.refuse_missing(command.line, f"llama-swap's {path}")
    return programs_in(llama_swap.statements(source, command, options.get("listen", llama_swap.DEFAULT_LISTEN)))


def _ssh_programs(command: Statement) -> list[Program]:
    """Follow ssh into the command or the here-document that it runs on another host."""
    words = command.words[1:]
    options = []
    host = None
    while words and (words[0].startswith("-") or host is None):
        word = words.pop(0)
        if not word.startswith("-"):
            host = command.without_placeholders(word)
            continue
        # Switches may stand before the one letter that takes a value, as in -tp22.
        letters = _SSH_OPTIONS_WITH_VALUE
        option = re.fullmatch(rf"-[^-{letters}]*(?P<letter>[{letters}])(?P<attached>.*)", word)
        if not option:
            continue
        option_words = [f"-{option['letter']}{option['attached']}"]
        if not option["attached"] and words:
            option_words.append(words.pop(0))
        if option["letter"] in _SSH_OPTIONS_TO_KEEP:
            options += option_words
        else:
            command.note(f"ssh's -{option['letter']} is left out")

    if not words and not command.stdin:
        command.note("`ssh` runs no command here; if later lines ran on that host, give them its `host`")
        return []
    remote = dataclasses.replace(
        command, host=host, ssh_args=options, env={}, folder="", prompt=None, container=None, service=None, user=None
    )
    return _programs_in_text(" ".join(words) or "sh", remote)
