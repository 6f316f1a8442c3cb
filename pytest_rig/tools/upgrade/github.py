"""Requests to a page of releases and to its REST API, as GitHub's docs ask: paged, in turn, and within rate limits."""

from __future__ import annotations

import ipaddress
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import requests

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.progress import say

TIMEOUT = 30.0
"""Seconds of silence after which a request is given up."""
LONGEST_WAIT = 150.0
"""Seconds. A rate limit that lasts longer is an error."""
_ATTEMPTS = 3
_API_HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}


class ListCutShort(Exception):
    """The API refuses a further page. GitHub lists only the first 1000 releases."""


class GitHub:
    """A repository on GitHub or GitHub Enterprise, or a plain mirror of its archives."""

    def __init__(self, releases: str) -> None:
        self.releases = releases
        self.git_url = releases.removesuffix("/releases") + ".git"
        self.api = api_address(releases)
        """None where the address is not that of a repository's releases."""
        self._token_variable, self._token = _token_for(releases)
        self._session = requests.Session()
        self._session.headers["User-Agent"] = "pytest-rig"

    @property
    def has_token(self) -> bool:
        return bool(self._token)

    def ask(self, path: str) -> Any:
        """The API's answer for a path below the repository. None if there is no such thing, or no API."""
        if self.api is None:
            return None
        return self._json_of(self.request("GET", f"{self.api}/{path}", _API_HEADERS))

    def pages(self, path: str) -> Iterator[list[Any]]:
        """The pages of one of the API's lists, or none if there is no API. Raises ListCutShort."""
        url = f"{self.api}/{path}?per_page=100" if self.api else None
        seen = set()
        while url and url not in seen:
            seen.add(url)
            response = self.request("GET", url, _API_HEADERS)
            if response.status_code == 422:
                raise ListCutShort
            page = self._json_of(response)
            if not isinstance(page, list):
                return
            yield page
            url = response.links.get("next", {}).get("url")
            if url and not self._is_api(url):
                raise ListCutShort

    def request(self, method: str, url: str, headers: Mapping[str, str] | None = None) -> requests.Response:
        """Send a request, and wait out a short rate limit or a server's error. The body is not read yet.

        Only a request to the API has the token, and `requests` drops it at a redirect to another host.
        """
        auth = self._sign if self._token and self._is_api(url) else None
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                response = self._session.request(method, url, headers=headers, auth=auth, timeout=TIMEOUT, stream=True)
            except requests.RequestException as error:
                fix = "check the network, and `upgrade.releases` in rigs.toml"
                raise InputError(f"cannot reach {urlsplit(url).netloc}: {reason_of(error)}; {fix}") from None
            if response.status_code == 401 and auth:
                raise InputError(
                    f"{urlsplit(url).netloc} refuses the token in {self._token_variable}; renew or unset it"
                )
            wait = _rate_limit_wait(response, attempt)
            if wait is not None:
                if wait > LONGEST_WAIT or attempt == _ATTEMPTS:
                    raise self._rate_limit_error(url, wait)
                say(f"{urlsplit(url).netloc} asks us to wait {wait:.0f} s")
            elif response.status_code in (500, 502, 503, 504) and attempt < _ATTEMPTS:
                wait = attempt / 2
            else:
                break
            response.close()
            time.sleep(wait)
        return response

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _is_api(self, url: str) -> bool:
        """GitHub's own links to further pages name the repository by number, so only the address's start counts."""
        return self.api is not None and url.startswith(self.api.rpartition("/repos/")[0] + "/")

    def _json_of(self, response: requests.Response) -> Any:
        """The body of the API's answer, or None for a 404. A mirror may answer a path that it lacks in other ways."""
        is_from_github = "x-github-request-id" in response.headers or "x-ratelimit-limit" in response.headers
        may_be_a_mirror = not is_from_github and not _is_githubs_own(self.releases)
        with response:
            if response.status_code == 404 or (may_be_a_mirror and 400 <= response.status_code < 500):
                return None
            if not response.ok:
                raise InputError(f"{response.url} answers {response.status_code} {response.reason}; try again later")
            try:
                return response.json()
            except requests.JSONDecodeError:
                if may_be_a_mirror:
                    return None
                raise InputError(f"{response.url} does not answer with JSON; is a proxy in the way?") from None
            except requests.RequestException as error:
                raise InputError(f"the answer of {response.url} broke off: {reason_of(error)}; try again") from None

    def _rate_limit_error(self, url: str, wait: float) -> InputError:
        until = time.strftime("%H:%M", time.localtime(time.time() + min(wait, 86400) + 59))
        fix = "" if self._token else f", or put a token in {self._token_variable} for a higher limit"
        return InputError(f"the rate limit of {urlsplit(url).netloc} is used up; try again at {until}{fix}")


def api_address(releases: str) -> str | None:
    """The API's address for the repository whose releases are at HOST/OWNER/NAME/releases."""
    parts = urlsplit(releases)
    repository = re.fullmatch(r"/([^/]+/[^/]+)/releases", parts.path)
    if repository is None:
        return None
    if _is_githubs_own(releases):
        return f"https://api.{parts.netloc.lower().removeprefix('www.')}/repos/{repository[1]}"
    return f"{parts.scheme}://{parts.netloc}/api/v3/repos/{repository[1]}"  # as on GitHub Enterprise Server


def reason_of(error: BaseException) -> str:
    """The innermost cause of a network error. The outer ones hold the URL, which after a redirect is a signed one."""
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return re.sub(r"\?\S+", "", str(error)) or type(error).__name__


def _is_githubs_own(releases: str) -> bool:
    host = urlsplit(releases).hostname or ""
    return host in ("github.com", "www.github.com") or host.endswith(".ghe.com")


def _token_for(releases: str) -> tuple[str, str]:
    """The variable that holds the token for this address, and the token or "".

    The variables are those of GitHub's `gh`, so a token for github.com never goes to a mirror.
    """
    names = ["GH_TOKEN", "GITHUB_TOKEN"]
    if not _is_githubs_own(releases):
        names = ["GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"]
        if not _is_private_channel(releases):
            return names[0], ""
    for name in names:
        token = os.environ.get(name, "").strip()
        if not re.fullmatch(r"[!-~]*", token):  # the HTTP library would refuse it in a message that shows it
            raise InputError(f"{name} holds a space or another character that no token has")
        if token:
            return name, token
    return names[0], ""


def _is_private_channel(url: str) -> bool:
    parts = urlsplit(url)
    if parts.scheme == "https" or parts.hostname == "localhost":
        return True
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def _rate_limit_wait(response: requests.Response, attempt: int) -> float | None:
    """The seconds to wait after this answer, by GitHub's three rules. None if it is not about a rate limit."""
    if response.status_code not in (403, 429):
        return None
    retry_after = response.headers.get("retry-after", "")
    reset = response.headers.get("x-ratelimit-reset", "")
    if retry_after.isdecimal():
        return float(retry_after)
    if response.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(0.0, float(reset) - time.time()) + 1
    if response.status_code == 429 or b"rate limit" in next(response.iter_content(4096), b""):
        return 60.0 * attempt
    return None
