"""Cold and warm prefill on the real server."""

import pytest
from faults import proxied_bin
from support import ending

from pytest_rig import (
    Cause,
    at_least,
    prefill,
)
from pytest_rig.checks.common.greedy import greedy


@pytest.mark.parametrize(("model", "again"), [("tiny", 1), ("tiny-hybrid", 4)])
def test_prefill_is_cold_and_then_reused(bench, model, again):
    b = bench(f'model = "builtin:{model}"')
    run = prefill(b.serve(), tokens=300)
    b.judge(run, graphs_reused=at_least(1))
    assert (run.cold.timings["cache_n"], run.cold.timings["prompt_n"]) == (0, 300)
    assert run["reuse"] == (300 - again) / 300
    assert [name for name in run.metrics if "prefill_rate" in name] == ["prefill_rate"]
    assert run["prefill_rate"] == run.cold.timings["prompt_per_second"]


def test_prefill_with_the_cache_disabled_is_not_reused(bench):
    b = bench('variants.candidate.args = "--no-cache-prompt"')
    assert ending(b.judge, prefill(b.serve())).cause is Cause.CACHE_NOT_REUSED


def test_a_cached_prompt_is_never_counted_as_prefill(bench, sandbox):
    b = bench(f"variants.candidate.bin = '{proxied_bin(sandbox / 'bin', 'always-cached')}'")
    server = b.serve()
    run = greedy(server, [server.tokenize("The same words, twice over.")], 4)
    assert ending(b.judge, run).cause is Cause.NOT_COLD
    assert "prefill_rate" not in run.metrics
