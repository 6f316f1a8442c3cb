"""The soak's probe, on real servers. Their rounding and their speed are put in, as neither can be provoked."""

import pytest
from support import ending

from pytest_rig import Result, Server
from pytest_rig.checks.soak import probe
from pytest_rig.checks.soak.probe import Probe, _seconds
from pytest_rig.checks.soak.run import _judge_speed
from pytest_rig.core.outcomes import Cause
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.llama.reply import Reply

ALONE = 'workers = []\nunset = "-ts"\n'
SHORT = "sizes = { prompt = 48, generated = 4 }\n"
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
    assert len(made.first.logprobs[0]) == TOP_TOKENS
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
    _judge_speed(made.rig, server, Probe(server), result, 0)
    assert [each.cause for each in result.findings] == [Cause.NOT_COLD]


def judged(made, monkeypatch, slowness):
    """`slowness(boot)` gives the keywords of `times`, or its factor, once the first boot has aged."""
    monkeypatch.setattr(probe, "_seconds", lambda reply: times())
    asked, result = Probe(server := made.serve()), Result("soak")

    def seconds(self, of):
        assert not of.deployment.stopped
        slow = slowness(of.deployment.number)
        return times(**slow) if isinstance(slow, dict) else times(slow)

    monkeypatch.setattr(Probe, "_time", seconds)
    _judge_speed(made.rig, server, asked, result, requests=2)
    return result


@pytest.mark.parametrize(
    ("where", "slowness", "causes", "boots"),
    [
        ("beside", [2, 1, 1, 1], ["slower"], 4),
        ("beside", [2, 2], [], 2),
        ("beside", [2, 1, 2, 2, 2], [], 5),
        ("beside", [1, 0.5, 0.5, 0.5, 1, 0.5, 0.5, 0.5], ["slower"], 8),
        ("after", [4, 2, 1], ["slower"], 3),
        ("after", [2, 2], [], 2),
        ("after", [2, 1, 1], [], 3),
    ],
    ids=[
        "it ages",
        "the machine slows",
        "one fresh boot is lucky",
        "a machine that speeds up hides it",
        "in turn: it ages",
        "in turn: the machine slows",
        "in turn: the machine recovers just before the fresh boot",
    ],
)
def test_a_decay_counts_only_if_it_is_confirmed(bench, monkeypatch, where, slowness, causes, boots):
    """`slowness` is that of each boot when it is timed."""
    made = bench(ALONE + SHORT + "perf.together = false" * (where == "after"))
    result = judged(made, monkeypatch, lambda boot: slowness[boot - 1])
    assert ([each.cause for each in result.findings], len(made.session.boots)) == (causes, boots)
    assert f"a fresh boot {where} it" in " ".join([*result.notes, *(each.message for each in result.findings)])


def test_a_decay_of_one_part_is_found_and_named(bench, monkeypatch):
    (finding,) = judged(bench(ALONE), monkeypatch, lambda boot: {"decode": 2 if boot == 1 else 1}).findings
    assert (finding.cause, finding.key, finding.size) == ("slower", "slows-with-age", 0.5)
    assert "probe's decode took" in finding.message


@pytest.mark.parametrize(("slowness", "keys"), [(2, ["decay-unconfirmed"]), (1, [])])
def test_with_no_time_for_a_fresh_boot_a_slow_probe_is_no_pass(bench, monkeypatch, slowness, keys):
    made = bench(ALONE)
    monkeypatch.setattr(type(made.rig), "time_allowed", 0)
    result = judged(made, monkeypatch, lambda boot: slowness)
    assert ([(each.cause, each.key) for each in result.findings], len(made.session.boots)) == (
        [(None, key) for key in keys],
        1,
    )


def test_the_parts_are_the_servers_own_times(bench):
    reply = Probe(bench(ALONE).serve()).first
    took = _seconds(reply)
    assert took["prefill"] == pytest.approx(reply.prefilled / reply.prefill_rate)
    assert took["decode"] == reply.timings["predicted_ms"] / 1000
