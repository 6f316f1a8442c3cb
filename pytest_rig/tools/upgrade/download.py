"""Downloads an archive into the cache. One that is cut short goes on where it stopped, in this run or the next."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

import requests
import urllib3

from pytest_rig.core.outcomes import InputError
from pytest_rig.plan.launch import fingerprint
from pytest_rig.provision.cache import cache_dir, locked
from pytest_rig.provision.progress import Report, progress
from pytest_rig.tools.upgrade.github import GitHub, reason_of
from pytest_rig.tools.upgrade.releases import Asset

LARGEST = 8 << 30
"""Bytes. GitHub allows a release's file 2 GiB."""
_CHUNK = 1 << 16
_FRUITLESS_ATTEMPTS = 3
_KEPT_ARCHIVES = 4
_KEPT_SECONDS = 24 * 3600


class WrongFile(InputError):
    """What was downloaded is not what is published."""


class _Cut(Exception):
    """The connection ended before the file did."""


def download(github: GitHub, asset: Asset) -> Path:
    """Return the path of the whole file, which has the published size and digest. Raises InputError if it cannot."""
    path = cache_dir() / "downloads" / f"{fingerprint([asset.url, asset.size, asset.sha256])}-{asset.name}"
    partial = path.with_name(f"{path.name}.partial")
    with locked(path):
        # With no digest to check it by, a whole file is not used again: a damaged one would fail for ever.
        if path.exists() and asset.sha256 and not _mismatch(path, asset):
            path.touch()
            return path
        was_begun_earlier = partial.exists()
        _complete(github, asset, partial)
        if was_begun_earlier and _mismatch(partial, asset):
            partial.unlink()
            _complete(github, asset, partial)
        problem = _mismatch(partial, asset)
        _version_file(partial).unlink(missing_ok=True)
        if problem:
            partial.unlink()
            raise WrongFile(f"{asset.name} {problem}, so it was thrown away; try again, or check the mirror or proxy")
        partial.replace(path)
    _forget_old_downloads(path.parent)
    return path


def _complete(github: GitHub, asset: Asset, partial: Path) -> None:
    """Fetch the rest of the file, for as long as each attempt gets further than those before."""
    with progress(f"Downloading {asset.name}") as report:
        furthest = _size_of(partial)
        fruitless = 0
        while True:
            try:
                _fetch_rest(github, asset, partial, report)
                return
            except _Cut as cut:
                fruitless = 0 if _size_of(partial) > furthest else fruitless + 1
                furthest = max(furthest, _size_of(partial))
                if fruitless == _FRUITLESS_ATTEMPTS:
                    raise InputError(f"the download of {asset.name} breaks off ({cut}); run again to go on") from None
                time.sleep(fruitless / 4)


def _fetch_rest(github: GitHub, asset: Asset, partial: Path, report: Report) -> None:
    """Append what the file lacks. It starts anew if the server cannot send a range, or now has another file."""
    headers = {"Accept": "application/octet-stream", "Accept-Encoding": "identity"}
    version_file = _version_file(partial)
    version = version_file.read_text(errors="replace") if version_file.exists() else ""
    start = _size_of(partial) if version or asset.sha256 else 0
    if start:
        headers["Range"] = f"bytes={start}-"
    if start and not asset.sha256:
        headers["If-Range"] = version

    with github.request("GET", asset.url, headers) as response:
        sent_range = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("content-range", ""))
        if response.status_code == 200:
            start = 0
            length = response.headers.get("content-length", "")
            total = int(length) if length.isdecimal() else asset.size
            partial.unlink(missing_ok=True)
            version_file.write_text(_version_of(response))
        elif response.status_code == 206 and sent_range and int(sent_range[1]) == start:
            total = int(sent_range[2])
        elif response.status_code in (206, 416):
            partial.unlink(missing_ok=True)
            raise _Cut("the server does not send the range that is asked for")
        else:
            raise InputError(f"cannot download {asset.url}: {response.status_code} {response.reason}")
        _append_body(response, asset, partial, total, report)


def _append_body(response: requests.Response, asset: Asset, partial: Path, total: int | None, report: Report) -> None:
    limit = LARGEST if asset.size is None else min(asset.size, LARGEST)
    with partial.open("ab") as file:
        try:
            # Undecoded: some servers call a .tar.gz "encoded with gzip", and the digest is the packed file's.
            while chunk := response.raw.read1(_CHUNK, decode_content=False):
                if max(file.tell() + len(chunk), total or 0) > limit:
                    partial.unlink()
                    raise InputError(f"{asset.name} is larger than {limit:,} bytes; check the mirror or proxy")
                file.write(chunk)
                report(file.tell(), total or 0)
        except urllib3.exceptions.HTTPError as error:
            raise _Cut(reason_of(error)) from None
        if total is not None and file.tell() < total:
            raise _Cut("the connection was closed")


def _version_of(response: requests.Response) -> str:
    """What tells this file from a later one of the same name, in a form that If-Range takes. It may be ""."""
    tag = response.headers.get("etag", "")
    version = tag if tag.startswith('"') else response.headers.get("last-modified", "")
    return version if version.isascii() else ""


def _version_file(partial: Path) -> Path:
    return partial.with_suffix(".version")


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _mismatch(path: Path, asset: Asset) -> str | None:
    """How the file differs from the published one, if it does."""
    if asset.size is not None and _size_of(path) != asset.size:
        return f"has {_size_of(path):,} bytes, and not the published {asset.size:,}"
    if asset.sha256:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != asset.sha256:
            return f"does not have the published digest (sha256 {digest[:12]}, not {asset.sha256[:12]})"
    return None


def _forget_old_downloads(folder: Path) -> None:
    """Remove all but the last few archives, and what is over a day old. Builds in place do not need their archives."""
    with contextlib.suppress(FileNotFoundError):  # another run may be tidying too
        newest_first = sorted(folder.glob("[0-9a-f]*"), key=os.path.getmtime, reverse=True)
        archives = [path for path in newest_first if path.suffix in (".gz", ".zip")]
        for path in newest_first:
            if path in archives[_KEPT_ARCHIVES:] or path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()
