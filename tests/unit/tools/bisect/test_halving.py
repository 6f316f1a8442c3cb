import pytest

from pytest_rig.tools.bisect.halving import Halving


def search(count, first_bad, skipped=(), missing=()):
    halving = Halving([str(number) for number in range(count)], str(count))
    tries = 0
    while item := halving.next():
        if int(item) in missing:
            halving.drop(item)
            continue
        tries += 1
        mark = "bad" if int(item) >= first_bad else "good"
        halving.mark(item, "skip" if int(item) in skipped else mark)
    return halving, tries


@pytest.mark.parametrize("missing", [(), range(0, 30, 3)])
def test_any_of_thirty_is_found_in_five_tries(missing):
    for first_bad in set(range(31)) - set(missing):
        halving, tries = search(30, first_bad, missing=missing)
        assert halving.suspects == [str(first_bad)]
        assert halving.good == max((str(n) for n in range(first_bad) if n not in missing), key=int, default=None)
        assert tries <= 5


def test_a_skipped_item_is_passed_by_unless_it_hides_the_first_bad_one():
    assert search(30, 22, skipped=range(12, 18))[0].suspects == ["22"]
    assert search(30, 16, skipped=[15])[0].suspects == ["15", "16"]


def test_a_search_that_can_judge_nothing_ends():
    halving, tries = search(1000, 500, skipped=range(1000))
    assert (tries, len(halving.suspects)) == (14, 1001)
