"""What the baseline does with the candidate's tests: whether it shares a failure, and where only it fails."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, Finding, InputError, NotApplicable, RigFault, Verdict
from pytest_rig.judge.bars import Ruling, rule
from pytest_rig.judge.judge import Judge
from pytest_rig.judge.results import Result
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.release_run import Repeatable
from pytest_rig.runtime.rig import Rig

_CORRECTNESS = (
    Cause.KV_LOST,
    Cause.LEAK,
    Cause.DEGENERATE_OUTPUT,
    Cause.PARITY_BROKEN,
    Cause.API_BROKEN,
    Cause.CACHE_NOT_REUSED,
)
_PARTICULARS = re.compile(rf"""^{BASELINE}: |{BASELINE}|{CANDIDATE}|'[^']*'|"[^"]*"|\S*/\S*|-?\d[\w.,+-]*""")
_STATUS = re.compile(r"(?<=answered )\d{3}|(?<=got )\d{3}\b")


def _kind(finding: Finding) -> tuple[object, ...]:
    """A finding but for its numbers, paths and quoted text. Crashes are told apart by their last line."""
    texts = [finding.message, *(finding.lines[-1:] if finding.crashed else ())]
    return finding.cause, finding.process, *_STATUS.findall(texts[0]), *(_PARTICULARS.sub("", text) for text in texts)


def _is_shared(ours: Iterable[Finding], theirs: Iterable[Finding], *rulings: Iterable[Ruling]) -> bool:
    """Each finding has its like, and each missed bar is missed by the baseline too, by at least half as much."""
    new, old = ({each.name: each.miss for each in side if each.bar.gating and not each.holds} for side in rulings)
    is_as_bad = all(name in old and miss <= 2 * old[name] for name, miss in new.items())
    return is_as_bad and collections.Counter(map(_kind, ours)) <= collections.Counter(map(_kind, theirs))


def _tell(test: TestContext, findings: Sequence[Finding], is_shared: bool) -> None:
    test.shared = list(findings) * is_shared
    if any(finding.cause for finding in findings):
        shares = "pre-existing: the baseline shares this failure, so it is no regression"
        test.notes.append(shares if is_shared else "the baseline does not share this failure")


def _stand_in(rig: Rig, name: str, cell: str | None) -> Rig:
    """In a context of its own, with the same seed: the baseline's faults must not stand in for the candidate's."""
    test = rig.test
    other = Rig(rig.session, TestContext(name, test.seed, test.folder / "baseline", test.origin, test.say), cell)
    other.as_candidate = BASELINE
    return other


@contextlib.contextmanager
def _aside(rig: Rig) -> Iterator[None]:
    """Nor may its memory."""
    session = rig.session
    session.stop_live(rig.test)
    with session.hosts.telemetry.aside():
        try:
            yield
        finally:
            session.stop_live()
            session.hosts.sample()


def ask_baseline(rig: Rig) -> None:
    """Repeats the first scenario that failed for correctness. The failure stands either way."""
    for judgement in rig.judge.judgements.values():
        findings = [finding for finding in judgement.findings if finding.cause in _CORRECTNESS]
        launch, replay = judgement.result.launch, judgement.result.replay
        if not (findings and replay and launch and launch.variant != BASELINE):
            continue
        try:
            baseline, is_shared = rig.resolve(dataclasses.replace(launch.request, variant=BASELINE)), True
            if not baseline.is_twin_of(launch):
                rig.test.say("asking whether the baseline shares the failure")
                with _aside(rig):
                    again = replay(_stand_in(rig, rig.test.name, None).serve(baseline, fresh=True))
                rulings, theirs = rule(again, judgement.bars, launch.rig.bars_of(launch.cell))
                label = f"{judgement.result.label}: " * bool(judgement.result.label)
                theirs = [dataclasses.replace(each, message=label + each.message) for each in theirs]
                is_shared = _is_shared(findings, theirs, judgement.rulings, rulings)
        except NotApplicable:
            return
        except (RigFault, InputError) as error:
            rig.test.notes.append(f"the baseline could not be asked: {str(error).splitlines()[0]}")
            return
        _tell(rig.test, findings, is_shared)
        return


def _repeat(rig: Rig, test: Repeatable) -> tuple[list[Finding] | None, Judge]:
    """No findings are a pass, and None is a skip."""
    other, findings = _stand_in(rig, test.name, test.cell), []
    try:
        test.run(other)
    except RigFault as fault:
        findings = list(fault.findings)
    except NotApplicable:
        return None, other.judge
    except Exception as error:
        findings = [Finding(Cause.HARNESS_ERROR, f"{type(error).__name__}: {error}")]
    return list(dict.fromkeys([*findings, *other.judge.raised, *other.test.faults])), other.judge


def _rulings(judge: Judge) -> list[Ruling]:
    return [ruling for judgement in judge.judgements.values() for ruling in judgement.rulings]


def repeat_on_baseline(rig: Rig, test: Repeatable, findings: Sequence[Finding]) -> None:
    """The whole test, with the baseline in the candidate's place. Raises if its pass turns a doubt into a fault."""
    rig.test.say("asking whether the baseline shares the failure")
    with _aside(rig):
        theirs, judge = _repeat(rig, test)
    _tell(rig.test, findings, _is_shared(findings, theirs or (), _rulings(rig.judge), _rulings(judge)))
    if theirs == [] and not any(each.cause for each in findings) and (doubts := [f for f in findings if f.suspects]):
        said = "the baseline passes this test, and for the candidate {}"
        raise RigFault(*(Finding(each.suspects, said.format(each.message), SERVER, each.lines) for each in doubts))


def against_the_baseline(rig: Rig) -> Result:
    """Gives the baseline the tests that the candidate has had to itself in this run of gate_release.

    What only the baseline fails has been mended. What it passes and the candidate skips, the candidate has lost.
    """
    if (run := rig.session.release_run) is None:
        raise NotApplicable("it belongs to a run with --rig-gate=gate_release")
    if rig.plan(BASELINE).is_twin_of(rig.plan(CANDIDATE)):
        raise NotApplicable("the baseline and the candidate are the same")
    result, mended = Result("The same tests on the baseline"), []
    rig.test.can_be_carried = False
    tests = sorted(run.tests, key=lambda test: (test.cell or "", not test.skipped))
    with _aside(rig):
        for test in (test for test in tests if test.skipped or rig.session.time_left > 600):
            rig.test.say(f"the baseline's turn at {test.name}")
            findings = _repeat(rig, test)[0]
            if test.skipped and findings == []:
                result.find(Cause.UNSUPPORTED, f"the baseline passes {test.name}, but for the candidate {test.skipped}")
            elif test.skipped and findings:
                said = f"for the candidate {test.skipped}, while the baseline tries {test.name}, and does not pass"
                result.find(None, said, lines=str(findings[0]).splitlines()[:3])
            faults = [each for each in findings or () if each.cause and each.cause.verdict is Verdict.FAIL]
            if faults and not test.skipped:
                mended.append({"test": test.name, "cause": faults[0].cause, "baseline": faults[0].message})
    if rig.session.time_left <= 600:
        result.notes.append("--rig-deadline left no time to look for all that the candidate mends")
    result.tables["mended"] = mended
    return result
