"""Each field of the table alone, so that a difference names its field, and then pairs of them."""

from __future__ import annotations

import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.diff.cases import Case, Effect, Request, Trial, Validity, case
from pytest_rig.checks.diff.requests import apis, table
from pytest_rig.checks.diff.requests.table import Field
from pytest_rig.checks.diff.speech import cue

_PAIRS = 100
_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens")
_WRONG_TYPE = "a wrong type"
_BELOW = "a negative number"
_ABOVE = "a large number"
# A large number stays small enough that a buffer of that size harms no host.
_EDGES: dict[type, dict[str, Any]] = {
    bool: {"false": False, "true": True, _WRONG_TYPE: "true"},
    int: {"zero": 0, "minus one": -1, _BELOW: -2, _ABOVE: 1000, "a fraction": 2.0, _WRONG_TYPE: "3"},
    float: {"zero": 0, "one": 1, _BELOW: -0.5, _ABOVE: 50.5, _WRONG_TYPE: "0.5"},
    str: {"an empty value": "", _WRONG_TYPE: 7},
    list: {"an empty value": [], "a wrong item": [None], _WRONG_TYPE: 7},
    dict: {"an empty value": {}, _WRONG_TYPE: 7},
}
_VALID_EDGES = ("null", "minus one", "an empty value", "false", "true", "one", "a fraction")
_DEPEND_ON_A_CLOCK = [("seed", -1), ("t_max_predict_ms", 2.0), ("t_max_predict_ms", 1000)]
_STREAMED_TOO = ("stop", "stop_sequences", "n", "n_cmpl", "n_probs", "logprobs", "top_logprobs", "reasoning_format")


def fork_fields(values: Mapping[str, Sequence[Any]]) -> list[Field]:
    """A fork's own fields, from rigs.toml. They are tried as samplers are, where any effect shows."""
    return [table.sampler(name, *each) for name, each in values.items()]


def ordinary_values(fields: Sequence[Field]) -> Iterator[Case]:
    """Each field with values that have an effect, on each of its routes."""
    for field in fields:
        for place, route in enumerate(field.routes):
            # A chat costs several times what a completion does, and shares its code for most fields.
            values = field.values[: 1 + len(field.values) // 4] if place else field.values
            for value in values:
                yield _case_of(field, route, value)
                if field.name in _STREAMED_TOO:
                    yield _case_of(field, route, value, stream=True)


def one_at_a_time(fields: Sequence[Field]) -> Iterator[Case]:
    """The ordinary values of each field, then its bounds, null and a wrong type."""
    tried = set()
    for field in fields:
        yield from ordinary_values([field])
        if (field.name, field.routes[0]) in tried:
            continue
        tried.add((field.name, field.routes[0]))
        edges = {"null": None} | _EDGES.get(type(field.values[0]), {})
        for edge, value in edges.items():
            is_new = all(json.dumps(value) != json.dumps(known) for known in field.values)
            if is_new and (field.name, value) not in _DEPEND_ON_A_CLOCK:
                yield _case_of(field, field.routes[0], value, edge)


def nulls(fields: Sequence[Field]) -> Iterator[Case]:
    """Some clients write null, zero or nothing for all that they do not set. Each route reads those in its own way."""
    for route in (apis.CHAT, apis.TEXT, apis.RESPONSES):
        names = dict.fromkeys(field.name for field in fields if field.routes[0] == apis.COMPLETION)
        yield case("null", "for many fields", Request(route, names | apis.body_for(route, cue("story"))))
        unset = {"stop": [], "tools": [], "logit_bias": {}, "grammar": "", "n": 1, "logprobs": False, "seed": 0}
        unset |= {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "stream": False}
        yield case("an empty value", "for many fields", apis.ask(route, apis.BABBLE, **unset))
        for name in ("tools", "tool_choice", "stop", "stream_options"):
            yield case(name, "set to null", apis.ask(route, cue("story"), 2, **{name: None}), traits=("null",))


def defaults() -> Iterator[Case]:
    """Requests that leave every setting to the launch."""
    for route in apis.GENERATING:
        yield case(apis.SAMPLED, "with no setting", apis.ask(route, apis.BABBLE, 24), apis.LAST_SLOT)
    yield case("the server's inner fields", "", apis.ask(apis.COMPLETION, cue("story"), **table.INNER_FIELDS))
    for route in (apis.COMPLETION, apis.CHAT, apis.MESSAGES):
        yield case("the launch's stop strings", "", apis.ask(route, cue("story"), None))
        yield case(
            "the launch's limit",
            "",
            apis.ask(route, cue("code"), 160, ignore_eos=True, response_fields=["tokens_predicted"]),
        )
    yield case("the launch's limit", "", apis.ask(apis.COMPLETION, cue("story"), None, stop=["zz"], n_predict=-1))
    for route in (apis.COMPLETION, apis.CHAT, apis.TEXT):
        request = apis.ask(route, apis.BABBLE * 8, n_probs=3, post_sampling_probs=True)
        yield case(apis.SAMPLED, "with the default samplers' probabilities", request)


def _body_of(route: str, fields: Sequence[Field], values: Mapping[str, Any]) -> Json:
    is_sampled = fields[0].is_sampled
    body = apis.body_for(route, fields[0].prompt, 8 if is_sampled else 24)
    if fields[0].name in _LIMITS:  # it must be the only limit, and the script ends by itself
        body = apis.body_for(route, fields[0].prompt, None)
    for field in reversed(fields):
        body |= field.beside
    return {**body, **values}


def _case_of(field: Field, route: str, value: Any, edge: str = "", *, stream: bool = False) -> Case:
    body = _body_of(route, [field], {field.name: value} | ({"stream": True} if stream else {}))
    steps = [Request(route, body)]
    if route in (apis.MESSAGES, apis.RESPONSES) and route == field.routes[0]:
        steps.append(apis.LAST_SLOT)  # their replies show neither the prompt nor the settings
    traits: tuple[str, ...] = (edge,) if edge else ()
    if field.is_sampled:
        traits += (apis.SAMPLED,)
    control = Request(route, {name: each for name, each in body.items() if name != field.name})
    trial = Trial(field.name, _effect_of(field, value, edge), control, is_extreme=bool(edge) and value is not None)
    detail = f"set to {json.dumps(value):.60}"
    return case(field.name, detail, *steps, traits=traits, validity=_validity_of(value, edge), trial=trial)


def _effect_of(field: Field, value: Any, edge: str) -> Effect:
    if value is None or value in table.WITHOUT_EFFECT.get(field.name, ()):
        return Effect.NONE
    if edge or field.name in table.UNSEEN or value in table.OF_UNKNOWN_EFFECT.get(field.name, ()):
        return Effect.UNKNOWN
    return Effect.SOME


def _validity_of(value: Any, edge: str) -> Validity:
    if not edge or edge in _VALID_EDGES:
        return Validity.VALID
    # Clients do send a number in quotes, but no number in the place of a text or a list.
    if value == [None] or (edge == _WRONG_TYPE and not isinstance(value, str)):
        return Validity.INVALID
    return Validity.DOUBTFUL


def with_controls(cases: Iterable[Case]) -> Iterator[Case]:
    """The cases, and before the first that needs it, each request without the field that is tried."""
    sent = set()
    for each in cases:
        if each.trial and each.trial.control.identity not in sent:
            sent.add(each.trial.control.identity)
            topic = apis.SAMPLED if apis.SAMPLED in each.traits else apis.PLAIN
            yield case(topic, f"without {each.trial.field}", each.trial.control, *each.steps[1:])
        yield each


def pairs(fields: Sequence[Field]) -> Iterator[Case]:
    """Two fields at once, over routes, streamed and not. They are the same pairs in every run."""
    rng = random.Random(0)
    general = [field for field in fields if apis.COMPLETION in field.routes and apis.CHAT in field.routes]
    # Backend sampling ends upstream's server beside several other fields; one case elsewhere shows that.
    general = [field for field in general if field.name not in ("backend_sampling", "stream")]
    for _ in range(_PAIRS):
        pair = sorted(rng.sample(general, 2), key=lambda field: not field.is_sampled)
        route = rng.choice([route for route in pair[0].routes if route in pair[1].routes])
        values = {field.name: rng.choice(field.values) for field in pair}
        if rng.random() < 0.5:
            values["stream"] = True
        traits = (pair[1].name, apis.SAMPLED) if pair[0].is_sampled else (pair[1].name,)
        yield case(pair[0].name, f"with {pair[1].name}", Request(route, _body_of(route, pair, values)), traits=traits)
