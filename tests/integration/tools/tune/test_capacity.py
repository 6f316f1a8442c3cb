"""The searches of `tune` by themselves, on made-up rigs whose true answer is known."""

import itertools
import math
from types import SimpleNamespace

import pytest

from pytest_rig.core.outcomes import DeadlineReached
from pytest_rig.llama.flags import Flags
from pytest_rig.tools.tune import capacity
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.forecast import Forecast
from pytest_rig.tools.tune.layout import Layout
from pytest_rig.tools.tune.ledger import FILL, Trial
from pytest_rig.tools.tune.trials import Trials

LAYERS, HEADROOM = 40, 128


class Cards(Trials):
    """A layer has 100 MiB, 200 of experts if any, and 4 KiB a token; the output layer 700 MiB.

    The prediction knows nothing of 400 MiB and `hidden` MiB a token on each card.
    """

    def __init__(self, monkeypatch, rooms, args="-ngl 99", *, experts=False, hidden=0.01, crash=math.inf, tool=True):
        self.all, self._end, self.hidden, self.crash, self.breaches = [], math.inf, hidden, crash, 0
        room = {f"gpu{n}": each for n, each in enumerate(rooms)}
        self.memory = SimpleNamespace(room=room | {"host": 60000}, idle=room, room_now=lambda: self.memory.room)
        self.others = lambda boot: 0
        """The MiB that other programs take of each card during a boot, counted from 1."""
        self.rig = SimpleNamespace(config=SimpleNamespace(predict=tool))
        self.today = SimpleNamespace(server=SimpleNamespace(left_to_fit=[] if "-ngl" in args else ["-ngl"]))
        self.layout = layout = object.__new__(Layout)
        vars(layout).update(_trials=self, flags=Flags.parse(args.split()), host="host", devices=list(room), slots=1)
        vars(layout).update(layers=LAYERS, _trained=1 << 20, _with_experts=LAYERS * experts, grain=256, shortest=256)
        layout.weights = (700 + LAYERS * (100 + 200 * experts)) << 20
        monkeypatch.setattr(capacity, "Layout", lambda _: layout)
        monkeypatch.setattr(Forecast, "_ask_tool", lambda _, shape: self.lines(shape))

    def lines(self, shape):
        split, lines = self.layout.split_of(shape), {}
        ends = list(itertools.accumulate(split.counts, initial=LAYERS + 1 - sum(split.counts)))
        for name, held in zip(self.layout.devices, itertools.starmap(range, itertools.pairwise(ends)), strict=True):
            layers = [n for n in held if n < LAYERS]
            experts = sum(split.cpu_experts <= n < self.layout._with_experts for n in layers)
            lines[name] = 100 * len(layers) + 200 * experts + 700 * (LAYERS in held), len(layers) / 256
        return lines

    def limit(self, shape):
        lines = self.lines(shape).items()
        return min((self.memory.room[name] - 400 - fixed) / (slope + self.hidden) for name, (fixed, slope) in lines)

    def fill(self, change, repeat=False):
        assert [trial.change for trial in self.all].count(change) == repeat
        lines, context, fixed_more = self.lines(change).items(), change.context, 400 + self.others(self.boots + 1)
        takes = {name: fixed + fixed_more + (slope + self.hidden) * context for name, (fixed, slope) in lines}
        trial = Trial(FILL, change, takes=takes | {"host": 900}, kv_mib=LAYERS / 256 * context, prefill_rate=1000.0)
        if min(self.spare(trial).values()) < -HEADROOM:
            trial, self.breaches = Trial(FILL, change, failure="floor-breached"), self.breaches + 1
        elif context > self.crash:
            trial = Trial(FILL, change, failure="server-died")
        trial.boots, trial.is_repeat = 1, repeat
        self.all.append(trial)
        return trial

    def search(self, **options):
        self.capacity = capacity.Capacity(self, **{"places": True} | options)
        self.capacity.search()
        return self.capacity.best and self.capacity.best.change

    def every_split(self):
        cuts = itertools.combinations(range(1, LAYERS + 1), len(self.layout.devices) - 1)
        counts = ([b - a for a, b in itertools.pairwise((0, *cut, LAYERS + 1))] for cut in cuts)
        return [Change(("-ngl", "41", "-ts", ",".join(map(str, each)))) for each in counts]


@pytest.mark.parametrize("tool", [True, False])
@pytest.mark.parametrize("hidden", [0, 0.01, 0.3, -0.06], ids=["stock", "pools", "thrice", "streamed"])
def test_the_context_is_reached_from_below_whatever_the_prediction_misses(monkeypatch, hidden, tool):
    cards = Cards(monkeypatch, [14000, 10000], hidden=hidden, tool=tool)
    found = cards.search(places=False)
    assert 0.97 <= found.context / cards.limit(Change()) <= 1
    assert (cards.boots <= 5, cards.breaches) == (True, 0)


@pytest.mark.parametrize("rooms", [[14000, 10000], [4000, 22000], [9000, 3000, 14000], [7000, 7000, 7000]])
def test_the_split_is_the_best_of_all(monkeypatch, rooms):
    cards = Cards(monkeypatch, rooms)
    found = cards.search()
    assert cards.limit(found) == pytest.approx(max(map(cards.limit, cards.every_split())), rel=0.005)
    assert (found.context >= 0.97 * cards.limit(found), cards.boots <= 5, cards.breaches) == (True, True, 0)


def test_a_crash_is_a_bound(monkeypatch):
    assert 0.96 * 30000 <= Cards(monkeypatch, [14000], crash=30000).search(places=False).context <= 30000


@pytest.mark.parametrize("mib", [300, 1500, 20000])
@pytest.mark.parametrize(("disturbed", "places"), [(1, False), (2, False), (3, False), (4, False), (2, True)])
def test_one_disturbed_boot_costs_no_context(monkeypatch, disturbed, mib, places):
    best = Cards(monkeypatch, [14000, 10000]).search(places=places).context
    cards = Cards(monkeypatch, [14000, 10000])
    cards.others = lambda boot: mib if boot == disturbed else 0
    assert cards.search(places=places).context >= 0.95 * best
    assert cards.breaches <= 1


@pytest.mark.parametrize(("mib", "is_repeated"), [(0, False), (3000, True)])
def test_the_best_fill_is_repeated_once_if_it_took_more_than_the_others_point_to(monkeypatch, mib, is_repeated):
    calm = Cards(monkeypatch, [14000], crash=30000)
    best = calm.search(places=False)
    last_fit = [trial.change for trial in calm.all].index(best) + 1
    cards = Cards(monkeypatch, [14000], crash=30000)
    cards.others = lambda boot: mib if boot == last_fit else 0
    assert cards.search(places=False) == best
    assert [trial.change for trial in cards.all if trial.is_repeat and cards.fits(trial)] == [best] * is_repeated


def test_one_breach_sends_no_layer_to_the_cpu(monkeypatch):
    cards = Cards(monkeypatch, [14000])
    cards.others = lambda boot: 20000 if boot == 2 else 0
    assert str(cards.search(needed=16384)) == "-c 16384 -ngl 41"


def test_a_breach_is_repeated_once_and_only_after_a_boot_just_below_it(monkeypatch):
    cards = Cards(monkeypatch, [14000])
    cards.others = lambda boot: 20000 if boot == 2 else 0
    cards.search(places=False)
    (place,) = [place for place, trial in enumerate(cards.all) if trial.is_repeat]
    below, again = cards.all[place - 1 : place + 1]
    assert (again.change, cards.fits(below)) == (cards.all[1].change, True)
    assert below.change.context > 0.96 * again.change.context


def test_a_breach_is_not_repeated_while_the_other_program_holds_its_memory(monkeypatch):
    cards = Cards(monkeypatch, [14000])
    cards.others = lambda boot: 20000 if boot == 2 else 0
    cards.memory.room_now = lambda: {"gpu0": 7000}
    cards.search(places=False)
    assert not any(trial.is_repeat for trial in cards.all)


def test_a_launch_that_always_crashes_is_given_up(monkeypatch):
    cards = Cards(monkeypatch, [14000, 9000], crash=0)
    assert (cards.search(), cards.boots <= 4) == (None, True)


def test_fit_may_not_take_layers_off_to_make_room(monkeypatch):
    assert Cards(monkeypatch, [14000], "").search(places=False).flags.value("-ngl") == "41"


@pytest.mark.parametrize(("experts", "flag", "step"), [(False, "-ngl", 1), (True, "--n-cpu-moe", -1)])
def test_the_least_goes_to_the_cpu(monkeypatch, experts, flag, step):
    cards = Cards(monkeypatch, [10000 if experts else 5000], experts=experts)
    found = cards.search(needed=16384)
    assert (found.context, cards.breaches, found.flags.number("-ngl") == 41) == (16384, 0, experts)
    assert cards.limit(Change((*found.args, flag, str(found.flags.number(flag) + step)))) < 16384 / 0.995


def test_a_launch_that_spills_keeps_its_context(monkeypatch):
    found = Cards(monkeypatch, [4000], "-ngl 10 -c 8192").search()
    assert (found.context >= 8192, found.flags.number("-ngl")) == (True, 22)


def test_the_corners_are_the_most_that_each_card_can_take(monkeypatch):
    cards = Cards(monkeypatch, [6000, 5000])
    found = cards.search(needed=24576)
    holding = [each for each in cards.every_split() if cards.limit(each) >= 24576]
    corners = cards.capacity.corners(cards.layout.split_of(found))
    assert list(map(cards.layout.change_for, corners)) == [holding[-1], holding[0]]


def test_no_fill_is_begun_that_the_budget_might_cut_off(monkeypatch):
    cards = Cards(monkeypatch, [40000])
    monkeypatch.setattr(Cards, "time_left", 130)
    with pytest.raises(DeadlineReached):
        cards.search(places=False)
    assert [trial.change.context for trial in cards.all] == [8192, 32512, 64768, 91648]
