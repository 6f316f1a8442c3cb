"""An unoptimised baseline proves nothing about an optimised candidate's speed."""

import subprocess

import pytest
from support import wrapper_bin

from pytest_rig import speed
from pytest_rig.agent.linux.host import defined_symbols
from pytest_rig.checks.speed import comparison
from pytest_rig.checks.speed.optimisation import _UNOPTIMISED_SYMBOLS
from pytest_rig.checks.speed.samples import Sample, Side, SpeedCase
from pytest_rig.checks.speed.summary import SpeedResult, conclude, track_name
from pytest_rig.stats.ratio import Ratio, Speed

DECODE = SpeedCase("decode", 64)
SOURCE = "#include <vector>\nstd::vector<int> copy(const std::vector<int> &numbers) { return numbers; }"


def test_builtin_is_known_as_unoptimised_behind_a_wrapper_too(bench, sandbox, llama_bin, monkeypatch):
    sides = []
    monkeypatch.setattr(comparison, "conclude", lambda result, found, *rest: sides.extend(found))
    wrapper = wrapper_bin(sandbox / "bin", llama_bin)
    rig = bench(f'workers = []\nunset = "-ts"\nvariants.candidate.bin = "{wrapper}"').rig
    speed(rig, metrics="decode", generated=8, prefill=[8], repeats=1, budget=0.01)
    assert [side.is_unoptimised for side in sides] == [True, True]


def test_an_optimised_library_is_not_taken_for_one(tmp_path):
    library = tmp_path / "libllama.so"
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=SOURCE, text=True, check=True)
    assert defined_symbols(str(library), [*_UNOPTIMISED_SYMBOLS, "copy"]) == ["copy"]


@pytest.mark.parametrize(
    ("baseline", "candidate", "keys"), [(True, False, ["speed-undecided"]), (True, True, []), (False, True, [])]
)
def test_a_pass_is_withheld_if_only_the_baseline_is_unoptimised(baseline, candidate, keys):
    samples = [Sample(boot, {DECODE: [100]}) for boot in range(3)]
    sides = [Side("baseline", samples, is_unoptimised=baseline), Side("candidate", samples, is_unoptimised=candidate)]
    ratios = {track_name(sides[1], DECODE): Ratio(Speed.EQUIVALENT, 3, 1.0, 0.98, 1.02, settled=True)}
    result = SpeedResult("speed")
    conclude(result, sides, [DECODE], ratios, 0.05, "perf.budget")
    assert [finding.key for finding in result.findings] == keys
