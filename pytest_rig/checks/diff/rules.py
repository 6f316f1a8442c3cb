"""What a right reply does on any build. Where two builds differ, these rules tell which of them is wrong.

They only ever compare the two sides: a rule that both builds break equally is no finding.
"""

from __future__ import annotations

import collections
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


def broken_rules(case: Case, outcome: Outcome, unstreamed: Outcome | None) -> collections.Counter[Rule]:
    """How often the reply to a case's first request breaks each rule. `unstreamed` is that of its twin, if any."""
    broken: collections.Counter[Rule] = collections.Counter()
    request = case.steps[0]
    if not isinstance(request.body, dict) or not _is_answered(outcome):
        return broken

    prompt = _prompt_of(case, outcome)
    if prompt is not None:
        texts = collections.Counter(_texts_in(request.body.get("messages", request.body.get("input"))))
        broken[Rule.WHOLE_PROMPT] = sum(prompt.count(text) < count for text, count in texts.items())
    try:
        if request.path in (COMPLETION, TEXT) and not request.body.get("stream"):
            broken[Rule.IN_ORDER] = _misplaced_choices(request.body, outcome.responses[0])
        if request.path in (CHAT, TEXT):
            broken.update(list(_broken_in_openai_format(request.body, outcome.responses[0], unstreamed)))
    except _UNREADABLE:
        broken[Rule.READABLE] = 1
    return +broken


def _is_answered(outcome: Outcome) -> bool:
    return bool(outcome.responses) and outcome.responses[0].status == 200


def _prompt_of(case: Case, outcome: Outcome) -> str | None:
    """The prompt that a chat has become, if the case has asked for it."""
    try:
        if case.steps[0].path == "/apply-template":
            return str(json.loads(outcome.responses[0].body)["prompt"])
        if case.steps[1:2] == (LAST_SLOT,):
            slots = json.loads(outcome.responses[1].body)
            return str(max(slots, key=lambda slot: slot.get("id_task", -1))["prompt"])
    except _UNREADABLE:
        pass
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


def _misplaced_choices(body: Json, response: Response) -> int:
    """How many of the choices for a list of cues do not begin their cue's script. Each cue has `n` in a row."""
    beginnings = {speech.cue(name): pieces[0] for name, pieces in speech.PLAIN_SCRIPTS.items()}
    prompts = body.get("prompt")
    if not isinstance(prompts, list) or len(prompts) < 2 or not all(str(each) in beginnings for each in prompts):
        return 0
    reply = json.loads(response.body)
    choices = reply if isinstance(reply, list) else reply["choices"]
    wanted = [beginnings[prompt] for prompt in prompts for _ in range(body.get("n", 1))]
    texts = [choice.get("content", choice.get("text")) for choice in choices]
    return sum(not text.startswith(beginning) for text, beginning in zip(texts, wanted, strict=True))


def _broken_in_openai_format(body: Json, response: Response, unstreamed: Outcome | None) -> Iterator[Rule]:
    chunks = _chunks_of(response)
    choices = _choices_in(chunks)
    if not all(choice.finish for choice in choices):
        yield Rule.FINISHED

    if sum(bool(chunk.get("usage")) for chunk in chunks) > 1:
        yield Rule.ONE_USAGE
    whole = Answer.of(chunks)
    if len(choices) > 1 and whole.usage and whole.usage["completion_tokens"] == whole.timings.get("predicted_n"):
        yield Rule.WHOLE_USAGE  # the timings are those of one choice

    schema = _schema_of(body)
    for choice in choices:
        is_whole_text = choice.finish == "stop" and not choice.calls and not body.get("stop")
        if schema is not None and is_whole_text and schema_error(choice.content, schema):
            yield Rule.FITS_SCHEMA

    if unstreamed and _is_answered(unstreamed):
        wanted = _choices_in(_chunks_of(unstreamed.responses[0]))
        if list(map(_words_of, choices)) != list(map(_words_of, wanted)):
            yield Rule.SAME_STREAMED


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
