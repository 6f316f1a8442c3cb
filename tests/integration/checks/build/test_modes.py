"""gate_modes: the shipped table holds on the real build, and each kind of expectation can be missed."""

import pytest
from support import REPOSITORY, wrapper_bin

from pytest_rig import Cause, InputError, RigFault, Verdict, launch_mode


def test_the_shipped_table_passes_with_the_hybrid_s_crash_as_a_known_failure(project):
    project.shipped_tests()
    run = project.run("rigtests/test_gate_modes.py", f"--rig-config={REPOSITORY / 'rigs.toml'}", rig="local")
    assert (run.code, run.record["rigs"]["local"]["gates"]["gate_modes"]) == (0, "pass")
    assert run.ending("tensor-hybrid]")[:2] == ("known-failure", "worker-died")
    assert [test["verdict"] for test in run.record["tests"]].count("pass") == len(run.record["tests"]) - 1 >= 14
    assert "perplexity" in run.test("one-device]")["metrics"]


def judged(bench, mode, more=""):
    b = bench(f"modes.it = {{ {mode} }}\n{more}")
    with pytest.raises(RigFault) as fault:
        b.judge(launch_mode(b.rig, "it"))
    return fault.value.finding


@pytest.mark.parametrize(
    ("mode", "cause", "message"),
    [
        ('boots.split = "tensor"', Cause.CONFIG_DRIFT, "split should be tensor, but is layer"),
        ('args = "-fa off", boots.flash_attn = true', Cause.CONFIG_DRIFT, "flash_attn should be True"),
        ('refused = "no such thing"', Cause.CONFIG_DRIFT, "but it booted"),
        ('args = "-sm row"', Cause.UNSUPPORTED, "does not support"),
        ('args = "-sm row", refused = "requires flash"', Cause.UNSUPPORTED, "expected a refusal with"),
        ('args = "-sm row", refused = "split buffers", cause = "bad-model"', Cause.UNSUPPORTED, "expected bad-model"),
        ('warns = ["graph reuse disabled"]', Cause.CONFIG_DRIFT, "no log has the expected warning"),
        ('env.LLAMA_GRAPH_REUSE_DISABLE = "1", never_warns = ["reuse disabled"]', Cause.CONFIG_DRIFT, "must not have"),
        ('args = "-sm tensor", model = "builtin:tiny-hybrid", refused = "GGML_ASSERT"', Cause.WORKER_DIED, "SIGABRT"),
    ],
)
def test_an_expectation_that_is_missed_fails(bench, mode, cause, message):
    finding = judged(bench, mode)
    assert (finding.cause, finding.verdict) == (cause, Verdict.FAIL)
    assert message in finding.message


def test_row_that_silently_runs_as_layer_is_drift(bench, tmp_path, llama_bin):
    folder = wrapper_bin(tmp_path / "bin", llama_bin, server='exec "$REAL" "$@" -sm layer')
    finding = judged(bench, 'args = "-sm row", refused = "split buffers"', f'variants.candidate.bin = "{folder}"')
    assert finding.cause is Cause.CONFIG_DRIFT
    assert "split by layer" in finding.message


def test_a_crash_after_the_right_words_is_no_refusal(bench, tmp_path, llama_bin):
    folder = wrapper_bin(tmp_path / "bin", llama_bin, server='"$REAL" "$@"; kill -SEGV $$')
    finding = judged(bench, 'args = "-sm row", refused = "split buffers"', f'variants.candidate.bin = "{folder}"')
    assert (finding.cause, finding.verdict) == (Cause.SERVER_DIED, Verdict.FAIL)


def test_what_the_log_does_not_show_is_not_taken_for_granted(bench):
    assert judged(bench, 'args = "-lv 1", boots.split = "layer"').cause is Cause.NOT_MEASURED


def test_another_perplexity_fails(bench):
    more = "modes.plain = {}\nquality = { context = 64, chunks = 2 }"
    finding = judged(bench, 'args = "-ctk q4_0", same_perplexity_as = "plain"', more)
    assert finding.cause is Cause.PARITY_BROKEN


def test_a_refusal_holds_a_second_time_without_a_second_boot(bench):
    b = bench('modes.row = { args = "-sm row", refused = "split buffers" }')
    b.judge(launch_mode(b.rig, "row"))
    b.test.deployments.clear()
    b.judge(launch_mode(b.rig, "row"))
    assert len(b.session.boots) == 1


def test_a_missing_model_is_the_rig_s_error_and_no_refusal(bench):
    finding = judged(bench, 'model = "absent.gguf", refused = "absent"')
    assert (finding.cause, finding.verdict) == (Cause.BAD_MODEL, Verdict.ERROR)


def test_an_unknown_mode_is_refused_by_name(bench):
    with pytest.raises(InputError, match="no mode 'tensr'; did you mean 'tensor'"):
        launch_mode(bench("modes.tensor = {}").rig, "tensr")
