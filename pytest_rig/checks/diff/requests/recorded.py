"""The user's own requests, from the rig's `replay` file."""

from __future__ import annotations

import itertools

from pytest_rig.checks.api.recording import check_recording, recorded_requests
from pytest_rig.checks.api.replay import replayed_body
from pytest_rig.checks.diff.cases import Case, Request
from pytest_rig.checks.diff.requests import apis
from pytest_rig.config.rig import RigConfig

_MOST_REQUESTS = 200
_MOST_TOKENS = 16
"""The generated model would only babble up to any limit."""
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


def recorded_cases(rig: RigConfig) -> list[Case]:
    """A case for each request, or for an even sample of a long file. Each also asks which prompt it has become."""
    assert rig.replay
    path, count = check_recording(rig)
    every = -(-count // _MOST_REQUESTS)
    cases = []
    for request in itertools.islice(recorded_requests(path), 0, None, every):
        body = replayed_body(request)
        for name in _LIMITS:
            if isinstance(body.get(name), int):
                body[name] = min(body[name], _MOST_TOKENS)
        steps = Request(request.form.path, body), apis.LAST_SLOT
        traits = ("your recorded requests", request.form.path)
        cases.append(Case(f"line {request.line} of {path.name}", steps, traits, is_private=not rig.replay.show))
    return cases
