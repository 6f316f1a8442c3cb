"""Images reach the model, and the cache tells one from another."""

from __future__ import annotations

import base64
import io
import random

from pytest_rig.checks.api.answers import NO_THINKING, Answer, ask, with_cache
from pytest_rig.checks.api.expect import api_check, expect
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.runtime.server import Messages, Server

_QUESTION = {"type": "text", "text": "Name the colour of this picture, in one word."}


def picture(rng: random.Random, colour: str, blue: tuple[int, int, int, int] | None = None) -> Messages:
    from PIL import Image

    image, file = Image.new("RGB", (224, 224), colour), io.BytesIO()
    if blue:
        image.paste("blue", blue)
    image.paste(Image.frombytes("RGB", (8, 8), rng.randbytes(192)), (108, 108))  # so that no cache has seen it
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, _QUESTION]}]


def _distance(one: Answer, other: Answer) -> float:
    """Between the logprobs of their first steps. A token that only one lists counts as the other's least likely."""
    tops = [
        {each["token"]: each["logprob"] for each in answer.steps[0]["top_logprobs"][::-1]} for answer in (one, other)
    ]
    return float(
        max(
            abs(tops[0].get(t, min(tops[0].values())) - tops[1].get(t, min(tops[1].values())))
            for t in tops[0] | tops[1]
        )
    )


@api_check
def images(server: Server, result: Result) -> None:
    has_projector = "--mmproj" in server.launch.server.settings
    sees = server.call("/props").get("modalities", {})
    if not sees.get("vision") and (sees.get("audio") or not has_projector):
        raise NotApplicable("the launch has no projector for images")

    def look(messages: Messages, **options: object) -> Answer:
        answer = ask(
            server, messages, stream=False, max_tokens=1, logprobs=True, top_logprobs=10, **NO_THINKING, **options
        )
        expect(answer.steps, "logprobs were asked for, and none came")
        return answer

    rng = server.test.random("images")
    seed = rng.random()
    pictures = [picture(random.Random(seed), "red"), picture(rng, "blue")]
    blind, red, blue = look([{"role": "user", "content": [_QUESTION]}]), *map(look, pictures)
    expect(red.usage["prompt_tokens"] > blind.usage["prompt_tokens"], "the image adds no token to the prompt")
    both = look([{"role": "user", "content": [pictures[1][0]["content"][0], *pictures[0][0]["content"]]}])
    expect(both.usage["prompt_tokens"] > red.usage["prompt_tokens"], "a second image adds no token to the prompt")
    apart, noise = _distance(red, blue), _distance(blue, look(pictures[1]))
    expect(apart > max(1e-3, 4 * noise), "a red picture and a blue one give the same logits")
    for corner, box in (("top left", (0, 0, 104, 104)), ("bottom right", (120, 120, 224, 224))):
        moved = _distance(red, look(picture(random.Random(seed), "red", box)))
        expect(moved > max(1e-4, 4 * noise), f"the {corner} of a picture makes no difference to the logits")
    for number in (0, 1, 1, 0):
        warm = look(pictures[number], **with_cache(server))
        own, other = _distance(warm, (red, blue)[number]), _distance(warm, (blue, red)[number])
        expect(own < other, "with the cache on, a picture gets the answer of the other one", Cause.LEAK)
