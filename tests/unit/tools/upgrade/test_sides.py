"""Which launch and which files the two sides of an upgrade get."""

from pathlib import Path

import pytest

from pytest_rig.checks.parity.answers import Strictness
from pytest_rig.config.load import parse_config
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.tools.upgrade.sides import with_production_on_both_sides


def sides(text, **builds):
    config = parse_config(f'[rigs.t]\nmodel = "/m.gguf"\n{text}', Path("/project/rigs.toml"))
    (rig,) = with_production_on_both_sides(config, "t", builds).select("t", builds)
    return [resolve(rig, Request(variant)) for variant in ("baseline", "candidate")]


def test_both_sides_get_the_launch_of_the_variant_that_starts_from_the_link():
    old, new = sides(
        """
        upgrade.link = "/srv/current"
        variants.baseline = { bin = "/srv/ancient", args = "-c 1" }
        variants.candidate = { bin = "/srv/current/bin", args = "-c 2", commit = "abcdef0" }
        """,
        candidate="/srv/new",
    )
    assert (old.server.bin, new.server.bin) == ("/srv/current/bin", "/srv/new")
    assert old.server.flags.value("-c") == new.server.flags.value("-c") == "2"
    assert new.rig.variants["candidate"].commit is None


@pytest.mark.parametrize(
    ("given", "measures"), [("", True), ("exact = true", False), ("tolerances.logprob = 1", False)]
)
def test_an_upgrade_measures_rounding_unless_the_user_has_said_otherwise(given, measures):
    old, new = sides(f'measure_rounding = true\n[rigs.t.variants.candidate]\nbin = "/old"\n{given}', candidate="/new")
    assert Strictness.of(old, new).measures_rounding == measures


def test_with_no_link_production_is_the_baseline_and_a_worker_keeps_its_own_folder_there():
    old, new = sides(
        """
        workers = [{ name = "w", bin = { baseline = "/w/old", candidate = "/w/dev" } }]
        variants.baseline = { bin = "/old" }
        variants.candidate = { bin = "/dev", args = "--experiment" }
        """,
        candidate="/new",
    )
    assert [process.bin for process in (*old.owned, *new.owned)] == ["/old", "/w/old", "/new", "/new"]
    assert "--experiment" not in new.server.flags


@pytest.mark.parametrize(("folder", "libraries"), [("/srv/new/bin", "/srv/new/lib"), ("/srv/b9", "/srv/b9")])
def test_a_library_path_into_the_link_leads_into_each_sides_own_build(folder, libraries):
    old, new = sides(
        """
        upgrade.link = "/srv/current"
        env.LD_LIBRARY_PATH = "/srv/current/lib:/srv/current-cuda/lib"
        workers = [{ name = "w" }]
        variants.candidate.bin = "/srv/current/bin"
        """,
        baseline="/srv/old/bin",
        candidate=folder,
    )
    assert {process.env["LD_LIBRARY_PATH"] for process in old.owned} == {"/srv/old/lib:/srv/current-cuda/lib"}
    assert {process.env["LD_LIBRARY_PATH"] for process in new.owned} == {f"{libraries}:/srv/current-cuda/lib"}
