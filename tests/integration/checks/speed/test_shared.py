"""Speed from few boots. Verdicts are asserted on scripted rates; real boots show what is timed."""

import dataclasses
import random

import pytest

from pytest_rig import Cause, speed
from pytest_rig.checks.speed import fitted
from pytest_rig.checks.speed.fitted import Plan
from pytest_rig.checks.speed.samples import Sample, Side, SpeedCase
from pytest_rig.checks.speed.shared import SharedSpeed, TimedBoot
from pytest_rig.checks.speed.workload import Stopwatch
from pytest_rig.config.checks import Workload
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.collecting import Collected
from pytest_rig.runtime.session import RigSession

RIG = 'workers = []\nunset = "-ts"\nperf.shared_boots = true\n'
CASES = [
    SpeedCase("prefill", 1024, is_fitted=True),
    SpeedCase("ttft", 1024, is_fitted=True),
    SpeedCase("decode", 16, is_fitted=True),
    SpeedCase("decode", 16, 24576, is_fitted=True),
]
DEEP = "decode at depth"


@pytest.fixture
def scripted(bench, monkeypatch):
    """Runs `speed` with no boot. The candidate's share of the baseline's speed is `share(case, boot, request)`."""

    def run(share=lambda case, boot, request: 1, *, boots=100, noise=0.005, **changes):
        timed, shares, rng = [], [], random.Random(1)

        def collect(shared, visits):
            (visit,) = visits
            pair = len(visit.reference if visit.is_reference else visit.candidate)
            cases = shared._open_cases(visit.reference[:pair], visit.candidate[:pair], Plan(CASES))
            timed.append(("A" if visit.is_reference else "B", [str(case) for case in cases]))
            shares.append({str(case): share for case, share in cases.items()})
            sample = Sample(len(timed))
            for case in cases:
                for request in range(12):
                    rate = 100 * rng.lognormvariate(0, noise)
                    rate *= 1 if visit.is_reference else share(str(case), pair, request)
                    sample.by_server[case].append(rate if case.higher_is_better else 1 / rate)
            side = dataclasses.replace(shared._sides[not visit.is_reference], samples=[sample])
            return [TimedBoot(side, Plan(CASES), 120)]

        monkeypatch.setattr(SharedSpeed, "_collect", collect)
        monkeypatch.setattr(RigSession, "deploy", lambda *args, **options: None)
        monkeypatch.setattr(RigSession, "time_left", property(lambda session: boots - len(timed)))
        result = speed(bench(RIG).rig, budget="10 h", **changes)
        result.order = "".join(side for side, _ in timed)
        result.last_cases = timed[-1][1]
        result.shares = shares
        result.keys = [finding.key for finding in result.findings]
        return result

    return run


def losing(share, name=DEEP):
    return lambda case, boot, request: 1 - share * (case == name)


def test_equal_builds_pass_on_four_boots_and_say_what_was_not_ruled_out(scripted):
    result = scripted()
    assert (result.order, result.findings) == ("ABBA", [])
    for row in result.tables["ratios"]:
        assert row["low"] < 1 < row["high"]
        assert 0.05 < row["not_ruled_out"] == result[f"speed_loss_not_ruled_out[{row['metric']}]"] < 0.15
    assert result["speed_depth"] == 24576


def test_a_loss_of_a_fifth_at_depth_alone_fails_on_four_boots_under_a_key_without_lengths(scripted):
    result = scripted(losing(0.2))
    assert (result.order, result.keys) == ("ABBA", [f"speed[{DEEP}]"])
    assert (result.findings[0].cause, result.findings[0].size) == (Cause.SLOWER, pytest.approx(0.2, abs=0.01))
    assert "of candidate has lost 20% of its speed: 0." in result.findings[0].message


def test_further_boots_time_only_what_is_open(scripted):
    result = scripted(losing(0.1))
    assert (result.order, result.last_cases, result.keys) == ("ABBABAAB", [DEEP], [f"speed[{DEEP}]"])


def test_a_loss_does_not_end_the_other_ratios_so_that_it_can_be_accepted(scripted):
    result = scripted(lambda case, boot, request: {DEEP: 0.5, "prefill": 0.9}.get(case, 1))
    assert sorted(result.keys) == [f"speed[{DEEP}]", "speed[prefill]"]
    assert not any(finding.cut_short for finding in result.findings)


@pytest.mark.parametrize(
    ("loss", "options", "keys"),
    [
        (0.04, {}, []),
        (0.07, {}, [f"speed[{DEEP}]"]),
        (0.1, {"boots": 4}, ["speed-undecided"]),
        (0.07, {"margin": 0.1}, []),
        (0.04, {"margin": 0.02}, [f"speed[{DEEP}]"]),
        (0, {"margin": 0.05, "boots": 4}, ["speed-undecided"]),
        (0, {"noise": 0.2, "boots": 4}, ["speed-undecided"]),
    ],
)
def test_the_rules_with_and_without_a_margin(scripted, loss, options, keys):
    assert scripted(losing(loss), **options).keys == keys


@pytest.mark.parametrize("boots", [4, 100])
def test_one_slow_request_in_six_is_a_finding_of_its_own(scripted, boots):
    result = scripted(lambda case, boot, request: 0.5 if request % 6 == 3 else 1, boots=boots)
    assert result.keys == ["slow-requests"]
    assert {row["verdict"] for row in result.tables["ratios"]} == {"equivalent"}


def test_slow_requests_that_are_shown_stay_so_while_another_ratio_is_settled(scripted):
    def share(case, boot, request):
        if case == "prefill":
            return 0.95 + 0.09 * (-1) ** boot
        return 0.5 if request % 6 == 3 else 1

    result = scripted(share)
    assert len(result.order) > 20
    assert "slow-requests" in result.keys


def test_a_slow_boot_of_the_candidate_gets_no_pass_while_it_is_one_of_few(scripted):
    assert "speed-undecided" in scripted(lambda case, boot, request: 0.6 if boot == 1 else 1, boots=6).keys


def test_further_pairs_get_fewer_rounds_only_where_boots_differ_more_than_requests(scripted):
    def share(case, boot, request):
        if case == DEEP:
            return 1 + 0.1 * (-1) ** boot
        return 1 + 0.3 * (-1) ** request if case == "prefill" else 1

    shares = scripted(share).shares
    assert all(set(each.values()) == {1} for each in shares[:6])
    assert shares[6] == shares[7] == {"prefill": 1, DEEP: 1 / 4}


def test_a_slowdown_in_some_requests_is_looked_for_with_all_rounds(scripted):
    def share(case, boot, request):
        return (1 + 0.3 * (-1) ** boot) * (0.5 if request % 6 == 3 else 1) if case == DEEP else 1

    assert scripted(share, boots=8).shares[-1] == {DEEP: 1}


def rounds_by_boot(result):
    boots = {}
    for row in result.tables["samples"]:
        boots.setdefault(row["boot"], {})[row["metric"]] = row["rounds"]
    return list(boots.values())


@pytest.mark.parametrize("model", ["builtin:tiny?layers=1", "builtin:tiny-hybrid?layers=4"])
def test_real_boots_all_do_the_same_work_and_prefill_each_token_once(bench, model, monkeypatch):
    chunks, record_chunk = [], Stopwatch.record_chunk

    def noted(watch, case, reply, past):
        chunks.append((reply.prefilled - case.tokens, reply.cached - past))
        record_chunk(watch, case, reply, past)

    monkeypatch.setattr(Stopwatch, "record_chunk", noted)
    monkeypatch.setattr(fitted, "_FULL_SIZE", 1e9)  # the context and the counts end each step, and never the clock
    monkeypatch.setattr(fitted, "_MOST_ROUNDS", 3)
    monkeypatch.setattr(fitted, "_ENOUGH_CHUNKS", 4)
    result = speed(bench(f'{RIG}model = "{model}"\nargs = "-c 2048 -np 2"').rig, pairs=2)
    first, *others = rounds_by_boot(result)
    assert list(first) == ["prefill", "decode", "ttft", "prefill at depth", DEEP, "decode x2"]
    assert others == [first] * 3
    assert 600 < result["speed_depth"] < 1024
    assert set(chunks) == {(0, 0)}
    assert all(row["low"] < row["ratio"] < row["high"] for row in result.tables["ratios"])
    assert {"prefill_rate", "decode_rate", "ttft"} <= result.metrics.keys()
    assert not any(name.startswith("decode_rate[") for name in result.metrics)


@pytest.mark.parametrize("listed", ["", "perf.generated = 16\nperf.prefill = [64]"], ids=["climb", "listed"])
def test_two_boots_at_once_take_turns_and_do_their_share_of_the_same_work(bench, monkeypatch, listed):
    monkeypatch.setattr(fitted, "_FULL_SIZE", 1e9)
    monkeypatch.setattr(fitted, "_MOST_ROUNDS", 8)
    monkeypatch.setattr(fitted, "_ENOUGH_CHUNKS", 4)
    b = bench(f'{RIG}model = "builtin:tiny?layers=1"\nargs = "-c 2048 -np 2"\n{listed}')
    launches = [b.rig.plan("baseline"), b.rig.plan("candidate")]
    work = Workload.model_validate(b.rig.config.perf.changes(None))
    shared = SharedSpeed(launches, [Side("baseline"), Side("candidate")], work)
    collected = Collected.begin(shared.comparison(), b.test)
    for launch, is_reference in zip(launches, (True, False), strict=True):
        collected.visit(b.rig.serve(launch), is_reference)

    order, time = [], Stopwatch.time
    monkeypatch.setattr(Stopwatch, "time", lambda watch, case: order.append(watch.server.launch) or time(watch, case))
    monkeypatch.setattr(shared, "_open_cases", lambda old, new, plan: dict.fromkeys(plan.cases, 0.5))
    collected.visit_together(dict(zip((True, False), b.rig.serve_together(launches), strict=True)))

    assert "ABBAABBA" in "".join("AB"[launches.index(launch)] for launch in order)
    result = collected.comparison.compare(collected.reference, collected.candidate)
    first, second, *together = rounds_by_boot(result)
    decode = "decode 16" if listed else "decode"
    assert (first, first[decode], together[0][decode]) == (second, 8, 4)
    assert together[0] == together[1]
    assert together[0].keys() == first.keys()
    assert (result["pairs"], result["pairs_side_by_side"]) == (2, 1)


def test_with_no_time_the_least_is_done_on_what_both_launches_have(bench):
    b = bench(f'{RIG}args = "-c 2048 -np 2"\nvariants.candidate.args = "-c 512 -np 1"')
    b.test.allowance = Allowance(seconds=1e-3)
    result = speed(b.rig, pairs=2)
    assert rounds_by_boot(result) == [{"prefill": 4, "decode": 3, "ttft": 3}] * 4


def test_a_bar_on_a_length_has_that_length_timed(bench):
    b = bench(f'{RIG}model = "builtin:tiny?layers=1"\nargs = "-c 1200 -np 2"\nbars."prefill_rate[512]" = {{ min = 1 }}')
    b.test.allowance = Allowance(seconds=1e-3)
    assert "prefill_rate[512]" in speed(b.rig, pairs=2, metrics=["prefill"]).metrics


def test_the_same_question_has_the_same_key_and_another_has_not(bench, monkeypatch):
    keys = []

    def note_the_key(collected, server, is_reference):
        keys.append(collected.comparison.key)
        raise InterruptedError

    monkeypatch.setattr(Collected, "visit", note_the_key)
    monkeypatch.setattr(RigSession, "deploy", lambda *args, **options: None)
    rig = bench(RIG).rig
    for ask in (lambda: speed(rig), lambda: speed(rig, "baseline", ["candidate"]), lambda: speed(rig, margin=0.05)):
        with pytest.raises(InterruptedError):
            ask()
    assert keys[0] == keys[1] != keys[2]
