"""The build that runs now on each host of a rig, which a new build must resemble."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_rig import provision
from pytest_rig.agent.wire import Json
from pytest_rig.config.layers import IMAGE_PREFIX
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.hosts.link import Link
from pytest_rig.plan.launch import BUILTIN
from pytest_rig.plan.layering import named_build
from pytest_rig.tools.upgrade import platforms
from pytest_rig.tools.upgrade.store import connected

WEB_UI = ("gzip is not supported", "manifest.webmanifest", "text/html; charset=utf-8")
"""A server holds one of these texts only if the web UI is built into it."""
HTTPS = "libssl.so"


@dataclass(frozen=True)
class Running:
    """One host, and the build that it runs."""

    rig: RigConfig
    link: Link
    found: Json | None
    """As the agent's `describe_build` gives it. None if no build was found."""

    @classmethod
    def on(cls, rig: RigConfig, link: Link, like: str | None) -> Running:
        """The first build that the host has of: `like`, `upgrade.link`, the baseline and the candidate."""
        for path in _places(rig, link.host, like):
            found = link.agent.describe_build(link.path(path), [*platforms.DEPENDENCIES, *WEB_UI, HTTPS])
            if found:
                return cls(rig, link, found)
        return cls(rig, link, None)

    @property
    def origin(self) -> Json:
        """Where the build came from, if we fetched it."""
        return (self.found or {}).get("origin") or {}

    @property
    def is_windows(self) -> bool:
        return self.link.facts["conventions"]["program_suffix"] == ".exe"

    @property
    def traits(self) -> platforms.Traits:
        found = self.found or {"names": [], "texts": []}
        return platforms.Traits(self.is_windows, self.link.facts["about"]["machine"], found["names"], found["texts"])

    @property
    def tag(self) -> str | None:
        """The release that it is, by our own note or by the name of the folder that upstream's archive unpacks to."""
        if self.origin:
            return self.origin.get("tag")
        name = (
            posixpath.basename(self.found["folder"].removesuffix("/bin").removesuffix("/build")) if self.found else ""
        )
        match = re.fullmatch(r"(?:llama[\w.]*-)?(b[0-9]+)(?:-bin-.+)?", name)
        return match[1] if match else None

    @property
    def named_platform(self) -> str | None:
        """What `upgrade.platform` says of this host."""
        named = self.rig.upgrade.platform
        if not isinstance(named, dict):
            return named
        of_host = {named[process.name] for process in self.rig.owned_on(self.link.host) if process.name in named}
        if len(of_host) > 1:
            raise InputError(f"{self.rig.where('upgrade.platform')}: the processes on {self.link.name} share one build")
        return of_host.pop() if of_host else None

    def platform(self) -> str:
        """The platform of the archive that this host needs. Raises InputError, with the reason, if nothing tells."""
        if self.named_platform:
            return self.named_platform
        if self.origin.get("platform"):
            return platforms.with_any_minor_version(self.origin["platform"])
        try:
            self.require_known_backend()
            return platforms.platform_of(self.traits)
        except platforms.CannotTell as reason:
            raise self.cannot_tell("archive", reason) from None

    def require_known_backend(self) -> None:
        """Raise CannotTell if the files do not show the backend, unless the host has no GPU that one could use."""
        if self.found is None:
            raise platforms.CannotTell("neither `upgrade.link`, the baseline nor the candidate is a folder with one")
        uses_gpu = any(process.gpu or process.memory for process in self.rig.owned_on(self.link.host))
        if self.found["is_script"] and not self.traits.backends and (uses_gpu or self.found["host_has_gpu"]):
            raise platforms.CannotTell("its programs are scripts, which do not show the backend")

    def cannot_tell(self, what: str, reason: platforms.CannotTell) -> InputError:
        build = f"the build in {self.found['folder']}" if self.found else "the running build"
        return InputError(
            f"cannot tell which {what} matches {build} on {self.link.name}: {reason}; "
            f'set {self.rig.where("upgrade.platform")}, such as "ubuntu-vulkan-x64" or "ubuntu-cuda-12-x64"'
        )


def running_release(rig: RigConfig, like: str | None = None) -> str | None:
    """The tag of the release that the server's host runs, if its folder tells."""
    with connected(rig, [rig.server.host]) as links:
        return Running.on(rig, links[0], like).tag


def _places(rig: RigConfig, host: str | None, like: str | None) -> Iterator[str]:
    """The paths at which the host's running build may be, the likeliest first."""
    if like == BUILTIN:
        yield str(provision.builtin_bin())
    elif like and not like.startswith(IMAGE_PREFIX):
        yield like
    if rig.upgrade.link:
        yield expand_path(rig, "upgrade.link", rig.upgrade.link, host)
    for variant in (BASELINE, CANDIDATE):
        for process in rig.owned_on(host):
            with contextlib.suppress(InputError):  # the rig lacks this variant, or a variable in it is not set
                key, text = named_build(rig, process, variant)
                if expand(rig, key, text) == BUILTIN:
                    yield str(provision.builtin_bin())
                elif not text.startswith(IMAGE_PREFIX):
                    yield expand_path(rig, key, text, host)
