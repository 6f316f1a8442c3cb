"""The two checks that compare the builds' replies. Their tables are large, and so are imported only when one runs."""

from __future__ import annotations

import functools

from pytest_rig.checks.common.comparison import compare
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.visits import RepeatedComparison

measures(routes_covered=Measure(), fields_covered=Measure(), requests_compared=Measure(), upstream_faults=Measure())


def reply_differences(rig: Rig) -> Result:
    """Sends every route and field to both builds, on a generated model with the launch's flags and template."""
    from pytest_rig.checks.diff.running import compare_on_generated_models

    result = compare_on_generated_models(rig)
    result.launch = rig.plan()
    rig.test.add(result)
    return result


def sampled_differences(rig: Rig) -> Result:
    """Sends a sample of ordinary requests to both builds, on the launch's real model."""
    from pytest_rig.checks.diff import launches, sample

    if rig.plan(BASELINE).model != rig.plan().model:
        raise NotApplicable("the candidate has another model, whose tokens and template differ by design")
    has_other_flags = bool(launches.changed_flags(rig.plan(BASELINE), rig.plan()))
    judge = functools.partial(sample.compare_samples, has_other_flags=has_other_flags)
    (result,) = compare(rig, RepeatedComparison(sample.collect, judge, reference_boots=2))
    return result
