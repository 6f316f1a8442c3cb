"""A container, from the options of `docker run`. Compose files, quadlets and pods are translated to these options.

Paths and the port become the host's, by the mounts and the published ports; a path in no mount is kept, with a note.
Binaries that are mounted from the host become `bin`, and no container is used. Limits, ulimits, shm size and other
devices go to `containers.args`, unless a rig's containers differ in them. The image is not opened, so what it sets by
itself, such as a CMD, is not known.
"""

from __future__ import annotations

import dataclasses
import json
import posixpath
import re
from collections.abc import Iterator

from pytest_rig.llama.flags import is_flag, stock_flags
from pytest_rig.tools.importers.statement import Container, Service, Statement
from pytest_rig.tools.importers.words import (
    home_as_tilde,
    open_variable,
    path_from,
    split_at_colons,
    variable_name,
    with_defaults,
)

Options = dict[str, list[str]]
"""The values of each option of `docker run`, by its long name. A switch has one empty value."""

MODEL_FLAGS = {
    *("-m", "--model", "--models-preset", "--models-dir"),
    *("-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-dr", "--docker-repo"),
}
LIMIT_OPTIONS = ("--memory", "--memory-swap", "--memory-reservation", "--cpus", "--cpuset-cpus", "--cpuset-mems")
_KEPT_OPTIONS = (
    *LIMIT_OPTIONS,
    *("--cpu-shares", "--cpu-quota", "--cpu-period", "--memory-swappiness", "--pids-limit", "--ulimit", "--shm-size"),
    *("--device", "--group-add", "--cap-add", "--security-opt", "--ipc", "--runtime", "--platform"),
)
_OPTION_WITHOUT_EFFECT = re.compile(
    r"--(rm|detach|interactive|tty|init|name|replace|restart|label|log-.*|health-.*|no-healthcheck|pull|quiet|stop-.*"
    r"|network|network-alias|hostname|ip|pod|expose|sdnotify|cidfile|cgroups)"
)
_SWITCH = re.compile(
    r"--(rm|rmi|init|privileged|detach|interactive|tty|read-only|read-only-tmpfs|replace|publish-all|quiet"
    r"|no-healthcheck|no-hosts|oom-kill-disable|sig-proxy|env-host|http-proxy|tls-verify|disable-content-trust)"
)
_SHORT_SWITCHES = "ditPq"
_LONG_NAMES = {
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
_LLAMA_CPP_IMAGE = re.compile(r"(?<![a-z])llama|llama[._-]?cpp|ggml|(?<![a-z])rpc", re.I)
_OTHER_PROJECTS_IMAGE = re.compile(
    r"vllm|sglang|(?<![a-z])ollama|cpp-python|kobold|whisper|local-?ai|llama.?(index|stack)|webui", re.I
)
_SIGN_OF_LLAMA_CPP = re.compile(r"(llama|rpc)[-_]s(erver|wap)|LLAMA_ARG_|\.gguf|\.sh\b")
_GPU_DEVICE = re.compile(r"/dev/(dri|kfd|nvidia)|[\w.]+/gpu=")
_CARD = r"(?:\0\{[^}]*\}|[\w-])++(?!=)"
_CARD_LIST = re.compile(rf"(?:device=|/gpu=|/dev/nvidia(?=[0-9]))(?!all)({_CARD}(?:,{_CARD})*)")
_MAX_PORTS_IN_A_RANGE = 1000


def is_llama_cpp_image(image: str) -> bool:
    """Return whether an image's name suggests that it holds llama.cpp."""
    return bool(_LLAMA_CPP_IMAGE.search(image)) and not _OTHER_PROJECTS_IMAGE.search(image)


def are_worker_flags(words: list[str]) -> bool:
    """Return whether these arguments can only be those of an RPC worker."""
    flags = {word for word in words if is_flag(word)}
    worker_flags = stock_flags(worker=True).keys() - {"-m"}  # old workers have -m, but it far more often names a model
    return bool(flags & {"-H", "-p"}) and flags <= worker_flags


def take_options(words: list[str]) -> Options:
    """Remove the options of `docker run` from the front of `words`, and return them."""
    options: Options = {}
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            option, equals, value = word.partition("=")
            has_value = bool(equals)
        else:
            # Switches come first, then at most one option, whose value may be attached: -itp81:8080.
            letters = word[1:].lstrip(_SHORT_SWITCHES)
            if "d" in word.removesuffix(letters):
                options["--detach"] = [""]
            if not letters:
                continue
            option = f"-{letters[0]}"
            value = letters[1:].removeprefix("=")
            has_value = len(letters) > 1
        if words and not has_value and not _SWITCH.fullmatch(option):
            value = words.pop(0)
        options.setdefault(_LONG_NAMES.get(option, option), []).append(value)
    return options


def statements_of_run(command: Statement, engine: str, words: list[str]) -> Iterator[Statement]:
    """Yield the command in the container of a `docker run`, if it may be llama.cpp's. `words` are those after `run`."""
    options = take_options(words)
    is_restarted = options.get("--restart", ["no"])[-1] != "no"
    is_kept = "--detach" in options and "--rm" not in options
    if (is_restarted or is_kept) and "--name" in options and not command.service:
        service = Service(f"{engine} stop", f"{engine} start", options["--name"][-1])
        command = dataclasses.replace(command, service=service)
    image = words[0] if words else ""
    yield from statements_inside(command, Container(image, engine), options, words[1:])


def statements_inside(
    command: Statement, container: Container, options: Options, words: list[str]
) -> Iterator[Statement]:
    """Yield the command that runs in a container, if it may be llama.cpp's, and fill in `container` from `options`.

    `words` are those after the image's name. The option `--entrypoint` may hold a JSON list.
    """
    options = {option: values for option, values in options.items() if values}
    container.image = command.without_placeholders(container.image)
    words = _entrypoint_words(command, _pop_last(options, "--entrypoint")) + words
    env = {}
    if _may_be_llama_cpp(container.image, words, options):
        env = _pop_environment(command, options)
        words = _with_images_program(with_defaults(container.image), words, env)
    else:
        words = []
    if not words:
        command.note("this container is not llama.cpp's server or worker; left out")
        return
    if not re.fullmatch(r"[^-\s]\S*", container.image):
        raise command.refuse("the container's image is not named")
    if "--volumes-from" in options:
        raise command.refuse("the volumes of another container cannot be followed; mount the folders themselves")

    for host_path, target in _pop_mounts(options):
        container.mounts[posixpath.normpath(target)] = _host_folder(command, container, host_path)
    for published in options.pop("--publish", []):
        container.ports |= _published_ports(published)
    _set_network(container, options)
    env |= _pop_gpus(command, container, options)
    folder = _pop_last(options, "--workdir")
    container.options = {option: options.pop(option) for option in _KEPT_OPTIONS if options.get(option)}
    left_out = [option for option in options if options[option] and not _OPTION_WITHOUT_EFFECT.fullmatch(option)]
    if left_out:
        command.note(f"the container's {', '.join(left_out)} left out; add to `containers.args` what the server needs")
    yield dataclasses.replace(command, words=words, env=env, folder=folder, container=container)


def _pop_last(options: Options, option: str) -> str:
    """Remove an option, and return its last value, which is the one that counts. Empty if it is not given."""
    return options.pop(option, [""])[-1]


def _entrypoint_words(command: Statement, entrypoint: str) -> list[str]:
    if not entrypoint.startswith("["):
        return [entrypoint] if entrypoint else []
    try:
        return [str(word) for word in json.loads(entrypoint, strict=False)]
    except ValueError:
        raise command.refuse("the entrypoint starts with [, but is no JSON list") from None


def _may_be_llama_cpp(image: str, words: list[str], options: Options) -> bool:
    """Return whether a container is worth a closer look. Others are not refused for what cannot be read in them."""
    if is_llama_cpp_image(image) or are_worker_flags(words) or MODEL_FLAGS & set(words) or "--env-file" in options:
        return True
    return bool(_SIGN_OF_LLAMA_CPP.search(" ".join([*words, *options.get("--env", [])])))


def _with_images_program(image: str, words: list[str], env: dict[str, str]) -> list[str]:
    """Return the words with the program that the image's entrypoint starts in front. Empty if that is not ours."""
    if words and words[0].endswith("tools.sh"):  # the entrypoint of the `full` image
        words = words[1:]
        image = "llama.cpp:full"
    if words and not words[0].startswith("-"):
        return words
    if "llama-swap" in image:
        return ["llama-swap", *(words or ["-config", "/app/config.yaml"])]
    if words[:1] in (["--server"], ["-s"]) and "full" in image:
        return ["llama-server", *words[1:]]
    if _OTHER_PROJECTS_IMAGE.search(image) or re.search(r"llama\.cpp:(full|light)", image):
        return []
    if MODEL_FLAGS & set(words) or any(name.startswith("LLAMA_ARG_") for name in env):
        return ["llama-server", *words]
    if are_worker_flags(words) or re.search(r"(?<![a-z])rpc", image):
        return ["rpc-server", *words]
    return ["llama-server", *words] if is_llama_cpp_image(image) else []


def _pop_environment(command: Statement, options: Options) -> dict[str, str]:
    """Remove `--env-file` and `--env`, and return the container's environment."""
    entries = []
    for path in options.pop("--env-file", []):
        source = command.find_file(path)
        if not source:
            raise command.source.refuse_missing(command.line, path)
        # The engines take each line as it is, quotes and all.
        for line in map(str.lstrip, source.text.split("\n")):
            if line and not line.startswith("#"):
                entries.append(line)
    entries += options.pop("--env", [])

    env = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if equals:
            env[name] = value
        elif name in command.env:
            env[name] = command.env[name]
        else:
            command.note(f"the container takes {name} from the shell; add it to `env`")
    return env


def _pop_mounts(options: Options) -> list[tuple[str, str]]:
    """Remove `--volume` and `--mount`. Return each mount's path or volume on the host, and its path inside."""
    mounts = []
    for volume in options.pop("--volume", []):
        parts = split_at_colons(volume)
        if len(parts) > 1:
            mounts.append((parts[0], parts[1]))
    for mount in options.pop("--mount", []):
        source = re.search(r"(?:^|,)(?:src|source)=([^,]+)", mount)
        target = re.search(r"(?:^|,)(?:dst|dest|target|destination)=([^,]+)", mount)
        subpath = re.search(r"subpath=([^,]+)", mount)
        if source and target:
            host_path = f"{source[1]}/{subpath[1]}" if subpath else source[1]
            mounts.append((host_path, target[1]))
    return mounts


def _host_folder(command: Statement, container: Container, path: str) -> str:
    """Return the host's path for the source of a mount. A named volume becomes an open variable of the container."""
    path = home_as_tilde(command.without_placeholders(path))
    default_path = with_defaults(path)
    if volume := re.match(r"\w[\w.-]*(?=/|$)", default_path):
        name = variable_name("VOLUME_", volume[0])
        container.volumes[name] = volume[0]
        path = open_variable(name) + default_path[volume.end() :]
    elif default_path.startswith(".") and command.folder:
        # A relative default starts where the container is run. Left in the variable, it would start at rigs.toml.
        path = default_path
    return path_from(command.folder, path).rstrip("/")


def _published_ports(published: str) -> dict[str, tuple[str, str]]:
    """Read one `--publish [ADDRESS:]HOST_PORT:PORT`. Return the host's address and port by the container's port."""
    *_, address, host_port, port = ["", "", *split_at_colons(published.removesuffix("/tcp"))]
    if not host_port or port.endswith("/udp"):
        return {}
    ports = _port_range(port)
    host_ports = _port_range(host_port)
    if ports is None or host_ports is None:
        return {with_defaults(port): (address, host_port)}
    return {str(inner): (address, str(outer)) for inner, outer in zip(ports, host_ports, strict=False)}


def _port_range(text: str) -> range | None:
    """Return the ports of FIRST-LAST, or None for any other text."""
    ends = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not ends:
        return None
    return range(int(ends[1]), int(ends[2]) + 1)[:_MAX_PORTS_IN_A_RANGE]


def _set_network(container: Container, options: Options) -> None:
    """Record the container's names, and with which others it shares its loopback interface."""
    for option in ("--name", "--hostname", "--network-alias", "--ip"):
        container.names += options.get(option, [])
    if container.network:
        return
    network = options.get("--network", [""])[-1]
    if network == "host":
        container.network = "host"
    else:
        joined_container = network.partition("container:")[2]
        pod = options.get("--pod", [""])[-1]
        container.network = joined_container or pod or "".join(options.get("--name", []))


def _pop_gpus(command: Statement, container: Container, options: Options) -> dict[str, str]:
    """Remove the options that grant GPUs. If they name cards, return the variable that names the same."""
    devices = options.get("--device", [])
    requests = options.pop("--gpus", []) + [device for device in devices if _GPU_DEVICE.match(device)]
    options["--device"] = [device for device in devices if device not in requests]
    if options.get("--runtime") == ["nvidia"]:
        requests += options.pop("--runtime")
    container.has_gpus = bool(requests) or "--privileged" in options

    text = " ".join(requests)
    cards = _CARD_LIST.findall(text)
    count = re.search(r"(?:^|count=)([0-9]{1,2})\b", with_defaults(text))
    if count and not cards:
        command.note(f"the container asks for any {count[1]} GPU(s); `gpu` names the first")
        cards = [str(number) for number in range(int(count[1]))]
    if any(re.match(r"/dev/dri/\w", request) for request in requests):
        command.note("a device in /dev/dri is not told from the others; keep only its card in `gpu`")
    return {"NVIDIA_VISIBLE_DEVICES": ",".join(cards)} if cards else {}
