"""Which resources grow, on made-up readings."""

import math

import pytest

from pytest_rig import Cause, Result
from pytest_rig.checks.soak.leaks import Resource, Usage, judge_growth
from pytest_rig.checks.soak.run import advice_on_length
from pytest_rig.judge.bars import rule

SERVER = Resource("memory", "server", "host")
CARD = Resource("gpu0", "server or w1", "gpu0")
FILES = Resource("files", "w1")
REQUESTS = list(range(30, 3000, 30))


def judged(resource, shape, requests=REQUESTS, **fields):
    nothing = [0.0] * len(requests)
    values = {resource: [shape(count) for count in requests]}
    usage = Usage(16, requests, [count / 10 for count in requests], values, nothing, nothing, **fields)
    judge_growth(result := Result("soak"), usage, "ADVICE")
    return result


def leak(count):
    return count * 0.064


def one_step(count):
    return 200 if count > 2000 else 0


@pytest.mark.parametrize(("resource", "process"), [(SERVER, "server"), (CARD, "server"), (FILES, "w1")])
def test_a_leak_has_its_resource_as_key_and_its_excess_as_size(resource, process):
    _, (finding,) = rule(judged(resource, leak), {}, {})
    assert (finding.cause, finding.process, finding.key) == (Cause.MEMORY_GROWTH, process, f"growth[{resource}]")
    assert finding.size == pytest.approx(64 - (10 if resource is FILES else 16))


def test_level_memory_passes():
    result = judged(SERVER, lambda count: 500)
    assert (result.findings, result.bars, result.notes) == ([], {}, [])


def test_one_step_is_undecided_unless_the_floor_is_far():
    (near,) = judged(SERVER, one_step, room_mib={"host": 1000}).findings
    assert (near.cause, near.key, near.message.endswith("ADVICE")) == (None, "undecided-growth[server memory]", True)
    assert judged(SERVER, one_step, room_mib={"host": 1e6}).findings == []


@pytest.mark.parametrize(
    ("resource", "fields"),
    [
        (CARD, {"shared_cards": {"gpu0"}}),
        (SERVER, {"unlogged_cache_mib": 500}),
        (SERVER, {"unlogged_cache_mib": math.inf}),
    ],
)
def test_a_rise_with_another_explanation_is_undecided_and_more_time_is_not_advised(resource, fields):
    result = judged(resource, leak, **fields)
    assert (result.bars, result.findings[0].cause, "ADVICE" in result.findings[0].message) == ({}, None, False)


def test_a_cache_that_is_not_logged_explains_no_more_than_its_limit():
    assert list(judged(SERVER, leak, unlogged_cache_mib=50).bars) == ["growth[server memory]"]


def test_too_few_requests_decide_nothing():
    assert [finding.key for finding in judged(SERVER, leak, [10, 20]).findings] == ["soak-too-short"]


@pytest.mark.parametrize(
    ("wanted", "allowed", "ended_early", "words"),
    [
        (None, 40, False, "give a later deadline"),
        (3600, 40, False, "give a later deadline"),
        (40, 40, False, "more than the 40 s that were asked for"),
        (None, 1800, False, "ends after 30 minutes"),
        (None, 40, True, "something else grows"),
    ],
)
def test_the_advice_names_what_ended_the_soak(wanted, allowed, ended_early, words):
    assert words in advice_on_length(wanted, allowed, ended_early=ended_early)
