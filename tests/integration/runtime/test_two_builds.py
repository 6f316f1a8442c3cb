"""Two different builds. A second tree takes minutes to build, so the pinned one plays it."""

import pytest
from faults import altered_model, copied_bin, proxied_bin
from support import ending

from pytest_rig import Cause, parity, state_parity

HYBRID = 'model = "builtin:tiny-hybrid"\nsizes.lengths = [1, 33]\nworkers = []\nunset = "-ts"\n'


@pytest.mark.parametrize("fault", ["state-v4", "state-v4-opaque"])
def test_states_of_two_versions_are_compared_by_tensor_or_else_by_behaviour(bench, sandbox, fault):
    folder = proxied_bin(sandbox / "bin", fault)
    altered = altered_model(sandbox / "altered.gguf", "tiny-hybrid", "blk.1.ssm_a", 1.01)
    b = bench(
        HYBRID + f"variants.candidate.bin = '{folder}'\nvariants.bad = {{ bin = '{folder}', model = '{altered}' }}"
    )
    same = state_parity(b.rig)
    b.judge(same)
    assert any("bytes were not compared" in note for note in same.notes) is (fault == "state-v4-opaque")
    assert ending(b.judge, state_parity(b.rig, candidate="bad")).cause is Cause.PARITY_BROKEN


@pytest.mark.parametrize(("args", "is_near"), [("-fa off", True), ("--rope-freq-base 1000", False)])
def test_builds_that_part_at_a_near_tie_are_told_how_to_accept_it(bench, sandbox, args, is_near):
    other = copied_bin(sandbox / "bin", ("libllama.", lambda data: data + b"\0"))
    b = bench(f"workers = []\nunset = '-ts'\nvariants.candidate = {{ bin = '{other}', args = '{args}' }}")
    finding = ending(b.judge, parity(b.rig, lengths=[96] * (60 if is_near else 4)))
    assert finding.cause is Cause.PARITY_BROKEN
    assert ("only at near ties" in finding.message) is ("set `exact = false`" in finding.message) is is_near


def test_the_default_of_a_flag_that_we_set_ourselves_is_not_relied_on(bench, sandbox):
    def other_defaults(data):
        for text in (b"port to listen", b"read/write timeout in seconds"):
            data = data.replace(text + b" (default: %d)", text + b" (default:  7)")
        return data

    other = copied_bin(sandbox / "bin", ("libllama-common.", other_defaults))
    b = bench(f"workers = []\nunset = '-ts'\nvariants.candidate.bin = '{other}'")
    b.serve("baseline")
    b.serve()
    assert b"port to listen (default:  7)" in (other / "libllama-common.so").read_bytes()
    (change,) = b.session.provenance.upgrade["changes"]
    assert ("--timeout from" in change, "--port" in change) == (True, False)
