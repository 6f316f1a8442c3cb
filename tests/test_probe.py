"""The soak's probe, on real servers. Their rounding and their speed are put in, as neither can be provoked."""

import pytest
from support import ending

from pytest_rig import Result, Server
from pytest_rig.checks.soak import probe
from pytest_rig.checks.soak.probe import Probe, _seconds
from pytest_rig.checks.soak.run import _BURST
from pytest_rig.core.outcomes import Cause
from pytest_rig.llama.client import TOP
from pytest_rig.llama.reply import Reply

ALONE = 'workers = []\nunset = "-ts"\n'
SPECULATING = ALONE + 'args = "--spec-type ngram-simple"\n'


def part_at_the_third_token(monkeypatch, gap, *, has_logprobs=True):
    """From now on the probe takes another, drafted token there. With no `gap`, it is not among the likeliest."""
    real = Server.complete

    def complete(server, prompt, count, **options):
        reply = real(server, prompt, count, **options)
        if count > 1:
            reply.tokens[2] = -1
            reply.logprobs[2], reply.piece_logprobs[2] = {}, {}
        elif not has_logprobs:
            reply.logprobs.clear(), reply.piece_logprobs.clear()
        elif gap is not None:
            reply.logprobs[0][-1] = max(reply.logprobs[0].values()) - gap
        return reply

    monkeypatch.setattr(Server, "complete", complete)


def times(factor=1, *, prefill=1, decode=1):
    """Of a probe that is nearly all waiting, as behind a slow link."""
    prefill, decode = 20 * prefill * factor, 30 * decode * factor
    arrivals = [(950 * factor + prefill + decode) / 1000]
    return _seconds(Reply(timings={"prompt_ms": prefill, "predicted_ms": decode}, arrivals=arrivals))


def drafted_at_first(server):
    made = Probe(server)
    assert len(made.first.logprobs[0]) == TOP
    made.first.logprobs[2], made.first.piece_logprobs[2] = {}, {}
    return made


@pytest.mark.parametrize(("rounding", "gap"), [(0, 0.01), (1, 0.9)])
def test_under_speculation_a_near_tie_may_fall_the_other_way(bench, monkeypatch, rounding, gap):
    monkeypatch.setattr(probe, "own_rounding", lambda *_: rounding)
    made = drafted_at_first(bench(SPECULATING).serve())
    part_at_the_third_token(monkeypatch, gap)
    assert made.check(10).tokens[2] == -1


@pytest.mark.parametrize(
    ("rig", "rounding", "gap", "has_logprobs", "said"),
    [
        (ALONE, 0, 0.01, True, "0.010 nats"),
        (SPECULATING, 0, 0.9, True, "0.900 nats"),
        (SPECULATING, 1, 2, True, "2.000 nats"),
        (SPECULATING, 1, None, True, "beyond the likeliest tokens"),
        (SPECULATING, 1, 0.01, False, "beyond the likeliest tokens"),
    ],
    ids=["no speculation", "no tie", "beyond its rounding", "an unlikely token", "no logprobs"],
)
def test_any_other_change_of_its_answer_fails(bench, monkeypatch, rig, rounding, gap, has_logprobs, said):
    monkeypatch.setattr(probe, "own_rounding", lambda *_: rounding)
    made = drafted_at_first(bench(rig).serve())
    part_at_the_third_token(monkeypatch, gap, has_logprobs=has_logprobs)
    finding = ending(made.check, 10)
    assert (finding.cause, finding.message.endswith(said)) == ("parity-broken", True)


def test_the_same_answer_from_other_odds_fails(bench):
    made = Probe(bench(ALONE).serve())
    made.first.logprobs[1][made.first.tokens[1]] -= 0.5
    assert "moved by 0.5 nats" in ending(made.check, 10).message


def test_an_empty_answer_matches_nothing(bench, monkeypatch):
    server = bench(ALONE).serve()
    monkeypatch.setattr(Server, "complete", lambda *_, **__: Reply())
    assert ending(Probe, server).cause == "degenerate-output"


def test_a_probe_that_comes_from_the_cache_shows_no_speed(bench, monkeypatch):
    made, real = bench(ALONE), Server.complete
    server, result = made.serve(), Result("soak")
    monkeypatch.setattr(Server, "complete", lambda *args, **more: real(*args, **more | {"cache_prompt": True}))
    monkeypatch.setattr(probe, "_seconds", lambda reply: times())
    Probe(server).judge_speed(made.rig, result)
    assert [each.cause for each in result.findings] == [Cause.NOT_COLD]


@pytest.mark.parametrize(
    ("where", "aged", "machine", "causes"),
    [
        ("beside", 2, lambda since: 1, ["slower"]),
        ("beside", 1, lambda since: 2, []),
        ("beside", 1, lambda since: 1 if since else 2, []),
        ("beside", 2, lambda since: 3 if since else 1, ["slower"]),
        ("beside", 2, lambda since: 0.6, ["slower"]),
        ("after", 2, lambda since: 1, ["slower"]),
        ("after", 1, lambda since: 2, []),
    ],
    ids=[
        "it ages",
        "the machine slows",
        "and recovers",
        "both slow",
        "a machine that speeds up hides most of it",
        "in turn: it ages",
        "in turn: the machine slows",
    ],
)
def test_a_decay_counts_only_if_a_fresh_boot_does_not_show_it(bench, monkeypatch, where, aged, machine, causes):
    """`machine` is its slowness, by whether the fresh boot has begun."""
    made = bench(ALONE + "perf.together = false" * (where == "after"))
    monkeypatch.setattr(probe, "_seconds", lambda reply: times(1))
    asked, result = Probe(server := made.serve()), Result("soak")

    def seconds(self, of):
        assert of.complete("Go", 1).generated == 1
        return times((aged if of is server else 1) * machine(len(made.session.boots) > 1))

    monkeypatch.setattr(Probe, "_time", seconds)
    asked.judge_speed(made.rig, result)
    assert [each.cause for each in result.findings] == causes
    assert f"a fresh boot {where} it" in " ".join([*result.notes, *(each.message for each in result.findings)])


@pytest.mark.parametrize(
    ("at_first", "seconds", "causes"),
    [
        (1, lambda share: 1 + share / 2, ["slower"]),
        (1, lambda share: 2 if share > 0.85 else 1, ["slower"]),
        (2, lambda share: 2 if share < 0.01 or share > 0.5 else 1, ["slower"]),
        (1, lambda share: 2 if 0.5 < share < 0.8 else 1, []),
        (1, lambda share: 2 if share > 0.97 else 1, []),
        (2, lambda share: 1, []),
    ],
    ids=["steadily", "late", "after a slow start", "a slow hour", "a slow moment at the end", "a slow start"],
)
def test_a_decay_is_found_however_long_the_soak(bench, monkeypatch, at_first, seconds, causes):
    """`seconds` is the probe's time, by the share of the requests that is done. Readings thin out as in a soak."""
    made, took = bench(ALONE), [at_first]
    server, result = made.serve(), Result("soak")
    monkeypatch.setattr(probe, "_seconds", lambda reply: times(took[0]))
    asked = Probe(server)
    reply = asked.check(0)
    with monkeypatch.context() as quick:
        quick.setattr(Probe, "_ask", lambda *_: reply)
        for to_come in reversed(range(240)):
            took[0] = seconds((1 + _BURST) ** -to_come)
            asked.check(0)
    monkeypatch.setattr(Probe, "_time", lambda _, of: times(took[0] if of is server else 1))
    asked.judge_speed(made.rig, result)
    assert [each.cause for each in result.findings] == causes
    assert len(made.session.boots) == 1 + len(causes)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("part", ["prefill", "decode"])
def test_a_decay_of_one_part_is_found_and_named(bench, monkeypatch, part, apart):
    made = bench(ALONE + "perf.together = false" * apart)
    monkeypatch.setattr(probe, "_seconds", lambda reply: times())
    asked, result = Probe(server := made.serve()), Result("soak")
    monkeypatch.setattr(Probe, "_time", lambda _, of: times(**{part: 2 if of is server else 1}))
    asked.judge_speed(made.rig, result)
    assert [(each.cause, f"probe's {part} took" in each.message) for each in result.findings] == [("slower", True)]


def test_a_small_slowdown_costs_no_boot_where_two_do_not_fit(bench, monkeypatch):
    made = bench(ALONE + "perf.together = false")
    monkeypatch.setattr(probe, "_seconds", lambda reply: times())
    asked, result = Probe(made.serve()), Result("soak")
    monkeypatch.setattr(probe, "_seconds", lambda reply: times(1.2))
    asked.judge_speed(made.rig, result)
    assert (result.findings, len(made.session.boots)) == ([], 1)


def test_the_parts_are_the_servers_own_times(bench):
    reply = Probe(bench(ALONE).serve()).first
    took = _seconds(reply)
    assert took["prefill"] == pytest.approx(reply.prefilled / reply.prefill_rate)
    assert took["decode"] == reply.timings["predicted_ms"] / 1000
