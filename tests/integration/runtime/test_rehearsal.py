"""Finding a stand-in that boots beside production."""

import pytest
from faults import ON_A_CARD
from support import wrapper_bin

from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.runtime import rehearsal
from pytest_rig.runtime.rehearsal import find_stand_in


def test_it_uses_no_card_and_is_of_the_real_models_kind(cards, production, bench):
    b = bench(ON_A_CARD + 'model = "builtin:tiny-hybrid"\n' + production.table())
    find_stand_in(b.session, b.test)
    live = b.session.live
    assert {command.env["CUDA_VISIBLE_DEVICES"] for command in live.commands} == {""}
    assert "qwen35" in live.logs["server"].path.read_text()
    assert production.steps == []


def test_where_a_host_has_no_room_production_is_stopped_first(production, bench, monkeypatch):
    monkeypatch.setattr(rehearsal, "_ROOM", 1 << 50)
    b = bench('workers = []\nunset = "-ts"\n' + production.table())
    find_stand_in(b.session, b.test)
    assert production.steps == ["stop"]
    assert "had no room beside it" in b.session.lease.notes[-1]


def test_a_variable_that_needs_the_real_rig_is_left_out(bench, sandbox, llama_bin):
    folder = wrapper_bin(sandbox / "bin", llama_bin, server='[ -n "$NEEDS_A_CARD" ] && exit 1\nexec "$REAL" "$@"')
    b = bench(f'workers = []\nunset = "-ts"\nvariants.candidate = {{ bin = "{folder}", env.NEEDS_A_CARD = "1" }}')
    assert find_stand_in(b.session, b.test).variants["candidate"].env == {}


def test_there_is_none_if_the_baseline_cannot_run_one(bench, sandbox, llama_bin):
    folder = wrapper_bin(sandbox / "bin", llama_bin, server="exit 1")
    b = bench(f'workers = []\nunset = "-ts"\nvariants.baseline.bin = "{folder}"')
    with pytest.raises(NotApplicable, match="does not boot with a generated model"):
        find_stand_in(b.session, b.test)
