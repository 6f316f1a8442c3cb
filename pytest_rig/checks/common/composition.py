"""Whether the model really lies where the launch says: gate R's evidence."""

from __future__ import annotations

import re

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.placement import Buffers, layers_by_device
from pytest_rig.llama.reading import LoggedDevice, Reading
from pytest_rig.runtime.server import Server

measures(model_mib=Measure("MiB"), kv_mib=Measure("MiB"), compute_mib=Measure("MiB"))


def _shares(server: Server, devices: list[LoggedDevice]) -> list[float]:
    """Without `-ts`, layers follow free memory."""
    given = [float(share) for share in re.findall(r"[\d.]+", server.launch.server.flags.value("-ts") or "")]
    given = [*given, *[0.0] * len(devices)][: len(devices)]
    return given if any(given) else [float(1 if device.free_mib is None else device.free_mib) for device in devices]


def _holding_weights(server: Server, reading: Reading) -> set[str]:
    """Tensor mode shows one buffer for all its devices, so there the evidence is a device's share of it."""
    places = {place for place, buffers in reading.placement.items() if buffers.model_mib}
    if "Meta()" in places:
        devices = list(reading.tensor_split_over.values())
        places |= {device.place for device, share in zip(devices, _shares(server, devices), strict=True) if share}
    return places


def idle_workers(server: Server) -> list[Finding]:
    """Empty too where the log does not say; only `composition` insists on knowing."""
    if server.attached or not server.placement:
        return []
    holding = _holding_weights(server, server.log.reading)
    return [
        Finding(
            Cause.WORKER_UNUSED, f"{worker.name} ({worker.endpoint}) holds no weights; see -ts and -ngl", worker.name
        )
        for worker in server.workers
        if worker.endpoint not in holding
    ]


def _workers_without_cache(server: Server, reading: Reading) -> list[Finding]:
    devices = list(reading.devices.values())
    if reading.tensor_split_over or server.launch.server.flags.switch("-kvo") is False:
        return []
    if not devices or not {"n_layer", "offloaded"} <= reading.settings.keys():
        return [Finding(Cause.NOT_MEASURED, "the log does not say how layers are split", SERVER)] * bool(server.workers)
    total, offloaded = (int(reading.settings[key]) for key in ("n_layer", "offloaded"))
    layers = layers_by_device(_shares(server, devices), total, offloaded)
    if reading.device_of_layer:
        said = [reading.device_of_layer.get(layer) for layer in range(max(0, total - offloaded), total)]
        layers = [said.count(place) for place in range(len(devices))]
    findings = []
    for worker in server.workers:
        count = sum(n for device, n in zip(devices, layers, strict=True) if device.place == worker.endpoint)
        buffers = reading.placement.get(worker.endpoint, Buffers())
        if count and buffers.model_mib and not buffers.kv_mib:
            message = f"the split gives {worker.name} {count} layers, but it holds none of their KV cache"
            findings.append(Finding(Cause.WORKER_UNUSED, message, worker.name))
    return findings


def _idle_gpus(server: Server, reading: Reading) -> list[Finding]:
    holding = _holding_weights(server, reading)
    buffers = {match[1] for line in server.log.lines() if (match := re.search(r"(RPC\d+\[\S+\]) model buffer", line))}
    findings = []
    for plan in server.launch.owned:
        if plan.name == SERVER:
            used, cause = sum(bool(re.fullmatch(r"[A-Za-z]+\d+|Metal", place)) for place in holding), Cause.CPU_FALLBACK
        elif len(plan.config.gpu) > 1 and not reading.tensor_split_over:
            endpoint = server.deployment.endpoints[plan.name]
            used, cause = sum(buffer.endswith(f"[{endpoint}]") for buffer in buffers), Cause.WORKER_UNUSED
        else:
            continue
        if used < (given := len(plan.config.gpu or server.deployment.hosts.devices.gpus_of(plan.config)[:1])):
            message = f"{plan.name} is given {given} GPU(s), and {used} of them hold weights"
            findings.append(Finding(cause, message, plan.name))
    return findings


def composition(server: Server) -> Result:
    """Every worker holds weights, and KV where it has layers; every GPU is used; a completion comes through."""
    result, reading = Result("Placement", launch=server.launch), server.log.reading
    server.test.add(result)
    names = {worker.endpoint: worker.name for worker in server.workers}
    for place, buffers in reading.placement.items():
        for kind, mib in vars(buffers).items():
            result.measure(kind, mib, of=names.get(place, place))
    if not reading.placement:
        result.find(Cause.NOT_MEASURED, "placement is unknown: the log has no buffer lines; leave -lv at 4 or above")
        return result
    result.findings += idle_workers(server) + _workers_without_cache(server, reading) + _idle_gpus(server, reading)
    reply = server.complete("The capital of France is", 8, ignore_eos=True, cache_prompt=False)
    result.texts["completion"] = reply.text
    if reply.generated != 8 or not reply.text:
        result.find(Cause.REQUEST_FAILED, f"8 tokens were asked for, and {reply.generated} came: {reply.text!r}")
    return result
