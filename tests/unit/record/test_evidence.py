"""Secrets are masked in the record, even where a finding's key has taken one up."""

from pytest_rig.agent.secrets import Secrets
from pytest_rig.record.evidence import masked


def test_a_key_that_was_made_from_a_line_with_a_secret_becomes_a_digest():
    secrets = Secrets()
    secrets.add("Sk-Wren-51C7")
    telling = {"key": "bad-argument[sk-wren-51c7]", "message": "refused", "lines": ["invalid: Sk-Wren-51C7"]}
    plain = {"key": "assert[x.cpp: n > 0]", "message": "aborted", "lines": ["x.cpp:1: n > 0"]}
    record = masked({"steps": [{"findings": [telling, plain]}]}, secrets)
    assert "wren" not in str(record).lower()
    assert record["steps"][0]["findings"][1] == plain
