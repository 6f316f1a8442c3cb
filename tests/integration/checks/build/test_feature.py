"""Log evidence of a feature."""

import pytest
from services import foreign_worker
from support import ending

from pytest_rig import NotApplicable, attention_modes, feature_evidence, tensor_overrides
from pytest_rig.runtime.allowance import Allowance


def test_a_restricted_shape_is_reported_as_restricted(bench):
    b = bench(
        "variants.candidate.args = '-lm none'\nfeature = { evidence = 'load_mode = none', processes = ['server'] }"
    )
    result = feature_evidence(b.serve())
    b.judge(result)
    assert result.notes == ["`feature.processes` leaves out w1, w2, so the feature was not sought there"]


def test_an_attached_worker_has_no_log_to_search_so_the_checks_do_not_apply(bench):
    with foreign_worker() as worker:
        b = bench(
            f"""
            workers = [{{ name = "w1", endpoint = "{worker.endpoint}" }}]
            unset = "-ts"
            feature.evidence = "load_mode"
            kv_types = [{{ k = "q8_0", v = "q8_0" }}]
            """
        )
        with pytest.raises(NotApplicable, match="cannot be seen in w1"):
            feature_evidence(b.serve())
        assert ending(b.judge, feature_evidence(b.serve(), expected=False)).process == "server"
        with pytest.raises(NotApplicable, match="cannot be seen in w1"):
            attention_modes(b.rig, b.config.kv_types[0])
        b.session.release()


@pytest.mark.parametrize(
    ("rule", "boots", "found"), [("ffn_up=CPU", 2, []), ("ffn_up=CPU,nothing=CPU", 1, ["moved-no-tensor[rule 2]"])]
)
def test_where_time_is_short_overrides_are_traced_only_if_the_rules_or_the_weights_differ(bench, rule, boots, found):
    changes = 'variants.baseline.args = "-ot ffn_up=CPU"\n'
    b = bench(changes + f'variants.candidate.args = "-ot {rule}"')
    b.test.allowance = Allowance(seconds=8)
    result = tensor_overrides(b.rig)
    assert ([finding.key for finding in result.findings], len(b.session.boots)) == (found, boots)
