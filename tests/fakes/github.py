"""A stand-in for GitHub on loopback. It serves builds in upstream's layout, and answers as the REST API's docs say.

Like the real one, it redirects downloads to another host, which here is a second port.
"""

import hashlib
import json
import re
import subprocess
import tarfile
import threading
import time
import zipfile
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "ggml-org/llama.cpp"
PIECE = 1 << 16


@dataclass
class Release:
    tag: str
    prerelease: bool = True
    draft: bool = False
    files: list = field(default_factory=list)


@dataclass
class Seen:
    """A request that came in."""

    path: str
    headers: dict
    on_file_host: bool


class GitHub:
    def __init__(self, folder, address="127.0.0.1"):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.requests = []
        self.has_api = True
        """False makes it a plain mirror."""
        self.has_digests = True
        self.wrong_digest = False
        self.has_ranges = True
        self.cut_after = None
        """Bytes of an archive after which the connection is closed, in the next `cuts` downloads."""
        self.cuts = 1
        self.delay = 0.0
        """Seconds before each 64 KiB of a download."""
        self.remaining = 5000
        """Requests left of the primary rate limit, which ends at `reset`."""
        self.reset = time.time() + 3600
        self.retry_after = []
        """For each of the next requests to the API, the seconds of a secondary rate limit."""
        self.token = None
        """With one, the repository is private."""
        self.most_per_page = 100
        self.most_listed = 1000
        self.pulls = {}
        self._releases = {}
        self._files = []
        self._digests = {}
        self._servers = [self._server(address, on_file_host) for on_file_host in (False, True)]
        self.url, self._file_host = (f"http://{address}:{server.server_port}" for server in self._servers)
        self.releases = f"{self.url}/{REPOSITORY}/releases"

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, tag, binaries, platforms=("ubuntu-x64",), runtime=None):
        """Add a build's archives to a release. `runtime` is a folder to publish as the CUDA runtime of each."""
        self._releases.setdefault(tag, Release(tag))
        for platform in platforms:
            is_zip = platform.startswith("win-")
            name = f"llama-{tag}-bin-{platform}{'.zip' if is_zip else '.tar.gz'}"
            _pack(Path(binaries), self.add_file(tag, name), f"llama-{tag}")
            if runtime:
                name = f"cudart-llama-bin-{platform}.zip" if is_zip else f"cudart-{name}"
                _pack(Path(runtime), self.add_file(tag, name), name.removesuffix(".tar.gz"))

    def publish_version(self, version, tag):
        """Add a vX.Y.Z, which is no prerelease, and whose only file names the release that has the archives."""
        self._releases[version] = Release(version, prerelease=False)
        self.add_file(version, "nightly-tag.txt", f"{tag}\n".encode())

    def add_file(self, tag, name, content=b""):
        """Add any file to a release, and return its path."""
        release = self._releases.setdefault(tag, Release(tag))
        path = self.folder / tag / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        if path not in release.files:
            release.files.append(path)
            self._files.append(path)
        return path

    def publish_repository(self, tree):
        """Serve a git repository with all its refs, such as refs/pull/N/head."""
        subprocess.run(["git", "clone", "--quiet", "--mirror", tree, self.folder / "git"], check=True)
        subprocess.run(["git", "-C", self.folder / "git", "update-server-info"], check=True)

    def downloads(self):
        """The requests that were answered with an archive."""
        return [seen for seen in self.requests if seen.on_file_host and not seen.path.endswith(".txt")]

    def _server(self, address, on_file_host):
        github = self

        class Handler(_Handler):
            def do_GET(self):
                url = urlsplit(self.path)
                github.requests.append(Seen(unquote(url.path), dict(self.headers), on_file_host))
                try:
                    if on_file_host:
                        github._send_file(self, github._files[int(url.path.split("/")[1])])
                    else:
                        github._route(self, unquote(url.path), parse_qs(url.query))
                except ConnectionError:
                    pass

            do_HEAD = do_GET

        return ThreadingHTTPServer((address, 0), Handler)

    def _route(self, http, path, query):
        api = re.fullmatch(rf"/api/v3/(?:repos/{REPOSITORY}|repositories/1)/(.+)", path)
        if api and self.has_api:
            return self._answer_api(http, api[1], query)
        latest = self._latest()
        below = path.removeprefix(f"/{REPOSITORY}")
        if latest and below.startswith("/releases/latest/download/"):
            return http.redirect(f"{self.releases}/download/{latest.tag}/{below.rpartition('/')[2]}")
        file = self.folder / below.removeprefix("/releases/download/").lstrip("/")
        if file in self._files and not self.token:
            return self._redirect_to(http, file)
        in_git = self.folder / "git" / below.removeprefix(".git/").lstrip("/")
        if below.startswith(".git/") and ".." not in below and in_git.is_file():
            return http.reply(200, in_git.read_bytes())
        return http.reply(404, b"Not Found")

    def _redirect_to(self, http, file):
        http.redirect(f"{self._file_host}/{self._files.index(file)}/{file.name}?signature=secret")

    def _answer_api(self, http, path, query):
        if time.time() >= int(self.reset):
            self.remaining, self.reset = 5000, time.time() + 3600
        is_limited = self.remaining == 0
        self.remaining = max(0, self.remaining - 1)
        headers = {"x-ratelimit-limit": 5000, "x-ratelimit-remaining": self.remaining}
        headers["x-ratelimit-reset"] = int(self.reset)
        sent_token = http.headers.get("Authorization", "").removeprefix("Bearer ")
        asset = re.fullmatch(r"releases/assets/(\d+)", path)
        if "User-Agent" not in http.headers:
            return http.json(403, {"message": "Request forbidden by administrative rules."}, headers)
        if is_limited:
            return http.json(403, {"message": "API rate limit exceeded"}, headers)
        if self.retry_after:
            headers["retry-after"] = self.retry_after.pop(0)
            return http.json(429, {"message": "You have exceeded a secondary rate limit."}, headers)
        if sent_token and sent_token != self.token:
            return http.json(401, {"message": "Bad credentials"}, headers)
        if self.token and not sent_token:
            return http.json(404, {"message": "Not Found"}, headers)
        if asset and http.headers.get("Accept") == "application/octet-stream":
            return self._redirect_to(http, self._files[int(asset[1])])
        if path == "releases":
            return self._list(http, query, headers)
        found = self._look_up(path)
        return http.json(200, found, headers) if found else http.json(404, {"message": "Not Found"}, headers)

    def _look_up(self, path):
        if path.startswith("pulls/"):
            return self.pulls.get(int(path.removeprefix("pulls/")))
        release = (
            self._latest() if path == "releases/latest" else self._releases.get(path.removeprefix("releases/tags/"))
        )
        return release and self._describe(release)

    def _list(self, http, query, headers):
        size = min(int(query.get("per_page", [30])[0]), self.most_per_page)
        page = int(query.get("page", [1])[0])
        newest_first = list(self._releases.values())[::-1]
        if (page - 1) * size >= self.most_listed:
            return http.json(422, {"message": f"Only the first {self.most_listed} results are available."}, headers)
        if page * size < len(newest_first):
            headers["link"] = f'<{self.url}/api/v3/repositories/1/releases?per_page={size}&page={page + 1}>; rel="next"'
        return http.json(200, [self._describe(each) for each in newest_first[(page - 1) * size : page * size]], headers)

    def _latest(self):
        full = [release for release in self._releases.values() if not release.prerelease and not release.draft]
        return full[-1] if full else None

    def _describe(self, release):
        assets = []
        for path in release.files:
            digest = "0" * 64 if self.wrong_digest else self._digest(path)
            assets.append(
                {
                    "id": self._files.index(path),
                    "name": path.name,
                    "state": "uploaded",
                    "size": path.stat().st_size,
                    "digest": f"sha256:{digest}" if self.has_digests else None,
                    "browser_download_url": f"{self.releases}/download/{release.tag}/{path.name}",
                }
            )
        return {"tag_name": release.tag, "draft": release.draft, "prerelease": release.prerelease, "assets": assets}

    def _digest(self, path):
        key = path, path.stat().st_mtime_ns, path.stat().st_size
        if key not in self._digests:
            self._digests[key] = hashlib.sha256(path.read_bytes()).hexdigest()
        return self._digests[key]

    def _send_file(self, http, path):
        content = path.read_bytes()
        headers = {"ETag": f'"{self._digest(path)[:16]}"', "Content-Type": "application/octet-stream"}
        wanted = re.fullmatch(r"bytes=(\d+)-", http.headers.get("Range", ""))
        status = 200
        if wanted and self.has_ranges and http.headers.get("If-Range", headers["ETag"]) == headers["ETag"]:
            start = int(wanted[1])
            if start >= len(content):
                return http.reply(416, b"", {"Content-Range": f"bytes */{len(content)}"})
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            status, content = 206, content[start:]
        http.begin(status, len(content), headers)
        if http.command == "HEAD":
            return None
        if self.cut_after is not None and self.cuts > 0 and path.suffix != ".txt":
            self.cuts -= 1
            content = content[: self.cut_after]
        for offset in range(0, len(content), PIECE):
            time.sleep(self.delay)
            http.wfile.write(content[offset : offset + PIECE])
        return None


class _Handler(BaseHTTPRequestHandler):
    def begin(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, body, headers=None):
        self.begin(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)

    def json(self, status, value, headers):
        self.reply(status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers})

    def redirect(self, url):
        self.reply(302, b"", {"Location": url})

    def log_message(self, *_):
        pass


def _pack(folder, archive, top):
    """As upstream's workflow does: a tarball with one top folder, or a flat zip."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
            for path in sorted(folder.iterdir()):
                zipped.write(path, path.name)
    else:
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            tar.add(folder.resolve(), top)
