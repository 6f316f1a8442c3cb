"""Images reach the model, and the cache tells one from another."""

from __future__ import annotations

import base64
import io
import random
from typing import Any

from pytest_rig.checks.api.answers import NO_THINKING, Answer, ask, cache_options, top_logprobs
from pytest_rig.checks.api.expect import Checker, api_check, require
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.runtime.server import Messages, Server

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

_QUESTION = {"type": "text", "text": "Name the colour of this picture, in one word."}
_CORNERS: dict[str, Box] = {"top left": (0, 0, 104, 104), "bottom right": (120, 120, 224, 224)}


def picture(rng: random.Random, colour: str, blue_box: Box | None = None) -> Messages:
    """A chat that asks about a square picture of one colour, with a blue box in it if one is given."""
    from PIL import Image

    image = Image.new("RGB", (224, 224), colour)
    if blue_box:
        image.paste("blue", blue_box)
    noise = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
    image.paste(noise, (108, 108))  # so that no cache has seen this picture
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, _QUESTION]}]


def _distance(one: Answer, other: Answer) -> float:
    """The most nats by which a token's logprob differs between the first steps of two answers."""
    first = top_logprobs(one.steps[0])
    second = top_logprobs(other.steps[0])
    differences = []
    for token in first | second:
        # A token that only one side lists counts as the other side's least likely.
        in_first = first.get(token, min(first.values()))
        in_second = second.get(token, min(second.values()))
        differences.append(abs(in_first - in_second))
    return max(differences)


def _first_token(server: Server, messages: Messages, **options: Any) -> Answer:
    """An answer of one token, with its logprobs."""
    answer = ask(server, messages, max_tokens=1, logprobs=True, top_logprobs=10, **NO_THINKING, **options)
    require(answer.steps, "no-logprobs", "logprobs were asked for, and none came")
    return answer


def _require_projector(server: Server) -> None:
    """Skips the test unless the server takes images, or is ours and was launched with a projector for them."""
    modalities = server.call("/props").get("modalities", {})
    if modalities.get("vision"):
        return
    # A picture has crashed builds that have no projector, so an attached server is taken at its word.
    if server.attached or modalities.get("audio") or "--mmproj" not in server.launch.server.settings:
        raise NotApplicable("the launch has no projector for images")


@api_check
def images(server: Server, check: Checker) -> None:
    """Every picture and every part of one reaches the model, and the cache does not mix pictures up."""
    _require_projector(server)
    rng = server.test.random("images")
    red_seed = rng.random()
    chats = {"red": picture(random.Random(red_seed), "red"), "blue": picture(rng, "blue")}

    text_only = _first_token(server, [{"role": "user", "content": [_QUESTION]}])
    red = _first_token(server, chats["red"])
    check.expect(red.prompt_tokens > text_only.prompt_tokens, "no-tokens", "the image adds no token to the prompt")

    with check.part("two pictures"):
        blue_picture = chats["blue"][0]["content"][0]
        both = _first_token(server, [{"role": "user", "content": [blue_picture, *chats["red"][0]["content"]]}])
        check.expect(both.prompt_tokens > red.prompt_tokens, "no-tokens", "the second adds no token to the prompt")

    blue = _first_token(server, chats["blue"])
    noise = _distance(blue, _first_token(server, chats["blue"]))
    sees_colour = _distance(red, blue) > max(1e-3, 4 * noise)
    if not check.expect(sees_colour, "colour-ignored", "a red picture and a blue one give the same logits"):
        return  # all that follows needs pictures to make a difference

    for corner, box in _CORNERS.items():
        with check.part(corner):
            changed = _first_token(server, picture(random.Random(red_seed), "red", box))
            is_seen = _distance(red, changed) > max(1e-4, 4 * noise)
            check.expect(is_seen, "ignored", "this corner of a picture makes no difference to the logits")

    uncached = {"red": red, "blue": blue}
    with check.part("with the cache on"):
        for colour in ("red", "blue", "blue", "red"):
            answer = _first_token(server, chats[colour], **cache_options(server))
            other = "blue" if colour == "red" else "red"
            is_its_own = _distance(answer, uncached[colour]) < _distance(answer, uncached[other])
            check.expect(is_its_own, "mixed-up", "a picture gets the answer of the other one", Cause.LEAK)
