"""Requests that depend on those before them: the cache, slots, counters, a full context and clients that leave."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_rig.checks.api.transcripts import Transcript
from pytest_rig.checks.diff.cases import STATE_FILE, Case, Earlier, Manner, Request, View, Work, case, invalid_case
from pytest_rig.checks.diff.requests import apis, routes
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, RESPONSES, assistant, user
from pytest_rig.checks.diff.speech import FIRST_WORD, WORDS, cue

SLOT_CONTEXT = 2048
"""The context of a slot in the launches that get the sequences. It is small, so that it fills quickly."""
SHIFTING_CONTEXT = 512
"""The same in the launch that is only there to shift."""
_STORY = cue("story")
_METRICS = Request("/metrics")
_IDLE = Request("/slots", manner=Manner.UNTIL_IDLE, view=View.LOAD)


def _text(name: str, lines: int = 12) -> str:
    """A prompt that begins like no other. Its cue is at the start, so the reply shows whether the cache has kept it."""
    return f"{name}{_STORY}" + "".join(f" line {number} of {name}." for number in range(lines))


def _slot(action: str, file: object = None, slot: object = 0) -> Request:
    return Request(f"/slots/{slot}?action={action}", {} if file is None else {"filename": file})


def _with(request: Request, **changes: Any) -> Request:
    return dataclasses.replace(request, **changes)


def counters() -> Iterator[Case]:
    """/metrics and /slots around known work. This goes first, since a gauge remembers all earlier requests."""
    work = apis.ask(COMPLETION, _text("A", 30), 60, ignore_eos=True)
    chat = apis.ask(CHAT, _text("B", 30), 40, stream=True, ignore_eos=True)
    before = _with(_METRICS, view=View.SHAPE)
    yield case("/metrics", "", before, work, _METRICS, work, chat, _METRICS, _METRICS, work=Work.NO_MORE)
    yield case("/slots", "", work, apis.LAST_SLOT, Request("/slots?fail_on_no_slot=1", view=View.STATUS))
    for path in ("/props", "/v1/models", "/health"):
        yield case(path, "after some work", Request(path))


def caching(slots: int, transcripts: Sequence[Transcript]) -> Iterator[Case]:
    """Each case starts with empty slots, and counts the tokens that its requests compute."""

    def sequence(topic: str, detail: str, *steps: Request, work: Work = Work.NO_MORE) -> Case:
        return case(topic, detail, *apis.erasures(slots), *steps, traits=("the cache",), work=work)

    for number, route in enumerate(apis.GENERATING):
        text = _text(f"{number}r")
        first = apis.ask(route, text, 4)
        streamed = apis.ask(route, text, 4, stream=True, stream_options={"include_usage": True})
        changed = apis.ask(route, text[:-30] + " and another end", 4)
        yield sequence("a repeated request", "", first, first, streamed, apis.ask(route, text + " More.", 4), changed)

    for number, route in enumerate(apis.CHATS):
        history = [user(_text(f"{number}t")), assistant("The old"), user("Go on.")]
        key = "input" if route == RESPONSES else "messages"
        if route == RESPONSES:
            history[1]["type"] = "message"
        turns = [apis.ask(route, "", 2, **{key: history[:length]}) for length in (1, 3)]
        yield sequence("a further turn", "", *turns)

    options: dict[str, dict[str, Any]] = {
        "n_probs": {"n_probs": 1},
        "n": {"n": 2},
        "grammar": {"grammar": 'root ::= "The old"'},
        "temperature": {"temperature": 0.1, "seed": 9},
        "stop": {"stop": ["old"]},
        "return_progress": {"return_progress": True, "stream": True},
        "max_tokens": {"max_tokens": 0},
    }
    for message in transcripts:
        if message.name == "a call":
            options["tools"] = message.options
    for number, (name, fields) in enumerate(options.items()):
        plain = apis.ask(CHAT, _text(f"{number}o", 6), 3)
        special = apis.ask(CHAT, _text(f"{number}o", 6), 3, **fields)
        yield sequence(name, "in a repeated request", special, special, plain, special)

    for route in (COMPLETION, CHAT):
        warm = apis.ask(route, _text("C" + route), 3)
        cold = apis.ask(route, _text("C" + route), 3, cache_prompt=False)
        yield sequence("cache_prompt", "off and on", cold, cold, warm, cold, work=Work.NO_MORE)
        yield sequence("cache_prompt", "off", _with(warm, view=View.STATUS), cold, work=Work.EXACT)

    yield from cache_reuse(slots)

    scripts = ("story", "code", "json", "spaces", "control", "fenced")
    talks = [apis.ask(COMPLETION, _text(name).replace(_STORY, cue(name)), 4) for name in scripts]
    yield sequence("conversations in turn", "two", *talks[:2], *talks[:2])
    yield sequence("conversations in turn", "more than slots", *talks, *talks)
    # They begin alike, as chats with one system prompt do, so each finds a little of itself in the other's slot.
    for number, slot in enumerate((-1, 0)):
        alike = [apis.ask(COMPLETION, _text(f"{number}s", 3) + f" {end}" * 150, 2, id_slot=slot) for end in "xy"]
        yield sequence("conversations in turn", f"that begin alike, with an id_slot of {slot}", *alike, *alike)
    progress = apis.ask(COMPLETION, _text("F", 90), 2, stream=True, return_progress=True, cache_prompt=False)
    yield sequence("return_progress", "of a long prompt", progress)
    yield sequence("a refused request", "between two", talks[0], apis.ask(COMPLETION, "x", grammar="?"), talks[0])

    red, blue = ([user([routes.picture_part(colour), {"type": "text", "text": _STORY}])] for colour in ("red", "blue"))
    looks = [apis.ask(CHAT, "", 2, messages=messages) for messages in (red, red, blue)]
    yield sequence("pictures", "in a repeated request", *looks, work=Work.EXACT)


def cache_reuse(slots: int) -> Iterator[Case]:
    """A prompt that lacks a part from the middle of the one before it."""
    start, middle, end = _text("D", 4), " This part is left out later.", _text("E", 10).replace(_STORY, "")
    for reuse in (None, 8, 0):
        prompts = (f"{reuse}{start}{middle}{end}", f"{reuse}{start}{end} Then")
        steps = [apis.ask(COMPLETION, prompt, 3, n_cache_reuse=reuse) for prompt in prompts]
        yield case("n_cache_reuse", f"set to {reuse}", *apis.erasures(slots), *steps, work=Work.EXACT)


def saved_slots(slots: int) -> Iterator[Case]:
    """Saving, erasing and restoring a slot, and pinning a request to one."""
    last = slots - 1

    def pinned(name: str, slot: int = 0) -> Request:
        return apis.ask(COMPLETION, _text(name), 4, id_slot=slot)

    def exact(topic: str, detail: str, *steps: Request) -> Case:
        return case(topic, detail, *apis.erasures(slots), *steps, traits=("slot actions",), work=Work.EXACT)

    file = STATE_FILE
    save, erase = _slot("save", file), _slot("erase")
    yield exact("id_slot", "first and last", pinned("G"), pinned("H", last), apis.LAST_SLOT)
    yield exact("erasing a slot", "", pinned("I"), erase, erase, pinned("I"))
    yield exact("restoring a slot", "", pinned("J"), save, erase, _slot("restore", file), pinned("J"))
    yield exact(
        "restoring a slot", "into another", pinned("O"), save, erase, _slot("restore", file, last), pinned("O", last)
    )
    yield exact(
        "restoring a slot", "over a longer text", pinned("P"), save, pinned("KK"), _slot("restore", file), pinned("P")
    )
    yield exact("saving a slot", "and going on", pinned("L"), save, pinned("L"))
    yield exact("saving a slot", "that is empty", save, _slot("restore", file), pinned("M"))
    yield exact("restoring a slot", "from no file", pinned("N"), _slot("restore", "none.state"), pinned("N"))
    # A build that has lost its check writes these names, so none leads out of the folder for saved slots.
    refused = [_slot("save", name) for name in ("", f"./{file}", "a/b", "a:b", 7, None)]
    refused += [_slot("erase", slot=slot) for slot in (99, -1, "x")] + [_slot("other")]
    for request in refused:
        yield invalid_case("a bad slot action", f"{request.path} {request.body}", request)


def adapters(slots: int) -> Iterator[Case]:
    """LoRA adapters, for one request and for all. The cache of another adapter must not be used."""

    def with_scales(*scales: float) -> list[dict[str, float]]:
        return [{"id": number, "scale": scale} for number, scale in enumerate(scales)]

    def ask(route: str = COMPLETION, **fields: Any) -> Request:
        return apis.ask(route, "Adapters" + apis.BABBLE * 9, 4, temperature=0, n_probs=2, id_slot=0, **fields)

    listed = Request("/lora-adapters")
    steps = [ask(lora=with_scales(*scales)) for scales in ((1, 0), (1, 0), (0, 1), (0.25, 0.5), (0,), (-1,))]
    yield case(
        "lora",
        "for one request",
        *apis.erasures(slots),
        listed,
        *steps,
        ask(cache_prompt=False),
        listed,
        work=Work.EXACT,
    )
    yield case("lora", "for one request", ask(CHAT, lora=with_scales(0, 1)), ask(CHAT, lora=[]))
    for scales in ((0, 0.5), (0.75,), (), (1, 1)):
        steps = [Request("/lora-adapters", with_scales(*scales)), listed, ask(cache_prompt=False)]
        yield case("/lora-adapters", f"set to {scales}", *steps, traits=("lora",))


def _ids(length: int) -> list[int]:
    return [FIRST_WORD + place * 7 % len(WORDS) for place in range(length)]


def full_context(slots: int, *, has_shift: bool) -> Iterator[Case]:
    """Prompts and replies that reach the end of a slot's context."""
    traits = ("a full context",)
    lengths = [SLOT_CONTEXT + beyond for beyond in (-3, -2, -1, 0, 1)]
    steps = [apis.ask(COMPLETION, "", 6, prompt=_ids(length), temperature=0) for length in lengths]
    steps.append(apis.ask(COMPLETION, _STORY))
    yield case("a prompt that fills the context", "", *apis.erasures(slots), *steps, traits=traits)
    for route in (COMPLETION, apis.TEXT, *apis.CHATS):
        too_long = apis.body_for(route, "x" * (SLOT_CONTEXT + 9))
        yield from apis.both_ways("a prompt beyond the context", "", route, too_long, traits)
    # Without a shift, the fields that steer one have no effect.
    yield from itertools.islice(shifts(slots, SLOT_CONTEXT), None if has_shift else 1)
    for route in (apis.TEXT, *apis.CHATS):
        body = apis.body_for(route, "".join(WORDS) * 80, 130) | {"temperature": 0}
        yield from apis.both_ways("a reply that fills the context", "", route, body, traits)


def shifts(slots: int, context: int) -> Iterator[Case]:
    """A reply that goes past the end of the context. If a shift drops the cue, the model begins to babble."""
    prompt = ["Go", _STORY, *_ids(context - 16)]
    for fields in ({}, {"n_keep": 50}, {"n_keep": 1}, {"n_keep": -1}, {"n_discard": 100}, {"n_discard": 5000}):
        request = apis.ask(COMPLETION, "", 30, prompt=prompt, ignore_eos=True, temperature=0, **fields)
        topic = next(iter(fields), "a reply that fills the context")
        yield case(topic, f"with {fields}", *apis.erasures(slots), request, traits=("a full context",))


def randomness() -> Iterator[Case]:
    """Without a seed, or with -1, two replies differ. Nothing is left over from the request before."""
    for route in (COMPLETION, CHAT):
        for fields in ({}, {"seed": -1}, {"seed": 3}, {"seed": 0}):
            hot = {"temperature": 2.0, "top_k": 20, "top_p": 1.0, "min_p": 0.0}
            request = _with(apis.ask(route, apis.BABBLE, 24, **hot, **fields), view=View.NOVELTY)
            yield case("seed", f"twice with {fields}", request, request)
        plain = apis.ask(route, _STORY, 20, id_slot=0)
        loaded = {"stop": ["old"], "grammar": 'root ::= "The" [a-z ]+', "n_probs": 1, "logit_bias": [[FIRST_WORD, 900]]}
        special = apis.ask(route, _STORY, 3, id_slot=0, return_tokens=True, **loaded)
        yield case("settings of an earlier request", "", special, plain, apis.ask(route, _STORY, stop=["old"]), plain)


def other_clients() -> Iterator[Case]:
    """Requests at the same time, clients that leave, and streams that are taken up again."""
    scripts = ("story", "code", "json", "spaces", "thought", "split")
    at_once = [
        _with(apis.ask(route, cue(script), 30, stream=place % 2 == 0), manner=Manner.TOGETHER)
        for place, (route, script) in enumerate(zip(apis.GENERATING, scripts, strict=True))
    ]
    yield case("requests at once", "", *at_once, apis.ask(CHAT, apis.BABBLE, 20, seed=3), is_racy=True)

    pinned = [_with(apis.ask(COMPLETION, cue(script), id_slot=0), manner=Manner.TOGETHER) for script in scripts]
    yield case("id_slot", "in requests at once", *pinned, _with(_slot("erase"), view=View.STATUS), is_racy=True)
    several = [_with(apis.ask(apis.TEXT, cue(script), n=2), manner=Manner.TOGETHER) for script in scripts]
    yield case("n", "in requests at once", *several, apis.ask(apis.TEXT, _STORY), is_racy=True)

    after = apis.ask(COMPLETION, _STORY, 4)
    twice = apis.ask(apis.TEXT, apis.BABBLE, 9000, stream=True, temperature=0, n=2)
    steps = _with(twice, manner=Manner.HANG_UP, view=View.STATUS), _with(_IDLE, pause=0.02), after
    yield case("a client that leaves", "with two choices", *steps, is_racy=True)
    for route in (COMPLETION, apis.TEXT, *apis.CHATS):
        endless = apis.ask(route, apis.BABBLE, 9000, stream=True, temperature=0)
        leaving = _with(endless, manner=Manner.HANG_UP, view=View.STATUS)
        yield case("a client that leaves", "", leaving, _with(_IDLE, pause=0.02), after, is_racy=True)

    # Far more work than can end while the case lasts, in pieces that each fit any context.
    flood = apis.body_for(COMPLETION, "", 300) | {"prompt": [apis.BABBLE] * 400, "temperature": 0}
    busy = Request(COMPLETION, flood | {"stream": True}, manner=Manner.LEAVE_OPEN, view=View.STATUS)
    load = _with(_METRICS, view=View.LOAD)
    looks = Request("/slots?fail_on_no_slot=1", view=View.STATUS, pause=0.02), load, Request("/health")
    yield case("a busy server", "", busy, *looks, _with(_IDLE, pause=0.02), load, after, is_racy=True)
    # The server looks for a closed connection once a second, and only if nobody asks for /slots meanwhile.
    # So many samplers make each token slow enough for that.
    slowly = apis.ask(COMPLETION, apis.BABBLE, 9000, samplers=["typ_p"] * 40, typical_p=0.99, min_keep=1000)
    leaving = _with(slowly, manner=Manner.HANG_UP, view=View.STATUS)
    yield case("a client that leaves", "unstreamed", leaving, _with(_IDLE, pause=1.2), after, is_racy=True)

    stream = _with(apis.ask(CHAT, _STORY, 20, stream=True), headers={"X-Conversation-Id": "talk"})
    look_up = Request("/v1/streams/lookup", {"conversation_ids": ["talk", "other"]}, pause=0.02)
    again = Request("/v1/stream?conv_id=talk")
    bad_offset = Request("/v1/stream?conv_id=talk&from=x")
    resumed = stream, look_up, again, bad_offset, _with(again, verb="DELETE"), again, look_up
    yield case("/v1/stream", "taken up again", *resumed, is_racy=True)
    control = Request(f"{CHAT}/control", {"id": Earlier(0, ("id",)), "action": "reasoning_end"})
    yield case(f"{CHAT}/control", "after the end", apis.ask(CHAT, _STORY, reasoning_control=True), control)
    slow = apis.ask(COMPLETION, cue("code"), 3000, ignore_eos=True, t_max_predict_ms=1, response_fields=["content"])
    yield case("t_max_predict_ms", "reached", _with(slow, view=View.LENGTH), is_racy=True)


def sleeping() -> Iterator[Case]:
    """A server that sleeps after one idle second. Only a request for work may wake it."""
    work = apis.ask(CHAT, _STORY, 4)
    looks = [Request(path) for path in ("/health", "/v1/models", "/props")]
    asleep = Request("/props", pause=2.5)
    steps = work, asleep, _with(_METRICS, view=View.SHAPE), *looks, work, looks[-1]
    yield case("sleeping", "", *steps, is_racy=True)


def known_faults() -> Iterator[Case]:
    """Requests that have ended a released build. They go last, and only to a generated model."""
    fields = {"backend_sampling": True, "samplers": "top_k;temperature"}
    yield case("backend_sampling", "with samplers as a string", apis.ask(CHAT, _STORY, **fields))
