"""What the client's errors say, and their keys."""

import pytest

from pytest_rig.llama.client import Disconnected, Refused


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/completion", "/completion"),
        ("/props?model=wren", "/props"),
        ("/upstream/wren/props", "/props"),
        ("/slots/3?action=save", "/slots/save"),
    ],
)
def test_a_key_has_the_route_and_the_status_and_nothing_that_varies(path, route):
    assert Refused(path, 500, "at 0x7f3a").key == f"status[{route}]=500"
    assert Disconnected(path, "after 7 tokens").key == f"no-answer[{route}]"


def test_a_private_error_quotes_nothing_and_is_still_understood():
    body = '{"error": {"message": "quokka: Context size has been exceeded."}}'
    refused = Refused("/completion", 500, body, is_private=True)
    assert refused.is_context_overflow
    assert "quokka" not in f"{refused} {refused.body} {Disconnected('/completion', 'quokka', is_private=True)}"
