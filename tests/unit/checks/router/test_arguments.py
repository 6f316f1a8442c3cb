"""A child's arguments against its preset's."""

import pytest

from pytest_rig import Result
from pytest_rig.checks.router.router import _compare_arguments


@pytest.mark.parametrize(
    ("in_preset", "given", "is_right"),
    [
        ("builtin:tiny", "/cache/tiny.gguf", True),
        ("{w1},{w2}", "127.0.0.1:5001,127.0.0.1:5002", True),
        ("blk.[0-9]{2}=RPC0[{w1}]", "blk.[0-9]{2}=RPC0[127.0.0.1:5001]", True),
        ("blk.[0-9]{2}=CPU", "blk.[0-9]=CPU", False),
        ('{"think": false}', '{"think": true}', False),
        ("{w1},{w2}", "127.0.0.1:5001", False),
    ],
)
def test_only_what_we_fill_in_may_differ(in_preset, given, is_right):
    result = Result("Arguments")
    _compare_arguments(result, "chat", {"--flag": in_preset}, {"--flag": given})
    assert [finding.key for finding in result.findings] == ([] if is_right else ["wrong-argument[chat: --flag]"])
