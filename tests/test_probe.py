"""The soak's probe, on real servers. Their rounding and their speed are put in, as neither can be provoked."""

import pytest
from support import ending

from pytest_rig import Result, Server
from pytest_rig.experiments import probe
from pytest_rig.experiments.probe import Probe
from pytest_rig.llama.client import TOP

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


@pytest.mark.parametrize(
    ("where", "aged", "machine", "causes"),
    [
        ("beside", 2, lambda since: 1, ["slower"]),
        ("beside", 1, lambda since: 2, []),
        ("beside", 1, lambda since: 1 if since else 2, []),
        ("beside", 2, lambda since: 3 if since else 1, ["slower"]),
        ("after", 2, lambda since: 1, ["slower"]),
        ("after", 1, lambda since: 2, []),
    ],
    ids=["it ages", "the machine slows", "and recovers", "both slow", "in turn: it ages", "in turn: the machine slows"],
)
def test_a_decay_counts_only_if_a_fresh_boot_does_not_show_it(bench, monkeypatch, where, aged, machine, causes):
    """`machine` is its slowness, by whether the fresh boot has begun."""
    made = bench(ALONE + "perf.together = false" * (where == "after"))
    monkeypatch.setattr(probe, "_seconds", lambda reply: 1.0)
    asked, result = Probe(server := made.serve()), Result("soak")

    def seconds(self, of):
        assert of.complete("Go", 1).generated == 1
        return (aged if of is server else 1) * machine(len(made.session.boots) > 1)

    monkeypatch.setattr(Probe, "_time", seconds)
    asked.judge_speed(made.rig, result)
    assert [each.cause for each in result.findings] == causes
    assert f"a fresh boot {where} it" in " ".join([*result.notes, *(each.message for each in result.findings)])
