"""The A/B loop. Boots are real; where a verdict is asserted, the clock's readings are scripted, never raced."""

import importlib
import itertools
import json
import random
import re
from types import SimpleNamespace

import needs
import pytest
from support import ending, free_port, wrapper_bin

from pytest_rig import Cause, InputError, NotApplicable, RigFault, Verdict, at_least, speed
from pytest_rig.checks.speed import pairs as sampling
from pytest_rig.checks.speed.pairs import Pairs
from pytest_rig.checks.speed.samples import DEGRADED, FOREIGN, THROTTLED, Sample
from pytest_rig.checks.speed.workload import Stopwatch
from pytest_rig.runtime import boot, neighbours
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.stop import stop

loop = importlib.import_module("pytest_rig.checks.speed.comparison")

SMALL = """
workers = [{ name = "w1" }]
unset = "-ts"
perf = { prefill = [32, 64], generated = 16, repeats = 1, pairs = 2 }
"""


@pytest.fixture
def scripted(monkeypatch):
    """Replaces the boots by `rate(variant, case)` with 1% noise. Returns the variants in the order of their boots."""

    def script(rate=lambda variant, case: 100, flags=lambda variant, pair: (), noise=0.01):
        booted, rng = [], random.Random(0)

        def take(pairs, order, race, say):
            say()
            for side in order:
                booted.append(side.name)
                rates = {case: rate(side.name, case) * rng.lognormvariate(0, noise) for case in pairs._cases}
                values = {case: [1 / value if case.kind == "ttft" else value] for case, value in rates.items()}
                side.samples.append(Sample(len(booted), values, flags=set(flags(side.name, len(side.samples)))))
            return dict.fromkeys(race.requests, 0.0)

        monkeypatch.setattr(Pairs, "take", take)
        monkeypatch.setattr(loop, "_within_context", lambda rig, launch, work: work)
        return booted

    return script


@pytest.fixture
def at_each_boot(monkeypatch):
    """Calls a function with each server, before it is timed."""

    def install(function):
        monkeypatch.setattr(sampling, "Stopwatch", lambda server, *rest: function(server) or Stopwatch(server, *rest))

    return install


def slowed(kind, factor, of="candidate"):
    return lambda variant, case: 100 * (factor if variant == of and case.kind == kind else 1)


def verdicts(result):
    return {row["metric"]: row["verdict"] for row in result.tables["ratios"]}


def finding_of(bench, result):
    with pytest.raises(RigFault) as fault:
        bench.judge(result)
    return fault.value.finding


def test_a_loss_in_prefill_alone_fails_at_once_and_names_only_prefill(bench, scripted):
    booted, b = scripted(slowed("prefill", 432 / 645)), bench()
    result = speed(b.rig)
    finding = finding_of(b, result)
    assert (finding.cause, finding.verdict) == (Cause.SLOWER, Verdict.FAIL)
    assert {metric.split()[0] for metric, verdict in verdicts(result).items() if verdict == "slower"} == {"prefill"}
    assert list(verdicts(result)) == ["prefill 512", "prefill 2048", "prefill 4096", "decode 64", "ttft 512"]
    assert "".join(name[0] for name in booted) == "bccbcb"
    row = result.tables["ratios"][0]
    assert row["low"] < 432 / 645 < row["high"]
    assert (row["variant"], row["pairs"], row["margin"]) == ("candidate", 3, 0.05)


@pytest.mark.parametrize(
    ("kind", "factor", "verdict"),
    [("decode", 0.98, "equivalent"), ("decode", 1.3, "faster"), ("ttft", 1.3, "faster"), ("ttft", 0.7, "slower")],
)
def test_only_a_loss_beyond_the_margin_fails(bench, scripted, kind, factor, verdict):
    scripted(slowed(kind, factor), noise=0.005)
    result = speed(bench().rig, metrics=kind)
    assert list(verdicts(result).values()) == [verdict]
    assert [finding.cause for finding in result.findings] == [Cause.SLOWER] * (verdict == "slower")


def test_noise_is_inconclusive_and_says_what_would_decide(bench, scripted):
    booted, b = scripted(noise=0.12), bench()
    finding = finding_of(b, speed(b.rig, metrics=["decode"], pairs=16, margin=0.01))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "more boots would decide them" in finding.message
    assert len(booted) == 32


def test_no_pair_is_begun_that_would_end_after_the_budget(bench, scripted, monkeypatch):
    booted = scripted(noise=0.12)
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: 10 * len(booted)}))
    result = speed(bench('perf.budget = "115 s"').rig)
    assert len(booted) == 10
    assert all(row["low"] and row["pairs"] == 5 for row in result.tables["ratios"])


def test_false_alarms_are_shared_among_metrics_candidates_and_cells(bench, scripted, monkeypatch):
    families, real = set(), loop.Terms
    monkeypatch.setattr(loop, "Terms", lambda *a, **k: families.add(k["family"]) or real(*a, **k))
    scripted()
    b = bench('cells = { a = {}, b = {}, c = {} }\nperf.cells = ["a", "b", "c"]\nvariants.control = {}', cell="a")
    speed(b.rig, candidates=["candidate", "control"])
    assert families == {5 * 2 * 3}


def test_a_bar_on_the_interval_can_demand_a_gain(bench, scripted):
    scripted(slowed("decode", 1.1))
    b = bench()
    result = speed(b.rig, metrics=["decode"])
    b.judge(result, speed_ratio_low=at_least(1))
    with pytest.raises(RigFault, match=r"slower.*speed_ratio_low\[decode 64\]"):
        b.judge(result, speed_ratio_low=at_least(1.2))


@pytest.mark.parametrize(
    ("flagged", "flag", "every", "factor", "verdict"),
    [
        (["baseline"], THROTTLED, 1, 1.3, "inconclusive"),
        (["baseline"], DEGRADED, 2, 1.0, "inconclusive"),
        (["baseline"], FOREIGN, 1, 0.7, "slower"),
        (["candidate"], FOREIGN, 1, 0.7, "inconclusive"),
        (["candidate"], DEGRADED, 1, 0.7, "slower"),
        (["candidate"], THROTTLED, 16, 0.7, "slower"),
        (["baseline", "candidate"], THROTTLED, 1, 1.0, "equivalent"),
    ],
)
def test_a_verdict_that_one_side_s_flags_would_explain_is_withheld(
    bench, scripted, flagged, flag, every, factor, verdict
):
    scripted(slowed("decode", factor), lambda variant, pair: [flag] * (variant in flagged and pair % every == 0))
    result = speed(bench().rig, metrics=["decode"])
    assert verdicts(result) == {"decode 64": verdict}
    assert flag in result.notes[0]
    assert {row["variant"] for row in result.tables["samples"] if row["flags"]} == set(flagged)


def test_one_variant_s_loss_does_not_cut_the_others_short(bench, scripted):
    scripted(slowed("prefill", 0.5, of="control"))
    result = speed(bench("variants.control = {}").rig, candidates=["candidate", "control"])
    table = [(row["variant"], row["verdict"], round(row["pp ratio"], 1)) for row in result.tables["variants"]]
    assert table == [("baseline", "reference", 1), ("candidate", "equivalent", 1), ("control", "slower", 0.5)]


def test_every_boot_is_fresh_and_gets_the_same_prompts_on_both_clocks(bench, at_each_boot):
    b, sent = bench(SMALL), {}

    @at_each_boot
    def spy(server):
        complete, prompts = server.complete, sent.setdefault(server.pid, [])
        server.complete = lambda prompt, *a, **k: prompts.append(tuple(prompt)) or complete(prompt, *a, **k)

    result = speed(b.rig, depths=[0, 96], concurrency=[1, 2], prefill=[32], generated=96)

    assert [each.launch.variant for each in b.session.boots] == ["baseline", "candidate", "candidate", "baseline"]
    assert len(sent) == 4
    # A round whose streams missed each other is tried again, with a prompt of its own.
    common = set.intersection(*map(set, sent.values()))
    assert {len(prompt) for prompt in common} == {32, 64, 96, 128}
    assert len({tuple(prompts[:4]) for prompts in sent.values()}) == 1
    sizes = ["", " x2", " at 96", " at 96 x2"]
    wanted = [metric + size for size, metric in itertools.product(sizes, ["prefill 32", "decode 96", "ttft 32"])]
    assert list(verdicts(result)) == wanted
    for row in result.tables["samples"]:
        assert row["client"] > 0
        assert row["server"] or row["metric"].startswith("ttft") or row["metric"].endswith("x2")
    assert b.test.results == [result]


def test_a_deep_request_finds_its_past_where_the_warm_up_left_it(bench, at_each_boot):
    b, prefilled = bench(SMALL), {}

    @at_each_boot
    def spy(server):
        complete, counts = server.complete, prefilled.setdefault(server.pid, [])
        server.complete = lambda *a, **k: counts.append((reply := complete(*a, **k)).prefilled) or reply

    speed(b.rig, depths=[0, 200], prefill=[200], metrics=["prefill"])
    assert {tuple(counts[1:5]) for counts in prefilled.values()} == {(200, 1, 200, 200)}


def in_turn(result):
    return next((note.partition("in turn: ")[2] for note in result.notes if "in turn" in note), None)


def test_sides_that_fit_are_alive_at_once_and_take_turns_and_a_live_boot_is_used(bench, monkeypatch):
    b, turns, real = bench(SMALL.replace("repeats = 1", "repeats = 4")), [], Stopwatch.time
    b.serve("candidate")

    def time(watch, request):
        turns.append(watch.server.launch.variant[0] * sum(not each.stopped for each in b.session.boots))
        real(watch, request)

    monkeypatch.setattr(Stopwatch, "time", time)
    result = speed(b.rig, metrics=["decode"], pairs=4, margin=1e-6)
    assert turns[:8] == ["cc", "bb", "bb", "cc", "bb", "cc", "cc", "bb"]
    assert "".join(each.launch.variant[0] for each in b.session.boots)[:6] == "cbbcbc"
    assert (result["pairs_side_by_side"], in_turn(result), b.session.live) == (result["pairs"], None, None)
    assert {row["rounds"] for row in result.tables["samples"]} == {4}


@pytest.mark.parametrize(("threads", "alive"), [(1, [1, 2, 2, 2]), (2, [1, 2, 1, 2])])
def test_sides_with_many_threads_are_booted_and_warmed_up_in_turn(bench, at_each_boot, threads, alive):
    b, seen = bench(SMALL + f'args = "-t {threads}"'), []
    at_each_boot(lambda server: seen.append(sum(not each.stopped for each in b.session.boots)))
    assert speed(b.rig, metrics=["decode"], one_core=False)["pairs_side_by_side"] == 2
    assert seen == alive


@pytest.mark.parametrize(
    ("changes", "left", "limit"),
    [({"pairs": 5}, 1e6, "perf.pairs"), ({"budget": 45}, 1e6, "perf.budget"), ({}, 50, "--rig-deadline")],
)
def test_an_undecided_comparison_names_the_limit_that_ended_it(bench, scripted, monkeypatch, changes, left, limit):
    b, clock = bench(), itertools.count(0, 10)
    scripted(noise=0.2)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(type(b.session), "time_left", left)
    assert finding_of(b, speed(b.rig, **changes)).message.endswith(f"(raise {limit})")


def test_the_progress_line_shows_the_open_intervals(bench, scripted):
    b, said = bench(), []
    b.test.say = said.append
    scripted(noise=0.05)
    speed(b.rig, metrics=["decode"], pairs=12)
    widths = [float(high) - float(low) for low, high in re.findall(r"decode 64 (\S+)-(\S+)", " ".join(said))]
    assert widths[-1] < widths[0] / 2


def test_with_no_repeats_both_sides_of_a_pair_get_as_many_rounds_as_the_first(bench):
    b = bench(SMALL.replace("repeats = 1", "together = false"))
    result = speed(b.rig, metrics=["decode"], budget=0.001)
    assert ([row["rounds"] for row in result.tables["samples"]], result["pairs_side_by_side"]) == ([3, 3], 0)


SPINS = '(while :; do :; done) & exec "$REAL" "$@"'


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ("server.test_port = PORT", "a fixed port"),
        ('variants.candidate.model = "builtin:tiny?seed=1"', "two models"),
        ("floor = 0", "a floor is 0"),
        ('server.ceiling = "9 GiB"', "meant for one launch"),
        ('variants.baseline.bin = "spins"', "baseline keeps a core busy while idle"),
    ],
)
def test_sides_that_would_disturb_each_other_are_booted_in_turn(bench, sandbox, llama_bin, changes, why):
    wrapper_bin(sandbox / "spins", llama_bin, worker=SPINS)
    result = speed(bench(SMALL + changes.replace("PORT", str(free_port()))).rig, metrics=["decode"], budget=0.001)
    assert (why in in_turn(result), result["pairs_side_by_side"], result["pairs"]) == (True, 0, 1)


def test_a_side_that_spins_only_for_a_moment_after_each_request_is_booted_in_turn(bench, monkeypatch):
    # As with LLVM's OpenMP, which the built-in build lacks.
    readings, complete = [], Server.complete

    def cpu_seconds(deployment):
        """They rise between the first two readings after a request, and then no more."""
        readings.append(deployment)
        return 60 * min(len(readings), 2)

    monkeypatch.setattr(Server, "complete", lambda *args, **options: readings.clear() or complete(*args, **options))
    monkeypatch.setattr(neighbours, "_cpu_seconds", cpu_seconds)
    result = speed(bench(SMALL).rig, metrics=["decode"], budget=0.001)
    assert "keeps a core busy while idle" in in_turn(result)


def test_sides_that_might_breach_a_floor_together_are_booted_in_turn(bench, monkeypatch):
    b = bench(SMALL)
    b.session.take()
    b.session.hosts.telemetry.idle_free["host"] += 1 << 40  # so each seems to take that much
    assert "might breach a floor" in in_turn(speed(b.rig, metrics=["decode"]))


@pytest.mark.parametrize("cause", ["floor-breached", "out-of-memory", "server-died"])
def test_only_a_fault_of_crowding_is_forgiven(bench, sandbox, llama_bin, cause):
    line = "cudaMalloc failed: out of memory" if cause == "out-of-memory" else "no reason given"
    once = f'[ -e {sandbox}/once ] && exec "$REAL" "$@"; touch {sandbox}/once; echo "{line}" >&2; exit 1'
    folder = llama_bin if cause == "floor-breached" else wrapper_bin(sandbox / "bin", llama_bin, server=once)
    b = bench(SMALL + f'variants.candidate.bin = "{folder}"')

    def breach(server):
        if cause == "floor-breached" and b.session.beside:
            event = {"event": "breach", "device": "host", "error": None, "trace": [], "t": 0, "free": 0, "floor": 1}
            b.session.hosts._on_event(b.session.hosts.links[None], event)

    b.session.hooks.booted = breach
    if cause == "server-died":
        assert ending(speed, b.rig, metrics=["decode"]).cause == cause
    else:
        assert f"ended in {cause}" in in_turn(speed(b.rig, metrics=["decode"], budget=0.001))
        assert b.test.faults == []
    assert b.session.beside == []


def test_more_variants_give_one_table_with_commit_and_kv_type(bench):
    b = bench(SMALL + 'variants.q8 = { bin = "builtin", args = "-ctk q8_0 -ctv q8_0", exact = false }')
    result = speed(b.rig, candidates=["candidate", "q8"], budget=0.001)
    rows = result.tables["variants"]
    assert [(row["variant"], row["kv"]) for row in rows] == [
        ("baseline", "f16/f16"),
        ("candidate", "f16/f16"),
        ("q8", "q8_0/q8_0"),
    ]
    assert all(row["commit"] == "0c1e57098" and row["pp/s"] > 0 and row["tg/s"] > 0 for row in rows)
    assert result.findings[0].verdict is Verdict.INCONCLUSIVE  # one pair shows nothing


def test_throttling_a_foreign_process_and_a_degraded_boot_are_seen(bench, tmp_path, llama_bin, monkeypatch):
    degraded = 'echo "retrying without pipeline parallelism" >&2; exec "$REAL" "$@"'
    b = bench(SMALL + f'variants.baseline.bin = "{wrapper_bin(tmp_path / "bin", llama_bin, server=degraded)}"')
    real = Stopwatch.time

    def on_a_busy_gpu(watch, request):
        if watch.server.launch.variant == "candidate":
            reading = {"least": 1, "floor": 0, "total": 2, "throttled": True, "foreign": 1}
            b.session.hosts.telemetry.add(0, {"gpu0": reading}, {})
        return real(watch, request)

    monkeypatch.setattr(Stopwatch, "time", on_a_busy_gpu)
    flags = {(row["variant"], row["flags"]) for row in speed(b.rig, budget=0.001).tables["samples"]}
    assert flags == {("baseline", DEGRADED), ("candidate", f"{FOREIGN}, {THROTTLED}")}


def test_speed_does_not_count_where_the_output_is_degenerate(bench):
    needs.language()
    b = bench(SMALL + 'model = "builtin:smollm2"\nvariants.candidate.args = "--logit-bias 30+100"')
    with pytest.raises(RigFault) as fault:
        speed(b.rig, "candidate", "baseline", metrics=["decode"], generated=64)
    assert (fault.value.finding.cause, fault.value.finding.verdict) == (Cause.DEGENERATE_OUTPUT, Verdict.FAIL)
    assert not b.test.results[0].metrics


@pytest.mark.parametrize(("exact", "verdict"), [("true", "inconclusive"), ("false", "faster")])
def test_a_faster_candidate_that_answers_otherwise_does_not_pass(bench, scripted, exact, verdict):
    b = bench(SMALL + f'variants.candidate = {{ args = "--rope-freq-base 3", exact = {exact} }}')
    scripted(slowed("decode", 2))
    made_up = Pairs.take

    def answer_for_real(pairs, order, *rest):
        for side in (side for side in order if not side.answer):
            pairs.boot(side)
        return made_up(pairs, order, *rest)

    Pairs.take = answer_for_real  # `scripted` puts the original back
    result = speed(b.rig, metrics=["decode"], pairs=8)
    assert verdicts(result) == {"decode 16": verdict}
    assert ("gives another answer" in str(result.ratios["candidate"]["decode 16"])) == (exact == "true")


def test_a_prefill_at_depth_must_start_from_the_cache(bench, at_each_boot):
    b = bench(SMALL)

    @at_each_boot
    def forgetful(server):
        complete = server.complete
        server.complete = lambda *a, **k: complete(*a, **k | {"cache_prompt": False})

    with pytest.raises(RigFault, match=r"cache-not-reused.*baseline: prefill 32 at 96") as fault:
        speed(b.rig, depths=[96])
    assert fault.value.finding.verdict is Verdict.ERROR


def test_streams_that_never_overlap_are_not_timed_as_concurrent(bench, monkeypatch):
    monkeypatch.setattr("pytest_rig.checks.speed.workload.side_by_side", lambda send, slots: list(map(send, slots)))
    with pytest.raises(RigFault, match="no-overlap"):
        speed(bench(SMALL).rig, metrics=["decode"], concurrency=[2])


def test_work_that_the_launch_cannot_hold_is_refused(bench):
    b = bench(SMALL)
    with pytest.raises(InputError, match=r"perf.concurrency: 3 requests"):
        speed(b.rig, concurrency=[3])
    with pytest.raises(RigFault, match="context-overflow"):
        speed(b.rig, prefill=[4096])
    with pytest.raises(InputError, match=r"speed\(metrics=...\)"):
        speed(b.rig, metrics=["prefil"])
    with pytest.raises(InputError, match="did you mean 'margin'"):
        speed(b.rig, margn=0.1)
    with pytest.raises(NotApplicable, match="no variant 'control'"):
        speed(b.rig, "control")


def test_llama_bench_gives_the_samples_over_the_workers(bench):
    b = bench('args = "-ts 1,3 -fa on -nkvo -ot ffn_up=CPU -ot ffn_down=CPU"\nperf = { prefill = [32], pairs = 2 }')
    result = speed(b.rig, source="llama-bench", depths=[0, 16], generated=8, repeats=1)
    assert list(verdicts(result)) == ["prefill 32", "decode 8", "prefill 32 at 16", "decode 8 at 16"]
    assert all(row["server"] > 0 for row in result.tables["samples"])
    assert len(b.session.boots) == 2 + 4  # a server first shows that each side's output is sound
    log = (b.session.hosts.folder / "boot-003" / "llama-bench.log").read_text()
    row = json.loads(log[log.index('{"build_commit"') :].partition("\n")[0])
    ran_with = [row[key] for key in ("tensor_split", "flash_attn", "no_kv_offload", "tensor_buft_overrides")]
    assert ran_with == ["1.00/3.00", 1, True, "ffn_up=CPU;ffn_down=CPU"]


def test_llama_bench_cannot_pass_a_difference_that_it_does_not_take(bench, monkeypatch):
    b, rng = bench(SMALL + 'variants.candidate.args = "--cache-ram 0"'), random.Random(0)

    def steady(rig, side, launch, work, cases):
        if not side.samples:
            sampling.bench_once(rig, side, launch, work, cases)
        return Sample(0, {case: [rng.gauss(100, 0.1)] for case in cases})

    monkeypatch.setattr(loop, "bench_once", steady)
    (finding,) = speed(b.rig, source="llama-bench", pairs=8).findings
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "would be equivalent, but the two sides differ in --cache-ram" in finding.lines[0]


def test_a_default_prompt_that_a_slot_cannot_hold_is_left_out_and_a_given_one_is_not(bench):
    rig = bench().rig
    works = rig.config.perf, rig.config.perf.model_copy(update={"prefill": (4096,)})
    assert [loop._within_context(rig, rig.plan(), work).prefill for work in works] == [(512, 2048), (4096,)]


def test_a_bad_boot_that_a_pass_sets_aside_is_noted(bench, scripted):
    booted = scripted(lambda variant, case: 50 if len(booted) == 2 else 100, noise=0.002)
    result = speed(bench().rig, metrics=["decode"])
    assert result.findings == []
    assert re.match(r"1 of 11 boots of candidate were far slower .* may be chance", result.notes[0])


def test_a_slowdown_in_one_boot_of_five_is_not_trimmed_away(bench, scripted):
    booted = scripted(lambda variant, case: 50 if variant == "candidate" and booted.count(variant) % 5 == 0 else 100)
    (finding,) = speed(bench().rig, metrics=["decode"], margin=0.01).findings
    assert (finding.cause, finding.key) == (Cause.SLOWER, "slow-boots")
    assert finding.size == pytest.approx(1 / 6, abs=0.02)


def test_the_rigs_bars_on_log_events_hold_while_it_is_timed(bench):
    b = bench(SMALL + 'logs.events.tasks = "processing task"\nbars.tasks.max = 0')
    assert ending(speed, b.rig, metrics=["decode"]).message.startswith("tasks is")


def test_a_boot_that_was_stopped_from_another_thread_starts_nothing_more(bench):
    b = bench(SMALL)
    b.session.take()
    deployment = boot.prepare(b.session.lease, b.rig.plan(), 1)
    stop(deployment)
    assert "was stopped while it booted" in ending(boot.start_workers, deployment).message
    assert all(process.exited.wait(30) for process in deployment.processes.values())
