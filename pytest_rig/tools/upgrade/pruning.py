"""Finds the fetched builds that nothing needs any more."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterable, Iterator

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.hosts.link import Link
from pytest_rig.plan.launch import Request, resolve, variants_of, with_variables
from pytest_rig.tools.upgrade.sides import below, link_on
from pytest_rig.tools.upgrade.store import stores


def unneeded_builds(rig: RigConfig, all_rigs: Iterable[RigConfig], connection: Link, keep: int) -> list[str]:
    """The folders of the fetched builds on one host that may go, oldest first. The newest `keep` stay in any case.

    A build is needed if a link leads to it or would after a rollback, if it is running, or if rigs.toml names it.
    """
    agent = connection.agent
    needed = [program["exe"] for program in agent.running_programs()]
    links = []
    for each in all_rigs:
        needed += [agent.real_path(connection.path(folder)) for folder in _named_folders(each, connection.host)]
        with contextlib.suppress(InputError):  # it needs a variable that is not set
            if link := link_on(each, connection.host):
                links.append(connection.path(link))

    unneeded = []
    for store in map(connection.path, stores(rig)):
        in_use = [*needed, *agent.paths_in_use(store, links)]
        builds = agent.builds_in(store)
        for folder in builds[: max(0, len(builds) - keep)]:
            real_folder = agent.real_path(folder)
            if all(below(real_folder, posixpath.normpath(path)) is None for path in in_use):
                unneeded.append(folder)
    return unneeded


def _named_folders(rig: RigConfig, host: str | None) -> Iterator[str]:
    """The folders of programs that a rig names on a host."""
    for variant in variants_of(rig):
        with contextlib.suppress(InputError):
            for process in resolve(with_variables(rig), Request(variant)).owned:
                if process.host == host and not process.image:
                    yield process.bin
