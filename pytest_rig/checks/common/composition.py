"""Whether the model really lies where the launch says: on every worker and every GPU."""

from __future__ import annotations

import re

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.placement import Buffers, layers_by_device
from pytest_rig.llama.reading import LoggedDevice, Reading
from pytest_rig.plan.launch import ProcessPlan
from pytest_rig.runtime.server import Server

measures(model_mib=Measure("MiB"), kv_mib=Measure("MiB"), compute_mib=Measure("MiB"))

_GENERATED = 8
_LOCAL_GPU = re.compile(r"[A-Za-z]+\d+|Metal")
"""A place such as CUDA0. A worker's place is its endpoint."""
_WORKER_BUFFER = re.compile(r"(RPC\d+\[\S+\]) model buffer")


def composition(server: Server) -> Result:
    """Checks that every worker and GPU holds weights, that workers hold their layers' KV, and that a request works."""
    reading = server.log.reading
    result = Result("Placement", launch=server.launch)
    server.test.add(result)
    worker_names = {worker.endpoint: worker.name for worker in server.workers}
    for place, buffers in reading.placement.items():
        for kind, mib in vars(buffers).items():
            result.measure(kind, mib, of=worker_names.get(place, place))
    if not reading.placement:
        result.find(Cause.NOT_MEASURED, "placement is unknown: the log has no buffer lines; leave -lv at 4 or above")
        return result

    result.findings += idle_workers(server)
    result.findings += _workers_without_cache(server, reading)
    result.findings += _idle_gpus(server, reading)
    if not server.deployment.generates:  # its boot has had an embedding computed through all of them
        return result

    reply = server.complete("The capital of France is", _GENERATED, ignore_eos=True, cache_prompt=False)
    result.texts["completion"] = reply.text
    message = f"{_GENERATED} tokens were asked for, and {reply.generated} came: {reply.text!r}"
    if reply.generated != _GENERATED:
        result.find(Cause.REQUEST_FAILED, message, key="wrong-token-count", size=abs(_GENERATED - reply.generated))
    elif not reply.text:
        result.find(Cause.REQUEST_FAILED, message, key="empty-completion")
    return result


def idle_workers(server: Server) -> list[Finding]:
    """A finding for each worker that holds no weights. There are none if the log does not show the placement."""
    if server.attached or not server.placement:
        return []
    holding = _places_with_weights(server, server.log.reading)
    findings = []
    for worker in server.workers:
        if worker.endpoint not in holding:
            message = f"{worker.name} ({worker.endpoint}) holds no weights; see -ts and -ngl"
            findings.append(Finding(Cause.WORKER_UNUSED, message, worker.name, key="holds-no-weights"))
    return findings


def _split_shares(server: Server, devices: list[LoggedDevice]) -> list[float]:
    """Each device's weight in the split of the model: its number in `-ts`, or without that flag its free memory."""
    tensor_split = server.launch.server.flags.value("-ts") or ""
    shares = [float(number) for number in re.findall(r"[\d.]+", tensor_split)][: len(devices)]
    if any(shares):
        unlisted = [0.0] * (len(devices) - len(shares))
        return shares + unlisted
    return [1.0 if device.free_mib is None else float(device.free_mib) for device in devices]


def _places_with_weights(server: Server, reading: Reading) -> set[str]:
    """The local devices and workers' endpoints that hold some of the model."""
    places = {place for place, buffers in reading.placement.items() if buffers.model_mib}
    if "Meta()" in places:
        # `-sm tensor` logs one buffer for all its devices, so a device's share of the split is the only evidence.
        devices = list(reading.tensor_split_over.values())
        for device, share in zip(devices, _split_shares(server, devices), strict=True):
            if share:
                places.add(device.place)
    return places


def _workers_without_cache(server: Server, reading: Reading) -> list[Finding]:
    """A finding for each worker that has layers and their weights, but no KV cache."""
    keeps_kv_on_the_host = server.launch.server.flags.switch("-kvo") is False
    if not server.workers or reading.tensor_split_over or keeps_kv_on_the_host:
        return []
    if not reading.devices or "n_layer" not in reading.settings or "offloaded" not in reading.settings:
        return [Finding(Cause.NOT_MEASURED, "the log does not say how layers are split", SERVER)]

    layer_counts = list(zip(reading.devices.values(), _layers_of_each_device(server, reading), strict=True))
    findings = []
    for worker in server.workers:
        layers = sum(count for device, count in layer_counts if device.place == worker.endpoint)
        buffers = reading.placement.get(worker.endpoint, Buffers())
        if layers and buffers.model_mib and not buffers.kv_mib:
            message = f"the split gives {worker.name} {layers} layers, but it holds none of their KV cache"
            findings.append(Finding(Cause.WORKER_UNUSED, message, worker.name, key="holds-no-kv", size=layers))
    return findings


def _layers_of_each_device(server: Server, reading: Reading) -> list[int]:
    """How many layers each of the log's devices has: as logged, or else as llama.cpp would work it out."""
    devices = list(reading.devices.values())
    total = int(reading.settings["n_layer"])
    offloaded = int(reading.settings["offloaded"])
    if not reading.device_of_layer:
        return layers_by_device(_split_shares(server, devices), total, offloaded)
    offloaded_layers = range(max(0, total - offloaded), total)
    owners = [reading.device_of_layer.get(layer) for layer in offloaded_layers]
    return [owners.count(index) for index in range(len(devices))]


def _idle_gpus(server: Server, reading: Reading) -> list[Finding]:
    """A finding for each process that is given more GPUs than hold weights."""
    findings = []
    for plan in server.launch.owned:
        if plan.name == SERVER:
            cause = Cause.CPU_FALLBACK
            used = len([place for place in _places_with_weights(server, reading) if _LOCAL_GPU.fullmatch(place)])
        elif len(plan.config.gpu) > 1 and not reading.tensor_split_over:
            cause = Cause.WORKER_UNUSED
            used = _devices_used_in_worker(server, plan)
        else:
            continue  # `idle_workers` covers a worker with one GPU
        # A process that names no GPU, but can see some, must use at least one.
        given = server.deployment.hosts.devices.least_in_use(plan)
        if used < given:
            message = f"{plan.name} is given {given} GPU(s), and {used} of them hold weights"
            findings.append(Finding(cause, message, plan.name, key="idle-gpus", size=given - used))
    return findings


def _devices_used_in_worker(server: Server, worker: ProcessPlan) -> int:
    """How many of a worker's devices have a model buffer. The placement adds them up, so the log is read again."""
    endpoint = server.deployment.endpoints[worker.name]
    buffers = set()
    for line in server.log.lines():
        match = _WORKER_BUFFER.search(line)
        if match and match[1].endswith(f"[{endpoint}]"):
            buffers.add(match[1])
    return len(buffers)
