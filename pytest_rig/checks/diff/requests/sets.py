"""Which cases each launch of the generated model gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_rig.checks.api.transcripts import Transcript
from pytest_rig.checks.diff import speech
from pytest_rig.checks.diff.cases import Case, Request, View
from pytest_rig.checks.diff.requests import apis, fields, grammars, prompts, replies, routes, sequences, table


def independent_cases(
    messages: Sequence[Transcript], fork_fields: Mapping[str, Sequence[Any]], *, slots: int = 2, has_key: bool = True
) -> list[Case]:
    """The cases that need no other before them, simplest first. `messages` are those that the model can recite."""
    all_fields = [*table.FIELDS, *fields.fork_fields(fork_fields)]
    return [
        *replies.endings(),
        *fields.defaults(),
        *replies.messages(messages),
        *routes.every_route(),
        *(routes.keys() if has_key else ()),
        *fields.with_controls(fields.one_at_a_time(all_fields)),
        *fields.nulls(all_fields),
        *replies.texts(),
        *replies.call_options(messages),
        *replies.reasoning_options(messages),
        *prompts.chats(),
        *prompts.completions(),
        *grammars.on_completions(),
        *grammars.on_chats(messages),
        *routes.http(),
        *routes.tokens(),
        *routes.invalid_tokens(),
        *routes.embeddings(slots),
        *routes.ranks(),
        *routes.pictures(),
        *fields.pairs(all_fields),
        *sequences.other_clients(),
        *sequences.known_faults(),
    ]


def ordered_cases(
    slots: int, messages: Sequence[Transcript], *, speculates: bool, has_shift: bool = True
) -> list[Case]:
    """The cases in which the cache, the slots and the counters are compared."""
    cases = [
        *sequences.counters(),
        *sequences.caching(slots, messages),
        *sequences.saved_slots(slots),
        *sequences.adapters(slots),
        *sequences.randomness(),
        *sequences.full_context(slots, has_shift=has_shift),
        *(replies.under_speculation(messages) if speculates else ()),
    ]
    return _seeded(cases)


def with_other_settings(messages: Sequence[Transcript]) -> list[Case]:
    """For a launch with a template that reasons, a key, adapters, a projector and defaults of its own."""
    of_templates = [field for field in table.FIELDS if field.prompt == speech.cue("thought") and field.is_of_chats]
    return [
        *fields.defaults(),
        *routes.descriptions(),
        *routes.keys(),
        *replies.messages([message for message in messages if message.reasoning]),
        *replies.reasoning_options(messages),
        *fields.with_controls(fields.ordinary_values(of_templates)),
        *routes.pictures(),
        *sequences.adapters(2),
    ]


def with_a_shift_and_drafts() -> list[Case]:
    """For a launch that shifts its context, reuses parts of its cache and has a draft model."""
    shifts = sequences.shifts(2, sequences.SHIFTING_CONTEXT)
    return _seeded([*sequences.cache_reuse(2), *shifts, *replies.under_speculation([])])


def _seeded(cases: Sequence[Case]) -> list[Case]:
    """The cases for a launch without `--seed`. Only a request that is about chance is left to it."""

    def with_seed(request: Request) -> Request:
        if request.path not in apis.GENERATING or request.view is View.NOVELTY or not isinstance(request.body, dict):
            return request
        steady = {"temperature": 0} if request.path == apis.MESSAGES else {"seed": 1}  # that API takes no seed
        return dataclasses.replace(request, body=steady | request.body)

    return [dataclasses.replace(each, steps=tuple(map(with_seed, each.steps))) for each in cases]
