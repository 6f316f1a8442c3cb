"""Sends every case to both builds on a generated model, booting again after each that kills or hangs a server.

Cases that differ are repeated on new boots of both builds. What differs between the baseline's two boots is noise. A
difference blocks only if the candidate shows it again: alone, or else after the cases that came before it. A death
blocks at once, unless both builds die.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.api.replay import without_private_data
from pytest_rig.checks.diff.blame import with_blame
from pytest_rig.checks.diff.cases import Case, Outcome
from pytest_rig.checks.diff.causes import Compared
from pytest_rig.checks.diff.differences import Difference, differences
from pytest_rig.checks.diff.findings import result_of
from pytest_rig.checks.diff.launches import Planner, Round
from pytest_rig.checks.diff.requests.recorded import recorded_cases
from pytest_rig.checks.diff.wire import Conversation, Hung
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime import watch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

_PATIENCE = 20
"""Seconds for one request, unless `timeouts.stall` is less. The longest takes about one."""
_ENDINGS_OF_A_TOPIC = 6
_ENDINGS_OF_A_ROUND = 45
"""After that many deaths the rest is left out, or a server that dies at every request would take hours."""
_ENDINGS_IN_A_HANG = 3
"""A hang takes longer than a death, and so counts as several."""
_FEW_CASES = 50
"""If more are left out, too little was compared."""
_DEATHS = (Cause.SERVER_DIED, Cause.STALLED, Cause.OUT_OF_MEMORY)


def compare_on_generated_models(rig: Rig) -> Result:
    """Runs every round, and returns the differences as findings and changes."""
    planner = Planner(rig)
    compared: list[Compared] = []
    left_out = 0
    rounds = planner.own_rounds()
    if rig.config.diff.other_launches:
        rounds += planner.other_rounds()
    if rig.config.replay:
        rounds.append(planner.own_round(recorded_cases(rig.config)))
    for each in rounds:
        try:
            found = _compare(rig, each)
        except BaseException as error:
            if each.cases[0].is_private:  # pytest prints the arguments of every frame in a traceback
                raise without_private_data(error) from None
            raise
        compared += found
        left_out += len(each.cases) - len(found)

    result = result_of("Differences from the baseline", with_blame(compared))
    result.notes += planner.notes
    message = f"{left_out} cases were left out, because a server died or hung too often at others like them"
    if left_out > _FEW_CASES:
        result.find(None, message, key="diff/left-out", size=left_out, cut_short=True)
    elif left_out:
        result.notes.append(message)
    return result


def _compare(rig: Rig, round_: Round) -> list[Compared]:
    """What both builds make of a round's cases. Only a difference is worth further boots."""
    cases = dict(enumerate(round_.cases))
    baseline, candidate = _Side(round_.baseline, cases), _Side(round_.candidate, cases)
    _run(rig, baseline, candidate)
    old, new = baseline.outcomes, candidate.outcomes
    found = {number: differences(cases[number], old[number], new[number]) for number in new if number in old}

    def with_those_before(numbers: Sequence[int]) -> dict[int, Case]:
        return {number: cases[number] for number in found if numbers and number <= max(numbers)}

    def shown_again(number: int, outcome: Outcome) -> list[Difference]:
        places = {(each.step, each.path) for each in differences(cases[number], old[number], outcome)}
        return [each for each in found[number] if (each.step, each.path) in places]

    # Both sides repeat what differs, on new boots. What differs between the baseline's two boots is noise.
    suspects = [number for number in found if _blocks(found[number]) and not _has_died(new[number])]
    repeated = with_those_before(suspects) if round_.is_ordered else {number: cases[number] for number in suspects}
    old_again, new_again = _Side(round_.baseline, repeated), _Side(round_.candidate, repeated)
    _run(rig, old_again, new_again)
    for number in old_again.outcomes.keys() & suspects:
        found[number] = differences(cases[number], old[number], new[number], old_again.outcomes[number])

    # A fault may need the requests before it, as when one leaves its settings behind. So those get their chance too.
    outcomes = {number: new_again.outcomes[number] for number in suspects if number in new_again.outcomes}
    gone = [n for n in outcomes if _blocks(found[n]) and not _blocks(shown_again(n, outcomes[n]))]
    gone = [number for number in gone if not round_.is_ordered and not cases[number].is_racy]
    in_order = _Side(round_.candidate, with_those_before(gone))
    _run(rig, in_order)
    outcomes |= {number: in_order.outcomes[number] for number in gone if number in in_order.outcomes}
    for number, outcome in outcomes.items():
        if not _has_died(outcome):
            found[number] = shown_again(number, outcome)

    return [Compared(cases[n], old[n], new[n], found[n], round_.added, candidate.arguments) for n in found]


def _blocks(found: Sequence[Difference]) -> bool:
    return any(each.kind.blocks for each in found)


def _has_died(outcome: Outcome) -> bool:
    """A death needs no second showing. A hang does, since a busy machine can fake one."""
    return outcome.ending is not None and outcome.ending.cause is not Cause.STALLED


class _Side:
    """One build's way through some cases, which may take several boots."""

    def __init__(self, launch: Launch, cases: Mapping[int, Case]) -> None:
        self.launch = launch
        self.waiting = collections.deque(cases.items())
        self.outcomes: dict[int, Outcome] = {}
        self.arguments: tuple[str, ...] = ()
        """The server's, with its secrets masked."""
        self.has_ended_a_server = False
        """The last case that it sent did."""
        self._endings: collections.Counter[str] = collections.Counter()

    def send_to(self, server: Server) -> None:
        """Sends the waiting cases, until the server dies or hangs."""
        self.arguments = tuple(server.flags.argv)
        while self.waiting:
            number, case = self.waiting.popleft()
            topic = case.traits[0]
            if self._endings[topic] >= _ENDINGS_OF_A_TOPIC:
                continue
            if case.is_private and not server.deployment.client.is_private:
                server.make_private()
            if len(self.waiting) % 200 == 199:
                server.test.say(f"{len(self.waiting) + 1} more cases for the {self.launch.variant}")
            self.outcomes[number] = _send(server, case)
            ending = self.outcomes[number].ending
            self.has_ended_a_server = bool(ending)
            if ending:
                self._endings[topic] += _ENDINGS_IN_A_HANG if ending.cause is Cause.STALLED else 1
                if self._endings.total() >= _ENDINGS_OF_A_ROUND:
                    self.waiting.clear()
                return


def _run(rig: Rig, *sides: _Side) -> None:
    """Takes the sides through their cases, at the same time unless the rig has only one port for them."""
    while unfinished := [side for side in sides if side.waiting]:
        if rig.config.server.test_port:
            unfinished = unfinished[:1]
        servers = rig.serve_together([side.launch for side in unfinished])
        side_by_side(lambda pair: pair[0].send_to(pair[1]), zip(unfinished, servers, strict=True))
        # An ending is the outcome of its case, and so no fault of this test.
        if any(side.has_ended_a_server for side in unfinished):
            rig.session.expect_the_fault()
        rig.session.stop_live(rig.test)


def _send(server: Server, case: Case) -> Outcome:
    """Sends one case. A death or a hang becomes its outcome; any other fault of the rig is raised."""
    deployment = server.deployment
    patience = min(_PATIENCE, server.launch.rig.timeouts.stall)
    conversation = Conversation(deployment.client, case, patience)
    ending = None
    try:
        watch.supervise(deployment, conversation.run)
        if not all(response.status for response in conversation.responses) and deployment.server:
            deployment.server.exited.wait(1)  # its socket closes a moment before its process is gone
            watch.sync(deployment)
    except Hung:
        ending = Finding(Cause.STALLED, f"no whole reply came within {patience:g} s", SERVER, key="no-reply")
    except RigFault as fault:
        if fault.finding.cause not in _DEATHS:
            raise
        ending = dataclasses.replace(fault.finding, message=fault.finding.message.removeprefix("baseline: "))
    responses = tuple(conversation.responses)
    if ending:
        responses = responses[: next((step for step, each in enumerate(responses) if not each.status), len(responses))]
    return Outcome(responses, ending)
