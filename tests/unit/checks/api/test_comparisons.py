"""The pure halves of replay and of the check of embeddings."""

import pytest

from pytest_rig.checks.api.embeddings import Embedded, compare_embeddings
from pytest_rig.checks.api.replay_changes import NO_ANSWER, Outcome, compare_outcomes
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Result


def compared(old, new, exact=True, **options):
    """Each side is a list of how its outcomes differ from a plain answer."""

    def outcomes(side):
        return [Outcome(line, **{"status": 200, "prompt_tokens": 9} | each) for line, each in enumerate(side, 1)]

    return compare_outcomes(outcomes(old), outcomes(new), exact=exact, hint="accept it", **options)


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ({}, {}, None),
        ({}, {"status": 400}, "replay/status"),
        ({}, {"status": NO_ANSWER}, "replay/status"),
        ({"status": 400}, {}, None),
        ({"status": 500}, {}, None),
        ({"status": 500}, {"status": 400}, None),
        ({"status": 400}, {"status": 500}, "replay/status"),
        ({}, {"tools": b"x", "text": b"x"}, "replay/tools-called"),
        ({}, {"invalid_calls": 1}, "replay/validity-of-the-arguments"),
        ({"invalid_calls": 1}, {}, None),
        ({}, {"finish": b"x"}, "replay/finish-reason"),
        ({}, {"text": b"x"}, "replay/text"),
        ({}, {"prompt_tokens": 5}, "replay/length-of-the-prompt"),
        ({"prompt_tokens": 0}, {}, None),
    ],
)
def test_only_a_change_for_the_worse_is_a_finding(old, new, key):
    findings = compared([{}, old, old, {}], [{}, new, new, {}]).findings
    assert [(each.key, each.size) for each in findings] == ([(key, 2)] if key else [])
    assert all("2 of 4 requests, on line 2, 3" in each.message for each in findings)


def test_a_request_that_only_the_candidate_answers_is_noted():
    assert compared([{}, {"status": 400}], [{}, {}]).notes == ["only the candidate answers 1 of 2 requests, on line 2"]


def test_rounding_may_change_the_text_but_not_the_prompt():
    assert compared([{}], [{"text": b"x"}], exact=False, same_prompts=True).findings == []
    (finding,) = compared([{}], [{"text": b"x", "prompt_tokens": 4}], exact=False, same_prompts=True).findings
    assert (finding.cause, finding.key) == ("api-broken", "replay/other-prompt")


def test_a_candidate_that_need_not_be_exact_may_change_text_and_nothing_else():
    result = compared([{}, {}], [{"text": b"x"}, {"tools": b"x"}], exact=False)
    assert ([each.key for each in result.findings], len(result.notes)) == (["replay/tools-called"], 1)


@pytest.mark.parametrize("answered", [0, 1])
def test_a_file_that_is_mostly_refused_is_no_pass(answered):
    side = [{}] * answered + [{"status": 400}] * 2
    assert [each.cause for each in compared(side, side).findings] == [None]


def embedded(vectors):
    result = Result("Embeddings")
    if not vectors:
        result.find(Cause.API_BROKEN, "refused", key="refused")
    return Embedded(vectors, result)


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ([[0.0], [1.0]], [[0.05], [1.0]], []),
        ([[0.0], [1.0]], [[0.5], [1.0]], [(Cause.PARITY_BROKEN, "embeddings/changed")]),
        ([[0.0], [1.0]], [[0.0, 0.0], [1.0, 0.0]], [(Cause.PARITY_BROKEN, "embeddings/length-changed")]),
        ([[0.0], [1.0]], [], [(Cause.API_BROKEN, "refused")]),
        ([], [[0.0], [1.0]], [(None, "embeddings/no-baseline")]),
    ],
)
def test_embeddings_against_the_baselines(old, new, found):
    findings = compare_embeddings(embedded(old), embedded(new)).findings
    assert [(each.cause, each.key) for each in findings] == found


def test_the_baselines_own_faults_with_embeddings_are_kept():
    result = compare_embeddings(embedded([]), embedded([]))
    assert [each.key for each in result.baseline_findings] == ["refused"]
