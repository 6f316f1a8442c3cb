"""What pytest can ask of the agent. Each public method is one request, and `Link.agent` has this type."""

from __future__ import annotations

import base64
import collections
import errno
import itertools
import os
import platform
import shutil
import socket
import tempfile
import threading
import time

from . import files, health, kept, locks, production, recovery, system
from .floor import Floor
from .journal import Journal, state_dir
from .processes import Processes
from .sensors import find_gpus
from .threads import in_background
from .wire import FileFacts, HostFacts, Json, Outbox, Refusal

_SLOW_EVERY = 3
"""Seconds between readings of power, energy and the like, which cost milliseconds each."""


class Service:
    def __init__(self, journal: Journal, guardian: system.Guardian, outbox: Outbox, sensor_timeout: float) -> None:
        self._journal, self._guardian, self._outbox = journal, guardian, outbox
        self._locks = locks.Locks()
        self._processes = Processes(journal, outbox)
        self._floor = Floor(self._processes, outbox, sensor_timeout)
        self._scratch = ""
        self._ports: collections.deque[int] = collections.deque(maxlen=256)
        """The last that were found free. Their processes may not have bound them yet."""
        self._changing = threading.RLock()
        """Held by whatever locks, stops or restores, so that the clean-up comes after it and nothing follows."""
        self._sampling = threading.Lock()
        self._details: dict[str, Json] = {}
        self._ending: Json | None = None
        self._deadline = float("inf")
        in_background(self._report_every_second)

    # Looking

    def hello(self) -> HostFacts:
        self._scratch = system.forward_slashes(tempfile.mkdtemp(prefix="pytest-rig-"))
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
            "about": about,
            "conventions": system.CONVENTIONS,
            "home": system.forward_slashes(os.path.expanduser("~")),
            "scratch": self._scratch,
            "ssh_connection": os.environ.get("SSH_CONNECTION", "").split(),
            "env": {name: os.environ[name] for name in system.INHERITED if name in os.environ},
            "free_disk": {path: shutil.disk_usage(path).free for path in (self._scratch, state_dir())},
        }

    def clock(self) -> float:
        return time.monotonic()

    def gpus(self) -> Json:
        return find_gpus(self._floor.patience_at_start)

    def image(self, engines: list[str], name: str, pull: bool) -> Json:
        return system.find_image(engines, name, pull)

    def inspect(self, paths: list[str]) -> list[FileFacts | None]:
        return [files.inspect(path) for path in paths]

    def digests(self, paths: list[str], sampled: bool = False) -> list[str | None]:
        return [files.sampled_digest(path) if sampled else files.digest(path) for path in paths]

    def symbols(self, paths: list[str], names: list[str]) -> list[str]:
        return sorted({name for path in paths for name in system.defined_symbols(path, names)})

    def read_text(self, path: str, limit: int) -> str:
        with open(path, encoding="utf-8", errors="replace", newline="") as file:
            return file.read(limit)

    def listing(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def read_bytes(self, path: str, offset: int, size: int) -> str:
        with open(path, "rb") as file:
            return base64.b64encode(system.read_at(file.fileno(), size, offset)).decode()

    def write_scratch(self, name: str, data: str) -> str:
        """`data` is in base 64. Returns the path."""
        with open(path := f"{self._scratch}/{name}", "wb") as file:
            file.write(base64.b64decode(data))
        return path

    def copy_to_scratch(self, path: str, name: str) -> None:
        """Copy a file into the scratch folder, if it exists. Whoever reads an earlier copy never sees half a file."""
        if os.path.isfile(path):
            descriptor, partial = tempfile.mkstemp(dir=self._scratch)
            os.close(descriptor)
            shutil.copyfile(path, partial)
            os.replace(partial, f"{self._scratch}/{name}")

    def ipv4_of(self, name: str) -> str:
        """Return the address that this host finds for a name. RPC workers can listen only on a numeric IPv4 address."""
        try:
            return socket.gethostbyname(name)
        except OSError as error:
            raise Refusal("rig-unfit", f"the name {name} cannot be resolved: {error.strerror}") from None

    def claim(self, prefix: str) -> None:
        """A process of ours is about to write files whose paths begin so. They go when the run ends."""
        self._journal.note("claim", prefix=prefix)

    def remove_claimed(self, prefix: str) -> None:
        files.remove_all(prefix)

    def kept(self, folder: str, key: str) -> str:
        return kept.look_up(folder, key)

    def keep(self, folder: str, key: str, draft: str, facts: str, most: int) -> None:
        kept.add(folder, key, draft, facts, most)

    def free_port(self, address: str, port: int) -> int:
        """Checks the given port, or finds one if it is 0."""
        found = self._bound(address, port)
        for _ in range(20):  # a host with few ports gives one again in the end
            if port or found not in self._ports:
                break
            found = self._bound(address, port)
        self._ports.append(found)
        return found

    def _bound(self, address: str, port: int) -> int:
        try:
            family, kind, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
            with socket.socket(family, kind) as probe:
                system.bind_as_a_server(probe, target)
                return int(probe.getsockname()[1])
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise Refusal("port-in-use", f"{address}:{port} is taken by a process that is not ours") from None
            raise Refusal("rig-unfit", f"nothing can listen on {address}:{port} here: {error.strerror}") from None

    def round_trip(self, endpoint: str, seconds: float) -> float:
        """A TCP handshake is one. The connection is closed at once, which does an idle worker no harm."""
        host, _, port = endpoint.rpartition(":")
        address, start = (socket.gethostbyname(host), int(port)), time.perf_counter()
        socket.create_connection(address, seconds).close()
        return time.perf_counter() - start

    def worker_state(self, endpoint: str, seconds: float) -> str:
        """idle, busy, or why it cannot be reached. Nothing is sent: a worker that answers a client who left dies.

        An idle worker accepts, finds the end of the stream and hangs up. A busy one accepts nobody.
        """
        host, _, port = endpoint.rpartition(":")
        try:
            with socket.create_connection((host.strip("[]"), int(port)), seconds) as probe:
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
        except socket.timeout:
            return "busy"
        except (OSError, ValueError, OverflowError) as error:
            return str(error)
        return "idle"

    # Processes

    def spawn(
        self, key: str, argv: list[str], env: dict[str, str], cwd: str | None, container: Json | None = None
    ) -> int:
        self._floor.refuse_if_tripped()
        cwd = cwd if cwd and os.path.isdir(cwd) else self._scratch
        return self._processes.start(key, argv, env, cwd, container and {**container, "scratch": self._scratch}).leader

    def listener(self, key: str, port: int) -> int | None:
        return self._processes[key].listener(port)

    def follow(self, key: str, port: int) -> int:
        return self._processes[key].follow(port)

    def kill_listener(self, key: str, port: int) -> None:
        self._processes[key].kill_listener(port)

    def family(self, key: str) -> dict[str, int]:
        return self._processes[key].family()

    def unread(self, port: int) -> int:
        return system.unread_on(port)

    def describe(self, key: str) -> Json:
        return self._processes[key].describe()

    def usage(self, key: str, of_router: bool = False) -> dict[str, float]:
        return self._processes[key].usage(of_router)

    def hold_to_one_core(self, key: str, is_held: bool) -> None:
        for child in (child for child in self._processes.running if child.key == key):
            child.hold_to_one_core(is_held)

    def connections(self, key: str, endpoints: list[str]) -> list[Json]:
        """The counters of a process's connections to these, each with its `endpoint`."""
        peers = {}
        for endpoint in endpoints:
            host, _, port = endpoint.rpartition(":")
            peers.update({found[4][:2]: endpoint for found in socket.getaddrinfo(host.strip("[]"), int(port))})
        every = ((peers.get((each["address"], each["port"])), each) for each in self._processes[key].connections())
        return [{**each, "endpoint": endpoint} for endpoint, each in every if endpoint]

    def clients(self, key: str) -> list[Json]:
        """The counters of all its connections."""
        return self._processes[key].connections()

    def aliases(self, paths: list[str], folder: str) -> list[str]:
        return system.aliases(paths, folder)

    def sync(self) -> None:
        """When this is answered, every line, death and breach until now has been sent."""
        for child in self._processes.running:
            child.catch_up()

    def stop(self, key: str, grace: float) -> list[int]:
        return self._processes.stop(key, grace)

    # Memory

    def watch(self, devices: list[Json]) -> dict[str, int]:
        self._floor.watch(devices)
        return self._floor.readings()

    def arm(self, floors: dict[str, int]) -> dict[str, int]:
        return self._floor.arm(floors)

    def disarm(self) -> None:
        self._floor.disarm()

    def readings(self) -> dict[str, int]:
        return self._floor.readings()

    def drain(self, floors: dict[str, int], seconds: float) -> dict[str, int]:
        return self._floor.drain(floors, seconds)

    def sample(self, slow: bool = True) -> None:
        """Sends the readings since the last sample. The slow ones are left out if their driver is slow to answer."""
        if slow and self._sampling.acquire(blocking=False):
            in_background(self._read_details).join(0.5)
        details, self._details = self._details, {}
        devices = {
            name: {**gauge.report(), "floor": gauge.floor, **details.get(name, {})}
            for name, gauge in list(self._floor.gauges.items())
            if gauge.total
        }
        processes = {child.key: child.memory() for child in self._processes.running}
        self._outbox.event("sample", devices=devices, processes=processes)

    def _read_details(self) -> None:
        try:
            self._details = {
                name: {
                    key: value
                    for sensor in (gauge.sensor, *gauge.shares_with)
                    for key, value in sensor.details().items()
                }
                for name, gauge in list(self._floor.gauges.items())
            }
        finally:
            self._sampling.release()

    def _report_every_second(self) -> None:
        for second in itertools.count():
            time.sleep(1)
            if self._floor.gauges:
                self.sample(slow=second % _SLOW_EVERY == 0)

    # Holding the host

    def status(self, keys: list[str]) -> list[Json]:
        return [locks.status(key) for key in keys]

    def lock(self, keys: list[str], holder: Json, forget: bool = False, spec: Json | None = None) -> list[str]:
        """First finishes what an earlier run of this user left undone. Returns what that was.

        `spec` is the rig's production as rigs.toml now has it, which may have been mended since.
        """
        with self._changing:
            self._refuse_if_ended()
            unfinished = {earlier["token"]: earlier for earlier in self._locks.take(keys, holder["run"])}
            try:
                self._guardian.share(list(self._locks.descriptors.values()))
                done = [
                    recovery.recover(earlier, spec if earlier.get("rig") == holder["rig"] else None, forget=forget)
                    for earlier in unfinished.values()
                ]
                self._locks.sign({**holder, "user": system.user(), "token": self._journal.token})
            except BaseException:
                self._locks.release()
                raise
            for journal in filter(None, map(Journal.adopt, Journal.tokens())):
                if production.owes_restore(journal):
                    journal.close(finished=False)  # another rig's, to be finished under that rig's locks
                else:
                    recovery.finish(journal)
            return done

    def unlock(self) -> None:
        """Before anything was done. Our name would read as that of a run that was cut short, so it goes too."""
        with self._changing:
            self._locks.sign({})
            self._locks.release()

    def production_health(self, spec: Json) -> tuple[bool, str]:
        return health.settled_health(spec)

    def production_place(self, url: str) -> str:
        return health.place_of(url)

    def stop_production(self, spec: Json) -> None:
        with self._changing:
            self._refuse_if_ended()
            production.stop(self._journal, spec)

    def restore_production(self) -> list[str]:
        with self._changing:
            return production.restore(self._journal) if self._ending is None else []

    def set_deadline(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def close(self, restore: bool = True) -> Json:
        """Gives the host back, once. `restore` is false after a restore that has just failed."""
        self._processes.close()
        with self._changing:
            if self._ending is None:
                self._ending = {"problem": None}
                try:
                    if restore:
                        recovery.finish(self._journal)
                    else:
                        shutil.rmtree(self._scratch, ignore_errors=True)
                        self._journal.close(finished=False)
                except Refusal as refusal:
                    self._ending = {"problem": str(refusal)}
                self._guardian.relieve()
                self._locks.release()
            return self._ending

    def _refuse_if_ended(self) -> None:
        if self._ending is not None:
            raise Refusal("host-lost", "the agent has given the host back")

    def tick(self) -> None:
        self._guardian.pulse()
        self._floor.look()
        for child in self._processes.running:
            child.look()
        if time.monotonic() > self._deadline:
            self._deadline = float("inf")
            self._outbox.event("deadline")
            in_background(self.close)
