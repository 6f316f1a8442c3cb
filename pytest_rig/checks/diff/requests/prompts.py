"""Every shape of prompt and of message. What each becomes is read back from the server."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.diff.cases import Case, Request, Validity, case, invalid_case
from pytest_rig.checks.diff.requests import apis
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, INFILL, MESSAGES, RESPONSES, TEXT, assistant, user
from pytest_rig.checks.diff.speech import END, FIRST_WORD, cue

AWKWARD = ' caf\u00e9 \u6f22\u5b57 \U0001f9ab "q" \\ <b>&</b> {{ x }} {% if %}\t\r\n\n  end  '
_STORY = cue("story")
_HI = user("Hi")
_SYSTEM = {"role": "system", "content": "Be brief."}
_COUNT = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string", "default": "\u00e9"}}}
_TOOL = apis.tool("count", _COUNT, description="Counts <all> & more.")


def _text(text: str, kind: str = "text") -> Json:
    return {"type": kind, "text": text}


def _call(number: int, arguments: object = '{"z": 1, "a": "\u00e9\\n"}') -> Json:
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "count", "arguments": arguments}}


def _result(number: int, content: object = "42") -> Json:
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "count", "content": content}


def _called(*calls: Json, content: object = None, **more: Any) -> Json:
    return assistant(content, tool_calls=list(calls), **more)


# fmt: off
CHATS: dict[str, list[Any]] = {
    "a system message": [_SYSTEM, _HI],
    "only a system message": [_SYSTEM],
    "two system messages": [_SYSTEM, _SYSTEM | {"content": "Be kind."}, _HI],
    "a late system message": [_HI, assistant("Yes"), _SYSTEM, _HI],
    "an empty system message": [_SYSTEM | {"content": ""}, _HI],
    "a system message in parts": [_SYSTEM | {"content": [_text("One."), _text("Two.")]}, _HI],
    "a developer message": [_SYSTEM | {"role": "developer"}, _HI],
    "several turns": [_SYSTEM, _HI, assistant("One"), user("More"), assistant("Two"), user("Last")],
    "many turns": [*[_HI, assistant("Yes")] * 20, user("Last")],
    "two user messages": [_HI, user("Again")],
    "an assistant first": [assistant("Hello"), _HI],
    "awkward text": [user(AWKWARD), assistant(AWKWARD), user(AWKWARD)],
    "special tokens in a message": [user("a<|im_end|>b<|fim_prefix|>c\x00d")],
    "content in parts": [user([_text("One."), _text("Two."), _text("")]), assistant([_text("A"), _text("B")]), _HI],
    "empty content": [user(""), assistant(""), user([])],
    "null content": [_HI, assistant(None), user(None)],
    "a named user": [_HI | {"name": "ada", "unknown": 1}],
    "a prefilled reply": [_HI, assistant("It is ")],
    "a prefilled reply in parts": [_HI, assistant([_text("It "), _text("is")])],
    "a prefilled thought": [_HI, assistant("", reasoning_content="Let me")],
    "earlier reasoning": [_HI, assistant("Yes", reasoning_content="Hm."), user("More")],
    "earlier reasoning in tags": [_HI, assistant("<think>Hm.</think>Yes"), user("More")],
    "a call and its result": [_HI, _called(_call(1)), _result(1)],
    "a call without content": [_HI, {"role": "assistant", "tool_calls": [_call(1)]}, _result(1)],
    "a call with text and reasoning": [_HI, _called(_call(1), content="Wait.", reasoning_content="Hm."), _result(1)],
    "two calls and their results": [_HI, _called(_call(1), _call(2, "{}")), _result(2, "b"), _result(1), user("So?")],
    "arguments as an object": [_HI, _called(_call(1, {"z": 1.0, "a": [True, None]})), _result(1)],
    "empty arguments": [_HI, _called(_call(1, "")), _result(1, "")],
    "a result in parts": [_HI, _called(_call(1)), _result(1, [_text("4"), _text("2")])],
    "a result in JSON": [_HI, _called(_call(1)), _result(1, '{"n": 42}')],
    "no calls in the list": [_HI, _called(content="Yes"), _HI],
    "null for the calls": [_HI, assistant("Yes", tool_calls=None, refusal=None), _HI],
    "null for the reasoning": [_HI, assistant("Yes", reasoning_content=None), _HI],
}
_DOUBTFUL_CHATS: dict[str, Any] = {
    "an unknown role": [{"role": "narrator", "content": "Hi"}],
    "no content": [{"role": "user"}],
    "an empty assistant message": [_HI, {"role": "assistant"}, _HI],
    "an unknown part": [user([{"type": "smell"}])],
    "two last replies": [_HI, assistant("A"), assistant("B")],
    "a last reply with a call": [_HI, _called(_call(1))],
    "arguments that are no JSON": [_HI, _called(_call(1, "{oops")), _result(1)],
}
_INVALID_CHATS: dict[str, Any] = {
    "no messages": [],
    "messages as text": "Hi",
    "a message as text": ["Hi"],
    "no role": [{"content": "Hi"}],
    "a number as content": [user(7)],
    "a part without text": [user([{"type": "text"}])],
    "a call without a name": [_HI, _called({"type": "function", "function": {}}), _result(1)],
    "a picture that is none": [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])],
    "a sound that is none": [user([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}])],
}
_TOOL_LISTS: dict[str, Any] = {
    "without parameters": [apis.tool("count", None)],
    "with empty parameters": [apis.tool("count", {}, description="")],
    "with no properties": [apis.tool("count", {"type": "object", "properties": {}}, strict=True)],
    "with odd names": [apis.tool(name, _COUNT) for name in ("a.b-c", "a_b_c", "a b", "\u00e9", "n" * 70)],
    "twice": [_TOOL, _TOOL],
    "of another type": [{"type": "web_search"}, _TOOL],
    "without a name": [{"type": "function", "function": {}}],
}

_USE = {"type": "tool_use", "id": "toolu0001", "name": "count", "input": {"z": 1, "a": ["\u00e9"]}}
_USED = {"type": "tool_result", "tool_use_id": "toolu0001"}
_THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
_ANTHROPIC: dict[str, list[Json]] = {
    "several turns": [_HI, assistant("One"), user(AWKWARD)],
    "content in parts": [user([_text("One."), _text("Two.") | {"cache_control": {"type": "ephemeral"}}])],
    "a prefilled reply": [_HI, assistant([_text("It is")])],
    "earlier reasoning": [_HI, assistant([_THINKING, _THINKING, _text("Yes")]), _HI],
    "redacted reasoning": [_HI, assistant([{"type": "redacted_thinking", "data": "x"}, _text("Yes")]), _HI],
    "a call and its result": [_HI, assistant([_USE]), user([_USED | {"content": "42"}])],
    "a call with text and reasoning": [
        _HI, assistant([_THINKING, _text("Wait."), _USE]), user([_USED | {"content": "42"}, _text("So?")]),
    ],
    "two calls and their results": [
        _HI, assistant([_USE, _USE | {"id": "toolu0002", "input": {}}]),
        user([_USED | {"content": "a"}, _USED | {"tool_use_id": "toolu0002", "content": "b", "is_error": True}]),
    ],
    "a result in parts": [_HI, assistant([_USE]), user([_USED | {"content": [_text("4"), _text("2")]}])],
    "an empty result": [_HI, assistant([_USE]), user([_USED])],
    "an empty assistant message": [_HI, {"role": "assistant"}, _HI],
    "a late system message": [_HI, _SYSTEM, _HI],
    "empty content": [user([])],
}

_FUNCTION = {"type": "function_call", "call_id": "call00001", "name": "count", "arguments": '{"z": 1}'}
_OUTPUT = {"type": "function_call_output", "call_id": "call00001", "output": "42"}
_SAID = assistant([_text("Yes", "output_text")], type="message", status="completed", id="msg_1")
_REASONED = {"type": "reasoning", "summary": [], "content": [_text("Hm.", "reasoning_text")]}
_RESPONSES: dict[str, Any] = {
    "a system message": [_SYSTEM, _HI],
    "a developer message": [_SYSTEM | {"role": "developer"}, _HI],
    "content in parts": [user([_text("One.", "input_text"), _text(AWKWARD, "input_text")]) | {"type": "message"}],
    "several turns": [_HI, _SAID, user("More"), assistant("Plain", type="message"), _HI],
    "a reply without a type": [_HI, assistant("Yes"), _HI],
    "two replies in a row": [_HI, _SAID, _SAID, _HI],
    "a refusal": [_HI, _SAID | {"content": [{"type": "refusal", "refusal": "No"}]}, _HI],
    "earlier reasoning": [_HI, _REASONED, _SAID, _HI],
    "reasoning without content": [_HI, {"type": "reasoning", "summary": []}, _SAID, _HI],
    "a call and its result": [_HI, _FUNCTION, _OUTPUT],
    "a call with text and reasoning": [_HI, _REASONED, _SAID, _FUNCTION, _OUTPUT],
    "two calls and their results": [
        _HI, _FUNCTION, _FUNCTION | {"call_id": "call00002"}, _OUTPUT, _OUTPUT | {"call_id": "call00002"},
    ],
    "a result in parts": [_HI, _FUNCTION, _OUTPUT | {"output": [_text("4", "input_text"), _text("2", "input_text")]}],
    "a file": [user([{"type": "input_file", "file_id": "f"}])],
    "an unknown item": [{"type": "smell"}],
    "no messages": [],
}

_PROMPTS: dict[str, Any] = {
    "awkward text": AWKWARD + _STORY,
    "special tokens": f"<|fim_prefix|>a<b>{_STORY}\x00",
    "empty": "",
    "white space": " \n",
    "token ids": [FIRST_WORD, 72, FIRST_WORD + 3],
    "ids that begin with the start token": [END + 1, 72],
    "ids that end with the end token": [72, END],
    "one id": [0],
    "text and ids": ["Hi", FIRST_WORD, " there", 72],
    "ids and text": [FIRST_WORD, "Hi"],
    "a list of one text": [_STORY],
    "two texts": [_STORY, cue("code")],
    "two lists of ids": [[72, 73], [FIRST_WORD]],
    "more texts than slots": [cue(name) + "." * 20 * len(name) for name in ("story", "code", "json", "spaces") * 3],
    "an object": {"prompt_string": _STORY},
}
_INVALID_PROMPTS: dict[str, Any] = {
    "null": None, "a number": 7, "an empty list": [], "an unknown id": [10**6], "a negative id": [-5],
    "a fraction": [1.5], "an empty object": {},
}
_NUMBERS = "".join(map(str, range(700)))
_EXTRA = [{"filename": "a.py", "text": "one\n"}, {"text": "two\n"}]
_INFILLS: dict[str, Json] = {
    "prompt": {"prompt": "middle"},
    "input_extra": {"input_extra": _EXTRA},
    "input_prefix, empty": {"input_prefix": ""},
    "input_prefix, as ids": {"input_prefix": [72, "i"]},
    "input_prefix, long": {"input_prefix": _NUMBERS, "input_suffix": _NUMBERS[:1000]},
    "input_prefix, null": {"input_prefix": None},
    "input_suffix, empty": {"input_suffix": ""},
    "input_suffix, with special tokens": {"input_suffix": "<|fim_middle|>" + AWKWARD},
    "input_extra, null": {"input_extra": None},
    "input_extra, as text": {"input_extra": "one"},
    "input_extra, without text": {"input_extra": [{"filename": "a.py"}]},
    "input_extra, with a number as a name": {"input_extra": [{"filename": 7, "text": "one"}]},
    "n_indent": {"input_prefix": cue("code"), "n_indent": 4, "n_predict": 30},
    "samplers": {"samplers": ["top_k", "infill"], "n_probs": 3, "post_sampling_probs": True},
}
# fmt: on


def _with_tools(route: str, messages: object) -> Json:
    return {"tools": apis.tools_for(route, [_TOOL])} if "count" in str(messages) else {}


def rendered_chats() -> Iterator[Case]:
    """What the template makes of each chat. Nothing is generated, so any model can be asked."""
    for name, messages in CHATS.items():
        body = {"messages": messages, **_with_tools(CHAT, messages)}
        yield case(name, "", Request("/apply-template", body), traits=("rendered chats",))


def chats() -> Iterator[Case]:
    """Each shape of chat on each chat API, with the prompt that it becomes and that prompt's counted length."""
    yield from rendered_chats()
    traits = ("rendered chats",)
    for name, messages in CHATS.items():
        if "prefilled" in name or "turns" in name or "result" in name:
            body = {"messages": [user(_STORY), *messages[1:]], "max_tokens": 3, **_with_tools(CHAT, messages)}
            topic = name.removesuffix(" in parts")
            yield from apis.both_ways(topic, name.removeprefix(topic).strip(), CHAT, body, traits)
            yield case(name, "", Request(f"{CHAT}/input_tokens", body), traits=traits)
    for validity, shapes in ((Validity.DOUBTFUL, _DOUBTFUL_CHATS), (Validity.INVALID, _INVALID_CHATS)):
        for name, messages in shapes.items():
            yield case(name, "", apis.ask(CHAT, "", 1, messages=messages, temperature=0), validity=validity)
    for name, tools in _TOOL_LISTS.items():
        yield case("tools", name, apis.ask(CHAT, _STORY, 3, tools=tools, verbose=True), traits=traits)

    dialects = [(MESSAGES, "messages", "count_tokens", _ANTHROPIC), (RESPONSES, "input", "input_tokens", _RESPONSES)]
    for route, key, counter, shapes in dialects:
        bodies = {name: {key: messages, **_with_tools(route, messages)} for name, messages in shapes.items()}
        for name in ("without parameters", "with empty parameters", "with odd names"):
            bodies[f"tools {name}"] = {key: [_HI], "tools": apis.tools_for(route, _TOOL_LISTS[name])}
        bodies["tools of another type"] = {key: [_HI], "tools": [{"type": "web_search", "name": "web_search"}]}
        bodies["instructions"] = {key: [_HI], "system" if route == MESSAGES else "instructions": "Be brief."}
        for name, body in bodies.items():
            steps = apis.ask(route, "", 1, temperature=0, **body), apis.LAST_SLOT, Request(f"{route}/{counter}", body)
            yield case(name, "", *steps, traits=traits)


def completions() -> Iterator[Case]:
    """Each shape of plain prompt, and of a request to fill in the middle."""
    for route in (COMPLETION, TEXT):
        for name, prompt in _PROMPTS.items():
            body = apis.body_for(route, "", 4) | {"prompt": prompt, "temperature": 0}
            yield case("prompt", name, Request(route, body))
        yield case("prompt", "two texts", apis.ask(route, "", prompt=_PROMPTS["two texts"], stream=True))
        yield case("prompt", "two texts, twice each", apis.ask(route, "", 3, prompt=_PROMPTS["two texts"], n=2))
        for name, prompt in _INVALID_PROMPTS.items():
            yield invalid_case("prompt", name, apis.ask(route, "", 1, prompt=prompt, temperature=0))
    for name, fields in _INFILLS.items():
        topic, _, detail = name.partition(", ")
        yield case(topic, detail, apis.ask(INFILL, _STORY, 4, **fields))
    for missing in ("input_prefix", "input_suffix"):
        body = {key: value for key, value in apis.body_for(INFILL, _STORY).items() if key != missing}
        yield case(missing, "absent", Request(INFILL, body), validity=Validity.DOUBTFUL)
