"""A request and its reply as they went over the wire."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

_KEPT_BYTES = 256 * 1024
"""Of a longer reply, only the end is kept."""
_SHOWN_CHARACTERS = 600


@dataclass
class Exchange:
    """One request and what has come of its reply, kept so that a finding can show both."""

    url: str
    """The server's, without the request's path."""
    path: str
    request: bytes
    has_key: bool = False
    """The request carried the launch's API key."""
    status: int | None = None
    reply: bytes = b""

    def add(self, piece: bytes) -> None:
        """Appends a piece of the reply's body."""
        self.reply = (self.reply + piece)[-_KEPT_BYTES:]

    @property
    def generated(self) -> int:
        """How many tokens the server generated, by the timings at the reply's end. 0 if there are none."""
        counts = re.findall(rb'"predicted_n":(\d+)', self.reply[-2000:])
        return max(map(int, counts), default=0)

    def curl(self, file: str | None = None) -> str:
        """A shell command that sends the request again, to `$URL` if that is set. `file` holds a long request."""
        words = ["curl", "-sS", f'"${{URL:-{self.url}}}"{shlex.quote(self.path)}']
        if self.has_key:
            words += ["--oauth2-bearer", '"$LLAMA_API_KEY"']
        body = f"@{file}" if file else self.request.decode(errors="replace")
        if body:
            words += ["-H", "'Content-Type: application/json'", "--data-binary", shlex.quote(body)]
        return " ".join(words)

    def lines(self, most: int = _SHOWN_CHARACTERS) -> tuple[str, str]:
        """A line for the request and one for the reply, each with at most `most` characters of the body."""
        request = f"request: {self.path} {_one_line(self.request, most)}"
        reply = f"reply: {self.status} {_one_line(self.reply, most)}"
        return request, reply


def _one_line(body: bytes, most: int) -> str:
    """The body without line ends, and without its middle if it is longer than `most`."""
    text = re.sub(r"\s*\n\s*", " ", body.decode(errors="replace"))
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [...] {text[-most // 2 :]}"
