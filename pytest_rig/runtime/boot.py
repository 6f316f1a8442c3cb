"""Where a launch becomes processes: the workers first, and then the server."""

from __future__ import annotations

import functools

from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RequestFailed, RigFault, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.ssh import Forward
from pytest_rig.llama.client import GREEDY, TOP, Client
from pytest_rig.plan.commands import LOOPBACK, Command, server_command, worker_command
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.runtime import routing, watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.drift import drift
from pytest_rig.runtime.inputs import api_key
from pytest_rig.runtime.lease import Lease
from pytest_rig.runtime.preflight import free_port, idle_worker

_FIRST_PROMPT = "The harbour lights came on one by one, and the last ferry of the evening left for the island. Then"
_FIRST_REPLY = 16


def prepare(lease: Lease, launch: Launch, number: int, *, fresh: bool = False) -> Deployment:
    """Nothing runs yet. Whoever holds this has the logs of a boot that fails."""
    is_alone = launch.rig.router and not launch.router and not launch.server.attached
    alone = "a launch with another model, or without a flag of the preset, runs without the router" * bool(is_alone)
    return Deployment(lease.hosts, launch, number, fresh, notes=list(filter(None, [launch.stand_in, alone])))


def start_workers(deployment: Deployment) -> None:
    """Arms the floors first."""
    hosts, launch = deployment.hosts, deployment.launch
    deployment.free_at_start = _arm_floors(deployment)
    _choose_ports(deployment)
    owned = [worker for worker in launch.workers if not worker.attached]
    bindings = {worker.name: hosts.programs.binding(worker, port=deployment.ports[worker.name]) for worker in owned}
    for worker in launch.workers:
        own = bindings.get(worker.name)
        deployment.endpoints[worker.name] = f"{own.address}:{own.port}" if own else worker.endpoint
        if worker.attached and not launch.server.attached:
            idle_worker(hosts, worker)
    for worker in owned:
        _start(deployment, worker, worker_command(worker, bindings[worker.name]))
    for name in bindings:
        watch.wait_for(deployment, name, f"{name} to listen", functools.partial(_owns_port, deployment, name))


def start_server(deployment: Deployment) -> None:
    """Ready means: our process owns the port, /health is 200, and a real completion has succeeded."""
    launch, programs = deployment.launch, deployment.hosts.programs
    if launch.server.attached:
        deployment.client = Client(str(launch.rig.server.url), launch.rig.server.api_key)
        _greet(deployment)
        return
    programs.abilities(launch.server)
    binding = programs.binding(launch.server, port=deployment.ports[SERVER])
    _start(
        deployment,
        launch.server,
        server_command(launch, binding, deployment.endpoints, routing.place_preset(deployment)),
    )
    _connect(deployment, binding.address, deployment.ports[SERVER])
    watch.wait_for(deployment, SERVER, "the server to listen", lambda: _owns_port(deployment, SERVER))
    watch.wait_for(deployment, SERVER, "the model to load", deployment.client.is_healthy)
    if launch.router:
        _load_through_router(deployment, launch.router.served)
    _greet(deployment)
    _verify(deployment)


def _load_through_router(deployment: Deployment, name: str) -> None:
    client, server = deployment.client, deployment.processes[SERVER]
    watch.supervise(deployment, lambda: client.load(name))

    def is_loaded() -> bool:
        if (status := watch.supervise(deployment, client.models).get(name)) is None:
            raise deployment.launch.fault(Finding(Cause.CONFIG_DRIFT, f"the router does not list {name}", SERVER))
        return bool(status["value"] in ("loaded", "sleeping"))

    watch.wait_for(deployment, SERVER, f"the router to load {name}", is_loaded)
    watch.sync(deployment)
    if child := routing.child_of(deployment, name):
        server.pid = server.link.agent.follow(server.key, child.port)
    client.model = name


def attach(hosts: Hosts, launch: Launch, host: str | None = None) -> Deployment:
    """To a server that is not ours. `host` is its own name, where its URL is that of a forward."""
    deployment = Deployment(
        hosts, launch, client=Client(str(launch.rig.server.url), launch.rig.server.api_key, host=host)
    )
    _greet(deployment)
    return deployment


def _arm_floors(deployment: Deployment) -> dict[str, int]:
    hosts, launch = deployment.hosts, deployment.launch
    floors = hosts.devices.floors(launch)
    hosts.alarm.check()
    armed = side_by_side(lambda link: link.agent.arm(hosts.devices.floors_on(link.host, floors)), hosts.reachable)
    why = ", as its memory is managed" * any(process.has_managed_memory for process in launch.owned)
    for name in (name for name, floor in floors.items() if not floor):
        deployment.notes.append(f"{name} has a floor of 0{why}: only the host floor and the collapse bar guard it")
    on_cards = {process.host for process in launch.owned if hosts.devices.gpus_of(process.config)}
    caveats = {hosts.links[host].name: hosts.links[host].facts["conventions"]["gpu_caveat"] for host in on_cards}
    deployment.notes += [f"{host}: {caveat}" for host, caveat in caveats.items() if caveat]
    return {name: free for readings in armed for name, free in readings.items()}


def _choose_ports(deployment: Deployment) -> None:
    taken: set[tuple[str | None, int]] = set()
    for process in deployment.launch.owned:
        ports = (free_port(deployment.hosts, process) for _ in range(20))
        port = next((port for port in ports if (process.host, port) not in taken), None)
        if port is None:
            raise unfit(Cause.PORT_IN_USE, f"{process.name} is given the port of another process", process.name)
        taken.add((process.host, port))
        deployment.ports[process.name] = port


def _start(deployment: Deployment, plan: ProcessPlan, command: Command) -> None:
    hosts = deployment.hosts
    deployment.commands.append(command.masked(hosts.secrets))
    try:
        deployment.processes[plan.name] = hosts.programs.start(plan, command, deployment.folder / f"{plan.name}.log")
    except RigFault:
        hosts.alarm.check()
        raise
    if plan.name == SERVER and deployment.launch.router:
        deployment.logs[SERVER].served = deployment.launch.router.served
    if deployment.stopped:  # by Ctrl-C, while this boot went on beside another
        deployment.processes[plan.name].stop()
        raise RigFault.of(Cause.HARNESS_ERROR, f"{deployment.launch} was stopped while it booted")


def _owns_port(deployment: Deployment, name: str) -> bool:
    process = deployment.processes[name]
    pid = process.link.agent.listener(process.key, deployment.ports[name])
    process.pid = pid or process.pid
    return bool(pid)


def _connect(deployment: Deployment, address: str, port: int) -> None:
    hosts, plan = deployment.hosts, deployment.launch.server
    address = LOOPBACK if address in ("0.0.0.0", "::") else address
    if ssh := hosts.links[plan.host].ssh:
        deployment.forward = Forward(ssh, address, port, hosts.rig.timeouts.link)
        address, port = LOOPBACK, deployment.forward.port
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}{plan.flags.value('--api-prefix') or ''}"
    deployment.client = Client(url, api_key(hosts, plan))


def _greet(deployment: Deployment) -> None:
    client = deployment.client
    if deployment.launch.server.attached:
        watch.supervise(deployment, lambda: routing.name_the_model(deployment))
    props = watch.supervise(deployment, lambda: client.call("/props"))
    deployment.slots, deployment.build = props.get("total_slots", 1), props.get("build_info")
    deployment.slot_context = props["default_generation_settings"]["n_ctx"]
    body = {"prompt": _FIRST_PROMPT, "n_predict": 4, "ignore_eos": True, "cache_prompt": False, **GREEDY}
    if deployment.server:  # nothing is cached yet, so this is what a client's very first request meets
        body |= {"id_slot": deployment.slots - 1, "cache_prompt": True, "n_predict": _FIRST_REPLY, "n_probs": TOP}
    try:
        deployment.first_reply = watch.supervise(deployment, lambda: client.stream(body))
    except RequestFailed:
        if not {"--embedding", "--rerank"} & {flag.name for flag in deployment.launch.server.settings}:
            raise
        deployment.generates = False
        watch.supervise(deployment, lambda: client.call("/embeddings", {"input": _FIRST_PROMPT}))
    watch.sync(deployment)


def _verify(deployment: Deployment) -> None:
    """That what runs is the launch that was asked for."""
    launch, reading = deployment.launch, deployment.readings[SERVER]
    deployment.build = deployment.build or reading.build
    with_gpu = [process.name for process in launch.owned if deployment.hosts.devices.gpus_of(process.config)]
    if findings := drift(launch, deployment.readings, deployment.slots, deployment.slot_context, with_gpu):
        raise launch.fault(*findings)
    if reading.fitted:
        got = f"{deployment.slot_context} tokens a slot, {reading.settings.get('offloaded', 'no')} layers offloaded"
        deployment.notes.append(f"--fit shrank the launch to {got}")
    if reading.lost_pipeline:
        deployment.notes.append(
            "the server ran short of memory and gave up pipeline parallelism, which changes its speed"
        )
    try:
        side_by_side(deployment.identity, deployment.processes)
    except RigFault:
        watch.sync(deployment)
        raise
