"""Joins each server with the workers that its `--rpc` names, into a rig."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.llama.flags import Flag, Flags
from pytest_rig.tools.importers import preset
from pytest_rig.tools.importers.containers import LIMITS
from pytest_rig.tools.importers.draft import Draft
from pytest_rig.tools.importers.process import Keys, Process, is_local
from pytest_rig.tools.importers.production import production
from pytest_rig.tools.importers.statement import Program
from pytest_rig.tools.importers.words import (
    EVERYWHERE,
    LIVE,
    REFERENCE,
    host_and_port,
    is_relative,
    is_windows_path,
    live,
    settled,
    under,
)

UNKNOWN_BIN = live("LLAMA_BIN", "build/bin")
_DOWNLOADS = ("-hf", "-hff", "-mu", "-dr")
_OF_THE_ROUTER = ("--models-preset", "--models-dir", "--models-max", "--models-autoload")


def assemble(programs: Sequence[Program], cards: Sequence[str]) -> list[Draft]:
    processes = [Process(program, cards) for program in programs]
    rigs = [_Rig(process, processes) for process in processes if not process.program.is_worker]
    presets = [rig.preset for rig in rigs]
    rigs = [rig for rig in rigs if rig.server.program.source not in presets]  # given beside its router
    unmatched = [at for rig in rigs for at in rig.endpoints if at not in rig.workers]
    for worker in processes:
        if worker.program.is_worker and not any(worker in rig.workers.values() for rig in rigs):
            if unmatched and any(LIVE in settled(text) for text in (worker.port, *unmatched)):
                raise worker.program.refuse("whether --rpc names this worker depends on a variable; write it out")
            worker.note("no server's --rpc names this worker; left out")
    return [rig.draft() for rig in rigs]


def _listed(text: str) -> str:
    """One variable cannot stand for several workers."""
    return REFERENCE.sub(lambda found: found[2] if "," in (found[2] or "") else found[0], text)


def _endpoints(flags: Flags) -> list[str]:
    listed = (part.strip() for flag in flags.all("--rpc") for part in _listed(flag.value).split(","))
    return list(dict.fromkeys(filter(None, listed)))


class _Rig:
    def __init__(self, server: Process, processes: Sequence[Process]) -> None:
        self.server, self.note, program = server, server.note, server.program
        self.router = self._router()
        files, path = program.source.files, self.router.get("preset", "")
        self.preset = path and (files.named(path) if program.host else files.find(under(program.source.folder, path)))
        if is_windows_path(path) and self.preset:
            self.router["preset"] = os.path.abspath(self.preset.path)
            self.note("the preset is read from the copy that was given, and sent to the server's host")
        elif is_windows_path(path):
            self.note("copy the preset to this machine, and name the copy in `router.preset`")
        self.endpoints = _endpoints(server.flags)
        server.pop("--rpc")
        in_preset = [] if self.endpoints else self._endpoints_in_preset()
        self.workers: dict[str, Process] = {}
        earlier = processes[: processes.index(server)]
        candidates = [process for process in processes if process.program.is_worker]
        pairs = [(worker.fit(at, program), at, worker) for at in self.endpoints + in_preset for worker in candidates]
        # The surest first; among equals, a worker started before this server, and else the order of the text.
        for fit, at, worker in sorted(pairs, key=lambda pair: (-pair[0], pair[2] not in earlier)):
            if fit and at not in self.workers and worker not in self.workers.values():
                self.workers[at] = worker
        for at in self.endpoints + in_preset:
            name = host_and_port(at)[0]
            is_inside = program.container and {name, name.partition(".")[0]} & set(program.container.neighbours)
            if is_inside and at not in self.workers:
                raise program.refuse(f"--rpc names the container {name}, in which no worker on that port is found")
            if is_inside and at in in_preset:
                raise program.refuse(f"the preset's `rpc` names the container {name}; move it to the router's --rpc")
        self.endpoints += [at for at in in_preset if at in self.workers]
        text = " ".join(server.flags.argv)
        names = (name for number in itertools.count(1) if f"{{{(name := f'worker{number}')}}}" not in text)
        self.names = dict(zip(self.endpoints, names, strict=False))

    def _router(self) -> dict[str, str]:
        server = self.server
        if any(spelling in server.flags for spelling in ("-m", *_DOWNLOADS)):
            return {}
        paths = {"preset": server.pop("--models-preset"), "models_dir": server.pop("--models-dir")}
        return {key: path for key, path in paths.items() if path}

    def _endpoints_in_preset(self) -> list[str]:
        models = preset.programs_in(self.preset) if self.preset else []
        return list(dict.fromkeys(at for model in models for at in _endpoints(Flags.parse(model.words))))

    def draft(self) -> Draft:
        program = self.server.program
        model, build = self._model(), program.image or self._bin(program)
        self._aim_at_workers()
        workers = [self._worker(at, build) for at in self.endpoints]
        listen = None if program.container else self.server.listen
        server = self.server.keys(self._destination(program.host), listen)
        if listen in EVERYWHERE:
            self.note("the server listens on every interface; remove its `address` to keep it to its own machine")
        owned = [server, *(worker for worker in workers if "env" in worker)]
        shared = {
            name: value for name, value in server["env"].items() if all(k["env"].get(name) == value for k in owned)
        }
        for keys in owned:
            keys["env"] = {name: value for name, value in keys["env"].items() if name not in shared}
        options = [p.ssh_args for p in (program, *(worker.program for worker in self.workers.values())) if p.host]
        if any(each != options[0] for each in options):
            self.note("the hosts have different ssh options, and a rig has one set; put them in ~/.ssh/config")
        hosts = [
            (self.workers[at], keys["host"]) for at, keys in zip(self.endpoints, workers, strict=True) if "env" in keys
        ]
        keys = {
            "model": model,
            "router": self.router,
            "args": server.pop("args"),
            "env": shared,
            "ssh_args": options[0] if options else None,
            "server": server,
            "containers": self._containers(),
            "production": production(self.server, hosts, bool(self.router)),
            "workers": workers,
        }
        paths = [*filter(None, [model, *self.router.values(), None if program.image else build])]
        if any(re.search(r"[\n\t]", path) for path in paths):
            raise program.refuse("a path runs over a line's end or holds a tab; is a quote out of place?")
        if any(map(is_windows_path, paths)):
            self.note("Windows paths are kept as they are; give the Windows machine as the server's `host`")
            if any(map(is_relative, paths)):
                self.note("write each relative path in full, from its drive letter: its folder there is not known")
        elif any(not re.match(r"[/~\0]|builtin", path) for path in paths):
            self.note("relative paths start at the folder of rigs.toml")
        stem = program.origin.path.stem if program.origin and program.origin.folder else ""
        return Draft(keys, build, program.title, stem=stem, is_image=bool(program.image))

    def _containers(self) -> Keys:
        """A rig has one table for all its containers."""
        processes = [each for each in (self.server, *self.workers.values()) if each.program.image]
        containers = [each.program.container for each in processes if each.program.container]
        args, mounts = [], []
        for option in dict.fromkeys(option for container in containers for option in container.options):
            each = [container.options.get(option, []) for container in containers]
            if any(values != each[0] for values in each):
                fate = "left out" if option in LIMITS else "all of them get the first one's"
                self.note(f"the containers differ in {option}, and a rig has one set of options; {fate}")
                each = [[]] if option in LIMITS else each
            args += [f"{option}={value}" for value in next(filter(None, each), [])]
        for process, container in zip(processes, containers, strict=True):
            mounts += process.mounts
            for inner, outer in container.mounts.items():
                if inner != outer and process is self.server and "preset" in self.router:
                    self.note("the preset has the container's paths, so its mounts are kept in `containers.args`")
                    args.append(f"--volume={outer.replace('~', live('HOME'), outer.startswith('~'))}:{inner}:ro")
                elif inner == outer and (inner not in process.used_mounts or "preset" in self.router):
                    mounts.append(outer)
                elif inner not in process.used_mounts:
                    process.note(f"no argument names the mount at {inner}; left out")
        engines = list(dict.fromkeys(container.engine for container in containers if container.engine))
        if engines[1:]:
            self.note("the containers are run by different engines, and a rig has one; `engine` is left open")
        return {
            "engine": None if engines[1:] else "".join(engines),
            "args": args,
            "mounts": list(dict.fromkeys(mounts)),
        }

    def _destination(self, host: str | None) -> str | None:
        if host is None or re.fullmatch(r"[^\s-]\S*", host):
            return host
        self.note("the ssh destination cannot be read; ${SSH_HOST} stands for it")
        return live("SSH_HOST")

    def _model(self) -> str | None:
        if self.router:
            self.note("this is a router; unless it has only one model, name the one under test in `served_model`")
            return None
        server, model = self.server, self.server.pop("-m")
        if gone := [spelling for spelling in (*_DOWNLOADS, *_OF_THE_ROUTER) if server.pop(spelling) is not None]:
            fix = "download it first" if gone[0] in _DOWNLOADS else "only a router needs it"
            self.note(f"{', '.join(gone)} left out: a rig runs one model, from a file; {fix}")
        if not model:
            self.note("no model file is named; ${MODEL} stands for it")
        elif "*" in model:
            self.note("the model's path has a *, which is not expanded; name the file")
        return model or live("MODEL")

    def _bin(self, program: Program) -> str:
        if program.bin:
            return program.bin.removeprefix("./") or "."
        if not program.host and (found := shutil.which("llama-server")):
            self.note("the binaries' folder is not named; `bin` is where PATH finds llama-server")
            return str(Path(found).resolve().parent)
        self.note("the binaries' folder is not named; set `bin`, or export LLAMA_BIN")
        return UNKNOWN_BIN

    def _aim_at_workers(self) -> None:
        """`{NAME}` follows a worker when its port or address changes."""

        def aimed(word: str) -> str:
            for at, name in self.names.items():
                word = re.sub(rf"(?<![\w.-]){re.escape(at)}(?![0-9])", f"{{{name}}}", word)
            return word

        flags = self.server.flags
        self.server.flags = Flags(tuple(Flag(flag.name, tuple(map(aimed, flag.words))) for flag in flags))
        if any("RPC[" in word for word in flags.argv):
            self.note("RPC[...] is how old builds name a worker; newer ones want RPC0[...] in -ot, and RPC0 in -dev")

    def _worker(self, endpoint: str, server_build: str) -> Keys:
        name, worker, server = self.names[endpoint], self.workers.get(endpoint), self.server.program
        address = host_and_port(endpoint)[0]
        is_neighbour = worker and worker.is_neighbour(endpoint, server)
        if server.container and is_local(address, server):
            endpoint, address = "127.0.0.1" + endpoint.removeprefix(address), "127.0.0.1"
        if worker is None:
            if LIVE not in endpoint and not re.fullmatch(r"\S+:[0-9]{1,5}", endpoint):
                self.note(f"the endpoint of {name} is not HOST:PORT; ${{{name.upper()}}} stands for it")
                endpoint = live(name.upper())
            self.note(f"no command starts {name}, so it is attached: not started, watched or guarded")
            return {"name": name, "endpoint": endpoint}
        own, host = worker.program, worker.program.host
        is_far = not (is_neighbour or is_local(settled(address), server))
        if host is None and is_far and (own.prompt != server.prompt or not own.prompt):
            host = own.prompt or (None if server.host else address)
            if host:
                worker.note(f"{name} is taken to run on another machine; if it is the server's, remove its `host`")
        keys = worker.keys(self._destination(host), None if address in (*EVERYWHERE, "localhost") else address)
        if is_neighbour:  # on the host's network, their names mean nothing and their ports would clash
            keys |= {"address": None, "port": None, "args": keys["args"].without(["--port"])}
        keys["all_interfaces"] = worker.listen in EVERYWHERE and (is_far or not own.container)
        build = own.image or ((own.bin or server.image) and self._bin(own))
        own_build = {"image" if own.image else "bin": {"candidate": build}} if build and build != server_build else {}
        return {"name": name, **keys, **own_build}
