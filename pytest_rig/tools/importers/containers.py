"""A container, from the options of `docker run`. Compose files, quadlets and pods are put in these terms too."""

from __future__ import annotations

import dataclasses
import json
import posixpath
import re
from collections.abc import Iterator

from pytest_rig.llama.flags import is_flag, stock_flags
from pytest_rig.tools.importers.statement import Container, Service, Statement
from pytest_rig.tools.importers.words import at_home, colon_parts, live, settled, under, variable_for

Options = dict[str, list[str]]

MODEL_FLAGS = {"-m", "--model", "-hf", "--hf-repo", "--models-preset", "--models-dir"}
LIMITS = ("--memory", "--memory-swap", "--memory-reservation", "--cpus", "--cpuset-cpus", "--cpuset-mems")
_CARRIED = (
    *LIMITS,
    *("--cpu-shares", "--cpu-quota", "--cpu-period", "--memory-swappiness", "--pids-limit", "--ulimit", "--shm-size"),
    *("--device", "--group-add", "--cap-add", "--security-opt", "--ipc", "--runtime", "--platform"),
)
_WITHOUT_EFFECT = re.compile(
    r"--(rm|detach|interactive|tty|init|name|replace|restart|label|log-.*|health-.*|no-healthcheck|pull|quiet|stop-.*"
    r"|network|network-alias|hostname|ip|pod|expose|sdnotify|cidfile|cgroups)"
)
_SWITCHES = re.compile(
    r"--(rm|rmi|init|privileged|detach|interactive|tty|read-only|read-only-tmpfs|replace|publish-all|quiet|no-healthcheck"
    r"|no-hosts|oom-kill-disable|sig-proxy|env-host|http-proxy|tls-verify|disable-content-trust)"
)
_LONG = {
    "-e": "--env",
    "-v": "--volume",
    "-p": "--publish",
    "-w": "--workdir",
    "-m": "--memory",
    "-u": "--user",
    "-l": "--label",
    "-h": "--hostname",
    "-c": "--cpu-shares",
    "--net": "--network",
}
_OURS = re.compile(r"(?<![a-z])llama|llama[._-]?cpp|ggml|(?<![a-z])rpc", re.I)
_OTHERS = re.compile(
    r"vllm|sglang|(?<![a-z])ollama|cpp-python|kobold|whisper|local-?ai|llama.?(index|stack)|webui", re.I
)
_GPU_DEVICE = re.compile(r"/dev/(dri|kfd|nvidia)|[\w.]+/gpu=")


def is_ours(image: str) -> bool:
    return bool(_OURS.search(image)) and not _OTHERS.search(image)


def take_options(words: list[str]) -> Options:
    """Off the front of `words`."""
    options: Options = {}
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        if word.startswith("--"):
            option, has_value, value = word.partition("=")
        else:
            letters = word[1:].lstrip("ditPq")  # switches, then at most one option, to which its value may cling
            option, has_value, value = f"-{letters[:1]}", letters[1:], letters[1:].removeprefix("=")
        if option != "-":
            value = words.pop(0) if words and not has_value and not _SWITCHES.fullmatch(option) else value
            options.setdefault(_LONG.get(option, option), []).append(value)
    return options


def run(command: Statement, engine: str, words: list[str]) -> Iterator[Statement]:
    """`words` are those after `run`."""
    options = take_options(words)
    if options.get("--restart", ["no"])[-1] != "no" and "--name" in options and not command.service:
        service = Service(f"{engine} stop", f"{engine} start", options["--name"][-1])
        command = dataclasses.replace(command, service=service)
    yield from inside(command, Container(words[0] if words else "", engine), options, words[1:])


def inside(command: Statement, container: Container, options: Options, words: list[str]) -> Iterator[Statement]:
    """The command that runs in the container, if that may be llama.cpp's. `--entrypoint` may hold a JSON list."""
    options = {option: values for option, values in options.items() if values}
    container.image = command.without_placeholders(container.image)
    words = _entrypoint(command, options.pop("--entrypoint", [""])[-1]) + words
    signs = " ".join([*words, *options.get("--env", [])])
    has_signs = re.search(r"(llama|rpc)[-_]s(erver|wap)|LLAMA_ARG_|\.gguf|\.sh\b", signs) or MODEL_FLAGS & set(words)
    may_be_ours = is_ours(container.image) or has_signs or are_a_workers(words) or "--env-file" in options
    env = _environment(command, options) if may_be_ours else {}
    if not may_be_ours or not (words := _with_program(settled(container.image), words, env)):
        command.note("this container is not llama.cpp's server or worker; left out")
        return
    if not re.fullmatch(r"[^-\s]\S*", container.image):
        raise command.refuse("the container's image is not named")
    if "--volumes-from" in options:
        raise command.refuse("the volumes of another container cannot be followed; mount the folders themselves")
    _mounts(command, container, options)
    _network(container, options)
    env |= _gpus(command, container, options)
    folder = options.pop("--workdir", [""])[-1]
    container.options = {option: options.pop(option) for option in _CARRIED if options.get(option)}
    if rest := [option for option, values in options.items() if values and not _WITHOUT_EFFECT.fullmatch(option)]:
        command.note(f"the container's {', '.join(rest)} left out; add to `containers.args` what the server needs")
    yield dataclasses.replace(command, words=words, env=env, folder=folder, container=container)


def _entrypoint(command: Statement, text: str) -> list[str]:
    try:
        return list(map(str, json.loads(text, strict=False))) if text.startswith("[") else [text] * bool(text)
    except ValueError:
        raise command.refuse("the entrypoint starts with [, but is no JSON list") from None


def are_a_workers(words: list[str]) -> bool:
    flags = set(filter(is_flag, words))
    return bool(flags & {"-H", "-p"}) and flags <= stock_flags(worker=True).keys() - {"-m"}


def _with_program(image: str, words: list[str], env: dict[str, str]) -> list[str]:
    """With the program that the image's own entrypoint starts."""
    if words[:1] and words[0].endswith("tools.sh"):
        words, image = words[1:], "llama.cpp:full"
    if words and not words[0].startswith("-"):
        return words
    has_model = MODEL_FLAGS & set(words) or any(name.startswith("LLAMA_ARG_") for name in env)
    if "llama-swap" in image:
        return ["llama-swap", *(words or ["-config", "/app/config.yaml"])]
    if words[:1] in (["--server"], ["-s"]) and "full" in image:
        return ["llama-server", *words[1:]]
    if _OTHERS.search(image) or re.search(r"llama\.cpp:(full|light)", image):
        return []
    if not has_model and (are_a_workers(words) or re.search(r"(?<![a-z])rpc", image)):
        return ["rpc-server", *words]
    return ["llama-server", *words] if has_model or is_ours(image) else []


def _environment(command: Statement, options: Options) -> dict[str, str]:
    entries = []
    for path in options.pop("--env-file", []):  # the engines take its lines as they are, quotes and all
        if not (source := command.find(path)):
            raise command.source.lacks(command.line, path)
        entries += [line for line in map(str.lstrip, source.text.split("\n")) if line and line[0] != "#"]
    env = {}
    for name, equals, value in (entry.partition("=") for entry in entries + options.pop("--env", [])):
        if equals or name in command.env:
            env[name] = value if equals else command.env[name]
        else:
            command.note(f"the container takes {name} from the shell; add it to `env`")
    return env


def _mounts(command: Statement, container: Container, options: Options) -> None:
    pairs = [parts[:2] for parts in map(colon_parts, options.pop("--volume", [])) if parts[1:]]
    for mount in options.pop("--mount", []):
        outer, inner = (
            re.search(rf"(?:^|,)(?:{keys})=([^,]+)", mount) for keys in ("src|source", "dst|dest|target|destination")
        )
        below = re.search(r"subpath=([^,]+)", mount)
        pairs += [[outer[1] + (f"/{below[1]}" if below else ""), inner[1]]] if outer and inner else []
    for path, target in pairs:
        path = at_home(command.without_placeholders(path))
        if volume := re.match(r"\w[\w.-]*(?=/|$)", settled(path)):
            name = variable_for("VOLUME_", volume[0])
            container.volumes[name] = volume[0]
            path = live(name) + settled(path)[volume.end() :]
        elif settled(path).startswith(".") and command.folder:
            path = settled(path)  # its default starts where the container is run, and not at rigs.toml
        container.mounts[posixpath.normpath(target)] = under(command.folder, path).rstrip("/")


def _network(container: Container, options: Options) -> None:
    for published in options.pop("--publish", []):
        *address, outer, inner = ["", "", *colon_parts(published.removesuffix("/tcp"))]
        if outer and not inner.endswith("/udp"):
            ranges = [re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", each) for each in (inner, outer)]
            each = [list(map(str, range(int(r[1]), int(r[2]) + 1)[:1000])) for r in ranges if r]
            pairs = zip(*each, strict=False) if len(each) == 2 else [(settled(inner), outer)]
            container.ports |= {port: (address[-1], host_port) for port, host_port in pairs}
    container.names += [n for key in ("--name", "--hostname", "--network-alias", "--ip") for n in options.get(key, [])]
    network = options.get("--network", [""])[-1]
    shared = network if network == "host" else network.partition("container:")[2] or options.get("--pod", [""])[-1]
    container.network = container.network or shared or "".join(options.get("--name", []))


def _gpus(command: Statement, container: Container, options: Options) -> dict[str, str]:
    devices = options.get("--device", [])
    wanted = [*options.pop("--gpus", []), *filter(_GPU_DEVICE.match, devices)]
    options["--device"] = [device for device in devices if device not in wanted]
    if options.get("--runtime") == ["nvidia"]:
        wanted += options.pop("--runtime")
    container.has_gpus = bool(wanted) or "--privileged" in options
    card = r"(?:\0\{[^}]*\}|[\w-])++(?!=)"
    cards = re.findall(rf"(?:device=|/gpu=|/dev/nvidia(?=[0-9]))(?!all)({card}(?:,{card})*)", " ".join(wanted))
    if not cards and (count := re.search(r"(?:^|count=)([0-9]{1,2})\b", settled(" ".join(wanted)))):
        command.note(f"the container asks for any {count[1]} GPU(s); `gpu` names the first")
        cards = list(map(str, range(int(count[1]))))
    if any(re.match(r"/dev/dri/\w", device) for device in wanted):
        command.note("a device in /dev/dri is not told from the others; keep only its card in `gpu`")
    return {"NVIDIA_VISIBLE_DEVICES": ",".join(cards)} if cards else {}
