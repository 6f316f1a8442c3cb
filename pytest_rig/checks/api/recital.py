"""The build parses back the very message that its chat template renders. A generated model recites it."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import ask, how
from pytest_rig.checks.api.expect import api_check, expect, expect_equal, reporting
from pytest_rig.checks.api.structure import misfit, require_jinja, takes_tools
from pytest_rig.checks.api.transcripts import ASK, CALLS, REPLY, THOUGHT, Transcript, Untold, transcribe
from pytest_rig.core.outcomes import Finding, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.flags import stock_flags
from pytest_rig.plan.launch import Launch, fingerprint
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(messages_recited=Measure())

_OF_THE_CHAT = re.compile(r"chat|jinja|reason|think|tool|special|api-|ssl|--host|--port|--threads$")
"""The flags that stay. The others describe the real model, and where it goes."""
_CHOOSING_BIAS = 10


def _scripted(rig: Rig, props: Json, texts: Sequence[str], *flags: str) -> tuple[Launch, list[int]]:
    """The launch with a model that has the real one's templates, and the first token of each text."""
    from pytest_rig.provision import scripted

    real = rig.plan()
    names = {"chat_template": "tokenizer.chat_template", "chat_template_tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: props[key] for key, name in names.items() if props.get(key)}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"scripted-{fingerprint([texts, templates])}.gguf")
        firsts = scripted.write(file, texts, templates, props.get("bos_token", ""), props.get("eos_token", ""))
        path = rig.session.hosts.links[real.server.host].upload(file.name, file.read_bytes())
    gone = [flag.name for flag in real.server.settings if not _OF_THE_CHAT.search(flag.name)]
    variables = [each.variable for each in stock_flags().values() if each.name in gone and each.variable]
    args = ["-c", str(scripted.CONTEXT), "-np", "1", "-ngl", "99", *flags]
    return rig.plan(model=path, workers=[], unset=[*gone, *variables], args=args), firsts


def recited_messages(rig: Rig) -> Result:
    """A tool call, several calls, and reasoning before an answer, with awkward text in each."""
    real = rig.serve(rig.plan())
    real.require_ownership()
    require_jinja(real)
    real.abilities.require("--no-prefill-assistant")
    if real.launch.in_every_variant(lambda flags: flags.switch("--skip-chat-parsing")):
        raise NotApplicable("the launch says --skip-chat-parsing")
    wanted = [Transcript("an answer after reasoning", REPLY, THOUGHT)]
    props, refusal = real.call("/props"), Result("Recited messages", launch=real.launch)
    with reporting(real, refusal):
        if takes_tools(real):
            wanted += [Transcript(f"a call of {name}", calls=[name]) for name in ("write_file", "set_values")]
            if props.get("chat_template_caps", {}).get("supports_parallel_tool_calls", True):
                wanted.append(Transcript("two calls", calls=["write_file", "set_count"]))
    if refusal.findings:
        return refusal

    renderer, transcripts, untold = rig.serve(_scripted(rig, props, [], "--no-prefill-assistant")[0]), [], []
    for each in wanted:
        try:
            transcripts.append(transcribe(renderer, each))
        except Untold as why:
            untold.append(f"{each.name} was not tried: {why}")
    if not transcripts:
        raise NotApplicable(untold[-1])
    launch, firsts = _scripted(rig, props, [each.text for each in transcripts])
    result = recital(rig.serve(launch), transcripts, firsts)
    result.notes += untold
    return result


@api_check
def recital(server: Server, result: Result, transcripts: Sequence[Transcript], firsts: Sequence[int]) -> None:
    is_unparsed = server.launch.in_every_variant(
        lambda flags: flags.value("--reasoning-format") in ("none", "deepseek-legacy")
    )
    for transcript, first in zip(transcripts, firsts, strict=True):
        result.texts[transcript.name] = transcript.text
        choice = {"logit_bias": [[first, _CHOOSING_BIAS]], "samplers": ["temperature"]}
        with reporting(server, result, f"{transcript.name}: "):
            recited = server.call("/completion", {"prompt": "Go", "n_predict": 1000, "temperature": 0, **choice})
            if recited["content"] != transcript.text:  # not `expect`, which would show an earlier request
                lines = f"wanted: {transcript.text!r}", f"recited: {recited['content']!r:.600}"
                message = f"{transcript.name}: the generated model does not recite its text"
                result.findings.append(Finding(None, message, lines=lines))
                continue
            options = transcript.options | choice | ({"reasoning_format": "deepseek"} if is_unparsed else {})
            for stream in (False, True):
                _expect_message(server, transcript, stream, options)
    result.measure("messages_recited", len(transcripts))


def _expect_message(server: Server, transcript: Transcript, stream: bool, options: Json) -> None:
    answer, the = ask(server, ASK, stream=stream, max_tokens=1000, **options), f"the {how(stream)}"
    expect_equal(f"{the} list of calls", [call.name for call in answer.calls], transcript.calls)
    for call in answer.calls:
        expect(not misfit(call.arguments, {}), f"{the} arguments are no JSON: {call.arguments!r}")
        expect_equal(f"{the} arguments", json.loads(call.arguments), CALLS[call.name])
    expect(len({call.id for call in answer.calls} - {""}) == len(answer.calls), f"{the} calls lack ids of their own")
    expect_equal(f"{the} reasoning", answer.reasoning.strip(), transcript.reasoning)
    expect_equal(f"{the} content", answer.content.strip(), transcript.content)
    expect_equal(f"{the} finish_reason", answer.finish, "tool_calls" if transcript.calls else "stop")
