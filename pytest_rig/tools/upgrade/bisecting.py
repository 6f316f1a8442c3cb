"""`upgrade --bisect`: finds the first bad release from the archives, with only the tests that failed.

Releases with no archive for the rig's hosts are passed over, so the fault may have come with one just before the one
that is named. Each try's run is kept in the run's bisect/ folder. Of the builds, only the newest good one is kept.

At most three failed tests are repeated.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.config.rig import BASELINE, RigConfig
from pytest_rig.core.outcomes import Cause, InputError, RigFault
from pytest_rig.decision.release import is_regression
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import note_first_bad
from pytest_rig.report.digest import printable
from pytest_rig.runtime.builds import SAME_BINARIES
from pytest_rig.tools.bisect.git import Mark
from pytest_rig.tools.bisect.halving import Halving
from pytest_rig.tools.bisect.steps import run_step
from pytest_rig.tools.bisect.symptoms import mark_of_release, regressions_in
from pytest_rig.tools.upgrade.download import WrongFile
from pytest_rig.tools.upgrade.fetching import fetch_release
from pytest_rig.tools.upgrade.releases import NoArchive, Releases, release_number
from pytest_rig.tools.upgrade.running import Running
from pytest_rig.tools.upgrade.store import choose_store, connected
from pytest_rig.tools.upgrade.targets import Target

_MOST_TESTS = 3
"""One crash can fail dozens of tests, and each try would repeat them all."""
_LOWEST_REAL_NUMBER = 1000
"""A build counts the commits of its clone, so that of a shallow clone or a package gives a small, false number."""


@dataclass(frozen=True)
class Bisection:
    lines: list[str]
    """The result, for the screen."""
    first_bad: str | None = None
    last_good: str | None = None
    """The newest release that passed the tests, if it is newer than the running build. It is the one to try."""
    suspects: list[str] = field(default_factory=list)
    """Those of which one is the first bad one. They are several if some could not be judged."""
    tries: int = 0


def bisect_releases(
    rig: RigConfig,
    run_folder: Path,
    bad: Target,
    pytest_args: Sequence[str],
    say: Callable[[str], None] = print,
    like: str | None = None,
) -> Bisection:
    """Find the release that brought the regression of the run in `run_folder`, and add it to that run's reports.

    `pytest_args` are that run's, without its tests, `--rig-candidate` and `--rig-out`. `like` is as for `fetch`.
    Raises InputError or RigFault if the network or the rig is at fault.
    """
    record = read_record(run_folder)
    tests = tests_to_repeat(record, rig.name)
    bad_number = release_number(bad.name) if bad.kind == "release" else None
    if not tests:
        return Bisection(["nothing to bisect: no test shows a regression"])
    if bad_number is None:
        return Bisection([f"{bad.label} is no numbered release, so it cannot be bisected; see `pytest-rig bisect`"])

    releases = Releases.of(rig)
    with connected(rig) as links:
        hosts = [Running.on(rig, link, like) for link in links]
        good_number = release_number(hosts[0].tag or "") or _number_of_baseline(record, rig.name)
        if good_number >= bad_number:
            return Bisection([f"nothing to bisect: {bad.name} is not newer than the running b{good_number}"])
        halving = Halving(releases.between(good_number, bad_number, [host.platform() for host in hosts]), bad.name)
        args = [*(test.selector or test.id for test in tests), *pytest_args, f"--rig-seed={record.seed}"]
        tries = _Tries(releases, hosts, choose_store(rig, links), tests, args, run_folder / "bisect", say)
        where = "production stays up" if tests[0].stand_in else "each try needs the rig"
        say(printable(f"Bisecting the releases before {bad.name} with {tests[0].name}; {where}"))
        try:
            is_same_source = bool(hosts[0].tag) and not record.rigs[rig.name].differences
            result = _search(tries, halving, f"b{good_number}" if good_number else None, is_same_source)
        finally:
            tries.remove_builds(but=halving.good)
    if result.first_bad:
        result.lines.extend(note_first_bad(run_folder, rig.name, result.first_bad, result.last_good))
    return result


def tests_to_repeat(record: RunRecord, rig: str) -> list[TestRecord]:
    """The first few tests with a regression: those of the rehearsal if it has any, since they leave production up."""
    failed = [test for test in record.tests_of(rig) if is_regression(test)]
    rehearsed = [test for test in failed if test.stand_in]
    return (rehearsed or failed)[:_MOST_TESTS]


def _number_of_baseline(record: RunRecord, rig: str) -> int:
    """The build number that the baseline's server gave, or 0."""
    for boot in record.rigs[rig].launches:
        number = re.match(r"b([0-9]+)-", boot.build or "")
        if boot.variant == BASELINE and number and int(number[1]) >= _LOWEST_REAL_NUMBER:
            return int(number[1])
    return 0


def _search(tries: _Tries, halving: Halving, running: str | None, is_same_source: bool) -> Bisection:
    """Narrow the releases down, and then check an end that no try has confirmed.

    `running` is the running build's release, if that is known. With `is_same_source` the baseline is that release's
    archive with the candidate's launch, so it need not be tried.
    """
    newest = halving.bad
    while tag := halving.next():
        mark = tries.test(tag)
        if mark is None:
            halving.drop(tag)
        else:
            halving.mark(tag, mark)
            tries.remove_builds(but=halving.good)

    if halving.bad == newest and tries.count and tries.test(newest) != "bad":
        return Bisection([f"no first bad release: {newest} does not fail these tests alone"], tries=tries.count)
    if halving.good is None and running is None:
        line = f"the fault is in {halving.bad}, and no older release was found without it"
        return Bisection([line], suspects=halving.suspects, tries=tries.count)
    if halving.good is None and running and not is_same_source and tries.test(running) == "bad":
        line = (
            f"the archive of the running {running} has the fault too: it comes from the launch or the build's options"
        )
        return Bisection([line], tries=tries.count)

    suspects = halving.suspects
    if len(suspects) == 1:
        lines = [f"first bad release: {halving.bad}"]
    else:
        lines = [
            f"the first bad release is one of {suspects[0]} to {halving.bad}; those before that could not be judged"
        ]
    if halving.good:
        lines.append(f"the newest release without the fault, and the one to try: {halving.good}")
    else:
        lines.append("no release newer than the running one was found without the fault")
    return Bisection(lines, halving.bad if len(suspects) == 1 else None, halving.good, suspects, tries.count)


@dataclass
class _Tries:
    """Fetches releases and repeats the failed tests on them, each in a run folder of its own in `out`."""

    releases: Releases
    hosts: list[Running]
    store: str
    failed: list[TestRecord]
    pytest_args: list[str]
    out: Path
    say: Callable[[str], None]
    count: int = 0
    fetched: dict[str, str] = field(default_factory=dict)
    """By tag, the folders that no host had before the search."""

    def test(self, tag: str) -> Mark | None:
        """The mark of a release, or None if it has no archive for this rig."""
        try:
            mark, reason = self._mark(self._fetch(tag), tag)
        except NoArchive:
            return None
        except WrongFile as error:
            mark, reason = "skip", str(error)
        except RigFault as fault:
            if fault.finding.cause is not Cause.WRONG_BUILD:
                raise
            mark, reason = "skip", fault.finding.message
        self.say(printable(f"{mark:<5}{tag}  {reason}"[:160]))
        return mark

    def remove_builds(self, *, but: str | None) -> None:
        """Remove what the search has fetched, since a CUDA build takes a gigabyte."""
        for tag in self.fetched.keys() - {but}:
            folder = self.fetched.pop(tag)
            for host in self.hosts:
                if not host.link.lost:
                    host.link.agent.remove_build(host.link.path(folder))

    def _fetch(self, tag: str) -> str:
        earlier = [host.link.agent.listing(host.link.path(self.store)) for host in self.hosts]
        folder = fetch_release(self.releases, tag, self.hosts, self.store)
        if folder.rpartition("/")[2] not in itertools.chain(*earlier):
            self.fetched[tag] = folder
        return folder

    def _mark(self, binaries: str, tag: str) -> tuple[Mark, str]:
        self.count += 1
        folder = self.out / f"{self.count:02}-{tag}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {folder}: {error.strerror}") from None
        record = run_step(binaries, folder, self.pytest_args)
        if any(SAME_BINARIES in test.message for test in record.tests):
            return "good", "its binaries are the running build's"
        return mark_of_release(record, regressions_in(self.failed))
