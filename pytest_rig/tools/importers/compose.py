"""The services of compose files, each translated to the options of `docker run`.

`${...}` with .env, env_file, anchors, extends, include and the override file are understood. Files from one folder are
merged in the order given. volumes_from is refused, as it hides where a path is.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from pytest_rig.tools.importers import containers
from pytest_rig.tools.importers.compose_project import load_project, read_dotenv
from pytest_rig.tools.importers.source import Source, needs_file
from pytest_rig.tools.importers.statement import Container, Service, Statement
from pytest_rig.tools.importers.words import OPEN, path_from, split_at_colons, with_defaults
from pytest_rig.tools.importers.yaml_tables import Table

_MAX_SERVICES = 300
_KEYS_NAMED_LIKE_OPTIONS = (
    *("cpus", "cpu_shares", "cpu_quota", "cpu_period", "shm_size", "pids_limit", "group_add", "cap_add"),
    *("security_opt", "ipc", "runtime", "platform", "hostname", "volumes_from", "user"),
)
_OPTION_BY_KEY = {
    "container_name": "--name",
    "working_dir": "--workdir",
    "cpuset": "--cpuset-cpus",
    "mem_limit": "--memory",
    "memswap_limit": "--memory-swap",
    "mem_reservation": "--memory-reservation",
    "network_mode": "--network",
    **{key: "--" + key.replace("_", "-") for key in _KEYS_NAMED_LIKE_OPTIONS},
}
_OTHER_KNOWN_KEY = re.compile(
    r"image|build|command|entrypoint|environment|env_file|volumes|ports|devices|ulimits|deploy|gpus|networks|secrets"
    r"|configs|privileged|restart|depends_on|healthcheck|labels|logging|expose|profiles|tty|stdin_open|init|links"
    r"|pull_policy|stop_\w+|extends|x-.*"
)
"""The keys of a service that are read in their own way, or that do not affect the launch."""


def statements(sources: Sequence[Source]) -> Iterator[Statement]:
    """Yield the command of each service that may be llama.cpp's. The files of one folder are one project."""
    by_folder: dict[str, list[Source]] = {}
    for source in sources:
        by_folder.setdefault(source.folder, []).append(source)
    for files in by_folder.values():
        yield from _Project(_in_merge_order(files)).statements()


def _in_merge_order(sources: list[Source]) -> list[Source]:
    """Return a project's files with the overrides last. Beside a lone compose.yaml, its override file is looked for."""
    usual_name = re.fullmatch(r"(?P<stem>(?:docker-)?compose)\.ya?ml", sources[0].path.name)
    if len(sources) == 1 and usual_name:
        stem = f"{sources[0].folder}/{usual_name['stem']}"
        files = sources[0].files
        override = files.at_path(f"{stem}.override.yml") or files.at_path(f"{stem}.override.yaml")
        if override:
            return [sources[0], override]
    return sorted(sources, key=lambda source: ".override." in source.path.name)


class _Project:
    """The services of one `docker compose -f A -f B`."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._folder = sources[0].folder
        for later in sources[1:]:
            later.is_included = True
            later.note(0, f"merged into {sources[0].path.name}, as compose does it")
        files = sources[0].files
        dotenv = files.find(f"{self._folder}/.env") if self._folder else files.given_copy_of(".env")
        self._variables = read_dotenv(dotenv, {})
        self._table = load_project(sources, self._variables)
        self._services = self._table.table("services")
        if len(self._services) > _MAX_SERVICES:
            raise self._table.refuse("services", f"has more than {_MAX_SERVICES} entries")
        self._host_names = {name: self._host_names_of(name) for name in self._services}

    def statements(self) -> Iterator[Statement]:
        for name in self._services:
            yield from self._service_statements(name)

    def _host_names_of(self, name: str) -> list[str]:
        """Return all the names and addresses by which the other services reach one."""
        service = self._services.table(name)
        names = [name, *service.texts("container_name"), *service.texts("hostname")]
        if isinstance(service.get("networks"), Table):
            for network_name in service.table("networks"):
                network = service.table("networks", network_name)
                names += network.texts("aliases") + network.texts("ipv4_address")
        for other in self._services:
            for link in self._services.table(other).texts("links"):
                if link.startswith(f"{name}:"):
                    names.append(link.partition(":")[2])
        return names

    def _service_statements(self, name: str) -> Iterator[Statement]:
        """Yield the command of one service, if it may be llama.cpp's."""
        service = self._services.table(name)
        place = dataclasses.replace(
            service.place_of("command"),
            folder=self._folder,
            env=self._variables,
            service=self._controls(name),
            title=name,
            origin=self._sources[0],
        )
        words = _command_words(service, "command")
        # With `network_mode: service:other`, the names and the ports are that other service's.
        network_owner = service.text("network_mode").partition("service:")[2] or name

        options = _plain_options(service)
        options["--entrypoint"] = [json.dumps(_command_words(service, "entrypoint"))]
        options["--volume"] = self._volumes(service) + self._secrets_and_configs(service)
        options["--publish"] = [_port_text(port) for port in self._services.table(network_owner).as_list("ports")]
        options["--env"], missing_files = self._environment(service)

        container = Container(self._image(name), names=self._host_names.get(network_owner, []))
        container.network = "host" if options["--network"] == ["host"] else f"{self._folder}:{network_owner}"
        for names in self._host_names.values():
            container.neighbours += names

        for statement in containers.statements_inside(place, container, options, words):
            if missing_files:
                statement.doubt = needs_file(missing_files[0])
            if "image" not in service:
                place.note("the service has no `image`; it is given the name under which docker compose builds it")
            yield statement

    def _controls(self, name: str) -> Service | None:
        """Return how a service is stopped and started. None for stdin, since compose needs the file's path."""
        if not self._folder:
            return None
        words = ["docker", "compose"]
        for source in self._sources:
            words += ["-f", os.path.abspath(source.path)]
        compose = shlex.join(words)
        return Service(f"{compose} stop", f"{compose} start", name)

    def _image(self, name: str) -> str:
        """Return a service's image. One that compose builds is called PROJECT-SERVICE."""
        service = self._services.table(name)
        if service.text("image") or "build" not in service:
            return service.text("image")
        project = self._table.text("name") or self._variables.get("COMPOSE_PROJECT_NAME")
        project = with_defaults(project or os.path.basename(self._folder)).lower()
        project = re.sub(r"[^a-z0-9_-]", "", project).lstrip("_-")
        return f"{project}-{name}"

    def _environment(self, service: Table) -> tuple[list[str], list[str]]:
        """Return a service's values for `--env`, and the paths of its required `env_file`s that are not here."""
        env: dict[str, str | None] = {}
        missing_files = []
        for env_file in service.as_list("env_file"):
            source = service.source.files.find(env_file.path)
            env |= read_dotenv(source, self._variables)
            if env_file.is_required and not source:
                missing_files.append(env_file.path)
        environment = service.table("environment")
        for name in environment:
            env[name] = None if environment[name] is None else environment.text(name)
        entries = [name if value is None else f"{name}={value}" for name, value in env.items()]
        return entries, missing_files

    def _volumes(self, service: Table) -> list[str]:
        """Return a service's volumes. A named one that only binds a folder of the host becomes that folder."""
        volumes = []
        for volume in service.texts("volumes"):
            source, *rest = split_at_colons(volume)
            if OPEN not in source:
                driver_options = self._table.table("volumes", source, "driver_opts")
                if "bind" in driver_options.text("o"):
                    source = path_from(self._folder, driver_options.text("device"))
            volumes.append(":".join([source, *rest]))
        return volumes

    def _secrets_and_configs(self, service: Table) -> list[str]:
        """Return a service's secrets and configs as volumes. One that is no file is treated as a named volume."""
        volumes = []
        for key, default_folder in (("secrets", "/run/secrets"), ("configs", "/")):
            for item in service.as_list(key):
                name = item.text("source") if isinstance(item, Table) else str(item)
                target = item.text("target") if isinstance(item, Table) else ""
                path = self._table.table(key, name).text("file")
                source = path_from(self._folder or ".", path) if path else name
                volumes.append(f"{source}:{path_from(default_folder, target or name)}")
        return volumes


def _command_words(service: Table, key: str) -> list[str]:
    """Return the words of `command` or `entrypoint`, which may be one text or a list."""
    if isinstance(service.get(key), str):
        return service.split_command(key, service.text(key))
    return service.texts(key)


def _port_text(port: object) -> str:
    if isinstance(port, Table):
        return f"{port.text('host_ip')}:{port.text('published')}:{port.text('target')}"
    return str(port)


def _plain_options(service: Table) -> containers.Options:
    """Return the options that follow from the service's table alone: its limits, devices and simple keys."""
    options = {option: service.texts(key) for key, option in _OPTION_BY_KEY.items()}
    resources = service.table("deploy", "resources")
    for key in ("memory", "cpus"):
        if limit := resources.table("limits").texts(key):
            options[f"--{key}"] = limit
    options["--ulimit"] = [_ulimit_text(name, limit) for name, limit in service.table("ulimits").items()]
    options["--device"] = [_device_text(device) for device in service.as_list("devices")]
    options["--privileged"] = [""] if service.get("privileged") == "true" else []

    options["--gpus"] = []
    for request in resources.table("reservations").tables("devices") + service.as_list("gpus"):
        if not isinstance(request, Table):
            options["--gpus"].append(str(request) or "all")
        elif request.get("driver") == "cdi":
            options["--device"] += request.texts("device_ids")
        elif request.texts("device_ids"):
            options["--gpus"].append("device=" + ",".join(request.texts("device_ids")))
        else:
            options["--gpus"].append(request.text("count") or "all")

    # An unknown key is passed on as an unknown option, so that the user is told that it is left out.
    for key in service:
        if key not in _OPTION_BY_KEY and not _OTHER_KNOWN_KEY.fullmatch(key):
            options[f"--{key}"] = ["?"]
    return options


def _ulimit_text(name: str, limit: object) -> str:
    if isinstance(limit, Table):
        return f"{name}={limit.text('soft')}:{limit.text('hard')}"
    return f"{name}={limit}"


def _device_text(device: object) -> str:
    return device.text("source") if isinstance(device, Table) else str(device)
