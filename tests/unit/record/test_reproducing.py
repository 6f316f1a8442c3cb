"""Finding the requests that show a fault, among those that both builds were sent."""

import contextlib
import json
import math

import pytest

from pytest_rig.core.reproduction import API_KEY, MEMORY, STATUS, Answer, Expectation, Reproduction, Request, Rule
from pytest_rig.llama import traffic
from pytest_rig.llama.traffic import Entry, Traffic
from pytest_rig.record.model import FindingRecord
from pytest_rig.record.reproducing import Boot, reproduce, with_expectations, with_replies


def entry(at, prompt, reply, path="/completion", status=200, took=0.5, **body):
    request = Request.of(path, {"prompt": prompt, "temperature": 0} | body)
    data = bytearray(json.dumps(reply, separators=(",", ":")).encode())
    return Entry(request, at, at + took, status, "application/json", data, was_read=True)


def boot(*entries, **more):
    return [Boot(1, "", entries, entries, **more)]


def finding(cause="api-broken", message="", **more):
    return FindingRecord(verdict="fail", cause=cause, message=message, **more)


@pytest.mark.parametrize(
    ("good", "bad", "wanted"),
    [
        ({"a": [{"b": "x"}]}, {"a": [{"b": {}}]}, Expectation("a.*.b", Rule.TYPE, "string")),
        ({"a": {"b": 1}, "new": 1}, {"new": 2}, Expectation("a", Rule.PRESENT)),
        ({"id": "abc"}, {"id": ""}, Expectation("id", Rule.NOT_EMPTY)),
        ({"id": "a", "n": [0, 1]}, {"id": "b", "n": [0, 0]}, Expectation("n.*", Rule.EQUALS, 1)),
        ({"content": "a", "n": 1}, {"content": "b", "n": 2}, Expectation("content", Rule.TEXT, "a")),
        ({"logprob": [-1.0, -2.0]}, {"logprob": [-1.0, -4.0]}, Expectation("logprob.*", Rule.NEAR, (-1.0, -2.0), 0.5)),
    ],
)
def test_the_clearest_difference_of_two_replies_is_chosen(good, bad, wanted):
    given = Reproduction((Request.of("/x"),), good=Answer(200, json.dumps(good)), bad=Answer(200, json.dumps(bad)))
    assert with_expectations(given).expectations == (wanted,)


def test_replies_that_differ_only_in_ids_and_times_give_no_verdict():
    good, bad = (entry(0, "a", {"id": str(n), "created": n, "timings": {"prompt_ms": n + 0.5}}) for n in (1, 2))
    shown = reproduce(finding(), boot(bad), boot(good))
    assert (shown.expectations, bool(shown.obstacle)) == ((), True)


def test_a_text_that_is_drawn_at_random_is_not_compared():
    good, bad = (entry(0, "a", {"content": text}, temperature=1) for text in "xy")
    assert reproduce(finding(), boot(bad), boot(good)).obstacle


def test_a_harmless_difference_does_not_hide_the_one_that_the_finding_is_about():
    good = boot(entry(0, "a", {"content": "x", "old": 1}), entry(1, "a", {"timings": {"cache_n": 100}}))
    bad = boot(entry(0, "a", {"content": "y"}), entry(1, "a", {"timings": {"cache_n": 0}}))
    shown = reproduce(finding("cache-not-reused"), bad, good)
    assert shown.expectations == (Expectation("timings.cache_n", Rule.AT_LEAST, 50, request=1),)
    assert (len(shown.requests), shown.bad.body) == (2, '{"timings":{"cache_n":0}}')


@pytest.mark.parametrize(("good", "bad", "rule"), [("xx", "yz", Rule.SAME_AS), ("xy", "zz", Rule.DIFFERS_FROM)])
def test_a_relation_of_two_replies_is_preferred_to_a_text_that_rounding_may_change(good, bad, rule):
    good, bad = (boot(*(entry(n, "a", {"content": texts[n]}, seed=n) for n in (0, 1))) for texts in (good, bad))
    assert reproduce(finding(), bad, good).expectations == (Expectation("content", rule, 0, request=1),)


def test_a_crash_has_its_last_requests_first_and_then_all_that_led_to_them():
    first, lookup = entry(0, "first", {}), entry(1, "x", {}, path="/tokenize")
    fatal = [entry(2, "a", {}, status=None, took=3), entry(3, "b", {}, status=None, took=2)]
    for each in fatal:
        each.broke_off = True
    shown = reproduce(finding("server-died"), boot(first, lookup, *fatal, has_failed=True), [])
    sent = [(json.loads(request.body)["prompt"], request.with_previous) for request in shown.requests]
    assert sent == [("a", False), ("b", True), ("first", False), ("a", False), ("b", True), ("first", False)]


def test_a_refusal_needs_no_baseline():
    shown = reproduce(finding("request-failed"), boot(entry(0, "a", {}, status=500), entry(1, "b", {})), [])
    assert (len(shown.requests), shown.expectations[0]) == (1, Expectation(STATUS, Rule.EQUALS, 200))


def test_a_loss_of_speed_gets_a_limit_between_the_two_rates():
    def side(rate):
        timings = {"predicted_n": 64, "predicted_per_second": rate, "prompt_n": 9}
        return boot(*(entry(n, "a", {"timings": timings}) for n in range(3)))

    shown = reproduce(finding("slower", key="speed[decode]"), side(25), side(100))
    assert shown.expectations == (Expectation("timings.predicted_per_second", Rule.AT_LEAST, 50),)
    assert reproduce(finding("slower", key="speed[decode]"), side(100), side(25)).obstacle


def test_a_leak_repeats_a_short_request():
    entries = boot(entry(0, "a long prompt", {"content": "x"}), entry(1, "a", {"content": "x"}))
    shown = reproduce(finding("memory-growth", key="growth[server memory]", size=60), entries, [])
    cached, uncached = shown.requests
    assert (cached, shown.rounds) == (entries[0].entries[1].request, 120)
    assert json.loads(uncached.body) == json.loads(cached.body) | {"cache_prompt": False}
    assert shown.expectations == (Expectation(MEMORY, Rule.AT_MOST, 30),)


def test_an_infinite_logprob_leaves_the_record_readable():
    shown = Reproduction((), (Expectation("logprob", Rule.NEAR, (-math.inf,), math.inf),))
    text = finding(reproduction=shown).model_dump_json()
    assert FindingRecord.model_validate_json(text).reproduction == shown


def send(kept, body, headers=(), **options):
    sending = contextlib.nullcontext((200, "application/json", iter([(0.0, b"{}")])))
    options = {"api_key": "secret-key", "is_private": False} | options
    with kept.watch(sending, "/x", dict(headers), body, **options) as (_, _, pieces):
        assert [piece for _, piece in pieces] == [b"{}"]


def test_neither_the_key_nor_a_private_request_is_kept():
    kept = Traffic()
    send(kept, b"a", {"Authorization": "Bearer secret-key"})
    send(kept, b"b", {"x-api-key": "secret-key"})
    send(kept, b"my diary", is_private=True)
    assert [each.request for each in kept.entries] == [
        Request("POST", "/x", "a"),
        Request("POST", "/x", "b", (("x-api-key", API_KEY),), with_key=False),
    ]
    shown = reproduce(finding(), boot(*kept.entries, has_private_requests=kept.has_private_requests), [])
    assert (shown.requests, "private" in shown.obstacle) == ((), True)


def test_all_servers_together_keep_a_bounded_amount(monkeypatch):
    monkeypatch.setattr(traffic, "_BUDGET", 3500)
    old, new = Traffic(), Traffic()
    for kept in (old, old, new, new):
        send(kept, b"a")
    assert (len(old.entries), len(new.entries)) == (1, 2)


def test_a_setting_that_is_read_back_after_the_quoted_request_is_found():
    def side(penalty, erased):
        erase = entry(0, "", {"n_erased": erased}, path="/slots/0?action=erase")
        return boot(erase, entry(1, "a", {}), entry(2, "", [{"top_p": penalty}], path="/slots"))

    quoted = ['request: /completion {"prompt": "a", "temperature": 0}']
    wrong = finding(message="the top_p of a chat is wrong", lines=quoted)
    assert reproduce(wrong, side(1.0, 0), side(0.5, 94)).expectations[0].field == "*.top_p"
    assert reproduce(wrong, side(1.0, 0), side(1.0, 94)).obstacle


def test_a_checks_own_reproduction_gets_the_replies_to_its_prompt():
    good, bad = (boot(entry(0, "other", "no"), entry(1, "a", text, stream=True)) for text in ("good", "bad"))
    shown = with_replies(Reproduction((Request.of("/completion", {"prompt": "a"}),)), bad, good)
    assert (shown.good.body, shown.bad.body) == ('"good"', '"bad"')
