"""What a right reply does on any build. Where two builds differ, these rules tell which of them is wrong.

They only ever compare the two sides: a rule that both builds break equally is no finding.
"""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterator
from enum import Enum
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import Answer
from pytest_rig.checks.api.structure import schema_error
from pytest_rig.checks.diff import speech, streams
from pytest_rig.checks.diff.cases import Case, Outcome, Response
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, LAST_SLOT, TEXT

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
_BEGINNINGS = {speech.cue(name): pieces[0] for name, pieces in speech.PLAIN_SCRIPTS.items()}


class Rule(Enum):
    """Each value says what is wrong with a reply that breaks the rule."""

    READABLE = "the reply is not in its API's format"
    WHOLE_PROMPT = "a message's text does not reach the prompt"
    IN_ORDER = "a choice answers another of the prompts"
    SAME_STREAMED = "the stream says something else than the unstreamed reply"
    FITS_SCHEMA = "the reply does not fit its schema"
    FINISHED = "a choice has no finish_reason"
    ONE_USAGE = "the usage is sent more than once"
    WHOLE_USAGE = "the usage counts only one of the choices"


def breaches(case: Case, outcome: Outcome, step: int, unstreamed: Outcome | None) -> dict[Rule, int]:
    """How often the reply to one request breaks each rule that can be checked on it.

    `unstreamed` is the outcome of the same request without `stream`, if a case has sent that.
    """
    request = case.steps[step]
    response = outcome.responses[step]
    if not isinstance(request.body, dict) or response.status != 200:
        return {}

    found = {}
    prompt = _prompt_of(case, outcome, step)
    if prompt is not None:
        texts = collections.Counter(_texts_in(request.body.get("messages", request.body.get("input"))))
        found[Rule.WHOLE_PROMPT] = sum(prompt.count(text) < count for text, count in texts.items())
    try:
        if request.path in (COMPLETION, TEXT) and _has_several_cues(request.body):
            found[Rule.IN_ORDER] = _misplaced_choices(request.body, response)
        if request.path in (CHAT, TEXT):
            found |= _breaches_in_openai_format(request.body, response, unstreamed)
    except _UNREADABLE:
        return found | {Rule.READABLE: 1}
    return found | {Rule.READABLE: 0}


def _prompt_of(case: Case, outcome: Outcome, step: int) -> str | None:
    """The prompt that a chat has become, if the case has asked for it."""
    with contextlib.suppress(*_UNREADABLE):
        if case.steps[step].path == "/apply-template":
            return str(json.loads(outcome.responses[step].body)["prompt"])
        if case.steps[step + 1] == LAST_SLOT:
            slots = json.loads(outcome.responses[step + 1].body)
            return str(max(slots, key=lambda slot: slot.get("id_task", -1))["prompt"])
    return None


def _texts_in(value: Any) -> Iterator[str]:
    """What the messages of any chat API say. Reasoning is left out, as a template may drop that."""
    if isinstance(value, str):
        # A template may trim a text, and escape its quotes.
        if value.strip().replace(" ", "").rstrip(".?").isalnum():
            yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict) and value.get("type") != "reasoning":
        for key in ("content", "text", "output"):
            yield from _texts_in(value.get(key))


def _has_several_cues(body: Json) -> bool:
    prompts = body.get("prompt")
    if body.get("stream") or not isinstance(prompts, list) or len(prompts) < 2:
        return False
    return all(str(prompt) in _BEGINNINGS for prompt in prompts)


def _misplaced_choices(body: Json, response: Response) -> int:
    """How many of the choices for a list of cues do not begin their cue's script. Each cue has `n` in a row."""
    reply = json.loads(response.body)
    choices = reply if isinstance(reply, list) else reply["choices"]
    wanted = [_BEGINNINGS[prompt] for prompt in body["prompt"] for _ in range(body.get("n", 1))]
    texts = [choice.get("content", choice.get("text")) for choice in choices]
    return sum(not text.startswith(beginning) for text, beginning in zip(texts, wanted, strict=True))


def _breaches_in_openai_format(body: Json, response: Response, unstreamed: Outcome | None) -> dict[Rule, int]:
    chunks = _chunks_of(response)
    choices = _choices_in(chunks)
    whole = Answer.of(chunks)
    found = {Rule.FINISHED: sum(not choice.finish for choice in choices)}
    if whole.usage:
        found[Rule.ONE_USAGE] = sum(bool(chunk.get("usage")) for chunk in chunks) - 1
    if whole.usage and whole.timings and len(choices) > 1:  # the timings are those of one choice
        found[Rule.WHOLE_USAGE] = whole.usage["completion_tokens"] <= whole.timings["predicted_n"]

    schema = _schema_of(body)
    are_whole_texts = all(choice.finish == "stop" and not choice.calls for choice in choices) and not body.get("stop")
    if schema is not None and are_whole_texts:
        # A user's schema may be one that the server takes and the validator does not, which raises what it likes.
        with contextlib.suppress(Exception):
            found[Rule.FITS_SCHEMA] = sum(bool(schema_error(choice.content, schema)) for choice in choices)

    if unstreamed and unstreamed.responses and unstreamed.responses[0].status == 200:
        wanted = _choices_in(_chunks_of(unstreamed.responses[0]))
        found[Rule.SAME_STREAMED] = list(map(_words_of, choices)) != list(map(_words_of, wanted))
    return found


def _chunks_of(response: Response) -> list[Json]:
    """The objects of a stream, or the one of an unstreamed reply."""
    text = response.body.decode()
    if "event-stream" not in response.headers.get("content-type", ""):
        found = json.loads(text)
        return found if isinstance(found, list) else [found]
    return [data for name, data in streams.events_of(text) if name != "[DONE]"]


def _choices_in(chunks: list[Json]) -> list[Answer]:
    by_index = collections.defaultdict(list)
    for chunk in chunks:
        for choice in chunk["choices"]:
            by_index[choice["index"]].append({"choices": [choice]})
    return [Answer.of(by_index[index]) for index in sorted(by_index)]


def _words_of(choice: Answer) -> tuple[str, str, list[tuple[str, str]]]:
    return choice.content, choice.reasoning, [(call.name, call.arguments) for call in choice.calls]


def _schema_of(body: Json) -> Json | None:
    """The schema that the request asks for, in any of the server's ways."""
    form = body.get("response_format") or {}
    if isinstance(form, dict) and form.get("type") in ("json_object", "json_schema"):
        return dict(form.get("json_schema", form).get("schema", {}))
    schema = body.get("json_schema")
    return schema if isinstance(schema, dict) else None
