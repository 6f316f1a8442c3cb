"""What one boot costs, by counters that a busy machine does not move."""

from __future__ import annotations

import collections
import dataclasses
from dataclasses import dataclass, field

from pytest_rig.agent.wire import Json
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.checks.common.prefill import graphs_reused
from pytest_rig.config.checks import Network
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

PHASES = ("prefill", "decode")
ON_THE_WIRE = ("round_trips", "bytes_sent", "bytes_received")
_ROUNDS = 3
"""The first warms up. Of the others the least counts, since a disturbance only adds."""
_LEAD_IN = 32


@dataclass(frozen=True)
class Counter:
    kind: str
    place: str = ""
    """A worker, a device or a process."""
    phase: str = ""

    def __str__(self) -> str:
        return f"{self.kind}[{f'{self.place} {self.phase}'.strip()}]"


@dataclass
class Counts:
    tokens: dict[str, int]
    """By phase."""
    values: dict[Counter, float] = field(default_factory=dict)
    """Those of a phase are for all its tokens."""
    seconds: dict[str, float] = field(default_factory=dict)
    drafted: int = 0
    shared: set[str] = field(default_factory=set)
    """The cards that another process used too."""
    links: dict[str, Network] = field(default_factory=dict)
    """By worker, as the kernel has measured them."""


def _connections(server: Server) -> list[tuple[str, Json]]:
    """The server's, each with its worker's name. Where its host counts nothing, the workers' hosts are asked."""
    names = {worker.endpoint: worker.name for worker in server.workers}
    found = server.deployment.processes[SERVER].connections(list(names)) if names else []
    if found:
        return [(name, each) for endpoint, name in names.items() for each in found if each["endpoint"] == endpoint]
    ours = {name: process for name, process in server.deployment.processes.items() if name != SERVER}
    return [(name, _turned(each)) for name, worker in ours.items() for each in worker.clients()]


def _turned(counts: Json) -> Json:
    """A worker's end of a connection, as the server's would count it."""
    coming = {"bytes_in": counts["bytes_out"] - counts["bytes_out_again"], "segments_in": counts["segments_out"]}
    going = {"bytes_out": counts["bytes_in"], "bytes_out_again": 0, "unsent": 0}
    return counts | coming | going | {"segment": counts["segment_out"]}


def _wires(server: Server) -> collections.defaultdict[tuple[str, str], float]:
    """By kind and worker, from the server's end of each connection.

    A worker replies in two writes, the size and then the rest. So two segments are a round trip, once those are left
    out that a long reply fills. The last, partly filled one of a long reply makes it count for between a half and one.
    """
    counts = collections.defaultdict[tuple[str, str], float](float)
    for worker, each in _connections(server):
        counts["round_trips", worker] += (each["segments_in"] - each["bytes_in"] / each["segment"]) / 2
        counts["bytes_sent", worker] += each["bytes_out"] - each["bytes_out_again"] + each["unsent"]
        counts["bytes_received", worker] += each["bytes_in"]
    return counts


def _request(server: Server, prompt: list[int], generated: int) -> tuple[Reply, dict[tuple[str, str], float]]:
    """A bias picks every token, so that builds which round differently still do the same work."""
    (reused, reports), before = graphs_reused(server), _wires(server)
    options = {"id_slot": 0, "cache_prompt": False, "ignore_eos": True, "logit_bias": [[prompt[-1], 1000]]}
    reply = server.complete(prompt, generated, **options)
    if not reply.is_cold or reply.generated != generated:
        asked = f"{generated} tokens after a cold prompt were asked for"
        cause = Cause.REQUEST_FAILED if reply.is_cold else Cause.NOT_COLD
        raise server.launch.fault(
            Finding(cause, f"{asked}; {reply.generated} came, {reply.cached} were cached", SERVER)
        )
    used = {key: value - before[key] for key, value in _wires(server).items()}
    if reports:
        used["graphs_built", ""] = generated - (graphs_reused(server, reports + 1)[0] - reused)
    return reply, used


def count(server: Server, prompt: list[int]) -> Counts:
    """A decode's share is what a long reply costs more than a short one."""
    generated, hosts = server.sizes.generated, server.deployment.hosts
    refuse_overflow(server, 1, max(len(prompt), _LEAD_IN + generated) + 2)
    counts = Counts({"prefill": len(prompt), "decode": generated})
    requests = {"prefill": (prompt, 1), "short": (prompt[:_LEAD_IN], 2), "long": (prompt[:_LEAD_IN], 2 + generated)}
    least: dict[tuple[str, str, str], float] = {}
    for number in range(_ROUNDS):
        for name, (tokens, length) in requests.items():
            server.test.say(f"counting the costs of {server.launch}")
            reply, used = _request(server, tokens, length)
            used["seconds", ""] = reply.timings["prompt_ms" if name == "prefill" else "predicted_ms"] / 1000
            counts.drafted += reply.timings.get("draft_n", 0)
            for (kind, place), value in used.items() if number else ():
                least[name, kind, place] = min(value, least.get((name, kind, place), value))
    for (name, kind, place), value in least.items():
        phase, share = ("prefill", value) if name == "prefill" else ("decode", value - least["short", kind, place])
        if name != "short" and kind == "seconds":
            counts.seconds[phase] = max(0.0, share)
        elif name != "short" and (place or phase == "decode"):
            counts.values[Counter(kind, place, phase)] = max(0.0, share)

    for worker, each in _connections(server):
        latency, bandwidth = each["least_microseconds"] / 1e6, max(1, each["bytes_a_second"])
        counts.links[worker] = Network.model_construct(latency=latency, bandwidth=bandwidth)
    _read_log(server, counts)
    for name, process in server.deployment.processes.items():
        if peak := process.usage()["peak"]:
            counts.values[Counter("peak_rss_mib", name)] = peak / MIB
    hosts.sample()
    for card in (device for device in hosts.devices.floors(server.launch) if not device.startswith("host")):
        idle = max(server.deployment.free_at_start[card], hosts.telemetry.idle_free.get(card, 0))
        if (now := hosts.telemetry.latest[card]).get("foreign"):
            counts.shared.add(card)
        else:
            counts.values[Counter("peak_gpu_mib", card)] = (idle - now["free"]) / MIB
    return counts


def _read_log(server: Server, counts: Counts) -> None:
    names = {worker.endpoint: worker.name for worker in server.workers}
    for phase, splits in server.log.reading.graph_splits.items():
        counts.values[Counter("graph_splits", "", phase)] = splits
    for place, buffers in server.placement.items():
        for kind, mib in dataclasses.asdict(buffers).items():
            counts.values[Counter(kind, names.get(place, place))] = mib
