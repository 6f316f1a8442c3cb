"""A gate's declaration, and what follows from it."""

import re
from pathlib import Path

import pytest
from support import REPOSITORY

from pytest_rig.config.gates import STANDARD_GATES, release_stages
from pytest_rig.config.load import parse_config


def load(tables="", rig=""):
    config = parse_config(f'{tables}\n[rigs.a]\nmodel = "m"\n{rig}', Path("rigs.toml"))
    return config.gates, config.rig("a")


def test_no_other_code_knows_a_gate_by_name():
    quoted = re.compile("|".join(f"[\"']{name}[\"']" for name in STANDARD_GATES))
    sources = (REPOSITORY / "pytest_rig").rglob("*.py")
    assert [path.name for path in sources if quoted.search(path.read_text())] == ["gates.py"]


def test_the_release_needs_every_gate_that_does_not_need_it():
    gates, _ = load('[gates.mine]\n[gates.later]\nneeds = ["gate_release"]')
    assert {"gate_soak", "gate_api", "mine"} <= set(gates["gate_release"].needs)
    assert "later" not in gates["gate_release"].needs


def test_a_users_table_changes_only_the_keys_that_it_has():
    gates, rig = load('[gates.gate_perf]\ntitle = "Fast enough"')
    assert (gates["gate_perf"].title, gates["gate_perf"].needs) == ("Fast enough", ("gate_r",))
    assert gates["gate_perf"].required(rig)


@pytest.mark.parametrize(
    ("tables", "rig", "gate", "is_required"),
    [
        ("", "", "gate_quality", True),
        ("", "", "gate_router", False),
        ("", 'router = { models_dir = "models" }\nserved_model = "m"', "gate_router", True),
        ("[gates.mine]", "", "mine", False),
        ("[gates.mine]\nrequired = true", "", "mine", True),
    ],
)
def test_what_a_release_needs_follows_from_the_declaration_and_the_launch(tables, rig, gate, is_required):
    if "router" in rig:
        config = parse_config(f"[rigs.a]\n{rig}", Path("rigs.toml"))
        gates, loaded = config.gates, config.rig("a")
    else:
        gates, loaded = load(tables, rig)
    assert gates[gate].required(loaded) == is_required


@pytest.mark.parametrize(("rig", "last"), [("", "gate_promote"), ('soak.duration = "8h"', "gate_soak")])
def test_a_release_runs_the_cheap_gates_first_and_none_before_those_that_it_needs(rig, last):
    gates, loaded = load(rig=rig)
    stages = release_stages(gates, loaded)
    assert max(stages, key=stages.get) == last
    assert stages["gate_b"] < stages["gate_r"] < stages["gate_api"] == stages["gate_cost"] < stages["gate_g"]
    assert stages["gate_g"] < stages["gate_release"] < stages["cell_a"] < stages["cell_e"] < stages["gate_perf"]


def test_the_releases_defaults_leave_the_users_settings_alone():
    gates, rig = load()
    plain = gates["gate_release"].defaults(rig)
    assert (plain.perf.shared_boots, plain.quality.optional) == (True, True)
    own = gates["gate_release"].defaults(load(rig="perf.shared_boots = false\nquality.chunks = 2")[1])
    assert (own.perf.shared_boots, own.quality.optional) == (False, False)
