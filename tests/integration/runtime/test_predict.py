"""Predicted memory is what the launch then takes."""

import pytest
from support import wrapper_bin

from pytest_rig import provision
from pytest_rig.config.units import MIB
from pytest_rig.runtime.predict import predict


def predicted(b, **overrides):
    launch = b.rig.plan(**overrides)
    with b.rig.workers_only(launch) as deployment:
        return predict(b.session.hosts, launch, deployment.endpoints)


def taken(b, **overrides):
    """Weights that are mapped from their file count as free memory."""
    places = b.serve(**overrides).placement
    return sum(each.kv_mib + each.model_mib * (place != "host") for place, each in places.items())


@pytest.mark.parametrize(
    "overrides",
    [
        {"args": "-c 65536"},
        {"args": "--kv-unified-per-slot 16384", "unset": "-c -np"},
        {"args": "--kv-unified-per-slot 16384 -kvu -np 3", "unset": "-c"},
        {"args": "-c 65536 --spec-type draft-simple -md DRAFT"},
    ],
    ids=lambda overrides: overrides["args"],
)
def test_weights_and_cache_are_predicted(bench, overrides):
    b = bench()
    overrides = overrides | {"args": overrides["args"].replace("DRAFT", str(provision.builtin_model("tiny?layers=2")))}
    assert predicted(b, **overrides).certain["host"] / MIB == pytest.approx(taken(b, **overrides), abs=6)


def test_a_split_by_tensor_takes_what_one_by_layer_does(bench):
    b = bench('args = "-c 65536"')
    by_layer, by_tensor = (predicted(b, args=f"-sm {mode}").certain["host"] / MIB for mode in ("layer", "tensor"))
    assert by_layer > 100
    assert by_tensor == pytest.approx(by_layer, abs=6)


def test_a_projector_counts_with_its_size(bench, sandbox):
    (sandbox / "projector.gguf").write_bytes(b"GGUF" + bytes(40 * MIB))
    b = bench()
    more = predicted(b, args="--mmproj projector.gguf").certain["host"] - predicted(b).certain["host"]
    assert more == pytest.approx(40 * MIB, abs=8)


def test_what_cannot_be_predicted_is_named(bench):
    assert predicted(bench(), args="--spec-type draft-mtp").left_out == ["the cache of the model's own draft layers"]


def refusals_and_warnings(b, room_mib, **overrides):
    floor = 1024 * MIB
    refusals, warnings = predicted(b, **overrides).against({"host": floor + room_mib * MIB}, {"host": floor})
    return len(refusals), len(warnings)


@pytest.mark.parametrize(
    "overrides",
    [{"unset": "-c"}, {"args": "-c 262144 --mlock"}, {"env": {"GGML_CUDA_ENABLE_UNIFIED_MEMORY": "1"}}],
    ids=["--fit", "no doubt", "managed memory"],
)
def test_on_unified_memory_an_overrun_is_refused(bench, overrides):
    b = bench('workers = []\nunset = "-ts"\nargs = "-c 262144"\nserver.memory = "unified"')
    assert refusals_and_warnings(b, 50, **overrides) == (1, 0)


@pytest.mark.parametrize(("memory", "expected"), [('server.memory = "unified"', (1, 0)), ("", (0, 1))])
def test_a_forks_flag_excuses_an_overrun_except_on_unified_memory(bench, memory, expected):
    b = bench(f'workers = []\nunset = "-ts"\nargs = "-c 262144"\n{memory}')
    assert refusals_and_warnings(b, 50, args="--kv-stream-stage-mib 64") == expected


def test_on_unified_memory_a_context_that_fit_will_shrink_is_counted_as_shrunk(bench, sandbox, llama_bin):
    """The tool's own choice depends on the memory of the machine, so a script gives one."""
    folder = wrapper_bin(sandbox / "bin", llama_bin)
    real = f'case " $* " in *" -fitp "*|*" --help "*) exec {llama_bin}/llama-fit-params "$@";; esac'
    (folder / "llama-fit-params").write_text(f"#!/bin/sh\n{real}\necho '-c 4096 -ngl -1'\n")
    (folder / "llama-fit-params").chmod(0o755)
    b = bench(f'workers = []\nunset = "-ts -c"\nserver.memory = "unified"\nvariants.candidate.bin = "{folder}"')
    assert refusals_and_warnings(b, 50)[0] == 0
