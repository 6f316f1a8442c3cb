"""Joins each server with the workers that its `--rpc` names, into a draft of a rig."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.llama import model_cache
from pytest_rig.llama.flags import Flag, Flags
from pytest_rig.tools.importers import preset
from pytest_rig.tools.importers.containers_table import containers_table
from pytest_rig.tools.importers.draft import Draft
from pytest_rig.tools.importers.endpoints import endpoints_in, is_in_container_network, is_local, match_workers
from pytest_rig.tools.importers.model_cache import name_the_cache
from pytest_rig.tools.importers.process import Keys, Process
from pytest_rig.tools.importers.production import production_table, upgrade_table
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Program
from pytest_rig.tools.importers.words import (
    ALL_INTERFACES,
    OPEN,
    SCRIPT_FOLDER,
    host_and_port,
    is_relative,
    is_windows_path,
    open_variable,
    path_from,
    with_defaults,
)

UNKNOWN_BIN = open_variable("LLAMA_BIN", "build/bin")
_DOWNLOAD_FLAGS = ("-hf", "-mu", "-dr")
_ROUTER_FLAGS = ("--models-preset", "--models-dir", "--models-max", "--models-autoload")


def assemble(programs: Sequence[Program], local_cards: Sequence[str]) -> list[Draft]:
    """Return one rig for each server among the programs. `local_cards` are the GPUs of this machine."""
    processes = [Process(program, local_cards) for program in programs]
    rigs = [_Rig(process, processes) for process in processes if not process.program.is_worker]
    # The models of a preset that was given along with its router are no rigs of their own.
    presets_of_routers = [rig.preset_file for rig in rigs]
    rigs = [rig for rig in rigs if rig.server.program.source not in presets_of_routers]
    _check_unused_workers(rigs, processes)
    return [rig.draft() for rig in rigs]


def _check_unused_workers(rigs: list[_Rig], processes: list[Process]) -> None:
    """Note each worker that is in no rig. Refuse it if only an open variable may have kept it from its endpoint."""
    used: list[Process] = []
    endpoints_without_worker = []
    for rig in rigs:
        used += rig.workers.values()
        endpoints_without_worker += [endpoint for endpoint in rig.endpoints if endpoint not in rig.workers]
    for process in processes:
        if not process.program.is_worker or process in used:
            continue
        is_uncertain = any(OPEN in with_defaults(text) for text in (process.host_port, *endpoints_without_worker))
        if endpoints_without_worker and is_uncertain:
            raise process.program.refuse("whether --rpc names this worker depends on a variable; write it out")
        process.note("no server's --rpc names this worker; left out")


class _Rig:
    """One server and its workers. `processes` are all of the import."""

    def __init__(self, server: Process, processes: Sequence[Process]) -> None:
        self.server = server
        self._router = self._pop_router_table()
        self.preset_file = self._find_preset()
        self.endpoints = endpoints_in(server.flags)
        server.pop_flag("--rpc")
        preset_endpoints = [] if self.endpoints else self._endpoints_in_preset()
        self.workers = match_workers(server, self.endpoints + preset_endpoints, processes)
        """The worker at each endpoint that has one."""
        self._check_container_endpoints(preset_endpoints)
        self.endpoints += [endpoint for endpoint in preset_endpoints if endpoint in self.workers]
        self._worker_names = self._choose_worker_names()

    def _pop_router_table(self) -> dict[str, str]:
        """Remove the flags that make the server a router, and return its `router` table. Empty if it has a model."""
        if any(spelling in self.server.flags for spelling in ("-m", *_DOWNLOAD_FLAGS)):
            return {}
        table = {}
        for key, spelling in (("preset", "--models-preset"), ("models_dir", "--models-dir")):
            if path := self.server.pop_flag(spelling):
                table[key] = path
        return table

    def _find_preset(self) -> Source | None:
        """Return the router's preset file if it is here. For a Windows path, the rig then names this copy."""
        path = self._router.get("preset")
        if not path:
            return None
        program = self.server.program
        files = program.source.files
        source = files.given_copy_of(path) if program.host else files.find(path_from(program.source.folder, path))
        if is_windows_path(path):
            if source:
                self._router["preset"] = os.path.abspath(source.path)
                self.server.note("the preset is read from the copy that was given, and sent to the server's host")
            else:
                self.server.note("copy the preset to this machine, and name the copy in `router.preset`")
        return source

    def _endpoints_in_preset(self) -> list[str]:
        if not self.preset_file:
            return []
        endpoints = []
        for model in preset.programs_in(self.preset_file):
            endpoints += endpoints_in(Flags.parse(model.words))
        return list(dict.fromkeys(endpoints))

    def _check_container_endpoints(self, preset_endpoints: list[str]) -> None:
        """Refuse an endpoint that names a container, unless a run can put its own worker's address in its place."""
        program = self.server.program
        if not program.container:
            return
        for endpoint in self.endpoints + preset_endpoints:
            name, _ = host_and_port(endpoint)
            if not {name, name.partition(".")[0]} & set(program.container.neighbours):
                continue
            if endpoint not in self.workers:
                raise program.refuse(f"--rpc names the container {name}, in which no worker on that port is found")
            if endpoint in preset_endpoints:
                raise program.refuse(f"the preset's `rpc` names the container {name}; move it to the router's --rpc")

    def _choose_worker_names(self) -> dict[str, str]:
        """Name the endpoints worker1, worker2 and so on, skipping any whose `{NAME}` is plain text in the flags."""
        arguments = " ".join(self.server.flags.argv)
        all_names = (f"worker{number}" for number in itertools.count(1))
        free_names = (name for name in all_names if "{" + name + "}" not in arguments)
        return {endpoint: next(free_names) for endpoint in self.endpoints}

    def draft(self) -> Draft:
        """Return the rig's draft. This takes flags off the processes, so call it once."""
        server = self.server
        program = server.program
        if self._downloads():
            name_the_cache(server)
        model = self._pop_model()
        build = program.image or self._bin_folder(program)
        self._replace_endpoints_in_flags()
        worker_tables = {endpoint: self._worker_table(endpoint, build) for endpoint in self.endpoints}
        server_table = self._server_table()

        started = [endpoint for endpoint in self.endpoints if endpoint in self.workers]
        shared_env = _pop_shared_env([server_table, *(worker_tables[endpoint] for endpoint in started)])
        workers_with_hosts = [(self.workers[endpoint], worker_tables[endpoint]["host"]) for endpoint in started]
        keys = {
            "model": model,
            "router": self._router,
            "args": server_table.pop("args"),
            "env": shared_env,
            "ssh_args": self._ssh_args(),
            "server": server_table,
            "containers": containers_table(server, list(self.workers.values()), has_preset="preset" in self._router),
            "production": production_table(server, workers_with_hosts, is_router=bool(self._router)),
            "upgrade": upgrade_table(server, build, model),
            "workers": list(worker_tables.values()),
        }

        paths = [model] if model else list(self._router.values())
        if not program.image:
            paths.append(build)
        self._check_paths(paths)
        file_stem = program.origin.path.stem if program.origin and program.origin.folder else ""
        return Draft(keys, build, program.title, file_stem=file_stem, is_image=bool(program.image))

    def _downloads(self) -> bool:
        """Return whether the server, or a model of its preset, takes a file from llama.cpp's cache."""
        command_lines = [self.server.flags]
        if self.preset_file:
            command_lines += [Flags.parse(model.words) for model in preset.programs_in(self.preset_file)]
        return any(name in flags for flags in command_lines for name in model_cache.FLAGS)

    def _server_table(self) -> Keys:
        program = self.server.program
        address = None if program.container else self.server.listen_address
        table = self.server.table(self._ssh_destination(program.host), address)
        if table["address"] or table["port"]:
            self.server.note("a run never listens where production does; it takes a free port of loopback")
        return {"program": "llama serve" if program.is_unified else None, **table}

    def _ssh_args(self) -> list[str]:
        """Return the ssh options of the first process that is on another host."""
        programs = [process.program for process in (self.server, *self.workers.values())]
        option_lists = [program.ssh_args for program in programs if program.host]
        if not option_lists:
            return []
        if any(options != option_lists[0] for options in option_lists):
            self.server.note("the hosts have different ssh options, and a rig has one set; put them in ~/.ssh/config")
        return option_lists[0]

    def _check_paths(self, paths: list[str]) -> None:
        """Refuse a path that shows a misplaced quote, and say how relative and Windows paths are treated."""
        note = self.server.note
        if any(re.search(r"[\n\t]", path) for path in paths):
            raise self.server.program.refuse("a path runs over a line's end or holds a tab; is a quote out of place?")
        if any(is_windows_path(path) for path in paths):
            note("Windows paths are kept as they are; give the Windows machine as the server's `host`")
            if any(is_relative(path) or path.startswith(SCRIPT_FOLDER) for path in paths):
                note("write each relative path in full, from its drive letter: its folder there is not known")
        elif any(not re.match(r"[/~\0]|builtin", path) for path in paths):
            note("relative paths start at the folder of rigs.toml")

    def _ssh_destination(self, host: str | None) -> str | None:
        """Return the host as it is, or an open variable if ssh could not take it as a destination."""
        if host is None or re.fullmatch(r"[^\s-]\S*", host):
            return host
        self.server.note("the ssh destination cannot be read; ${SSH_HOST} stands for it")
        return open_variable("SSH_HOST")

    def _pop_model(self) -> str | None:
        """Remove the flags that choose a model, and return its path. None for a router, or a download."""
        server = self.server
        if self._router:
            server.note("this is a router; unless it has only one model, name the one under test in `served_model`")
            return None
        model = server.pop_flag("-m")
        left_out = [spelling for spelling in _ROUTER_FLAGS if spelling in server.flags]
        if left_out:
            server.flags = server.flags.without(left_out)
            server.note(f"{', '.join(left_out)} left out: a rig runs one model; only a router needs it")
        if any(spelling in server.flags for spelling in _DOWNLOAD_FLAGS):
            server.note("a run takes the model from llama.cpp's cache, and downloads nothing")
            return model
        if not model:
            server.note("no model file is named; ${MODEL} stands for it")
            return open_variable("MODEL")
        if "*" in model:
            server.note("the model's path has a *, which is not expanded; name the file")
        return model

    def _bin_folder(self, program: Program) -> str:
        """Return the folder of a program's binaries: as the file names it, or from PATH, or else an open variable."""
        if program.bin:
            return program.bin.removeprefix("./") or "."
        name = "llama" if program.is_unified else "llama-server"
        on_path = None if program.host else shutil.which(name)
        if on_path:
            self.server.note(f"the binaries' folder is not named; `bin` is where PATH finds {name}")
            return str(Path(on_path).resolve().parent)
        self.server.note("the binaries' folder is not named; set `bin`, or export LLAMA_BIN")
        return UNKNOWN_BIN

    def _replace_endpoints_in_flags(self) -> None:
        """Write `{NAME}` for each endpoint in the server's flags, so that they follow a worker to another port."""

        def with_names(word: str) -> str:
            for endpoint, name in self._worker_names.items():
                word = re.sub(rf"(?<![\w.-]){re.escape(endpoint)}(?![0-9])", "{" + name + "}", word)
            return word

        flags = self.server.flags
        self.server.flags = Flags(tuple(Flag(flag.name, tuple(map(with_names, flag.words))) for flag in flags))
        if any("RPC[" in word for word in flags.argv):
            advice = "newer ones want RPC0[...] in -ot, and RPC0 in -dev"
            self.server.note(f"RPC[...] is how old builds name a worker; {advice}")

    def _worker_table(self, endpoint: str, server_build: str) -> Keys:
        """Return the table of the worker at an endpoint. `server_build` is the server's image or folder."""
        server = self.server.program
        name = self._worker_names[endpoint]
        worker = self.workers.get(endpoint)
        address, port = host_and_port(endpoint)
        if server.container and is_local(address, server):
            address = "127.0.0.1"  # a run's containers are on the host's network
        if worker is None:
            return self._attached_worker_table(name, f"{address}:{port}" if address else endpoint)

        program = worker.program
        shares_network = is_in_container_network(worker, endpoint, server)
        is_remote = not shares_network and not is_local(with_defaults(address), server)
        host = program.host
        if host is None and is_remote:
            host = self._guess_host(worker, name, address)
        if host and host != server.host:
            worker.note(f"a run gives {name} a free port; behind a firewall, open one more and name it in `test_port`")
        has_own_address = address not in (*ALL_INTERFACES, "localhost")
        table = {"name": name, **worker.table(self._ssh_destination(host), address if has_own_address else None)}
        if shares_network:
            # On the host's network the containers' names mean nothing, and their ports would clash.
            table |= {"address": None, "port": None, "args": table["args"].without(["--port"])}
        # In a container it listens everywhere only to be reached from the same machine.
        table["all_interfaces"] = worker.listen_address in ALL_INTERFACES and (is_remote or not program.container)

        build = program.image
        if not build and (program.bin or server.image):
            build = self._bin_folder(program)
        if build and build != server_build:
            table["image" if program.image else "bin"] = {"candidate": build}
        return table

    def _attached_worker_table(self, name: str, endpoint: str) -> Keys:
        """Return the table of a worker that no command starts."""
        if OPEN not in endpoint and not re.fullmatch(r"\S+:[0-9]{1,5}", endpoint):
            self.server.note(f"the endpoint of {name} is not HOST:PORT; ${{{name.upper()}}} stands for it")
            endpoint = open_variable(name.upper())
        self.server.note(f"no command starts {name}, so it is attached: not started, watched or guarded")
        return {"name": name, "endpoint": endpoint}

    def _guess_host(self, worker: Process, name: str, address: str) -> str | None:
        """Return the ssh destination of a worker that is reached at a remote address, but not started through ssh."""
        server = self.server.program
        prompt = worker.program.prompt
        if prompt and prompt == server.prompt:  # both were typed on one machine
            return None
        if not prompt and server.host:  # the server is the remote one, so the worker may well be on this machine
            return None
        host = prompt or address
        if host:
            worker.note(f"{name} is taken to run on another machine; if it is the server's, remove its `host`")
        return host


def _pop_shared_env(tables: list[Keys]) -> dict[str, str]:
    """Remove the variables that all the processes' tables have with one value, and return them."""
    shared = {}
    for name, value in tables[0]["env"].items():
        if all(table["env"].get(name) == value for table in tables):
            shared[name] = value
    for table in tables:
        table["env"] = {name: value for name, value in table["env"].items() if name not in shared}
    return shared
