"""Whether a build's files are those that were tested, and whether production runs them and answers.

Another user's process does not show its files, and is checked only by what its /props says.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from urllib.parse import urlsplit

from pytest_rig.agent.health import port_of
from pytest_rig.agent.threads import within
from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import ServerProcess
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.ssh import Forward
from pytest_rig.llama.client import Client, Disconnected, Refused
from pytest_rig.llama.programs import is_own_library
from pytest_rig.plan.launch import Launch, ProcessPlan, Request, resolve
from pytest_rig.plan.listening import production_port
from pytest_rig.runtime.boot import attach
from pytest_rig.tools.upgrade.trust import Build

_USUAL_SERVER_PORT = 8080
_USUAL_WORKER_PORT = 50052


def require_tested_files(hosts: Hosts, launch: Launch, build: Build) -> None:
    """Raise RigFault unless every file that the build loaded in its test is still the same."""
    for process in launch.owned:
        tested = build.files.get(process.name)
        if not tested:
            raise RigFault.of(Cause.WRONG_BUILD, f"{process.name} did not run {build.name} in the test")
        link = hosts.links[process.host]
        for (path, before), now in zip(tested.items(), link.agent.digests(paths=list(tested)), strict=True):
            if now != before:
                what = "has changed" if now else "is gone"
                raise RigFault.of(Cause.WRONG_BUILD, f"{path} on {link.name} {what} since {build.name} was tested")


def running_as(hosts: Hosts, process: ProcessPlan) -> list[Json]:
    """The programs that listen where production's counterpart of a process does. Another user's cannot be seen."""
    port = production_port(process)
    production = hosts.rig.production
    if process.flags.worker:
        port = port or _USUAL_WORKER_PORT
    elif production and not port:
        port = port_of(production.health)
    return hosts.links[process.host].agent.running_programs(port=port or _USUAL_SERVER_PORT)


def check_production(hosts: Hosts, launch: Launch, build: Build) -> None:
    """Raise RigFault unless production answers a real request, and each of its processes runs this build."""
    build_info = ask_production(hosts, launch)
    if build_info and build.build_info and build_info != build.build_info:
        message = f"production says that it is {build_info}, not {build.build_info}; does it start from the link?"
        raise RigFault.of(Cause.WRONG_BUILD, message)
    for process in launch.owned:
        for program in running_as(hosts, process):
            if problem := _difference(hosts, process, program, build):
                raise RigFault.of(Cause.WRONG_BUILD, f"production's {process.name} {problem}")


def _difference(hosts: Hosts, process: ProcessPlan, program: Json, build: Build) -> str | None:
    """How the code of a running program differs from what the process loaded in its test, if it does."""
    tested = build.files[process.name]
    libraries = [path for path in program["mapped"] if is_own_library(posixpath.basename(path))]
    # By way of the process's own root, since a service may have other mounts than we have.
    paths = [f"/proc/{program['pid']}/root{path}" for path in (program["exe"], *libraries)]
    exe_digest, *loaded = hosts.links[process.host].agent.digests(paths=paths)
    if exe_digest not in tested.values():
        return f"runs {program['exe']}, which is not {build.name}"
    tested_names = {posixpath.basename(path) for path in tested}
    for path, digest in zip(libraries, loaded, strict=True):
        if posixpath.basename(path) in tested_names and digest not in tested.values():
            return f"has loaded {path}, which is not of {build.name}"
    for path, digest in tested.items():
        # A backend that cannot be loaded, as for want of the CUDA runtime, leaves a healthy server on the CPU.
        if is_own_library(posixpath.basename(path)) and digest not in loaded:
            return f"has not loaded {path}, as it did in the test"
    return None


def ask_production(hosts: Hosts, launch: Launch) -> str | None:
    """Have production write a few tokens or an embedding. Returns what it calls its build, or raises RigFault."""
    rig = hosts.rig
    assert rig.production
    flags = launch.server.settings
    with _way_to_production(hosts) as (url, own_name):
        if "--embedding" not in flags and "--rerank" not in flags:
            server = ServerProcess(url=url, api_key=rig.production.api_key)
            attached = rig.model_copy(update={"server": server, "workers": ()})
            return attach(hosts, resolve(attached, Request()), own_name).build
        client = Client(url, rig.production.api_key, host=own_name)
        client.model = rig.served_model
        try:
            within(rig.timeouts.stall, lambda: client.call("/embeddings", {"input": "Hello"}))
            build_info: str | None = within(rig.timeouts.stall, lambda: client.call("/props")).get("build_info")
        except (Refused, Disconnected, TimeoutError) as error:
            raise RigFault.of(Cause.REQUEST_FAILED, str(error)) from None
        return build_info


@contextlib.contextmanager
def _way_to_production(hosts: Hosts) -> Iterator[tuple[str, str | None]]:
    """Yield the URL at which this machine reaches production's server, and its own name if that is a forward's."""
    production = hosts.rig.production
    assert production
    url = urlsplit(production.url) if production.url else urlsplit(production.health)._replace(query="")
    url = url._replace(path=url.path.removesuffix("/health"))
    ssh = hosts.links[production.host].ssh
    if ssh is None:
        yield url.geturl(), None
        return
    forward = Forward(ssh, str(url.hostname), port_of(url.geturl()), hosts.rig.timeouts.link)
    with contextlib.closing(forward):
        credentials, at, own_name = url.netloc.rpartition("@")
        yield url._replace(netloc=f"{credentials}{at}127.0.0.1:{forward.port}").geturl(), own_name
