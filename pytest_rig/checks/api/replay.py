"""The owner's own traffic, sent to the baseline and to the candidate.

Unless the rig says `show`, requests and replies are private. They are then compared by their digests, the servers'
logs are withheld, and the servers are stopped afterwards, so that no later test can see what they hold.
"""

from __future__ import annotations

import functools
import hashlib
import json
import random
import traceback
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import Answer, ToolCall
from pytest_rig.checks.api.forms import tool_schemas
from pytest_rig.checks.api.recording import Recorded, check_recording, recorded_requests
from pytest_rig.checks.api.replay_changes import NO_ANSWER, Outcome, compare_outcomes
from pytest_rig.checks.api.structure import schema_error
from pytest_rig.checks.common.comparison import Comparison, compare
from pytest_rig.checks.parity.answers import Strictness, how_to_accept
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Cause, InputError, NotApplicable, RequestFailed, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.llama.exchange import Exchange
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

_DEFAULT_LIMIT = 1024
"""Tokens of reply, for a request that sets no limit."""
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
_SHOWN_CHARACTERS = 2000


def replay(rig: Rig) -> Result:
    """Sends the rig's recorded requests to both builds, and says by their lines which got another answer."""
    if rig.config.replay is None:
        raise NotApplicable("the rig sets no replay")
    if rig.config.replay.show:
        return _replay(rig, show=True)

    # pytest prints the arguments of every frame in a traceback, and those below here hold the requests.
    try:
        return _replay(rig, show=False)
    except BaseException as error:
        raise without_private_data(error) from None


def without_private_data(error: BaseException) -> BaseException:
    """The exception without its traceback. One that we did not word ourselves loses its message too."""
    is_ours = isinstance(error, RigFault | InputError | NotApplicable)
    if is_ours or not isinstance(error, Exception):  # the second is an interruption or a time-out
        return error.with_traceback(None)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__} at {frame.filename}:{frame.lineno}; its text may quote a private request"
    return RigFault.of(Cause.HARNESS_ERROR, message)


def _replay(rig: Rig, *, show: bool) -> Result:
    path, count = check_recording(rig.config)
    baseline = _launch_for_replay(rig, BASELINE)
    candidate = _launch_for_replay(rig, CANDIDATE)

    def collect(server: Server, _: random.Random) -> list[Outcome]:
        return _send_all(server, path, count, show=show)

    has_key = "--api-key" in candidate.server.settings or "--api-key-file" in candidate.server.settings
    strictness = Strictness.of(baseline, candidate)
    judge = functools.partial(
        compare_outcomes,
        exact=strictness.exact,
        same_prompts=strictness.measures_rounding and not Differences.between(baseline, candidate).change_the_prompt,
        hint=how_to_accept(candidate),
        request_on=functools.partial(_curl_for, path, has_key) if show else None,
    )
    try:
        (result,) = compare(rig, Comparison(collect, judge, fresh=True), reference=baseline, candidate=candidate)
    finally:
        rig.session.stop_live(rig.test)
    result.title = f"Replay of {path.name}"
    return result


def _launch_for_replay(rig: Rig, variant: str) -> Launch:
    """The variant's launch, with a fixed seed and without the prompt cache in host memory."""
    args = ["--seed", "0"]  # /v1/messages takes no seed in the request
    # Replayed requests never reuse that cache. The server would still fill it, and log all of it at every request.
    if rig.session.abilities(rig.plan(variant)).knows("--cache-ram"):
        args += ["--cache-ram", "0"]
    return rig.plan(variant, args=args)


def replayed_body(request: Recorded) -> Json:
    """The body to send: seeded and uncached, or two healthy runs would differ too, and with a limit on its reply."""
    body = dict(request.body)
    body.pop("model", None)  # it was recorded for whichever model ran then
    body["cache_prompt"] = False
    if _is_unset(body.get("seed")):
        body["seed"] = 0
    for name in _LIMIT_FIELDS:
        if _is_unset(body.get(name)):
            body.pop(name, None)
    limits = [body[name] for name in _LIMIT_FIELDS if name in body]
    body.setdefault(request.form.limit_field, limits[0] if limits else _DEFAULT_LIMIT)
    return body


def _is_unset(value: object) -> bool:
    """Clients write null or -1 for a random seed, and for no limit."""
    return value is None or (isinstance(value, int | float) and value < 0)


def _send_all(server: Server, path: Path, count: int, *, show: bool) -> list[Outcome]:
    """Sends each of the file's `count` requests, one after another."""
    if not show:
        server.make_private()
    variant = server.launch.variant
    outcomes = []
    for number, request in enumerate(recorded_requests(path), 1):
        server.test.say(f"the {variant}'s request {number} of {count}")
        try:
            outcomes.append(_send(server, request, show=show))
        except RigFault:
            note = f"the {variant} failed at the request on line {request.line} of {path.name}"
            server.test.notes.append(note if show else f"{note}; to see its log, set `show = true` under `replay`")
            raise
    return outcomes


def _send(server: Server, request: Recorded, *, show: bool) -> Outcome:
    """Sends one request. The outcome holds text of the reply only with `show`."""

    def shown(value: object) -> str:
        return str(value)[:_SHOWN_CHARACTERS] if show else ""

    try:
        reply = server.call(request.form.path, replayed_body(request))
    except RequestFailed as error:
        return Outcome(request.line, error.status or NO_ANSWER, shown=shown(error.body or error))
    try:
        answer = request.form.read(reply if isinstance(reply, list) else [reply])
    except (LookupError, TypeError, AttributeError):
        return Outcome(request.line, NO_ANSWER, shown=shown(reply))
    if not answer.finish:  # a stream that broke off
        return Outcome(request.line, NO_ANSWER, shown=shown(reply))

    tools = [call.name for call in answer.calls]
    texts = [answer.reasoning, answer.content, *(call.arguments for call in answer.calls)]
    generated = answer.timings.get("predicted_n") or answer.usage.get("completion_tokens") or 0
    server.test.tokens += generated
    return Outcome(
        request.line,
        status=200,
        tools=_digest(tools),
        invalid_calls=sum(not _is_valid(call, request.body) for call in answer.calls),
        finish=_digest([answer.finish]),
        text=_digest(texts),
        prompt_tokens=_prompt_tokens(answer),
        generated=generated,
        shown=shown({"tools called": tools, "finish reason": answer.finish, "text": texts}),
    )


def _digest(texts: Sequence[str]) -> bytes:
    return hashlib.blake2b(json.dumps(texts).encode(), digest_size=16).digest()


def _prompt_tokens(answer: Answer) -> int:
    """The prompt's length, or 0 if the reply does not say. A streamed chat has timings, but no usage."""
    return answer.prompt_tokens or int(answer.timings.get("prompt_n", 0) + answer.timings.get("cache_n", 0))


def _is_valid(call: ToolCall, body: Json) -> bool:
    """Whether the call names one of the request's tools, with arguments that fit that tool's schema."""
    schemas = tool_schemas(body)
    if call.name not in schemas:
        return False
    try:
        return schema_error(call.arguments, schemas[call.name]) is None
    except Exception:  # the recorded schema is no valid schema, so any JSON will do
        return schema_error(call.arguments, {}) is None


def _curl_for(path: Path, has_key: bool, line: int) -> str:
    """A command that sends the request on this line again, to the server at `$URL`."""
    request = next(request for request in recorded_requests(path) if request.line == line)
    body = json.dumps(replayed_body(request)).encode()
    return Exchange("http://127.0.0.1:8080", request.form.path, body, has_key).curl()
