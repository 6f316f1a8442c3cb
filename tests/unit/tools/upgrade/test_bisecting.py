"""What a search concludes, given the marks of its tries."""

from pytest_rig.record.model import FindingRecord, RunRecord, TestRecord
from pytest_rig.tools.bisect.halving import Halving
from pytest_rig.tools.bisect.symptoms import mark_of_release, regressions_in
from pytest_rig.tools.upgrade.bisecting import _search
from pytest_rig.tools.upgrade.bisecting import tests_to_repeat as chosen_tests


class Tries:
    def __init__(self, marks):
        self.marks, self.count = marks, 0

    def test(self, tag):
        self.count += 1
        return self.marks[int(tag[1:])]

    def remove_builds(self, but):
        pass


def search(marks, running="b0", is_same_source=True):
    """The first mark is the running release's, and the last is that of the refused one."""
    tags = [f"b{number}" for number in range(len(marks))]
    return _search(Tries(marks), Halving(tags[1:-1], tags[-1]), running, is_same_source)


def test_any_of_thirty_releases_is_found_in_six_tries():
    for first_bad in range(1, 31):
        found = search(["good"] * first_bad + ["bad"] * (31 - first_bad), is_same_source=False)
        assert (found.first_bad, found.last_good) == (f"b{first_bad}", f"b{first_bad - 1}" if first_bad > 1 else None)
        assert found.tries <= 6


def test_no_release_is_blamed_without_proof():
    does_not_repeat = search(["good"] * 5)
    assert (does_not_repeat.first_bad, does_not_repeat.last_good) == (None, None)
    assert search(["bad"] * 5, is_same_source=False).first_bad is None
    assert search(["bad"] * 5, running=None).first_bad is None
    hidden = search(["good", "good", "skip", "bad", "bad"])
    assert (hidden.first_bad, hidden.suspects, hidden.last_good) == (None, ["b2", "b3"], "b1")


def failing(name, *keys, shared=(), **more):
    def findings(keys):
        return [FindingRecord(verdict="fail", cause="crash", key=key, size=1) for key in keys]

    verdict = "known-failure" if set(keys) == set(shared) else "fail"
    return TestRecord(
        id=name, rig="t", verdict=verdict, findings=findings(keys), baseline_findings=findings(shared), **more
    )


def test_the_rehearsals_failures_are_preferred_and_old_faults_do_not_count():
    tests = [failing("real", "a"), failing("old", "b", shared="b", stand_in=True), failing("new", "c", stand_in=True)]
    assert [test.id for test in chosen_tests(RunRecord(tests=tests), "t")] == ["new"]

    wanted = regressions_in([failing("it", "a", "b", shared="a")])
    tries = [failing("it", "a", shared="a"), failing("it", "b"), failing("it", "c"), failing("other", "b")]
    assert [mark_of_release(RunRecord(tests=[test]), wanted)[0] for test in tries] == ["good", "bad", "skip", "skip"]
