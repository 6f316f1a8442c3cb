"""The runtime's part in finding the files of `-hf` and the like: asking another host, and refusing what is missing."""

from __future__ import annotations

from pytest_rig.config.rig import SERVER, RigConfig
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts.link import Link
from pytest_rig.plan import downloads
from pytest_rig.plan.launch import Launch, Request, resolve

_unreachable: set[str] = set()


def resolve_with_cache(rig: RigConfig, request: Request) -> Launch:
    """Like `resolve`, but asks the server's host for its cached files if that is another machine."""
    launch = resolve(rig, request)
    host = rig.server.host
    if launch.missing_download != downloads.NOT_LOOKED_UP or not host or host in _unreachable:
        return launch
    try:
        link = Link.open(rig, host, lambda link, event: None)
    except RigFault:
        _unreachable.add(host)  # the preflight says why
        return launch
    try:
        with downloads.looking_at(host, link.agent, {**link.facts["env"], "HOME": link.facts["home"]}):
            return resolve(rig, request)
    finally:
        link.close()


def require_downloads(launch: Launch) -> str:
    """Raise RigFault if the launch names a download that llama.cpp's cache lacks."""
    if launch.missing_download:
        fix = (
            "a run downloads nothing: start production once, or name its cache with LLAMA_CACHE in `env`, "
            "or give the file as `model`"
        )
        raise unfit(Cause.BAD_MODEL, f"{launch.rig.where('args')}: {launch.missing_download}", SERVER, fix=fix)
    return "nothing is left to download"
