"""The soak on real servers."""

import subprocess

import pytest
from faults import FAKES
from support import ending, wrapper_bin

from pytest_rig import Result, soak
from pytest_rig.checks.api.recording import recorded_requests
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.comparison import Comparison, compare
from pytest_rig.checks.soak import leaks as growing
from pytest_rig.checks.soak import passive, probe, usage
from pytest_rig.checks.soak import run as soaking
from pytest_rig.checks.soak.eviction import overfill_cache
from pytest_rig.runtime.allowance import Allowance

ALONE = """
workers = []
unset = "-ts"
sizes = { prompt = 48, generated = 4 }
"""


@pytest.fixture(scope="module")
def leaks(tmp_path_factory):
    path = tmp_path_factory.mktemp("leaks") / "leaks.so"
    subprocess.run(["cc", "-shared", "-fPIC", FAKES / "leaks.c", "-o", path, "-ldl"], check=True)
    return lambda fault: f'variants.candidate.env = {{ LD_PRELOAD = "{path}", FAULT = "{fault}" }}\n'


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(soaking, "_ENOUGH", 70)
    monkeypatch.setattr(growing, "_FEWEST", 70)
    monkeypatch.setattr(probe, "_seconds", lambda reply: {probe.WHOLE: 1.0})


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


def test_too_short_a_soak_is_no_pass(bench):
    made = bench(ALONE)
    finding = ending(made.judge, soak(made.rig, 0.01))
    assert finding.verdict == "inconclusive"
    assert "too few" in finding.message
    assert finding.message.endswith("more than the 0.01 s that were asked for (--rig-soak)")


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
    monkeypatch.setattr(growing.Trend, "is_flat", True)

    def took(has_aged):
        return {probe.WHOLE: 1.0 + has_aged * made.test.tokens}

    monkeypatch.setattr(probe.Probe, "_time", lambda self, server: took(server.deployment.number == 1))
    monkeypatch.setattr(probe, "_seconds", lambda reply: took(True))
    assert [each.cause for each in soak(made.rig).findings if each.cause] == ["slower"]


@pytest.mark.parametrize("can_erase", [True, False])
def test_the_probe_is_never_timed_beside_full_slots(bench, brief, monkeypatch, can_erase):
    """In a unified cache they would slow it, as they do not on a fresh boot."""
    made, held = bench(ALONE + 'args = "-np 3 --kv-unified --no-cache-idle-slots --cache-ram 1"'), []
    monkeypatch.setattr(growing.Trend, "is_flat", True)
    if not can_erase:
        for module in (soaking, usage):
            monkeypatch.setattr(module, "erase_slots", lambda deployment: False)

    def looks(_, real, server):
        held.extend(slot.get("n_prompt_tokens", 0) for slot in server.call("/slots")[1:])
        return real(_, server)

    altered(monkeypatch, probe.Probe, "ask", looks)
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


def with_other_checks(made, monkeypatch, requests):
    """Limits the allowance, and sends each boot some requests between the soak's two readings."""
    made.test.allowance = Allowance(2, 600, 25)

    def send(server, rng):
        for _ in range(requests):
            server.complete(prose.prompt(server, rng, 32), 1)

    others = Comparison(send, lambda *_: Result("Other checks"))
    monkeypatch.setattr(passive, "compare", lambda rig, *ours: compare(rig, *ours, others))


@pytest.mark.parametrize(("fault", "found"), [("none", []), ("memory", ["growth[server memory]"])])
def test_where_time_is_short_other_checks_requests_show_a_leak(bench, leaks, monkeypatch, fault, found):
    made = bench(ALONE + leaks(fault))
    with_other_checks(made, monkeypatch, 100)
    result = soak(made.rig)
    assert [finding.key for finding in result.findings] == found
    assert (result["requests"], len(made.session.boots), result.changes) == (100, 2, [])
    assert "a leak in a process of under 164 KiB a request could not have been seen" in result.notes[0]


def test_a_buffer_that_only_the_candidate_fills_is_no_leak(bench, leaks, monkeypatch):
    made = bench(ALONE + leaks("pool"))
    with_other_checks(made, monkeypatch, 20)
    result = soak(made.rig)
    assert (result.findings, result["extra_growth[server memory]"] > 30) == ([], True)
    assert result.changes[0].endswith("and then no further")
