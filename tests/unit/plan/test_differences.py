"""A candidate that the command line has changed, and how it then differs from the baseline."""

from pathlib import Path

import pytest

from pytest_rig import InputError
from pytest_rig.checks.parity.answers import Strictness
from pytest_rig.config.candidate import with_changed_candidate
from pytest_rig.config.load import parse_config
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Request, resolve


def load(candidate=""):
    text = f'[rigs.a]\nmodel = "/m.gguf"\nargs = "-c 512"\nvariants.candidate = {{ bin = "/b"{candidate} }}'
    config = parse_config(text, Path("/rigs.toml"))
    return config.gates["gate_release"].defaults(config.rig("a"))


def sides(rig):
    return [resolve(rig, Request(variant)) for variant in ("baseline", "candidate")]


def test_the_unchanged_launch_becomes_the_baseline_and_keeps_its_own_flags():
    rig = with_changed_candidate(load(', args = "-t 2"'), "--ctx-size 1024 --alias '${NOT_EXPANDED}'", None)
    old, new = sides(rig)
    assert old.server.flags.argv == ["-c", "512", "-t", "2"]
    assert (new.server.flags.value("-t"), new.server.flags.value("--alias")) == ("2", "${NOT_EXPANDED}")
    assert "-c 512 -> --ctx-size 1024" in Differences.between(old, new).changes.values()
    assert rig.build.same_binaries


@pytest.mark.parametrize(
    ("args", "model", "expected"),
    [
        ("--ctx-size 512", None, set()),
        ("--a-forks-flag 1", None, set()),
        ("-c 1024", None, {"memory"}),
        ("--cache-type-k q8_0", None, {"memory", "predictions"}),
        ("--chat-template llama3", None, {"the_prompt"}),
        (None, "other.gguf", {"memory", "traffic", "predictions", "the_prompt"}),
    ],
)
def test_a_change_excuses_only_what_it_is_meant_to_change(args, model, expected):
    differences = Differences.between(*sides(with_changed_candidate(load(), args, model)))
    kinds = ("memory", "traffic", "predictions", "the_prompt")
    assert {kind for kind in kinds if getattr(differences, f"change_{kind}")} == expected


@pytest.mark.parametrize("args", ["", "8192", "-c '8192"])
def test_what_is_no_flag_is_refused(args):
    with pytest.raises(InputError, match="--rig-candidate-args"):
        with_changed_candidate(load(), args, None)


@pytest.mark.parametrize(
    ("keys", "is_measured"),
    [("", True), (", exact = false", True), (", exact = true", False), (", tolerances.logprob = 1", False)],
)
def test_a_release_measures_rounding_unless_the_user_has_said_what_may_differ(keys, is_measured):
    old, new = sides(with_changed_candidate(load(keys), "-t 1", None))
    assert Strictness.of(old, new).measures_rounding == is_measured
    assert not Strictness.of(new, new).measures_rounding, "as in cell A, where both sides run the same binaries"
