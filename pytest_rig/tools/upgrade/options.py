"""`release:TAG`, `pr:NUMBER` and `git:REF` as the baseline or the candidate of a command line."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_rig.config.load import whole_path
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.plan.launch import with_variables
from pytest_rig.provision.progress import say
from pytest_rig.tools.upgrade.fetching import fetch
from pytest_rig.tools.upgrade.targets import must_be_fetched, resolve_target


def fetched_builds(rig: RigConfig, given: Mapping[str, str | None]) -> dict[str, str | None]:
    """The builds of a command line by variant, with each that had to be fetched replaced by its folder.

    A pull request as the candidate brings its merge base as the baseline, unless a baseline is given.
    """
    builds = dict(given)
    wanted = {variant: text for variant, text in given.items() if text and must_be_fetched(text)}
    if not wanted:
        return builds
    rig = with_variables(rig)
    # The two sides are to differ only in their version, so a side that is a folder shows what to fetch.
    folders = [text for variant, text in given.items() if text and variant not in wanted]
    like = whole_path(folders[0]) if folders else None
    targets = {variant: resolve_target(rig, text) for variant, text in wanted.items()}
    merge_base = targets[CANDIDATE].base if CANDIDATE in targets else None
    if merge_base and not given.get(BASELINE):
        targets = {BASELINE: merge_base, **targets}
    for variant, target in targets.items():
        try:
            builds[variant] = fetch(rig, target, like)
        except RigFault as fault:
            raise InputError(f"cannot get {target.label} as the {variant}: {fault.finding.message}") from None
        say(f"The {variant} is {target.label}, in {builds[variant]}")
    return builds
