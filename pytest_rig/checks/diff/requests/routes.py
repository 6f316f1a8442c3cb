"""The routes that generate no text, and HTTP itself: methods, headers, keys and bodies that are no request."""

from __future__ import annotations

import base64
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.diff.cases import Case, Earlier, Manner, Request, Validity, View, case, invalid_case
from pytest_rig.checks.diff.requests import apis, table
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, MESSAGES, RESPONSES, assistant, user
from pytest_rig.checks.diff.requests.prompts import AWKWARD
from pytest_rig.checks.diff.speech import END, FIRST_WORD, cue
from pytest_rig.core.reproduction import API_KEY

OTHER_KEYS = ("first-key-of-the-generated-model", "second-key-of-the-generated-model")
"""The keys of the launch that has settings of our own. They guard nothing."""
_STORY = cue("story")
_ANY_ROUTE = {"prompt": _STORY, "messages": [user(_STORY)], "input": _STORY, "content": "Hi", "max_tokens": 3}
"""A body that most routes answer. It names no tool and no URL, so no server is made to run or to fetch anything."""
_OF_GENERATION = re.compile(r"completion|chat|infill|responses|messages|template|audio")
_CUMULATIVE = ("/metrics", "/slots")
"""What they show depends on all earlier requests, so the sequences compare their values."""
_SPEECH = {"input": "Hi", "voice": "a", "lang": "en", "speed": 1.0, "loudness": 0.0, "cfg_scale": 1.0, "flow_steps": 2}
_SPEECH |= {"speaker_ref_text": "Hi", "speaker_ref_b64": "", "stream_format": "audio", "extra_params": {}}
_SPEECH |= {"language": "en"}
_BODIES = {
    "no JSON": b"{oops",
    "nothing": b"",
    "a list": b"[]",
    "null": b"null",
    "an empty object": b"{}",
    "invalid UTF-8": b'{"prompt": "\xff", "content": "\xff", "input": "\xff", "max_tokens": 1}',
    "half a surrogate pair": b'{"prompt": "\\ud83e", "content": "\\ud83e", "input": "\\ud83e", "max_tokens": 1}',
}
_CARELESS_BODIES = ("invalid UTF-8", "half a surrogate pair")
"""A client that cuts a text short sends these."""
_DOCUMENTS = [" ba ki mo", "A second, longer text.", "3", " zu zu zu ra", "Fifth", "And a sixth one"]
TEXTS = {
    "plain text": "Hello world, it's 2025: ba ki mo!",
    "awkward text": AWKWARD,
    "white space": "  a\n\n\n b\t\t \r\n    ",
    "numbers": "1234567 3.14 -0x1F 1,000",
    "scripts": "\u041f\u0440\u0438\u0432\u0435\u0442 \u0645\u0631\u062d\u0628\u0627 e\u0301 \u200d\ufeff\x00\x7f WE'LL",
    "special tokens": "<|fim_prefix|>a<b><think><|im_start|> b <|im_end|></s><s>[INST]",
    "no text": "",
    "a long run": "a" * 600 + " " * 100,
}


def _request_to(route: str, *, with_key: bool = True) -> Request:
    verb, path = route.replace(":id_slot", "0").split()
    if path == "/models/sse":  # this stream has no end
        return Request(path, with_key=with_key, manner=Manner.HANG_UP, view=View.STATUS)
    view = View.WHOLE if with_key and path not in _CUMULATIVE else View.STATUS
    return Request(path, _ANY_ROUTE if verb == "POST" else None, verb, with_key=with_key, view=view)


def every_route() -> Iterator[Case]:
    """Each route once."""
    for route in table.ROUTES:
        verb, path = route.split()
        yield case(path, verb, _request_to(route))
    for path in ("/tts", "/v1/audio/speech"):
        yield case(path, "with its fields", Request(path, _SPEECH))
    for query in ("?model=other", "?autoload=false"):
        yield case("/props", query, Request(f"/props{query}"))
    control = f"{CHAT}/control"
    yield case(control, "an unknown id", Request(control, {"id": "chatcmpl-0", "action": "reasoning_end"}))
    yield invalid_case(control, "an unknown action", Request(control, {"id": "chatcmpl-0", "action": "x"}))


def descriptions() -> Iterator[Case]:
    """The routes on which a server describes itself."""
    for path in ("/health", "/props", "/v1/models", "/lora-adapters"):
        yield case(path, "", Request(path))


def keys() -> Iterator[Case]:
    """Each route without the API key, and the key in each form, right and wrong."""
    for route in table.ROUTES:
        yield case("no API key", route.split()[0], _request_to(route, with_key=False))
    preflight = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    yield case("no API key", "in a preflight", Request(CHAT, None, "OPTIONS", preflight, with_key=False))
    forms = {
        "as X-Api-Key": {"X-Api-Key": API_KEY},
        "in lower case": {"authorization": f"Bearer {API_KEY}"},
        "without Bearer": {"Authorization": API_KEY},
        "wrong": {"Authorization": "Bearer wrong"},
        "wrong, as X-Api-Key": {"X-Api-Key": "wrong"},
        "too long": {"Authorization": f"Bearer {API_KEY}x"},
        "the second of two": {"Authorization": f"Bearer {OTHER_KEYS[1]}"},
        "too short": {"Authorization": f"Bearer {OTHER_KEYS[1][:-1]}"},
        "in capitals": {"Authorization": f"Bearer {OTHER_KEYS[1].upper()}"},
        "empty": {"Authorization": "Bearer "},
        "absent, from a browser": {"Origin": "http://localhost:3000"},
    }
    for route in (CHAT, MESSAGES):
        for name, headers in forms.items():
            yield case("API key", name, Request(route, _ANY_ROUTE, headers=headers, with_key=False))


def http() -> Iterator[Case]:
    """Headers, methods and paths that browsers, proxies and careless clients use."""
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-api-key"}
    for origin in ("http://localhost:3000", "https://app.example", "http://localhost.example"):
        headers = {"Origin": origin}
        for path in (CHAT, "/v1/models"):
            yield case("CORS", f"preflight from {origin}", Request(path, None, "OPTIONS", headers | asking, False))
        yield case("CORS", f"from {origin}", Request("/health", headers=headers))
        yield case("CORS", f"from {origin}", Request(CHAT, _ANY_ROUTE | {"stream": True}, headers=headers))
        yield case("CORS", f"an error for {origin}", Request(CHAT, {}, headers=headers))

    for path in ("/no-such-route", "/v1", "/v1/models/", "/v1/models/other", "//health", CHAT, "/api/tags"):
        yield case("an unknown route", "", Request(path))
    for verb, path in (("HEAD", "/health"), ("POST", "/health"), ("PUT", CHAT), ("DELETE", "/slots")):
        yield case("another method", verb, Request(path, b"" if verb in ("POST", "PUT") else None, verb))
    yield case("the web interface", "", Request("/", headers={"Accept-Encoding": "gzip"}, view=View.STATUS))
    yield case("a query", "", Request(f"{CHAT}?api-version=1&x=%20", _ANY_ROUTE))
    for kind in ("application/json; charset=utf-8", "text/plain", "application/x-www-form-urlencoded"):
        padded = _ANY_ROUTE | {"padding": "x" * 20_000}
        yield case("Content-Type", kind, Request(CHAT, padded, headers={"Content-Type": kind}))
    headers = {"Accept": "text/event-stream", "Accept-Encoding": "gzip", "Cookie": "a=" + "b" * 4000}
    yield case("a client's headers", "", Request(CHAT, _ANY_ROUTE | {"stream": True}, headers=headers))
    yield case("a large body", "", Request(CHAT, _ANY_ROUTE | {"padding": "x" * (12 << 20)}))
    yield case(
        "a body", "in UTF-8", Request(CHAT, json.dumps(_ANY_ROUTE | {"x": AWKWARD}, ensure_ascii=False).encode())
    )
    for path in (*apis.GENERATING, "/tokenize", "/detokenize", "/apply-template", "/v1/embeddings", "/lora-adapters"):
        for name, body in _BODIES.items():
            if (path, body) != ("/lora-adapters", b"[]"):  # that one is valid, and would switch the adapters off
                validity = Validity.DOUBTFUL if name in _CARELESS_BODIES else Validity.INVALID
                yield case(f"a body of {name}", "", Request(path, body), traits=("bad bodies",), validity=validity)


def tokens() -> Iterator[Case]:
    """Texts to tokens and back. Any model can be asked."""
    back = Request("/detokenize", {"tokens": Earlier(0, ("tokens",))})
    for name, text in TEXTS.items():
        yield case("/tokenize", name, Request("/tokenize", {"content": text}), back)
    for option in ("add_special", "parse_special", "with_pieces"):
        for value in (True, False, None):
            body = {"content": TEXTS["special tokens"] + AWKWARD, option: value}
            yield case(option, f"set to {value}", Request("/tokenize", body))
    yield case("add_special", "and back", Request("/tokenize", {"content": " Hi", "add_special": True}), back)
    yield case("add_special", "with no text", Request("/tokenize", {"content": "", "add_special": True}))
    mixed = {"content": ["Hi", 72, " there"], "add_special": True, "with_pieces": True}
    yield case("/tokenize", "text and ids", Request("/tokenize", mixed))
    yield case("/detokenize", "the first ids", Request("/detokenize", {"tokens": list(range(END + 8))}))
    yield case("/detokenize", "no ids", Request("/detokenize", {"tokens": []}))


def invalid_tokens() -> Iterator[Case]:
    for content in (7, None, [[72]]):
        yield invalid_case("/tokenize", f"content of {content}", Request("/tokenize", {"content": content}))
    for ids in ([10**6], [-1], ["a"], "a", None):
        yield invalid_case("/detokenize", f"tokens of {ids}", Request("/detokenize", {"tokens": ids}))
    yield case("/detokenize", "half a character", Request("/detokenize", {"tokens": [0xE6, 0xBC]}))


def embeddings(slots: int) -> Iterator[Case]:
    """Each case begins with empty slots. On some builds a mean depends on which slots share its batch."""
    for each in _embeddings():
        yield dataclasses.replace(each, steps=(*apis.erasures(slots), *each.steps))


def _embeddings() -> Iterator[Case]:
    """Texts stay shorter than a small batch, whose size would otherwise show."""
    texts = _DOCUMENTS
    inputs: dict[str, Any] = {
        "a text": texts[0],
        "awkward text": AWKWARD,
        "special tokens": "<|fim_prefix|>a",
        "a list of one": texts[:1],
        "more texts than slots": texts * 2,
        "token ids": [72, FIRST_WORD],
        "lists of ids": [[72, 73], [FIRST_WORD]],
        "text and ids": ["Hi", 72],
        "parts": [{"content": [{"type": "text", "text": "Hi"}]}],
        "no text": "",
    }
    invalid = {"an empty list": [], "null": None, "a number": 7, "an unknown id": [10**6], "too long": "ab" * 5000}
    doubtful = Validity.DOUBTFUL
    for path in ("/v1/embeddings", "/embeddings"):
        for name, value in inputs.items():
            yield case("input", name, Request(path, {"input": value}), traits=("embeddings",))
        for name, value in invalid.items():
            yield case("input", name, Request(path, {"input": value}), traits=("embeddings",), validity=doubtful)
        options: dict[str, list[Any]] = {
            "encoding_format": ["base64", "float", "hex", None],
            "embd_normalize": [-1, 0, 1, 2, 3, None],
            "dimensions": [8],
            "model": ["some-other-name"],
        }
        for option, values in options.items():
            for value in values:
                request = Request(path, {"input": texts[:2], option: value})
                validity = Validity.INVALID if value == "hex" else Validity.VALID
                yield case(option, f"set to {value}", request, traits=("embeddings",), validity=validity)
        yield case("content", "", Request(path, {"content": texts[:2]}), traits=("embeddings",))
    again = Request("/embeddings", {"input": texts[1]})
    longer = Request("/embeddings", {"input": texts[1] + " It goes on."})
    yield case("a repeated text", "", again, again, longer, traits=("embeddings",))


def ranks() -> Iterator[Case]:
    """Reranking, in Jina's form and in that of Text Embeddings Inference."""
    texts = _DOCUMENTS
    query = {"query": "Which one?", "documents": texts}
    ranked: dict[str, Json] = {
        "documents": query,
        "documents, one": query | {"documents": texts[:1]},
        "documents, with an empty one": query | {"documents": ["", texts[0]]},
        "documents, none": query | {"documents": []},
        "documents, as objects": query | {"documents": [{"text": "a"}]},
        "query, another": query | {"query": " ba ba ba"},
        "query, a number": query | {"query": 7},
        "query, absent": {"documents": texts},
        "texts": {"query": "Which one?", "texts": texts},
        "return_text": {"query": "Which one?", "texts": texts, "return_text": True, "top_n": 3},
        "model": query | {"model": "some-other-name"},
    }
    ranked |= {f"top_n, set to {count}": query | {"top_n": count} for count in (2, 1, 0, 50, -1, None)}
    for name, body in ranked.items():
        topic, _, detail = name.partition(", ")
        validity = Validity.INVALID if detail in ("none", "a number", "absent") else Validity.VALID
        yield case(topic, detail, Request("/v1/rerank", body), traits=("ranks",), validity=validity)
    for path in ("/rerank", "/reranking", "/v1/reranking"):
        yield case(path, "with documents", Request(path, query), traits=("ranks",))


def without_embeddings(cases: Iterable[Case]) -> list[Case]:
    """The cases for a server that reranks. Asked for an embedding, upstream's returns whatever its memory holds."""
    return [each for each in cases if not any("/embedding" in step.path for step in each.steps)]


def without_generation(cases: Iterable[Case]) -> list[Case]:
    """The cases for a model that only embeds or reranks, whose clients can send no chat."""
    return [each for each in cases if not any(_OF_GENERATION.search(step.path) for step in each.steps)]


def picture(colour: str, form: str = "PNG") -> str:
    """A small picture in base64."""
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (24, 16), colour).save(file, form)
    return base64.b64encode(file.getvalue()).decode()


def picture_part(colour: str, form: str = "PNG") -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:image/{form.lower()};base64,{picture(colour, form)}"}}


def pictures() -> Iterator[Case]:
    """Pictures in each place and form. They show in the length of the prompt."""
    red = picture_part("red")
    text = {"type": "text", "text": _STORY}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": picture("red")}}
    use = {"type": "tool_use", "id": "toolu0001", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu0001", "content": [text, block]}
    item = {"type": "input_image", "image_url": red["image_url"]["url"]}
    chats = {
        "before the text": (CHAT, [user([red, text])]),
        "two, after the text": (CHAT, [user([text, red, picture_part("blue", "JPEG")])]),
        "the same twice": (CHAT, [user([red, red, text])]),
        "in an earlier turn": (CHAT, [user([red]), assistant("Red."), user([text])]),
        "as bare base64": (CHAT, [user([text, {"type": "image_url", "image_url": {"url": picture("red")}}])]),
        "as a block": (MESSAGES, [user([block, text])]),
        "in a tool's result": (MESSAGES, [user("Look"), assistant([use]), user([result])]),
        "as an item": (RESPONSES, [user([item, text | {"type": "input_text"}])]),
    }
    for name, (route, messages) in chats.items():
        body = {"input" if route == RESPONSES else "messages": messages}
        counter = f"{route}/count_tokens" if route == MESSAGES else f"{route}/input_tokens"
        yield case("pictures", name, apis.ask(route, "", 3, **body), Request(counter, body))
    prompt = {"prompt_string": Earlier(0, ("media_marker",)), "multimodal_data": [picture("red")]}
    request = apis.ask(COMPLETION, "", 2, prompt=prompt, temperature=0)
    yield case("pictures", "in a plain prompt", Request("/props", view=View.STATUS), request)
