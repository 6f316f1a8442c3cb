"""White space that means nothing: within JSON that a grammar has forced, and around the text of a chat with tools.

Builds differ in where their grammars allow a space, and their parsers in what they trim. Anywhere else, as in a plain
reply or in a call's arguments, white space is compared like any other character.
"""

from __future__ import annotations

import json

from pytest_rig.checks.diff.causes import Compared
from pytest_rig.checks.diff.differences import Difference, Kind

_TEXTS = ("content", "text", "delta")
_COUNTS = ("completion_tokens", "output_tokens", "total_tokens", "predicted_n", "tokens_predicted")


def differences_of_spacing(each: Compared) -> list[Difference]:
    """The differences of a case whose texts differ only in such white space, with the counts that follow from it."""
    texts = [difference for difference in each.blocking if difference.kind is Kind.OUTPUT]
    if not texts or not all(_is_spacing(each, difference) for difference in texts):
        return []
    counts = [one for one in each.blocking if one.kind is Kind.VALUE and one.path[-1] in _COUNTS]
    return texts + counts


def _is_spacing(each: Compared, difference: Difference) -> bool:
    body = each.case.steps[difference.step].body
    old, new = difference.old, difference.new
    if not (isinstance(body, dict) and isinstance(old, str) and isinstance(new, str)):
        return False
    if difference.path[-1] not in _TEXTS or "function_call_arguments" in str(difference.path):
        return False
    if body.get("tools") and old.strip() == new.strip():
        return True
    if body.get("response_format") or body.get("json_schema"):
        return _is_the_same_json(old, new)
    if body.get("tool_choice"):
        # A forced call is text only where the limit has cut it, and then the one with fewer spaces has got further.
        shorter, longer = sorted(("".join(old.split()), "".join(new.split())), key=len)
        return "{" in shorter and longer.startswith(shorter)
    return False


def _is_the_same_json(old: str, new: str) -> bool:
    try:
        return json.dumps(json.loads(old)) == json.dumps(json.loads(new))
    except ValueError:
        return False
