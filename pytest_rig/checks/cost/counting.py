"""Counts what one boot costs, with counters that a busy machine does not move.

Traffic comes from the kernel's counters of the sockets, so it needs neither root nor a proxy. Graphs and buffers come
from the log, a process's peak from the kernel, and a card's from NVML. The requests are a cold prompt, and a reply
whose tokens a bias picks. Each is sent in several rounds, and the least of those after the first counts.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import random
from dataclasses import dataclass

from pytest_rig.agent.wire import Json
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.checks.common.prefill import graphs_reused
from pytest_rig.checks.cost.counts import Counter, Counts, Link
from pytest_rig.config.layers import Sizes
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.server import Server

_ROUNDS = 3
"""How often each request is sent. The first round only warms up."""
_LEAD_IN = 32
"""The length of the prompt before a counted decode."""
_SHORT_REPLY = 2
_LEAST_PROMPT = 160
_LEAST_GENERATED = 16


@dataclass(frozen=True)
class _Request:
    """What one request cost. Its counters have no phase yet."""

    reply: Reply
    used: dict[Counter, float]


def count(server: Server, rng: random.Random, sizes: Sizes) -> Counts:
    """Sends a few fixed requests to a fresh server, and returns its traffic, graphs, buffers and peak memory."""
    prompt, generated, rounds = sizes_within(sizes, server.allowance)
    refuse_overflow(server, 1, max(prompt, _LEAD_IN + generated) + _SHORT_REPLY)
    counts = Counts(
        tokens={"prefill": prompt, "decode": generated},
        workers=tuple(worker.name for worker in server.workers),
    )
    _count_requests(server, prose.prompt(server, rng, prompt), counts, rounds)
    for worker, connection in _connections(server):
        counts.links[worker] = Link(connection["least_microseconds"] / 1e6, max(1, connection["bytes_a_second"]))
    _count_from_log(server, counts)
    _count_memory(server, counts)
    _count_room(server, counts)
    return counts


def sizes_within(sizes: Sizes, allowance: Allowance) -> tuple[int, int, int]:
    """The lengths of the prompt and of the decode, and the number of rounds, that fit the allowance.

    The prompt is cut last, because only a full batch fills the compute buffers.
    """
    shorter = min(sizes.generated, _LEAST_GENERATED)
    for generated, rounds in ((sizes.generated, _ROUNDS), (shorter, _ROUNDS), (shorter, _ROUNDS - 1)):
        a_round = allowance.seconds_for(sizes.prompt + 2 * _LEAD_IN, generated + 2 * _SHORT_REPLY)
        if rounds * a_round <= allowance.seconds:
            return sizes.prompt, generated, rounds
    prompt = max(_LEAST_PROMPT, allowance.prompt_tokens(sizes.prompt, share=1 / 4))
    return min(sizes.prompt, prompt), shorter, _ROUNDS - 1


def _count_requests(server: Server, prompt: list[int], counts: Counts, rounds: int) -> None:
    """Adds the traffic, the graphs and the seconds of a prefill and of a decode.

    Every request has a prefill, so a decode's cost is what a long reply costs more than a short one.
    """
    prefills, shorts, longs = [], [], []
    for _ in range(rounds):
        prefills.append(_send(server, prompt, 1))
        shorts.append(_send(server, prompt[:_LEAD_IN], _SHORT_REPLY))
        longs.append(_send(server, prompt[:_LEAD_IN], _SHORT_REPLY + counts.tokens["decode"]))
    counts.drafted = sum(request.reply.timings.get("draft_n", 0) for request in prefills + shorts + longs)

    for counter, value in _least_used(prefills).items():
        if counter.kind != "graphs_built":  # a prefill always builds its graph
            counts.values[dataclasses.replace(counter, phase="prefill")] = max(0.0, value)
    used_by_short = _least_used(shorts)
    for counter, value in _least_used(longs).items():
        counts.values[dataclasses.replace(counter, phase="decode")] = max(0.0, value - used_by_short[counter])

    counts.seconds["prefill"] = _least_seconds(prefills, "prompt_ms")
    counts.seconds["decode"] = max(0.0, _least_seconds(longs, "predicted_ms") - _least_seconds(shorts, "predicted_ms"))


def _least_used(rounds: list[_Request]) -> dict[Counter, float]:
    """Each counter's least value after the warm-up round. A disturbance can only add to a count."""
    least: dict[Counter, float] = {}
    for request in rounds[1:]:
        for counter, value in request.used.items():
            least[counter] = min(value, least.get(counter, value))
    return least


def _least_seconds(rounds: list[_Request], timing: str) -> float:
    """The least value after the warm-up round of one of the server's timings, in seconds."""
    return float(min(request.reply.timings[timing] for request in rounds[1:])) / 1000


def _send(server: Server, prompt: list[int], length: int) -> _Request:
    """Asks for `length` tokens after a cold prompt, and counts what that takes."""
    server.test.say(f"counting the costs of {server.launch}")
    reused_before, reports = graphs_reused(server)
    traffic_before = _traffic(server)
    # The bias picks every token, so that builds which round differently still do the same work.
    bias = [[prompt[-1], 1000]]
    reply = server.complete(prompt, length, id_slot=0, cache_prompt=False, ignore_eos=True, logit_bias=bias)
    if not reply.is_cold:
        message = f"a cold prompt was asked for, but {reply.cached} of its tokens came from the cache"
        raise server.launch.fault(Finding(Cause.NOT_COLD, message, SERVER, key="counted-prompt-cached"))
    if reply.generated != length:
        message = f"{length} tokens were asked for, but {reply.generated} came"
        raise server.launch.fault(Finding(Cause.REQUEST_FAILED, message, SERVER, key="counted-reply-length"))

    used = {counter: total - traffic_before[counter] for counter, total in _traffic(server).items()}
    if reports:  # else this build does not log its reuse of graphs
        reused_after, _ = graphs_reused(server, reports + 1)
        used[Counter("graphs_built")] = length - (reused_after - reused_before)
    return _Request(reply, used)


def _traffic(server: Server) -> collections.defaultdict[Counter, float]:
    """The round trips and bytes so far between the server and each worker.

    A worker replies in two writes, the size and then the rest. So two segments are a round trip, once those are left
    out that a long reply fills. The last, partly filled one of a long reply makes it count for between a half and one.
    """
    totals = collections.defaultdict[Counter, float](float)
    for worker, connection in _connections(server):
        full_segments = connection["bytes_in"] / connection["segment"]
        sent = connection["bytes_out"] - connection["bytes_out_again"] + connection["unsent"]
        totals[Counter("round_trips", worker)] += (connection["segments_in"] - full_segments) / 2
        totals[Counter("bytes_sent", worker)] += sent
        totals[Counter("bytes_received", worker)] += connection["bytes_in"]
    return totals


def _connections(server: Server) -> list[tuple[str, Json]]:
    """The kernel's counters for each of the server's connections to a worker, with that worker's name.

    Where the server's host counts nothing, the workers' hosts are asked for the other end.
    """
    if not server.workers:
        return []
    processes = server.deployment.processes
    at_server = processes[SERVER].connections([worker.endpoint for worker in server.workers])
    found = []
    for worker in server.workers:
        if at_server:
            found += [(worker.name, each) for each in at_server if each["endpoint"] == worker.endpoint]
        elif not worker.attached:
            found += [(worker.name, _as_seen_by_server(each)) for each in processes[worker.name].clients()]
    return found


def _as_seen_by_server(at_worker: Json) -> Json:
    """Turns the counters of a worker's end of a connection into those of the server's end."""
    return at_worker | {
        "bytes_in": at_worker["bytes_out"] - at_worker["bytes_out_again"],
        "segments_in": at_worker["segments_out"],
        "segment": at_worker["segment_out"],
        "bytes_out": at_worker["bytes_in"],
        "bytes_out_again": 0,
        "unsent": 0,
    }


def _count_from_log(server: Server, counts: Counts) -> None:
    """Adds the graph splits and each device's buffers. The log names a worker by its endpoint, and we by its name."""
    names = {worker.endpoint: worker.name for worker in server.workers}
    for phase, splits in server.log.reading.graph_splits.items():
        counts.values[Counter("graph_splits", phase=phase)] = splits
    for place, buffers in server.placement.items():
        for kind, mib in dataclasses.asdict(buffers).items():
            counts.values[Counter(kind, names.get(place, place))] = mib


def _count_memory(server: Server, counts: Counts) -> None:
    """Adds each process's peak of resident memory, and what the launch holds of each card that it has to itself."""
    deployment = server.deployment
    for name, process in deployment.processes.items():
        peak = process.usage()["peak"]
        if peak:
            counts.values[Counter("peak_rss_mib", name)] = peak / MIB

    hosts = deployment.hosts
    hosts.sample()
    for device in hosts.devices.floors(server.launch):
        if device.startswith("host"):
            continue
        reading = hosts.telemetry.latest[device]
        if reading.get("foreign"):
            counts.shared_cards.add(device)
        else:
            free_when_idle = max(deployment.free_at_start[device], hosts.telemetry.idle_free.get(device, 0))
            counts.values[Counter("peak_gpu_mib", device)] = (free_when_idle - reading["free"]) / MIB


def _count_room(server: Server, counts: Counts) -> None:
    """Adds the room that is left in each place that a counter of memory names."""
    hosts = server.deployment.hosts
    floors = hosts.devices.floors(server.launch)
    room = {device: (hosts.telemetry.latest[device]["free"] - floor) / MIB for device, floor in floors.items()}

    by_process = {}
    for process in server.launch.owned:
        config = process.config
        devices = [device.name for device in hosts.devices.of(config)]
        under_ceiling = math.inf
        if config.ceiling and (config.gpu or config.memory):  # it limits all that is in use on the device
            for device in devices:
                reading = hosts.telemetry.latest[device]
                room[device] = min(room[device], (config.ceiling - reading["total"] + reading["free"]) / MIB)
        elif config.ceiling:  # on a CPU, it limits the process alone
            under_ceiling = config.ceiling / MIB - counts.values.get(Counter("peak_rss_mib", process.name), 0.0)
        by_process[process.name] = min(under_ceiling, *(room[device] for device in devices))

    # A buffer in the log, or a process's resident memory, may lie on a card or on the host. The tighter one counts.
    host_room = min((mib for device, mib in room.items() if device.startswith("host")), default=math.inf)
    for counter in counts.values:
        if counter.kind == "peak_gpu_mib":
            counts.room_mib[counter.place] = room[counter.place]
        elif counter.kind.endswith("_mib"):
            process_room = by_process.get(counter.place, by_process[SERVER])
            counts.room_mib[counter.place] = min(process_room, host_room)
