"""Two different builds. A second tree takes minutes to build, so the pinned one plays it."""

import pytest
from faults import altered_model, copied_bin, proxied_bin
from support import ending

from pytest_rig import Cause, parity, state_parity
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags
from pytest_rig.runtime.changes import BuildFacts, upgrade

HYBRID = 'model = "builtin:tiny-hybrid"\nsizes.lengths = [1, 33]\nworkers = []\nunset = "-ts"\n'
HELP = """\
-c,    --ctx-size N                     size of the prompt context (default: {})
--old-flag                              {}
--unused N                              {}
"""


def build(name, rpc="7.0.0", state=3, usage=("4096", "helps", "helps"), args="--old-flag"):
    return BuildFacts(name, [name], Abilities(HELP.format(*usage)), Flags.parse(args.split()), rpc, state)


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ({"rpc": "10.0.2"}, "from 7.0.0 to 10.0.2: the server and every worker must be upgraded together"),
        ({"rpc": "7.1.0"}, "upgrade the server before its workers"),
        ({"state": 4}, "from version 3 to 4: slots saved by the baseline no longer load"),
        ({"state": None}, "is not known"),
        ({"usage": ("0", "helps", "helps")}, "--ctx-size from 4096 to 0"),
        ({"usage": ("4096", "the argument has been removed", "helps")}, "launch that are gone: --old-flag"),
        ({"usage": ("4096", "helps", "the argument has been removed")}, "does not use: --unused"),
    ],
)
def test_each_change_is_told_to_the_owner(new, words):
    (change,) = upgrade(build("a"), build("b", **new))["changes"]
    assert words in change


def test_one_build_is_no_upgrade_and_a_default_that_the_launch_sets_is_no_change():
    assert upgrade(build("a"), build("a", state=4)) == {}
    assert upgrade(build("a"), build("b", usage=("0", "helps", "helps"), args="-c 512"))["changes"] == []


def test_the_summary_begins_with_what_the_upgrade_changes(project):
    project.shipped_tests()
    proxied_bin(project.folder / "bin", "state-v4")
    project.rig(HYBRID + 'variants.candidate.bin = "bin"')
    run = project.run("-k", "saved_state")
    assert run.ending("saved_state")[0] == "pass"
    top = "\n".join((run.folder / "summary.md").read_text().splitlines()[:8])
    for text in (top, run.output):
        assert "from 0c1e57098 to 0c1e57098" in text
        assert "version 3 to 4" in text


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
