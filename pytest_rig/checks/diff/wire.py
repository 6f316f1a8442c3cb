"""Sends a case to one of our own servers, with any method and headers, and keeps the replies as they came."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import re
import time
from typing import Any
from urllib.parse import urlsplit

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.diff.cases import STATE_FILE, Case, Earlier, Manner, Request, Response
from pytest_rig.core.reproduction import API_KEY
from pytest_rig.llama.client import Client

_DATA_LINE = re.compile(rb"(?m)^[^:\r\n]")
_LEAVING_SECONDS = 0.1
"""How long a client that hangs up on an unstreamed request waits first."""
_LONGEST_REPLY = 64 * 1024**2


class Hung(Exception):
    """A reply did not end in time."""


class Conversation:
    """The requests of one case, and the responses so far."""

    def __init__(self, client: Client, case: Case, patience: float | None) -> None:
        """`patience` is the seconds that each request may take. With None, the deployment's watch decides."""
        self.responses: list[Response] = []
        self._client = client
        self._case = case
        self._patience = patience
        self._open: list[http.client.HTTPConnection | http.client.HTTPResponse] = []
        self._began = time.monotonic()

    def run(self) -> None:
        """Sends every step. Raises Hung."""
        together: list[Request] = []
        try:
            for request in self._case.steps:
                together.append(request)
                if request.manner is Manner.TOGETHER:
                    continue
                if len(together) > 1:
                    self.responses += side_by_side(self._send, together)
                elif request.manner is Manner.UNTIL_IDLE:
                    self.responses.append(self._wait_until_idle(request))
                else:
                    self.responses.append(self._send(request))
                together = []
        finally:
            self._hang_up()

    def _hang_up(self) -> None:
        while self._open:
            self._open.pop().close()

    def _wait_until_idle(self, request: Request) -> Response:
        self._hang_up()
        began = time.monotonic()
        while True:
            response = self._send(request)
            if not re.search(rb'"is_processing": ?true', response.body):
                return response
            self._check_time(began)

    def _check_time(self, began: float) -> None:
        if self._patience and time.monotonic() - began > self._patience:
            raise Hung

    def _send(self, request: Request) -> Response:
        time.sleep(request.pause)
        data = body_of(request, self.responses)
        shared_name = STATE_FILE.encode()
        own_name = f"{urlsplit(self._client.url).port}-{STATE_FILE}".encode()
        try:
            status, headers, body = self._exchange(request, data and data.replace(shared_name, own_name))
            body = body.replace(own_name, shared_name)
        except TimeoutError:
            raise Hung from None
        except (OSError, http.client.HTTPException):
            status, headers, body = 0, {}, b""
        self._client.progress_at = time.monotonic()
        return Response(data, status, headers, body, time.monotonic() - self._began)

    def _exchange(self, request: Request, data: bytes | None) -> tuple[int, dict[str, str], bytes]:
        url = urlsplit(self._client.url)
        path, data = self._client.addressed(request.path, data)
        connection = http.client.HTTPConnection(url.netloc, timeout=self._patience)
        with contextlib.ExitStack() as stack:
            stack.callback(connection.close)
            connection.request(request.method, url.path + path, data, self._headers(request))
            is_stream = isinstance(request.body, dict) and request.body.get("stream")
            if request.manner is Manner.HANG_UP and data and not is_stream:
                time.sleep(_LEAVING_SECONDS)
                return 200, {}, b""
            reply = stack.enter_context(connection.getresponse())
            headers = {name.lower(): ", ".join(reply.headers.get_all(name, [])) for name in reply.headers}
            if request.manner is Manner.HANG_UP and not data:
                return reply.status, headers, b""
            body = self._read(reply, only_its_start=request.manner in (Manner.HANG_UP, Manner.LEAVE_OPEN))
            if request.manner is Manner.LEAVE_OPEN:
                self._open += [connection, reply]
                stack.pop_all()
        return reply.status, headers, body

    def _headers(self, request: Request) -> dict[str, str]:
        key = self._client.api_key or ""
        headers = {"Connection": "close"}
        if request.body is not None:
            headers["Content-Type"] = "application/json"
        if key and request.with_key:
            headers["Authorization"] = f"Bearer {key}"
        for name, value in request.headers.items():
            headers[name] = value.replace(API_KEY, key)
        return headers

    def _read(self, reply: http.client.HTTPResponse, *, only_its_start: bool) -> bytes:
        began = time.monotonic()
        body = bytearray()
        while piece := reply.read1():
            body += piece
            if _DATA_LINE.search(piece):  # a keep-alive comment is no progress
                self._client.progress_at = time.monotonic()
                if only_its_start:
                    break
            if len(body) > _LONGEST_REPLY:
                raise Hung
            self._check_time(began)
        return bytes(body)


def body_of(request: Request, earlier: list[Response]) -> bytes | None:
    """The bytes to send, with the values that the body takes from earlier replies."""
    if request.body is None or isinstance(request.body, bytes):
        return request.body
    return json.dumps(request.body, default=functools.partial(_look_up, earlier)).encode()


def _look_up(responses: list[Response], wanted: Earlier) -> Any:
    """The value in an earlier reply, or None if that has none there."""
    try:
        value = json.loads(responses[wanted.step].body)
        for key in wanted.path:
            value = value[key]
    except (ValueError, LookupError, TypeError):
        return None
    return value
