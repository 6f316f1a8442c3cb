"""Sends a check's requests, and turns the errors of the official clients into faults."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from pytest_rig.checks.api.expect import Broken, is_unparsable_model_output
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, NotApplicable, RequestFailed, RigFault, unfit
from pytest_rig.llama.client import Refused, route_of
from pytest_rig.llama.exchange import Exchange
from pytest_rig.runtime.server import Server

CHAT_PATH = "/v1/chat/completions"


@contextlib.contextmanager
def expecting_an_answer(server: Server) -> Iterator[None]:
    """Wraps a client's request and the reading of its reply. An error, or a reply of another shape, raises Broken."""
    try:
        yield
    except (Broken, NotApplicable, ImportError):
        raise
    except Exception as error:
        raise _fault_for(server, error) from None


def _fault_for(server: Server, error: Exception) -> Exception:
    """What to raise for an exception that came out of a client."""
    if isinstance(error.__cause__, RigFault):  # the clients wrap what our transport raises
        error = error.__cause__
    if isinstance(error, RequestFailed) and error.finding.cause is Cause.REQUEST_FAILED:
        return Broken(error.finding.key or "request-failed", error.finding.message)
    if isinstance(error, RigFault):
        return error
    if is_unparsable_model_output(server, error):
        return NotApplicable("the chat template wants a form that a generated model does not keep to")
    if not server.test.exchanges:
        return error  # nothing was sent, so the server is not to blame

    exchange = server.test.exchanges[-1]
    if getattr(error, "status_code", None):
        return refusal(exchange)
    if error_event := getattr(error, "body", None):  # in a stream, whose own status was 200
        if Refused(exchange.path, 500, json.dumps(error_event, default=str)).is_context_overflow:
            return _context_overflow()
        return Broken(f"error-in-stream[{route_of(exchange.path)}]", f"the stream ended with an error: {error!s:.300}")
    key = f"unusable-reply[{route_of(exchange.path)}]={type(error).__name__}"
    return Broken(key, f"the client cannot use the reply: {error!r:.300}")


def refusal(exchange: Exchange) -> Exception:
    """What to raise for a request that should have been answered, and got an error status."""
    refused = Refused(exchange.path, exchange.status or 0, exchange.reply.decode(errors="replace"))
    if refused.status in (401, 403):
        return unfit(Cause.RIG_UNFIT, f"it answered {refused.status}", SERVER, fix="give the right key as `api_key`")
    if refused.is_context_overflow:
        return _context_overflow()
    return Broken(refused.key, f"the server answered {refused.status}")


def _context_overflow() -> Broken:
    return Broken("context-overflow", "the request does not fit in a slot; raise -c", Cause.CONTEXT_OVERFLOW)


def post(server: Server, path: str, body: Any, *, api_key: str | None = None) -> Exchange:
    """Sends a POST, and returns the exchange whatever its status.

    `body` may be bytes, which are sent as they are. `api_key` replaces the launch's key, and "" sends none.
    """
    from pytest_rig.runtime.clients import client_options

    if api_key is None:
        api_key = server.deployment.client.api_key
    headers = {"content-type": "application/json"}
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    options = client_options(server.deployment, server.test)
    with expecting_an_answer(server):
        options["http_client"].post(options["base_url"] + path, content=data, headers=headers)
    return server.test.exchanges[-1]


def post_json(server: Server, path: str, body: Any, field: str | None = None) -> Any:
    """Sends a POST that must be answered, and returns its parsed reply, or that `field` of it."""
    exchange = post(server, path, body)
    if exchange.status != 200:
        raise refusal(exchange)
    with expecting_an_answer(server):
        reply = json.loads(exchange.reply)
        return reply[field] if field else reply
