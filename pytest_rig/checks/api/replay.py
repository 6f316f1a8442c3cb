"""The owner's own traffic, sent to the baseline and to the candidate."""

from __future__ import annotations

import collections
import json
import tempfile

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import Answer, Call
from pytest_rig.checks.api.recording import Recorded, check_recording, recorded_requests
from pytest_rig.checks.api.structure import misfit
from pytest_rig.checks.parity.answers import how_to_accept, variant_of
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RequestFailed
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.exchange import Exchange
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(replayed=Measure(), changed=Measure())

_LONGEST_REPLY = 1024
"""Tokens, for a request that sets no limit."""
_LIMITS = {"max_tokens", "max_completion_tokens", "n_predict"}
_MOST_KEPT = 20
_TEXT = "text"


def _body(request: Recorded) -> Json:
    """Seeded and cold, or two healthy runs would differ too."""
    body = {key: value for key, value in request.body.items() if value is not None or key not in _LIMITS}
    body.pop("model", None)  # it was recorded for whichever model ran then
    seed = body["seed"] if isinstance(body.get("seed"), int) and body["seed"] >= 0 else 0
    return (
        body | {"seed": seed, "cache_prompt": False} | ({} if _LIMITS & body.keys() else {"max_tokens": _LONGEST_REPLY})
    )


def _fits(call: Call, body: Json) -> bool:
    functions = (tool.get("function", {}) for tool in body.get("tools") or ())
    schemas = [each.get("parameters") or {} for each in functions if each.get("name") == call.name]
    try:
        return bool(schemas) and not misfit(call.arguments, schemas[0])
    except Exception:  # the recorded schema is no schema, which is the same for both sides
        return not misfit(call.arguments, {})


def _outcome(server: Server, request: Recorded) -> Json:
    """Its aspects, the gravest first."""
    try:
        reply = server.call(request.path, _body(request))
        status, answer = 200, Answer.of(reply if isinstance(reply, list) else [reply])
    except RequestFailed as error:
        status, answer = error.status or 0, Answer(content=error.body)
    except (KeyError, TypeError, AttributeError):
        status, answer = 0, Answer(content=str(reply))
    return {
        "status": status,
        "tools called": [call.name for call in answer.calls],
        "validity of the arguments": [_fits(call, request.body) for call in answer.calls],
        "finish reason": answer.finish,
        _TEXT: [answer.reasoning, answer.content, *(call.arguments for call in answer.calls)],
    }


def replay(rig: Rig) -> Result:
    """Says which requests changed, by their line. Neither they nor the replies are held in memory."""
    if rig.config.replay is None:
        raise NotApplicable("the rig sets no replay")
    (path, count), old, new = check_recording(rig.config), rig.plan(BASELINE), rig.plan(CANDIDATE)
    result, changes = Result(f"Replay of {path.name}", launch=new), collections.defaultdict[str, list[int]](list)
    rig.test.add(result)
    shown: dict[str, tuple[str, ...]] = {}
    answered = 0
    with tempfile.TemporaryFile("w+", encoding="ascii") as outcomes:
        server = rig.serve(old)
        for number, request in enumerate(recorded_requests(path), 1):
            rig.test.say(f"the baseline's request {number} of {count}")
            print(json.dumps(_outcome(server, request)), file=outcomes)
        outcomes.seek(0)
        server = rig.serve(new)
        for number, (request, theirs) in enumerate(
            zip(recorded_requests(path), map(json.loads, outcomes), strict=True), 1
        ):
            rig.test.say(f"the candidate's request {number} of {count}")
            ours = _outcome(server, request)
            answered += theirs["status"] == 200
            aspects = [name for name in ours if ours[name] != theirs[name] and (name != _TEXT or ours["status"] == 200)]
            if aspects:
                changes[aspects[0]].append(request.line)
                exchange = Exchange(
                    server.url,
                    request.path,
                    json.dumps(_body(request)).encode(),
                    bool(server.deployment.client.api_key),
                )
                lines: tuple[str, ...] = (f"baseline: {theirs!s:.2000}", f"candidate: {ours!s:.2000}", exchange.curl())
                shown.setdefault(aspects[0], lines)
                if len(result.texts) < _MOST_KEPT:
                    result.texts[f"line {request.line}"] = "\n".join(lines)
    result.measure("replayed", count)
    for aspect, numbers in changes.items():
        result.measure("changed", len(numbers), of=aspect)
        listed = ", ".join(map(str, numbers[:_MOST_KEPT])) + ", ..." * (len(numbers) > _MOST_KEPT)
        message = f"the {aspect} changed for {len(numbers)} of {count} requests, on line {listed}"
        if aspect in (_TEXT, "finish reason") and not variant_of(new).exact:
            result.notes.append(f"not exact: {message}")
        else:
            cause, hint = (
                (Cause.PARITY_BROKEN, f"; {how_to_accept(new)}") if aspect == _TEXT else (Cause.API_BROKEN, "")
            )
            lines = (
                shown[aspect] if rig.config.replay.show else ("the test's attachments have the requests and replies",)
            )
            result.findings.append(Finding(cause, message + hint, SERVER, lines))
    if not answered:
        result.find(None, "the baseline answered none of the requests, so nothing was compared")
    elif answered < count:
        result.notes.append(f"the baseline refused {count - answered} of the {count} requests")
    return result
