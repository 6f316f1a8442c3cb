"""Compose files: merged, extended and filled in as compose does it."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dotenv.parser import parse_stream

from pytest_rig.tools.importers import containers
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Container, Service, Statement
from pytest_rig.tools.importers.tree import Tree, document, rewritten
from pytest_rig.tools.importers.words import LIVE, NAME, colon_parts, live, live_or_default, settled, under

_VARIABLE = re.compile(rf"\$(?:\$|({NAME})|\{{({NAME})(?:(:?)([-+?])((?:\$\{{[^{{}}]*\}}|[^}}])*+))?\}}|\{{)")
_MOST = 300
_OPTIONS = {
    "container_name": "--name",
    "working_dir": "--workdir",
    "cpuset": "--cpuset-cpus",
    "mem_limit": "--memory",
    "memswap_limit": "--memory-swap",
    "mem_reservation": "--memory-reservation",
    "network_mode": "--network",
    **{key: f"--{key.replace('_', '-')}" for key in ("cpus", "cpu_shares", "cpu_quota", "cpu_period", "shm_size")},
    **{key: f"--{key.replace('_', '-')}" for key in ("pids_limit", "group_add", "cap_add", "security_opt", "ipc")},
    **{key: f"--{key.replace('_', '-')}" for key in ("runtime", "platform", "hostname", "volumes_from", "user")},
}
_READ = re.compile(
    r"image|build|command|entrypoint|environment|env_file|volumes|ports|devices|ulimits|deploy|gpus|networks|secrets"
    r"|configs|privileged|restart|depends_on|healthcheck|labels|logging|expose|profiles|tty|stdin_open|init|links"
    r"|pull_policy|stop_\w+|extends|x-.*"
)


def _filled(text: str, known: Mapping[str, str], source: Source) -> str:
    def value(found: re.Match[str]) -> str:
        name, colon, operator = found[1] or found[2], found[3], found[4]
        if found[0] == "${":
            raise source.refuse(0, "has a ${...} that compose cannot read; for a shell's own, write $${...}")
        if not name:
            return "$"
        other = _filled(found[5] or "", known, source)
        is_set = bool(known.get(name)) if colon else name in known
        if operator == "+":
            if name not in known:
                source.note(0, f"{name} is taken to be unset, since no .env file sets it")
            return other * is_set
        if operator == "-" and not is_set:
            return other if name in known or re.search(r"[\s'\"]", other) else live_or_default(name, other)
        return (
            source.reread(0, known[name]) if name in known else (source.folder or ".") if name == "PWD" else live(name)
        )

    return _VARIABLE.sub(value, text)


def _dotenv(source: Source | None, known: Mapping[str, str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in parse_stream(io.StringIO(source.text.replace("\u00a0", " ") if source else "")):
        if source and entry.error:
            raise source.refuse(entry.original.line, "is not NAME=value")
        if source and entry.key and entry.value is not None:
            is_plain = entry.original.string.partition("=")[2].lstrip().startswith("'")
            values[entry.key] = entry.value if is_plain else _filled(entry.value, {**values, **known}, source)
    return values


def _merged(first: Any, later: Any, key: str = "") -> Any:
    if isinstance(first, Tree) and isinstance(later, Tree):
        tree: Tree = rewritten(first, str)
        for name, value in later.items():
            is_new = name in later.replacing or name not in first
            tree[name] = value if is_new else _merged(first[name], value, name)
        tree.lines = later.lines | first.lines if first.source is later.source else first.lines
        return tree
    if isinstance(first, list) and isinstance(later, list) and key not in ("command", "entrypoint"):
        return first + [each for each in later if each not in first]
    return first if later is None and isinstance(first, Tree) else later


def _loaded(source: Source, known: Mapping[str, str], folder: str) -> Tree:
    """With one shape for what compose lets have two, and with paths that start at `folder`."""
    source.reread(0, "")
    tree: Tree = rewritten(document(source), lambda text: _filled(text, known, source))
    for service in map(tree.table("services").table, tree.table("services")):
        if isinstance(service.get("environment"), list):
            entries, service["environment"] = service.texts("environment"), Tree(source, service.line)
            service["environment"].update(
                {e.partition("=")[0]: e.partition("=")[2] if "=" in e else None for e in entries}
            )
        if service.get("env_file"):
            files = [
                (e.text("path"), e.get("required")) if isinstance(e, Tree) else (e, "")
                for e in service.listed("env_file")
            ]
            service["env_file"] = [(under(folder, str(path)), required != "false") for path, required in files]
        if service.get("volumes"):
            service["volumes"] = [_volume(each, folder) for each in service.listed("volumes")]
    return tree


def _volume(volume: Any, folder: str) -> str:
    if isinstance(volume, Tree):
        path, below = volume.text("source"), volume.table("volume").text("subpath")
        path = f"./{path}" if volume.get("type") == "bind" and re.match(r"\w[^:]", path) else path
        volume = f"{path}{f'/{below}' * bool(below)}:{volume.text('target')}" if path else ""
    path, *rest = colon_parts(str(volume))
    return ":".join([under(folder, settled(path)) if settled(path).startswith(".") else path, *rest])


def _extended(tree: Tree, name: str, known: Mapping[str, str]) -> Tree:
    service = tree.table("services", name)
    if not service.get("extends"):
        return service
    base = service["extends"] if isinstance(service["extends"], str) else service.table("extends").text("service")
    if not isinstance(service["extends"], str) and (path := service.table("extends").text("file")):
        if not (source := tree.source.files.find(under(tree.source.folder, path))):
            raise tree.source.lacks(service.line, path)
        tree = _loaded(source, known, source.folder)
    if base not in tree.table("services"):
        raise service.refuse("extends", f"names {base}, which is no service")
    merged: Tree = _merged(_extended(tree, base, known), service)
    return merged


def _project(sources: Sequence[Source], known: Mapping[str, str]) -> Tree:
    project = Tree(sources[0])
    for source in sources:
        tree = _loaded(source, known, sources[0].folder)
        for path in tree.texts("include"):
            if not (other := source.files.find(under(source.folder, path))):
                raise source.lacks(tree.lines.get("include", 0), path)
            defaults = _dotenv(source.files.at(under(other.folder, ".env")), known)
            project = _merged(project, _project([other], {**defaults, **known}))
        tree.table("services").update({name: _extended(tree, name, known) for name in tree.table("services")})
        project = _merged(project, tree)
    return project


def statements(sources: Sequence[Source]) -> Iterator[Statement]:
    """The files of one folder are one project, as after `-f A -f B`."""
    for folder in dict.fromkeys(source.folder for source in sources):
        own = sorted((s for s in sources if s.folder == folder), key=lambda source: ".override." in source.path.name)
        files = own[0].files
        if len(own) == 1 and (usual := re.fullmatch(r"((?:docker-)?compose)\.ya?ml", own[0].path.name)):
            own += [s for end in ("yml", "yaml") if (s := files.at(f"{folder}/{usual[1]}.override.{end}"))][:1]
        for source in own[1:]:
            source.is_used = True
            source.note(0, f"merged into {own[0].path.name}, as compose does it")
        known = _dotenv(files.find(f"{folder}/.env") if folder else files.named(".env"), {})
        project = _project(own, known)
        command = shlex.join(["docker", "compose", *(w for s in own for w in ("-f", os.path.abspath(s.path)))])
        if len(project.table("services")) > _MOST:
            raise project.refuse("services", f"has more than {_MOST} entries")
        names = {name: _names(project, name) for name in project.table("services")}
        for name in names:
            service = Service(f"{command} stop", f"{command} start", name) if folder else None
            place = project.table("services", name).place("command")
            place = dataclasses.replace(place, folder=folder, env=known, service=service, title=name, origin=own[0])
            yield from _service(place, project, name, names)


def _names(project: Tree, name: str) -> list[str]:
    service = project.table("services", name)
    networks = service.table("networks") if isinstance(service.get("networks"), Tree) else Tree(project.source)
    aliases = [
        each for net in map(networks.table, networks) for key in ("aliases", "ipv4_address") for each in net.texts(key)
    ]
    links = [link for other in project.table("services") for link in project.table("services", other).texts("links")]
    aliases += [link.partition(":")[2] for link in links if link.startswith(f"{name}:")]
    return [name, *service.texts("container_name"), *service.texts("hostname"), *aliases]


def _service(place: Statement, project: Tree, name: str, names: dict[str, list[str]]) -> Iterator[Statement]:
    known = place.env
    services, service = project.table("services"), project.table("services", name)
    words, entrypoint = (
        service.split(key, service.text(key)) if isinstance(service.get(key), str) else service.texts(key)
        for key in ("command", "entrypoint")
    )
    stack = project.text("name") or known.get("COMPOSE_PROJECT_NAME") or os.path.basename(place.folder)
    stack = re.sub(r"[^a-z0-9_-]", "", settled(stack).lower()).lstrip("_-")
    owner = service.text("network_mode").partition("service:")[2] or name
    options = {option: service.texts(key) for key, option in _OPTIONS.items()} | _resources(service)
    options |= {f"--{key}": ["?"] for key in service if key not in _OPTIONS and not _READ.fullmatch(key)}
    options["--entrypoint"] = [json.dumps(entrypoint)]
    options["--volume"] = _mounts(project, service, place.folder)
    options["--publish"] = [
        ":".join(map(port.text, ("host_ip", "published", "target"))) if isinstance(port, Tree) else str(port)
        for port in services.table(owner).listed("ports")
    ]
    env: dict[str, str | None] = {}
    missing = []
    for path, is_required in service.listed("env_file"):
        source = place.source.files.find(path)
        env |= _dotenv(source, known)
        missing += [path] if is_required and not source else []
    env |= {
        key: value if value is None else service.table("environment").text(key)
        for key, value in service.table("environment").items()
    }
    options["--env"] = [key if value is None else f"{key}={value}" for key, value in env.items()]
    container = Container(service.text("image") or (f"{stack}-{name}" if "build" in service else ""))
    container.network = "host" if options["--network"] == ["host"] else f"{place.folder}:{owner}"
    container.names = names.get(owner, [])
    container.neighbours = [each for other in names.values() for each in other]
    for statement in containers.inside(place, container, options, words):
        if missing:
            statement.doubt = f"it needs {missing[0]}, which is not here; give that file too, after this one"
        if "image" not in service:
            place.note("the service has no `image`; it is given the name under which docker compose builds it")
        yield statement


def _mounts(project: Tree, service: Tree, folder: str) -> list[str]:
    mounts = []
    for volume in service.texts("volumes"):
        name, *rest = colon_parts(volume)
        backing = project.table("volumes", name, "driver_opts") if LIVE not in name else Tree(project.source)
        mounts.append(":".join([under(folder, backing.text("device")) if "bind" in backing.text("o") else name, *rest]))
    for kind, home in (("secrets", "/run/secrets"), ("configs", "/")):
        for each in service.listed(kind):
            name, target = (each.text("source"), each.text("target")) if isinstance(each, Tree) else (str(each), "")
            path = project.table(kind, name).text("file")
            mounts.append(f"{under(folder or '.', path) if path else name}:{under(home, target or name)}")
    return mounts


def _resources(service: Tree) -> containers.Options:
    resources, ulimits = service.table("deploy", "resources"), service.table("ulimits")
    options = {f"--{key}": found for key in ("memory", "cpus") if (found := resources.table("limits").texts(key))}
    options["--ulimit"] = [
        f"{key}={limit.text('soft')}:{limit.text('hard')}" if isinstance(limit, Tree) else f"{key}={limit}"
        for key, limit in ulimits.items()
    ]
    options["--device"] = [d.text("source") if isinstance(d, Tree) else str(d) for d in service.listed("devices")]
    options["--privileged"] = [""] * (service.get("privileged") == "true")
    options["--gpus"] = []
    for request in resources.table("reservations").tables("devices") + service.listed("gpus"):
        ids = request.texts("device_ids") if isinstance(request, Tree) else []
        if isinstance(request, Tree) and request.get("driver") == "cdi":
            options["--device"] += ids
        else:
            count = request.text("count") if isinstance(request, Tree) else str(request)
            options["--gpus"].append(f"device={','.join(ids)}" if ids else count or "all")
    return options
