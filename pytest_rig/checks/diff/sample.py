"""A sample of ordinary requests on the launch's real model, with its real tokenizer and template.

Rounding must not show here, so a logit bias forces each text, and where none can, only a reply's shape counts.
No request is malformed or extreme.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence

from pytest_rig.checks.api.embeddings import reranks
from pytest_rig.checks.diff.blame import excused, with_blame
from pytest_rig.checks.diff.cases import Case, Earlier, Outcome, Request, View, Work, case
from pytest_rig.checks.diff.causes import Compared
from pytest_rig.checks.diff.differences import Difference, Kind, differences
from pytest_rig.checks.diff.findings import result_of
from pytest_rig.checks.diff.requests import apis, prompts, routes
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, MESSAGES, RESPONSES, TEXT, assistant, user
from pytest_rig.checks.diff.wire import Conversation
from pytest_rig.judge.results import Result
from pytest_rig.runtime import watch
from pytest_rig.runtime.visits import Visit

Sample = list[tuple[Case, Outcome]]

_QUESTION = "Say one word."
_WORD = Request("/tokenize", {"content": " a"})
"""Its last token is the one that the replies are forced to repeat."""
_FORCED = {"logit_bias": [[Earlier(0, ("tokens", -1)), 1000]], "temperature": 0, "seed": 1}
_FOLLOW_THE_RIG = (
    "n_ctx",
    "dry_penalty_last_n",
    "total_slots",
    "draft_n",
    "draft_n_accepted",
    "speculative",
    "speculative.types",
    "lora",
)
"""These follow from the free memory, from the sizes in the launch or from rounding. Other gates judge those.

Some builds report DRY's default window as the size of the context.
"""
_OF_THE_MODEL = (*apis.GENERATING, "/embeddings", "/v1/rerank")
_SHARE_OF_THE_TIME = 0.7
"""The first boot stops here, so that a slower boot can still do the same."""


def cases(*, generates: bool, has_router: bool = False) -> Iterator[Case]:
    """The most telling cases first. Those that compute nothing take no time even on a slow rig."""
    for each in routes.descriptions():
        # A router lists each model's command line, with its build's folder and its port.
        if not (has_router and each.name == "/v1/models"):
            yield each
    yield from routes.tokens()
    if not generates:
        yield case("/embeddings", "", Request("/embeddings", {"input": [_QUESTION, "Two."]}, view=View.SHAPE))
        ranking = {"query": _QUESTION, "documents": ["One.", "Two."]}
        yield case("/v1/rerank", "", Request("/v1/rerank", ranking, view=View.SHAPE))
        return
    yield from prompts.rendered_chats()

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for route in (COMPLETION, CHAT, RESPONSES, TEXT):
        cold = apis.ask(route, _QUESTION, 3, cache_prompt=False, **_FORCED)
        again = apis.ask(route, _QUESTION, 3, **_FORCED, **usage)
        yield case("a repeated request", "", _WORD, cold, again, work=Work.NO_MORE)
    # This API has no logit bias, so the model may begin with a thought, a text or its end.
    message = apis.ask(MESSAGES, _QUESTION, 1, temperature=0)
    counted = Request(f"{MESSAGES}/count_tokens", message.body)
    yield case(MESSAGES, "", dataclasses.replace(message, view=View.STATUS), counted)

    first = apis.ask(CHAT, "Count to three.", 2, cache_prompt=False, **_FORCED)
    further = apis.ask(CHAT, "", 2, messages=[user("Count to three."), assistant("1"), user("More.")], **_FORCED)
    yield case("a further turn", "", _WORD, first, further, work=Work.NO_MORE)
    for route in (CHAT, COMPLETION):
        yield case("stop", "across tokens", _WORD, apis.ask(route, _QUESTION, 4, stop=["a a"], **_FORCED, **usage))
        probabilities = apis.ask(route, _QUESTION, 1, n_probs=2, **_FORCED)
        yield case("n_probs", "", _WORD, dataclasses.replace(probabilities, view=View.SHAPE))
    yield case("n", "", _WORD, apis.ask(CHAT, _QUESTION, 2, n=2, **_FORCED))
    yield case(apis.INFILL, "", _WORD, apis.ask(apis.INFILL, "def f(", 2, **_FORCED))
    yield case("/slots", "", _WORD, apis.ask(COMPLETION, _QUESTION, 2, **_FORCED), apis.LAST_SLOT)


def collect(visit: Visit[Sample]) -> Sample:
    """Sends the cases up to the first that uses the model, and as many more as fit in the allowance.

    Later boots get those that the first one got.
    """
    server = visit.server
    server.require_ownership()
    if visit.reference:
        wanted = [sent for sent, _ in visit.reference[0]]
        deadline = float("inf")
    else:
        wanted = list(cases(generates=server.deployment.generates, has_router=bool(server.launch.router)))
        if reranks(server.launch.server.settings):
            wanted = routes.without_embeddings(wanted)
        deadline = time.monotonic() + _SHARE_OF_THE_TIME * server.allowance.seconds

    sample: Sample = []
    for each in wanted:
        has_used_the_model = any(sent.steps[-1].path in _OF_THE_MODEL for sent, _ in sample)
        if has_used_the_model and time.monotonic() > deadline:
            break
        conversation = Conversation(server.deployment.client, each, None)
        watch.supervise(server.deployment, conversation.run)
        if not all(response.status for response in conversation.responses):
            if server.deployment.server:
                server.deployment.server.exited.wait(1)
            watch.sync(server.deployment)
        sample.append((each, Outcome(tuple(conversation.responses))))
    return sample


def compare_samples(reference: Sequence[Sample], candidate: Sequence[Sample], *, has_other_flags: bool) -> Result:
    """The differences between the first boots of the two sides. The reference's last boot tells what is noise.

    With `has_other_flags`, the user has asked for other replies, so only the tokens and a refusal can block.
    """
    compared = []
    for (sent, old), (_, again), (_, new) in zip(reference[0], reference[-1], candidate[0], strict=True):
        found = [each for each in differences(sent, old, new, again) if not _follows_the_rig(each)]
        compared.append(Compared(sent, old, new, found))
    compared = with_blame(compared)
    if has_other_flags:
        compared = list(map(_as_asked_for, compared))
    result = result_of("Differences on the real model", compared)
    # The full set reports how much is covered.
    result.metrics = {"requests_compared": result.metrics["requests_compared"]}
    return result


def _as_asked_for(each: Compared) -> Compared:
    path = each.case.steps[-1].path
    if path in ("/tokenize", "/detokenize"):  # no flag changes the tokenizer
        return each
    # A template may well refuse an odd chat, but every request that generates is an ordinary one.
    if path != "/apply-template" and any(difference.kind is Kind.STATUS for difference in each.blocking):
        return each
    return excused(each, each.blocking, Kind.ASKED_FOR)


def _follows_the_rig(difference: Difference) -> bool:
    name = str(difference.path[-1]).removesuffix(" in every event")
    return name in _FOLLOW_THE_RIG and (difference.kind is Kind.VALUE or name.startswith("draft"))
