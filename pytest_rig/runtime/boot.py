"""Where a launch becomes processes: the workers first, and then the server."""

from __future__ import annotations

import dataclasses
import functools

from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RequestFailed, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.ssh import Forward
from pytest_rig.llama.client import GREEDY, TOP_TOKENS, Client
from pytest_rig.plan.commands import LOOPBACK, Command, server_command, worker_command
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.plan.outputs import redirected_preset
from pytest_rig.runtime import routing, watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.drift import asks_for_speculation, drift, dropped_speculation
from pytest_rig.runtime.inputs import api_key, copy_updated_files
from pytest_rig.runtime.lease import Lease
from pytest_rig.runtime.ports import choose_listeners, require_idle_worker

_FIRST_PROMPT = "The harbour lights came on one by one, and the last ferry of the evening left for the island. Then"
_FIRST_REPLY_TOKENS = 16


def prepare(lease: Lease, launch: Launch, number: int, *, fresh: bool = False) -> Deployment:
    """A deployment in which nothing runs yet. Whoever holds it has the logs of a boot that fails."""
    deployment = Deployment(lease.hosts, launch, number, fresh)
    if launch.stand_in:
        deployment.notes.append(launch.stand_in)
    if launch.rig.router and not launch.router and not launch.server.attached:
        deployment.notes.append("a launch with another model, or without a flag of the preset, runs without the router")
    return deployment


def start_workers(deployment: Deployment) -> None:
    """Arm the floors, choose every process's port, start our workers and wait until they listen."""
    hosts = deployment.hosts
    launch = deployment.launch
    deployment.free_at_start = _arm_floors(deployment)
    listeners = choose_listeners(hosts, launch)
    deployment.ports = {name: listener.port for name, listener in listeners.items()}
    for worker in launch.workers:
        deployment.endpoints[worker.name] = worker.endpoint if worker.attached else listeners[worker.name].endpoint
        if worker.attached and not launch.server.attached:
            require_idle_worker(hosts, worker)

    owned = [worker for worker in launch.workers if not worker.attached]
    for worker in owned:
        listener = listeners[worker.name]
        binding = dataclasses.replace(hosts.programs.binding(worker, port=listener.port), address=listener.address)
        _start(deployment, worker, worker_command(worker, binding))
    for worker in owned:
        is_listening = functools.partial(_owns_port, deployment, worker.name)
        watch.wait_for(deployment, worker.name, f"{worker.name} to listen", is_listening)


def start_server(deployment: Deployment) -> None:
    """Start the server, and return once it is ready and is the launch that was asked for.

    Ready means: our process owns the port, /health is 200, and a real completion has succeeded. Older servers share
    a taken port, a worker exits with 0 on one, and /health stays 200 when a worker is dead.
    """
    hosts = deployment.hosts
    launch = deployment.launch
    if launch.server.attached:
        deployment.client = Client(str(launch.rig.server.url), launch.rig.server.api_key)
        _send_first_requests(deployment)
        return
    hosts.programs.abilities(launch.server)  # once it has been asked, the binding carries the answer
    binding = hosts.programs.binding(launch.server, port=deployment.ports[SERVER])
    copy_updated_files(hosts, launch)
    preset = _place_private_preset(deployment, binding.scratch)
    _start(deployment, launch.server, server_command(launch, binding, deployment.endpoints, preset))
    _connect(deployment)
    watch.wait_for(deployment, SERVER, "the server to listen", lambda: _owns_port(deployment, SERVER))
    watch.wait_for(deployment, SERVER, "the model to load", deployment.client.is_healthy)
    if launch.router:
        _load_through_router(deployment, launch.router.served)
    _send_first_requests(deployment)
    _verify(deployment)


def attach(hosts: Hosts, launch: Launch, host: str | None = None) -> Deployment:
    """A deployment for a server that is not ours. `host` is its own name, where its URL is that of a forward."""
    client = Client(str(launch.rig.server.url), launch.rig.server.api_key, host=host)
    deployment = Deployment(hosts, launch, client=client)
    _send_first_requests(deployment)
    return deployment


def _place_private_preset(deployment: Deployment, scratch: str) -> str:
    """The path, on the server's host, of a preset whose models write only in `scratch`. Empty without a router."""
    router = deployment.launch.router
    if not router:
        return ""
    private_router = dataclasses.replace(router, text=redirected_preset(router.text, scratch))
    private_launch = dataclasses.replace(deployment.launch, router=private_router)
    return routing.place_preset(dataclasses.replace(deployment, launch=private_launch))


def _load_through_router(deployment: Deployment, name: str) -> None:
    """Have the router load a model, and from then on treat its child as the server."""
    client = deployment.client
    watch.supervise(deployment, lambda: client.load(name))

    def is_loaded() -> bool:
        status = watch.supervise(deployment, client.models).get(name)
        if status is None:
            finding = Finding(Cause.CONFIG_DRIFT, f"the router does not list {name}", SERVER, key="model-not-listed")
            raise deployment.launch.fault(finding)
        return bool(status["value"] in ("loaded", "sleeping"))

    watch.wait_for(deployment, SERVER, f"the router to load {name}", is_loaded)
    watch.sync(deployment)
    if child := routing.child_of(deployment, name):
        server = deployment.processes[SERVER]
        server.pid = server.link.agent.follow(server.key, child.port)
    client.model = name


def _arm_floors(deployment: Deployment) -> dict[str, int]:
    """Have every agent guard the launch's floors, and note where that protects less. Returns free bytes by device."""
    hosts = deployment.hosts
    launch = deployment.launch
    floors = hosts.devices.floors(launch)
    hosts.alarm.check()
    free = {}
    answers = side_by_side(lambda link: link.agent.arm(hosts.devices.floors_on(link.host, floors)), hosts.reachable)
    for answer in answers:
        free.update(answer)

    is_managed = any(process.has_managed_memory for process in launch.owned)
    why = ", as its memory is managed" if is_managed else ""
    for name, floor in floors.items():
        if not floor:
            deployment.notes.append(f"{name} has a floor of 0{why}: only the host floor and the collapse bar guard it")
    for host in {process.host for process in launch.owned if hosts.devices.gpus_of(process.config)}:
        link = hosts.links[host]
        if caveat := link.facts["conventions"]["gpu_caveat"]:
            deployment.notes.append(f"{link.name}: {caveat}")
    return free


def _start(deployment: Deployment, plan: ProcessPlan, command: Command) -> None:
    """Start one process, with its log in the deployment's folder."""
    hosts = deployment.hosts
    deployment.commands.append(command.masked(hosts.secrets))
    try:
        deployment.processes[plan.name] = hosts.programs.start(plan, command, deployment.folder / f"{plan.name}.log")
    except RigFault:
        hosts.alarm.check()  # a breach or a lost host explains the failure better
        raise
    if plan.name == SERVER and deployment.launch.router:
        deployment.logs[SERVER].served = deployment.launch.router.served
    if deployment.stopped:  # by Ctrl-C, while this boot went on beside another
        deployment.processes[plan.name].stop()
        raise RigFault.of(Cause.HARNESS_ERROR, f"{deployment.launch} was stopped while it booted")


def _owns_port(deployment: Deployment, name: str) -> bool:
    """Whether the process, or a descendant, listens on its port. Behind a wrapper, that tells us the real pid."""
    process = deployment.processes[name]
    pid = process.link.agent.listener(process.key, deployment.ports[name])
    if pid:
        process.pid = pid
    return bool(pid)


def _connect(deployment: Deployment) -> None:
    """Give the deployment a client. A server on another host is reached through an ssh forward to its loopback."""
    hosts = deployment.hosts
    server = deployment.launch.server
    port = deployment.ports[SERVER]
    if ssh := hosts.links[server.host].ssh:
        deployment.forward = Forward(ssh, LOOPBACK, port, hosts.rig.timeouts.link)
        port = deployment.forward.port
    prefix = server.settings.value("--api-prefix") or ""
    deployment.client = Client(f"http://{LOOPBACK}:{port}{prefix}", api_key(hosts, server))


def _send_first_requests(deployment: Deployment) -> None:
    """Learn the server's slots and context, and prove that it answers: with a completion, or else an embedding."""
    client = deployment.client
    if deployment.launch.server.attached:
        watch.supervise(deployment, lambda: routing.name_the_model(deployment))
    props = watch.supervise(deployment, lambda: client.call("/props"))
    deployment.slots = props.get("total_slots", 1)
    deployment.build = props.get("build_info")
    deployment.slot_context = props["default_generation_settings"]["n_ctx"]

    body = {"prompt": _FIRST_PROMPT, "n_predict": 4, "ignore_eos": True, "cache_prompt": False, **GREEDY}
    if deployment.server:  # it is ours and nothing is cached yet, so this is what a client's very first request meets
        last_slot = deployment.slots - 1
        body |= {"id_slot": last_slot, "cache_prompt": True, "n_predict": _FIRST_REPLY_TOKENS, "n_probs": TOP_TOKENS}
    try:
        deployment.first_reply = watch.supervise(deployment, lambda: client.stream(body))
    except RequestFailed:
        flags = deployment.launch.server.settings
        if "--embedding" not in flags and "--rerank" not in flags:
            raise
        deployment.generates = False
        watch.supervise(deployment, lambda: client.call("/embeddings", {"input": _FIRST_PROMPT}))
    watch.sync(deployment)


def _verify(deployment: Deployment) -> None:
    """Raise unless what runs is the launch that was asked for. Then record which files each process has loaded."""
    launch = deployment.launch
    reading = deployment.readings[SERVER]
    deployment.build = deployment.build or reading.build
    with_gpu = [process.name for process in launch.owned if deployment.hosts.devices.least_in_use(process)]
    findings = drift(launch, deployment.readings, deployment.slots, deployment.slot_context, with_gpu)
    if deployment.generates and asks_for_speculation(launch.server):
        findings += dropped_speculation(launch.server, reading, _slots_speculate(deployment))
    if findings:
        raise launch.fault(*findings)

    if reading.fitted:
        got = f"{deployment.slot_context} tokens a slot, {reading.settings.get('offloaded', 'no')} layers offloaded"
        deployment.notes.append(f"--fit shrank the launch to {got}")
    if reading.lost_pipeline:
        note = "the server ran short of memory and gave up pipeline parallelism, which changes its speed"
        deployment.notes.append(note)
    try:
        side_by_side(deployment.identity, deployment.processes)
    except RigFault:
        watch.sync(deployment)  # a process that has died explains the failure better
        raise


def _slots_speculate(deployment: Deployment) -> bool | None:
    """Whether `/slots` shows a slot that speculates. None if the route is turned off, or does not say."""
    try:
        slots = watch.supervise(deployment, lambda: deployment.client.call("/slots"))
    except RequestFailed:
        return None
    answers = [slot["speculative"] for slot in slots if "speculative" in slot]
    return any(answers) if answers else None
