"""The build parses back the very message that its chat template renders. A generated model recites it.

The message is a tool call, two calls, or reasoning and then an answer. The arguments hold quotes, line ends, Unicode,
nesting, and numbers as strings. It must come back both streamed and unstreamed. A message that the template cannot
render whole is not tried, and a note says why.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import STREAM_MODES, Answer, ask
from pytest_rig.checks.api.expect import Checker, api_check
from pytest_rig.checks.api.structure import require_jinja, schema_error, takes_tools
from pytest_rig.checks.api.transcripts import ARGUMENTS, ASK, REPLY, THOUGHT, CannotTranscribe, Transcript, transcribe
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.flags import stock_flags
from pytest_rig.plan.launch import Launch, fingerprint
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(messages_recited=Measure())

_CHAT_FLAGS = re.compile(r"chat|jinja|reason|think|tool|special|api-|ssl|--host|--port|--threads$")
"""The flags that the generated model keeps. The others describe the real model, and where it is placed."""
TEMPLATE_KEYS = {
    "chat_template": "tokenizer.chat_template",
    "chat_template_tool_use": "tokenizer.chat_template.tool_use",
}
"""A template's key in a GGUF file, by its key in /props."""
_CHOOSING_BIAS = 10
"""A logit bias on a text's first token that makes the generated model recite that text."""
_MOST_TOKENS = 1000


def _scripted_launch(rig: Rig, props: Json, texts: Sequence[str], *flags: str) -> tuple[Launch, list[int]]:
    """A launch whose generated model recites the texts and has the real one's templates, and each text's first token.

    `props` is the real server's /props.
    """
    from pytest_rig.provision import scripted

    real = rig.plan()
    templates = {in_gguf: props[in_props] for in_props, in_gguf in TEMPLATE_KEYS.items() if props.get(in_props)}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"scripted-{fingerprint([texts, templates])}.gguf")
        first_tokens = scripted.write(file, texts, templates, props.get("bos_token", ""), props.get("eos_token", ""))
        path = rig.session.hosts.links[real.server.host].upload(file.name, file.read_bytes())
    dropped = [flag.name for flag in real.server.settings if not _CHAT_FLAGS.search(flag.name)]
    variables = [flag.variable for flag in stock_flags().values() if flag.name in dropped and flag.variable]
    args = ["-c", str(scripted.CONTEXT), "-np", "1", "-ngl", "99", *flags]
    return rig.plan(model=path, workers=[], unset=[*dropped, *variables], args=args), first_tokens


def _messages_with_calls(props: Json) -> list[Transcript]:
    messages = [Transcript(f"a call of {name}", calls=[name]) for name in ("write_file", "set_values")]
    if props.get("chat_template_caps", {}).get("supports_parallel_tool_calls", True):
        messages.append(Transcript("two calls", calls=["write_file", "set_count"]))
    return messages


def recited_messages(rig: Rig) -> Result:
    """A tool call, several calls, and reasoning before an answer are parsed back exactly, awkward text and all."""
    real = rig.serve(rig.plan())
    real.require_ownership()
    require_jinja(real)
    real.abilities.require("--no-prefill-assistant")
    if real.launch.in_every_variant(lambda flags: flags.switch("--skip-chat-parsing")):
        raise NotApplicable("the launch says --skip-chat-parsing")

    props = real.call("/props")
    wanted = [Transcript("an answer after reasoning", REPLY, THOUGHT)]
    preparation = Checker(real, Result("Recited messages", launch=real.launch))
    with preparation.part("rendering tools"):  # if that fails, reasoning can still be recited
        if takes_tools(real):
            wanted += _messages_with_calls(props)

    renderer, _ = _scripted_launch(rig, props, [], "--no-prefill-assistant")
    transcripts, not_tried = _transcribe_all(rig.serve(renderer), wanted)
    if not transcripts:
        if preparation.result.findings:
            return preparation.result
        raise NotApplicable(not_tried[-1])

    launch, first_tokens = _scripted_launch(rig, props, [transcript.text for transcript in transcripts])
    result = recital(rig.serve(launch), transcripts, first_tokens)
    result.findings += preparation.result.findings
    result.notes += not_tried
    return result


def _transcribe_all(server: Server, messages: Sequence[Transcript]) -> tuple[list[Transcript], list[str]]:
    """The messages that the template can render, with their texts, and a note for each of the others."""
    transcripts = []
    notes = []
    for message in messages:
        try:
            transcripts.append(transcribe(server, message))
        except CannotTranscribe as reason:
            notes.append(f"{message.name} was not tried: {reason}")
    return transcripts, notes


@api_check
def recital(server: Server, check: Checker, transcripts: Sequence[Transcript], first_tokens: Sequence[int]) -> None:
    """Has the generated model recite each text, and expects the server to give back that text's message."""
    leaves_reasoning_unparsed = server.launch.in_every_variant(
        lambda flags: flags.value("--reasoning-format") in ("none", "deepseek-legacy")
    )
    for transcript, first_token in zip(transcripts, first_tokens, strict=True):
        check.result.texts[transcript.name] = transcript.text
        choice = {"logit_bias": [[first_token, _CHOOSING_BIAS]], "samplers": ["temperature"]}
        options = transcript.options | choice
        if leaves_reasoning_unparsed:  # by the owner's wish, so the request itself asks for parsing
            options["reasoning_format"] = "deepseek"

        with check.part(transcript.name, cuts_short=True):
            body = {"prompt": "Go", "n_predict": _MOST_TOKENS, "temperature": 0, **choice}
            recited = server.call("/completion", body)["content"]
            if recited != transcript.text:
                lines = f"wanted: {transcript.text!r}", f"recited: {recited!r:.600}"
                check.fail("not-recited", "the generated model does not recite its text", None, lines=lines)
                continue
            for mode, stream in STREAM_MODES.items():
                with check.part(mode):
                    answer = ask(server, ASK, stream=stream, max_tokens=_MOST_TOKENS, **options)
                    _expect_message(check, answer, transcript)
    check.result.measure("messages_recited", len(transcripts))


def _expect_message(check: Checker, answer: Answer, transcript: Transcript) -> None:
    """Expects the answer to be the transcript's message, field by field."""
    names = [call.name for call in answer.calls]
    if len(names) == len(transcript.calls):
        check.expect_equal("list of calls", names, transcript.calls)
    else:
        check.expect_count("number of calls", len(names), len(transcript.calls))
    for call in answer.calls:
        if call.name in transcript.calls:
            _expect_arguments(check, call.name, call.arguments)
    ids = {call.id for call in answer.calls if call.id}
    check.expect(len(ids) == len(answer.calls), "call-ids", "the calls lack ids of their own")
    check.expect_text("reasoning", answer.reasoning.strip(), transcript.reasoning)
    check.expect_text("content", answer.content.strip(), transcript.content)
    check.expect_word("finish_reason", answer.finish, "tool_calls" if transcript.calls else "stop")


def _expect_arguments(check: Checker, tool: str, text: str) -> None:
    """Each argument is awkward in another way, so each that comes back wrong is a fault of its own."""
    if schema_error(text, {"type": "object"}):
        check.fail(f"arguments-no-json[{tool}]", f"the arguments are no JSON object: {text!r}")
        return
    found = json.loads(text)
    wanted = ARGUMENTS[tool]
    for name, value in wanted.items():
        check.expect_equal(f"argument {tool}.{name}", found.get(name), value)
    extra = sorted(found.keys() - wanted.keys())
    check.expect(not extra, f"extra-arguments[{tool}]", f"the call has arguments that were never said: {extra}")
