"""What pytest can ask of the agent. Each public method is one request, and `Link.agent` has this type.

Requests run at the same time, each on its own thread. A `key` names a process, as it was given to `spawn`.
"""

from __future__ import annotations

import base64
import os
import platform
import shutil
import socket
import sys
import tempfile
import threading
import time

from . import files, health, kept, links, locks, network, production, recovery, switching, system
from .builds import BuildRequests
from .floor import Floor
from .journal import Journal, state_dir
from .processes import Processes
from .sampler import Sampler
from .sensors import find_gpus
from .threads import in_background, wait_until
from .wire import FileFacts, HostFacts, Json, Outbox, Refusal


class Service(BuildRequests):
    def __init__(self, journal: Journal, guardian: system.Guardian, outbox: Outbox, sensor_timeout: float) -> None:
        self._journal = journal
        self._guardian = guardian
        self._outbox = outbox
        self._locks = locks.Locks()
        self._processes = Processes(journal, outbox)
        self._floor = Floor(self._processes, outbox, sensor_timeout)
        self._sampler = Sampler(self._floor, self._processes, outbox)
        self._ports = network.Ports()
        self._scratch = ""
        self._changing = threading.RLock()
        """Held by whatever locks, stops or restores, so that the clean-up comes after it and nothing follows."""
        self._close_result: Json | None = None
        """None until the host has been given back."""
        self._deadline = float("inf")

    # The host

    def hello(self) -> HostFacts:
        """Make the scratch folder and describe the host. This is the first request."""
        parent = None if os.environ.get("TMPDIR") else system.SCRATCH_PARENT  # with None, tempfile chooses
        self._scratch = system.forward_slashes(tempfile.mkdtemp(prefix="pytest-rig-", dir=parent))
        self._journal.note("scratch", path=self._scratch)
        about = {
            "hostname": socket.gethostname(),
            "python": platform.python_version(),
            "cores": os.cpu_count(),
            "cpu": system.cpu_model(),
            **system.platform_facts(),
        }
        return {
            "pid": os.getpid(),
            "python": sys.executable,
            "about": about,
            "conventions": system.CONVENTIONS,
            "home": system.forward_slashes(os.path.expanduser("~")),
            "scratch": self._scratch,
            "ssh_connection": os.environ.get("SSH_CONNECTION", "").split(),
            "env": {name: os.environ[name] for name in system.INHERITED_VARIABLES if name in os.environ},
            "free_disk": {path: shutil.disk_usage(path).free for path in (self._scratch, state_dir())},
        }

    def clock(self) -> float:
        """Return the time on the clock that stamps this agent's events."""
        return time.monotonic()

    def gpus(self) -> Json:
        """Return the host's `gpus`, and under `nvml` why NVML did not answer, if it did not."""
        return find_gpus(self._floor.first_read_timeout)

    def image(self, engines: list[str], name: str, pull: bool) -> Json:
        """Describe a container image from the first engine that has it. With `pull`, a missing one is fetched."""
        return system.find_image(engines, name, pull)

    # Files

    def inspect(self, paths: list[str]) -> list[FileFacts | None]:
        """Describe each file, with None for one that does not exist."""
        return [files.inspect(path) for path in paths]

    def digests(self, paths: list[str], sampled: bool = False) -> list[str | None]:
        """Return each file's SHA-256, or None if it cannot be read. With `sampled`, only pieces of it are read."""
        digest = files.sampled_digest if sampled else files.digest
        return [digest(path) for path in paths]

    def symbols(self, paths: list[str], names: list[str]) -> list[str]:
        """Return those of the names that one of these programs or libraries defines."""
        defined: set[str] = set()
        for path in paths:
            defined.update(system.defined_symbols(path, names))
        return sorted(defined)

    def aliases(self, paths: list[str], folder: str) -> list[str]:
        """Return the links to these libraries that lie beside them or in `folder`."""
        return system.aliases(paths, folder)

    def read_text(self, path: str, limit: int) -> str:
        """Return a file's first `limit` characters, read as UTF-8 and with its line ends unchanged."""
        with open(path, encoding="utf-8", errors="replace", newline="") as file:
            return file.read(limit)

    def read_bytes(self, path: str, offset: int, size: int) -> str:
        """Return a piece of a file, in base 64."""
        with open(path, "rb") as file:
            return base64.b64encode(system.read_at(file.fileno(), size, offset)).decode()

    def listing(self, folder: str) -> list[str]:
        """Return the sorted names in a folder, or none if it does not exist."""
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def write_scratch(self, name: str, data: str) -> str:
        """Write a file into the scratch folder, and return its path. `data` is in base 64."""
        path = f"{self._scratch}/{name}"
        with open(path, "wb") as file:
            file.write(base64.b64decode(data))
        return path

    def copy_to_scratch(self, path: str, name: str) -> None:
        """Copy a file into the scratch folder, if it exists. Whoever reads an earlier copy never sees half a file."""
        if os.path.isfile(path):
            descriptor, partial = tempfile.mkstemp(dir=self._scratch)
            os.close(descriptor)
            shutil.copyfile(path, partial)
            os.replace(partial, f"{self._scratch}/{name}")

    def claim(self, prefix: str) -> None:
        """Have the clean-up remove every file whose path begins so. Call it before a process of ours writes them."""
        self._journal.note("claim", prefix=prefix)

    def remove_claimed(self, prefix: str) -> None:
        """Remove the files of a `claim` now."""
        files.remove_all(prefix)

    def kept(self, folder: str, key: str) -> str:
        """Return the description of the reference logits that are cached under a key, or "" if there are none."""
        return kept.look_up(folder, key)

    def keep(self, folder: str, key: str, draft: str, facts: str, most: int) -> None:
        """Move the reference logits in the file `draft` into a cache that holds at most `most` of them."""
        kept.add(folder, key, draft, facts, most)

    # The network

    def free_port(self, address: str, port: int) -> int:
        """Return `port` if a server can listen there, or any free port if it is 0."""
        return self._ports.find(address, port)

    def ipv4_of(self, name: str) -> str:
        """Return the address that this host finds for a name. RPC workers can listen only on a numeric IPv4 address."""
        return network.ipv4_of(name)

    def round_trip(self, endpoint: str, seconds: float) -> float:
        """Return how long a TCP handshake with "HOST:PORT" takes, giving up after `seconds`."""
        return network.round_trip(endpoint, seconds)

    def worker_state(self, endpoint: str, seconds: float) -> str:
        """Return "idle", "busy", or why the RPC worker at "HOST:PORT" cannot be reached."""
        return network.worker_state(endpoint, seconds)

    def unread(self, port: int) -> int:
        """Return how many bytes have reached a local port that its process has not read yet."""
        return system.unread_on(port)

    # Processes

    def spawn(
        self, key: str, argv: list[str], env: dict[str, str], cwd: str | None, container: Json | None = None
    ) -> int:
        """Start a process and return its pid. It runs in `cwd` if this host has that, or else in the scratch folder."""
        self._floor.refuse_if_tripped()
        if not cwd or not os.path.isdir(cwd):
            cwd = self._scratch
        if container:
            container = {**container, "scratch": self._scratch}
        return self._processes.start(key, argv, env, cwd, container).leader

    def listener(self, key: str, port: int) -> int | None:
        """Return the pid of the process, or of its descendant, that listens on the port. None if none does."""
        return self._processes[key].listener(port)

    def follow(self, key: str, port: int) -> int:
        """From now on, measure the descendant that listens on the port, such as a router's child. Returns its pid."""
        return self._processes[key].follow(port)

    def kill_listener(self, key: str, port: int) -> None:
        """Kill the descendant of a process that listens on the port."""
        self._processes[key].kill_listener(port)

    def family(self, key: str) -> dict[str, int]:
        """Return the number of `processes` that a process and its descendants are, and their `private` bytes."""
        return self._processes[key].family()

    def describe(self, key: str) -> Json:
        """Return what a process really runs: its `exe`, the code that it has `mapped`, and its `env`."""
        return self._processes[key].describe()

    def usage(self, key: str, of_router: bool = False) -> dict[str, float]:
        """Return a process's CPU seconds, memory, threads and open files."""
        return self._processes[key].usage(of_router)

    def hold_to_one_core(self, key: str, is_held: bool) -> None:
        """Pin a process to one core, or give it its cores back. Does nothing if it has ended."""
        for child in self._processes.running:
            if child.key == key:
                child.hold_to_one_core(is_held)

    def connections(self, key: str, endpoints: list[str]) -> list[Json]:
        """Return the TCP counters of a process's connections to these endpoints, each with its `endpoint`."""
        return network.connections_to(endpoints, self._processes[key].connections())

    def clients(self, key: str) -> list[Json]:
        """Return the TCP counters of all of a process's connections."""
        return self._processes[key].connections()

    def sync(self) -> None:
        """Return only when every line, death and breach until now has been sent."""
        for child in self._processes.running:
            child.catch_up()

    def stop(self, key: str, grace: float) -> list[int]:
        """Ask a process to end, and kill it after `grace` seconds. Returns the pids that outlived even that."""
        return self._processes.stop(key, grace)

    # Memory. Floors and readings are in bytes, by the name of the device.

    def watch(self, devices: list[Json]) -> dict[str, int]:
        """Start polling these devices, and return what is free on each."""
        self._floor.watch(devices)
        return self._floor.readings()

    def arm(self, floors: dict[str, int]) -> dict[str, int]:
        """Set the floors, and return what is free. It is refused if a device is under its floor already."""
        return self._floor.arm(floors)

    def disarm(self) -> None:
        """Drop the floors, and forget a breach."""
        self._floor.disarm()

    def readings(self) -> dict[str, int]:
        """Return what is free on each device now."""
        return self._floor.readings()

    def drain(self, floors: dict[str, int], seconds: float) -> dict[str, int]:
        """Wait up to `seconds` for a stopped service's memory to come back, and return what is free."""
        return self._floor.drain(floors, seconds)

    def sample(self) -> None:
        """Send a "sample" event now, with the slow readings."""
        self._sampler.send(with_details=True)

    # Locks and production. A `spec` is the rig's production table: see production.py.

    def status(self, keys: list[str]) -> list[Json]:
        """Return the state and the holder of each of these locks."""
        return [locks.status(key) for key in keys]

    def lock(self, keys: list[str], holder: Json, forget: bool = False, spec: Json | None = None) -> list[str]:
        """Take all these locks or none, and finish what their earlier holders left undone. Returns what that was.

        `spec` is the rig's production as rigs.toml now has it, since the user may have fixed a `start` that failed.
        With `forget`, a restore that is owed is dropped.
        """
        with self._changing:
            self._refuse_if_closed()
            earlier_holders = self._locks.take(keys, holder["run"])
            unfinished = {earlier["token"]: earlier for earlier in earlier_holders}  # one run held several locks
            done = []
            try:
                self._guardian.share(list(self._locks.descriptors.values()))
                for earlier in unfinished.values():
                    is_same_rig = earlier.get("rig") == holder["rig"]
                    done.append(recovery.recover(earlier, spec if is_same_rig else None, forget=forget))
                # Only now, since the earlier holder's name is what leads the next run to its journal.
                self._locks.sign({**holder, "user": system.user(), "token": self._journal.token})
            except BaseException:
                self._locks.release()
                raise
            recovery.finish_abandoned_journals()
            return done

    def unlock(self) -> None:
        """Give up the locks before anything was done. Our name goes too, or it would read as an unfinished run's."""
        with self._changing:
            self._locks.sign({})
            self._locks.release()

    def production_health(self, spec: Json) -> tuple[bool, str]:
        """Wait until production is clearly up or down. Returns whether it is up, and what was seen."""
        return health.settled_health(spec)

    def production_place(self, url: str) -> str:
        """Return a name for the service at a URL that is the same however its address is spelt."""
        return health.place_of(url)

    def stop_production(self, spec: Json) -> None:
        """Stop production. From now on, every way of ending the run restores it."""
        with self._changing:
            self._refuse_if_closed()
            production.stop(self._journal, spec, self._guardian.pid)

    def restore_production(self) -> list[str]:
        """Restore production if it was stopped, and return notes for the user."""
        with self._changing:
            if self._close_result is not None:
                return []
            return production.restore(self._journal)

    def has_started_production(self) -> bool:
        """Tell whether this run has had to run production's `start`."""
        return bool(self._journal.of("start"))

    # Switching production to another build: see switching.py and links.py.

    def running_programs(self, port: int | None = None) -> list[Json]:
        """Describe the servers and workers that run here, ours or not. With a port, only those that listen on it."""
        return system.running_programs(port)

    def wait_for_exit(self, programs: list[Json], seconds: float) -> bool:
        """Wait for these `running_programs` to end, and tell whether they did."""
        return wait_until(lambda: production.have_ended(programs), seconds)

    def real_path(self, path: str) -> str:
        """Return a path with every symbolic link in it resolved."""
        return system.forward_slashes(os.path.realpath(path))

    def describe_link(self, link: str) -> Json:
        """Return a link's `target`, whether it `can_be_moved`, the `trusted` build, and a switch that was `undone`."""
        return links.describe(link)

    def link_target_for(self, link: str, below: str, folder: str) -> str:
        """Return what the link must lead to, so that LINK/`below` is this folder."""
        return links.target_for(link, below, folder)

    def register_link(self, link: str, folder: str) -> None:
        """Note that a link may come to lead to the build in this folder, so that no project prunes it."""
        links.register(link, folder)

    def paths_in_use(self, store: str, known_links: list[str]) -> list[str]:
        """Return paths in the builds that links lead to, now or after a rollback."""
        return links.paths_in_use(store, known_links)

    def finish_abandoned(self) -> None:
        """Clean up after dead agents that owe no restore. Their links go back, before any host starts production."""
        recovery.finish_abandoned_journals()

    def prepare_switch(self, link: str | None, target: str, trusted: Json, others: float) -> None:
        """Begin a switch. From now on, every way of ending undoes it, until `keep_switch`."""
        with self._changing:
            self._refuse_if_closed()
            switching.prepare(self._journal, link, target, trusted, others)

    def move_link(self) -> None:
        """Make the link lead to the new build."""
        with self._changing:
            self._refuse_if_closed()
            switching.move(self._journal)

    def start_on_trial(self, patience: float) -> None:
        """Start the production that `stop_production` has stopped, and wait until it is healthy."""
        with self._changing:
            self._refuse_if_closed()
            production.start_on_trial(self._journal, patience)

    def keep_switch(self) -> None:
        """Make the switch final on this host."""
        with self._changing:
            self._refuse_if_closed()
            switching.keep(self._journal)

    def undo_switch(self, is_alone: bool) -> None:
        """Undo a switch that was not kept. `is_alone`: the other hosts are known to have undone theirs."""
        with self._changing:
            self._refuse_if_closed()
            if is_alone:
                self._journal.note("alone")
            switching.undo(self._journal)

    def forget_undone_switch(self, link: str) -> None:
        """Remove the trace of an undone switch."""
        links.forget_undone(link)

    # The end

    def set_deadline(self, seconds: float) -> None:
        """Give the host back in this many seconds, even if pytest is stuck."""
        self._deadline = time.monotonic() + seconds

    def close(self, restore: bool = True) -> Json:
        """Give the host back: kill our processes, restore production, and only then drop the locks.

        Returns {"problem": a message or None}, and the same again if it is called twice. `restore` is false after a
        restore that has just failed; the journal then stays for a later run.
        """
        self._processes.close()
        with self._changing:
            if self._close_result is None:
                self._close_result = {"problem": None}
                try:
                    if restore:
                        recovery.finish(self._journal)
                    else:
                        shutil.rmtree(self._scratch, ignore_errors=True)
                        self._journal.close(finished=False)
                except Refusal as refusal:
                    self._close_result = {"problem": str(refusal)}
                self._guardian.relieve()
                self._locks.release()
            return self._close_result

    def _refuse_if_closed(self) -> None:
        if self._close_result is not None:
            raise Refusal("host-lost", "the agent has given the host back")

    def tick(self) -> None:
        """Tell the guardian that we live, and check sensors, processes and the deadline. The main loop calls this."""
        self._guardian.pulse()
        self._floor.trip_if_a_sensor_hangs()
        for child in self._processes.running:
            child.look()
        if time.monotonic() > self._deadline:
            self._deadline = float("inf")
            self._outbox.event("deadline")
            in_background(self.close)
