"""The releases of llama.cpp at a rig's `upgrade.releases`, and their archives.

A plain mirror needs only RELEASES/download/TAG/FILE, and for `latest` also RELEASES/latest/download/nightly-tag.txt.
Mirrors and older releases publish no digest, so their archives cannot be checked against one.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import requests

from pytest_rig.config.rig import RigConfig
from pytest_rig.config.upgrade import valid_releases
from pytest_rig.config.variables import expand
from pytest_rig.core.outcomes import InputError
from pytest_rig.tools.upgrade import platforms
from pytest_rig.tools.upgrade.github import GitHub, ListCutShort, reason_of

LATEST = "latest"
_POINTER = "nightly-tag.txt"
"""The only file of a vX.Y.Z release. It names the bN release that has the archives."""
_TAG = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
_MOST_PROBES = 1000
"""A mirror has no list of releases, so this many numbers are asked for one by one."""
_LONGEST_RANGE = 100_000


class NoArchive(InputError):
    """The release does not exist, or has nothing for this platform."""


@dataclass(frozen=True)
class Asset:
    """One file of a release."""

    name: str
    url: str
    size: int | None = None
    sha256: str | None = None
    """As published. Older releases and mirrors have none."""


def release_number(tag: str) -> int | None:
    """The N of a tag bN."""
    match = re.fullmatch(r"b([0-9]{1,9})", tag)
    return int(match[1]) if match else None


class Releases:
    """Asks the API where there is one, and else looks for the files under the names that upstream gives them."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.github = GitHub(address)
        self._assets: dict[str, dict[str, Asset] | None] = {}
        """By tag and name. None where the API knows no such release."""

    @classmethod
    def of(cls, rig: RigConfig) -> Releases:
        """Those at the rig's `upgrade.releases`, or else at $PYTEST_RIG_RELEASES, or else upstream's."""
        where = rig.where("upgrade.releases")
        address = expand(rig, "upgrade.releases", rig.upgrade.releases)
        if "releases" not in rig.upgrade.model_fields_set and os.environ.get("PYTEST_RIG_RELEASES"):
            where = "PYTEST_RIG_RELEASES"
            address = os.environ[where]
        try:
            return cls(valid_releases(address))
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None

    def build_tag(self, tag: str) -> str:
        """The tag of the release that has the archives: `latest` and a vX.Y.Z name another one."""
        if not _TAG.fullmatch(tag):
            raise InputError(f"{tag!r} is not a release's tag; write it like b7800, v1.2.0 or latest")
        if tag == LATEST:
            tag = self._latest()
        if release_number(tag) is not None:
            return tag
        pointer = self._find(tag, _POINTER)
        return self._read_pointer(pointer) if pointer else tag

    def archives(self, tag: str, platform: str) -> tuple[Asset, Asset | None]:
        """A release's archive for a platform, and that of its CUDA runtime if it has one. Raises NoArchive."""
        archive = self._archive(tag, platform)
        if archive is None:
            raise NoArchive(self._why_no_archive(tag, platform))
        for name in platforms.runtime_archives(archive.name):
            runtime = self._find(tag, name)
            if runtime:
                return archive, runtime
        return archive, None

    def between(self, low: int, high: int, wanted: list[str]) -> list[str]:
        """The tags strictly between two release numbers that have archives for all these platforms, oldest first.

        Further back than can be listed, every number is given, and `archives` tells which of them exist. With a `low`
        of 0, those are left out.
        """
        unlisted_below = self._list_down_to(low)
        if unlisted_below is None:
            unlisted_below = max(low + 1, high - _MOST_PROBES)
            self._assets.update(dict.fromkeys(f"b{number}" for number in range(unlisted_below, high)))
        numbers = sorted(filter(None, map(release_number, self._assets)))
        listed = [f"b{number}" for number in numbers if max(low + 1, unlisted_below) <= number < high]
        unlisted = range(max(low + 1, high - _LONGEST_RANGE), min(unlisted_below, high)) if low else ()
        with_archives = [tag for tag in listed if all(self._archive(tag, platform) for platform in wanted)]
        return [f"b{number}" for number in unlisted] + with_archives

    def _list_down_to(self, low: int) -> int | None:
        """Read the list of releases as far back as this number. Returns below which number it is unknown, or 0.

        None if there is no API.
        """
        lowest_listed = None
        try:
            for page in self.github.pages("releases"):
                numbers = list(filter(None, (release_number(self._remember(release) or "") for release in page)))
                lowest_listed = min(numbers, default=lowest_listed or 0)
                # The list is in order of date, so one old release out of place must not end it.
                if numbers and max(numbers[-10:]) <= low:
                    break
        except ListCutShort:
            return lowest_listed
        return None if lowest_listed is None else 0

    def _latest(self) -> str:
        """The tag that GitHub calls latest, which is never a prerelease. If all are, it is the newest of them."""
        tag = self._remember(self.github.ask("releases/latest"))
        if tag:
            return tag
        for page in self.github.pages("releases"):
            tags = [tag for tag in map(self._remember, page) if tag]
            if tags:
                return max(tags, key=lambda tag: release_number(tag) or 0)
        pointer = self._probe(_POINTER, f"{self.address}/latest/download/{_POINTER}")
        if pointer:
            return self._read_pointer(pointer)
        with self.github.request("HEAD", f"{self.address}/latest") as response:
            redirected = re.search(r"/tag/([^/?]+)$", response.url)
        if redirected and _TAG.fullmatch(unquote(redirected[1])):
            return unquote(redirected[1])
        raise InputError(f"{self.address} does not say which release is the latest; name a tag, such as b7800")

    def _listed_assets(self, tag: str) -> dict[str, Asset] | None:
        if tag not in self._assets:
            self._assets[tag] = None
            self._remember(self.github.ask(f"releases/tags/{quote(tag)}"))
        return self._assets[tag]

    def _remember(self, release: Any) -> str | None:
        """Keep the assets of a release that the API has described, and return its tag. None if it is no release."""
        if (
            not isinstance(release, dict)
            or release.get("draft")
            or not _TAG.fullmatch(str(release.get("tag_name", "")))
        ):
            return None
        tag = str(release["tag_name"])
        try:
            uploaded = [entry for entry in release["assets"] if entry.get("state", "uploaded") == "uploaded"]
            self._assets[tag] = {entry["name"]: self._asset(tag, entry) for entry in uploaded}
        except (KeyError, TypeError, AttributeError, ValueError):
            raise InputError(f"the API of {self.address} describes release {tag} in an unknown form") from None
        return tag

    def _asset(self, tag: str, entry: dict[str, Any]) -> Asset:
        url = self._url(tag, entry["name"])
        if self.github.has_token and "id" in entry:  # a private repository's files are served only by the API
            url = f"{self.github.api}/releases/assets/{int(entry['id'])}"
        algorithm, _, digest = (entry.get("digest") or "").lower().partition(":")
        size = int(entry["size"]) if "size" in entry else None
        return Asset(entry["name"], url, size, digest if algorithm == "sha256" else None)

    def _url(self, tag: str, name: str) -> str:
        return f"{self.address}/download/{quote(tag)}/{quote(name, safe='')}"

    def _archive(self, tag: str, platform: str) -> Asset | None:
        assets = self._listed_assets(tag)
        if assets is not None:
            offered = _by_platform(assets)
            best = platforms.best_of(platform, offered)
            return offered[best] if best else None
        for name in platforms.likely_archives(tag, platform):
            archive = self._find(tag, name)
            if archive:
                return archive
        return None

    def _find(self, tag: str, name: str) -> Asset | None:
        assets = self._listed_assets(tag)
        return self._probe(name, self._url(tag, name)) if assets is None else assets.get(name)

    def _probe(self, name: str, url: str) -> Asset | None:
        """The file at an address, if there is one. It asks with GET, which every mirror knows, and reads no body."""
        with self.github.request("GET", url) as response:
            if response.status_code >= 500:
                raise InputError(f"{url} answers {response.status_code} {response.reason}; try again later")
            is_a_page = response.headers.get("content-type", "").startswith("text/html")
            return Asset(name, url) if response.ok and not is_a_page else None

    def _read_pointer(self, pointer: Asset) -> str:
        try:
            with self.github.request("GET", pointer.url, {"Accept": "application/octet-stream"}) as response:
                text = next(response.iter_content(200), b"").decode("ascii", "replace").strip()
        except requests.RequestException as error:
            raise InputError(f"cannot read {pointer.url}: {reason_of(error)}") from None
        if not response.ok or not _TAG.fullmatch(text):
            raise InputError(f"{pointer.url} names no release; name a tag, such as b7800")
        return text

    def _why_no_archive(self, tag: str, platform: str) -> str:
        assets = self._listed_assets(tag)
        if assets is None:
            name = platforms.likely_archives(tag, platform)[0]
            return f"{self.address} has no release {tag} with {name}; not every number is a release"
        offered = sorted(_by_platform(assets))
        if not offered:
            return f"release {tag} has no archives; they may still be uploading, or build it with git:{tag}"
        same_system = [name for name in offered if name.partition("-")[0] == platform.partition("-")[0]]
        return (
            f"release {tag} has no archive for {platform}; build it with git:{tag}, "
            f"or set `upgrade.platform` to one of: {', '.join(same_system or offered)}"
        )


def _by_platform(assets: dict[str, Asset]) -> dict[str, Asset]:
    """The archives of builds among a release's files."""
    archives: dict[str, Asset] = {}
    for name in sorted(assets):  # where a release has both, .tar.gz comes before .zip
        platform = platforms.archive_platform(name)
        if platform and re.fullmatch(r"[\w.+-]+", name, re.ASCII):
            archives.setdefault(platform, assets[name])
    return archives
