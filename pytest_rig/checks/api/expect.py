"""What the checks of the API share: a failure shows its request, its reply and how to send it again."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec

from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RequestFailed, RigFault, unfit
from pytest_rig.judge.results import Result
from pytest_rig.llama.exchange import Exchange
from pytest_rig.runtime.server import Server

P = ParamSpec("P")
_LONGEST_CURL = 1500


class Broken(Exception):
    """Ends a check, and is told of the last request. With no cause, the check could not be made."""

    def __init__(self, message: str, cause: Cause | None = Cause.API_BROKEN) -> None:
        super().__init__(message)
        self.cause = cause


def expect(holds: object, otherwise: str, cause: Cause | None = Cause.API_BROKEN) -> None:
    if not holds:
        raise Broken(otherwise, cause)


def expect_equal(what: str, found: object, wanted: object) -> None:
    expect(found == wanted, f"{what} is {str(found)[:300]!r}, and should be {str(wanted)[:300]!r}")


def expect_within(result: Result, excess: float, rounding: float, otherwise: str, cause: Cause) -> None:
    """Nats beyond a tolerance pass, with a note, only if the server's own rounding is as large."""
    otherwise += f"; with this quantised cache, rounding alone moves such odds by {rounding:.3g}" * bool(rounding)
    expect(excess <= rounding, otherwise, cause)
    result.notes += [otherwise] * (excess > 0)


def api_check(function: Callable[Concatenate[Server, Result, P], None]) -> Callable[Concatenate[Server, P], Result]:
    """Makes a scenario of a function that fills a result in, or raises Broken."""

    def check(server: Server, /, *args: P.args, **kwargs: P.kwargs) -> Result:
        result = Result(function.__name__.replace("_", " ").capitalize())
        server.test.say(result.title.lower())
        with reporting(server, result):
            function(server, result, *args, **kwargs)
        return result

    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(check, name, getattr(function, name))
    return scenario(check)


@contextlib.contextmanager
def reporting(server: Server, result: Result, about: str = "") -> Iterator[None]:
    try:
        yield
    except Broken as broken:
        lines = _shown(server, server.test.exchanges[-1]) if server.test.exchanges else ()
        result.findings.append(Finding(broken.cause, f"{about}{broken}", SERVER if broken.cause else None, lines))


def _shown(server: Server, exchange: Exchange) -> tuple[str, ...]:
    file = None
    if len(exchange.request) > _LONGEST_CURL:
        path = server.test.folder / f"00-request-{uuid.uuid4().hex[:8]}.json"
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(server.deployment.hosts.secrets.hide_bytes(exchange.request))
            file = str(path)
    return *exchange.lines(), exchange.curl(file)


def is_the_models_doing(server: Server, error: Exception) -> bool:
    """The server could not parse what a generated model wrote."""
    return not server.launch.speaks and "output that does not match the expected" in str(error)


@contextlib.contextmanager
def answered(server: Server) -> Iterator[None]:
    """Around a client's request and the reading of its reply. An error, or a reply of another shape, is Broken."""
    try:
        yield
    except RequestFailed as error:
        raise Broken(error.finding.message) from None
    except (RigFault, ImportError):
        raise
    except Exception as error:
        if isinstance(error, Broken):
            raise
        if isinstance(error.__cause__, RigFault):
            with answered(server):
                raise error.__cause__ from None
        status = getattr(error, "status_code", None)
        if status in (401, 403):
            raise unfit(
                Cause.RIG_UNFIT, f"it answered {status}", SERVER, fix="give the right key as `api_key`"
            ) from None
        if is_the_models_doing(server, error):
            raise NotApplicable("the chat template wants a form that a generated model does not keep to") from None
        if status == 400 and "exceed_context_size" in str(error):
            raise Broken("the request does not fit in a slot; raise -c", Cause.CONTEXT_OVERFLOW) from None
        said = f"the server answered {status}" if status else f"the client cannot use the reply: {error!r:.300}"
        raise Broken(said) from None


def post(server: Server, path: str, body: Any, *, key: str | None = None) -> Exchange:
    """Whatever its status. `body` may be bytes that are no JSON, and `key` another than the launch's."""
    from pytest_rig.runtime.clients import client_options

    key = server.deployment.client.api_key if key is None else key
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    options = client_options(server.deployment, server.test)
    with answered(server):
        options["http_client"].post(options["base_url"] + path, content=data, headers=headers)
    return server.test.exchanges[-1]


def post_json(server: Server, path: str, body: Any) -> Any:
    exchange = post(server, path, body)
    expect(exchange.status == 200, f"the server answered {exchange.status}")
    with answered(server):
        return json.loads(exchange.reply)
