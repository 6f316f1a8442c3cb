"""`[rigs.NAME.upgrade]`: where new builds come from, and the link that production starts from."""

from __future__ import annotations

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from pytest_rig.config.fields import Table

UPSTREAM_RELEASES = "https://github.com/ggml-org/llama.cpp/releases"


def valid_releases(url: str) -> str:
    """The address without its last slash. One with a variable in it can be judged only once that is filled in."""
    if "${" in url:
        return url
    example = f"write it like {UPSTREAM_RELEASES}"
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018
    except ValueError:
        raise ValueError(f"this URL's host or port cannot be read; {example}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"\s", url):
        raise ValueError(f"this is not an http or https URL; {example}")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("this URL may hold no password, token or query; a token goes in a variable, such as GH_TOKEN")
    return url.rstrip("/")


def _valid_platform(platform: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", platform) or platform.endswith((".tar.gz", ".zip")):
        raise ValueError('write what follows "-bin-" in the name of the archive, such as "ubuntu-vulkan-x64"')
    return platform


PlatformName = Annotated[str, AfterValidator(_valid_platform)]


class Upgrade(Table):
    releases: Annotated[str, AfterValidator(valid_releases)] = UPSTREAM_RELEASES
    """A page of releases, or a mirror. Archives are at `RELEASES/download/TAG/FILE`."""
    platform: PlatformName | dict[str, PlatformName] | None = None
    """What follows `-bin-` in an archive's name, or a table of that by process. By default, the running build's.

    For example "ubuntu-cuda-12.8-x64", or { server = "ubuntu-x64", w1 = "win-vulkan-x64" }.
    """
    link: str | None = Field(default=None, min_length=1)
    """The symbolic link that production starts from."""
