"""gate_soak, on real servers. The statistics also get made-up readings, as hours of traffic cannot be had here."""

import json
import random
import subprocess

import pytest
from faults import FAKES
from support import ending, wrapper_bin

from pytest_rig import Result, soak
from pytest_rig.checks.api.recording import recorded_requests
from pytest_rig.checks.soak import probe
from pytest_rig.checks.soak import run as soaking
from pytest_rig.checks.soak import usage as holdings
from pytest_rig.checks.soak.eviction import overfill_cache
from pytest_rig.llama.reading import Reading
from pytest_rig.record.folder import read_record
from pytest_rig.report.charts import draw_charts
from pytest_rig.stats.growth import growth

ALONE = """
workers = []
unset = "-ts"
sizes = { prompt = 48, generated = 4 }
"""
COUNTS = range(0, 3000, 30)


@pytest.fixture(scope="module")
def leaks(tmp_path_factory):
    path = tmp_path_factory.mktemp("leaks") / "leaks.so"
    subprocess.run(["cc", "-shared", "-fPIC", FAKES / "leaks.c", "-o", path, "-ldl"], check=True)
    return lambda fault: f'variants.candidate.env = {{ LD_PRELOAD = "{path}", FAULT = "{fault}" }}\n'


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(soaking, "_ENOUGH", 70)
    monkeypatch.setattr(holdings, "_FEWEST", 70)
    monkeypatch.setattr(probe, "_seconds", lambda reply: {probe._WHOLE: 1.0})


@pytest.mark.parametrize("seed", range(20))
def test_a_leak_is_told_from_noise_a_step_and_a_pool_that_fills(seed):
    rng = random.Random(seed)

    def fit(shape):
        return growth(COUNTS, [shape(count) + rng.gauss(0, 1000) for count in COUNTS])

    leak, level = fit(lambda count: 64 * count), fit(lambda count: 0)
    assert 32 < leak.low < leak.high < 96
    assert not leak.levels_off
    assert level.high < 16
    assert fit(lambda count: 200_000 * (count > 2000)).low < 0
    assert fit(lambda count: 64 * min(count, 900)).high < 16
    assert fit(lambda count: 400_000 * (1 - 0.999**count)).levels_off


def test_too_few_readings_give_no_rate():
    assert growth([], []) is None
    assert growth([10, 20, 30], [1, 2, 3]) is None


def test_a_cache_is_excused_only_up_to_its_limit():
    reading = Reading()
    for size, excused in (("12.500", 12.5), ("900,250", 64)):
        reading.feed(f"srv update:  - cache state: 3 prompts, {size} MiB (limits: 64.000 MiB, 8192 tokens, 9000 est)")
        assert reading.host_cache_mib == excused


def test_a_healthy_server_passes_while_its_cache_fills(bench, brief):
    made = bench(ALONE)
    made.judge(result := soak(made.rig))
    cached = [row["host cache"] for row in result.tables["soak"]]
    assert max(cached) > cached[0]
    assert result["growth_high[server memory]"] < 32
    assert {row["verdict"] for row in result.tables["growth in a thousand requests"]} == {"level"}


@pytest.mark.parametrize("slots", ["-np 2", "-np 2 --kv-unified"])
@pytest.mark.parametrize(("obeyed", "causes"), [(2, []), (-1, ["memory-growth"])])
def test_the_host_cache_is_filled_and_must_keep_to_its_limit(bench, sandbox, llama_bin, slots, obeyed, causes):
    wrapper_bin(sandbox / "bin", llama_bin, f'exec "$REAL" "$@" --cache-ram {obeyed}')
    server = bench(ALONE + f'args = "--cache-ram 2 {slots}"\nvariants.candidate.bin = "bin"').serve()
    overfill_cache(server, result := Result("cache"), 600)
    assert ([each.cause for each in result.findings], result.notes) == (causes, [])
    assert server.log.reading.host_cache.mib > 1.5


@pytest.mark.parametrize(("limit", "seconds"), [(2, 0), (10**8, 10**9)], ids=["no time", "no memory"])
def test_a_host_cache_that_cannot_be_filled_is_said_not_to_be(bench, limit, seconds):
    overfill_cache(bench(ALONE + f'args = "--cache-ram {limit}"').serve(), result := Result("cache"), seconds)
    assert not result.findings
    assert "eviction is not shown" in result.notes[0]


@pytest.mark.parametrize(("fault", "grows"), [("memory", "server memory"), ("files", "server files")])
@pytest.mark.sampled(2)
def test_growth_fails_with_its_rate_and_leaves_the_requests(bench, brief, leaks, fault, grows):
    made = bench(ALONE + leaks(fault))
    finding = ending(made.judge, result := soak(made.rig))
    assert (finding.cause, finding.process) == ("memory-growth", "server")
    assert f"{grows} grows by" in finding.message
    assert ("the floor is" in finding.message) == (fault == "memory")
    assert 200 < result[f"growth[{grows}]"] < 400
    bodies = [each.body for each in recorded_requests(made.test.folder / "00-requests.jsonl")]
    assert any("tools" in body for body in bodies)
    assert any(len(body["messages"]) > 3 for body in bodies)


def test_a_crash_ends_it_and_the_record_has_the_charts(project, leaks):
    project.shipped_tests()
    project.rig(ALONE + leaks("crash"))
    run = project.run("-m", "gate_soak", "--rig-soak=10min")
    assert run.ending("nothing_grows") == ("fail", "server-died", "server")
    (requests,) = run.folder.glob("logs/t/test-*/00-requests.jsonl")
    assert all("messages" in json.loads(line) for line in requests.read_text().splitlines())
    record = read_record(run.folder)
    assert "soak" in [chart.title for chart in draw_charts(record, run.folder)[0]]
    record.tests[0].steps = []  # as a killed run leaves it
    assert "soak" in [chart.title for chart in draw_charts(record, run.folder)[0]]


def test_too_short_a_soak_is_no_pass(bench):
    made = bench(ALONE)
    finding = ending(made.judge, soak(made.rig, 0.01))
    assert finding.verdict == "inconclusive"
    assert "too few" in finding.message


def altered(monkeypatch, server_type, name, change):
    real = getattr(server_type, name)
    monkeypatch.setattr(server_type, name, lambda self, *args, **more: change(self, real, *args, **more))


def test_a_probe_that_changes_its_answer_fails(bench, monkeypatch):
    made = bench(ALONE)

    def drifts(server, real, prompt, *args, **more):
        return real(server, prompt[:-9] if made.test.tokens > 100 else prompt, *args, **more)

    altered(monkeypatch, soaking.Server, "complete", drifts)
    assert ending(soak, made.rig).cause == "parity-broken"


def test_a_probe_that_has_slowed_down_fails_the_soak(bench, brief, monkeypatch):
    made = bench(ALONE)
    monkeypatch.setattr(holdings.Standing, "is_flat", True)

    def took(has_aged):
        return {probe._WHOLE: 1.0 + has_aged * made.test.tokens}

    monkeypatch.setattr(probe.Probe, "_time", lambda self, server: took(server.deployment.number == 1))
    monkeypatch.setattr(probe, "_seconds", lambda reply: took(True))
    assert [each.cause for each in soak(made.rig).findings if each.cause] == ["slower"]


@pytest.mark.parametrize("can_erase", [True, False])
def test_the_probe_is_never_timed_beside_full_slots(bench, brief, monkeypatch, can_erase):
    """In a unified cache they would slow it, as they do not on a fresh boot."""
    made, held = bench(ALONE + 'args = "-np 3 --kv-unified --no-cache-idle-slots --cache-ram 1"'), []
    monkeypatch.setattr(holdings.Standing, "is_flat", True)
    if not can_erase:
        monkeypatch.setattr(soaking, "erase_slots", lambda deployment: False)

    def looks(_, real, server):
        held.extend(slot.get("n_prompt_tokens", 0) for slot in server.call("/slots")[1:])
        return real(_, server)

    altered(monkeypatch, probe.Probe, "_ask", looks)
    soak(made.rig)
    assert max(held) <= 3


def test_another_conversations_word_in_a_reply_is_a_leak(bench, monkeypatch):
    made = bench(ALONE)

    def tells(server, real, path, body=None):
        reply = real(server, path, body)
        if isinstance(reply, dict) and "choices" in reply:
            reply["choices"][0]["message"]["content"] = " ".join(server.issued)
        return reply

    altered(monkeypatch, soaking.Server, "call", tells)
    assert ending(soak, made.rig).cause == "leak"


@pytest.mark.parametrize("value", ["0", "soon", "10"])
def test_a_bad_duration_is_refused(project, value):
    project.rig()
    run = project.run(f"--rig-soak={value}")
    assert run.code == 4
    assert "--rig-soak" in run.output
