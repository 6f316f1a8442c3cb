"""A release's use of the rig: the rehearsal beside production, the four shared boots, and the budget."""

import json

import pytest
from faults import encoder_model
from support import REPOSITORY

from pytest_rig.config.gates import STANDARD_GATES, Stage
from pytest_rig.provision import rehearsal_model

RIG = """
workers = []
unset = "-ts"
variants.candidate.env = { IS_NEW = "1" }
"""
REQUIRED = [name for name, gate in STANDARD_GATES.items() if gate.required is STANDARD_GATES["gate_b"].required]
OTHER_GATES = "".join(
    f"@pytest.mark.{gate}\ndef test_{gate}(llama_server): pass\n"
    for gate in REQUIRED
    if STANDARD_GATES[gate].stage < Stage.BASELINE
) + "".join(
    f"@pytest.mark.{gate}\n@pytest.mark.requires('gpu')\ndef test_{gate}(llama_server): pass\n"
    for gate in REQUIRED
    if STANDARD_GATES[gate].stage > Stage.BASELINE
)
HELPERS = """
from pytest_rig import Cause, Comparison, compare
from pytest_rig.llama.client import Client
from pytest_rig.runtime.visits import ExtraBoot, RepeatedComparison

def is_new(server):
    return "IS_NEW" in server.launch.server.env

def note(what, server=None):
    facts = {"what": what, "production": Client(os.environ["PRODUCTION"]).is_healthy()}
    if server:
        facts |= {"boot": server.deployment.number, "seconds": server.allowance.seconds, "new": is_new(server)}
    with open("notes", "a") as file:
        print(__import__("json").dumps(facts), file=file)

def comparison(name, collect=lambda server: None, **options):
    def noted(visit):
        note(name, visit.server)
        return collect(visit.server)

    def judged(old, new):
        note(f"{name} compared")
        return Result(name)

    return RepeatedComparison(noted, judged, **options)
"""
SHARED = """
@pytest.mark.gate_cost
@pytest.mark.shares_boots
def test_shared_{name}(rig, judge):
    judge(*compare(rig, comparison("{name}", {options})))
"""
TWICE = SHARED.format(name="twice", options="reference_boots=2, candidate_boots=2, weight=20, key='k'")
API = """
@pytest.mark.gate_api
@pytest.mark.rehearsed
def test_api(llama_server, judge):
    note("api", llama_server)
"""


@pytest.fixture
def release(project, production):
    def run(tests, *options, rig=RIG):
        project.env["PRODUCTION"] = production.url
        project.rig(rig + production.table())
        project.tests(HELPERS + OTHER_GATES + tests)
        project.write("rigtests/test_gate_release.py", (REPOSITORY / "rigtests/test_gate_release.py").read_text())
        notes = project.write("notes", "")
        outcome = project.run("rigtests", "--rig-gate=gate_release", *options)
        outcome.facts = outcome.record["rigs"]["t"]
        outcome.real_boots = "".join(
            "AB"[boot["variant"] == "candidate"] for boot in outcome.facts["launches"] if not boot["rehearsal"]
        )
        lines = [json.loads(line) for line in notes.read_text().splitlines()]
        outcome.notes = lambda what: [line for line in lines if line["what"] == what]
        assert production.is_up()
        return outcome

    return run


def test_a_healthy_release_rehearses_beside_production_boots_four_times_and_compares_afterwards(
    release, production, project
):
    model = project.folder / "model.gguf"
    rehearsal_model.write(model, "tiny", {"tokenizer.chat_template": "{{ messages[0].content }} Over."}, "<s>", "</s>")
    tests = """
@pytest.mark.gate_api
@pytest.mark.rehearsed(repeat=True)
def test_repeated(llama_server):
    note("repeated", llama_server)
    assert llama_server.apply_template([{"role": "user", "content": "Hello."}]) == "Hello. Over."
    assert llama_server.call("/props")["eos_token"] == "</s>"
    assert (llama_server.slots, llama_server.flags.value("--top-k")) == (2, "7")
    assert ("--rope-freq-base" in llama_server.flags) != llama_server.launch.rehearsal
"""
    tests += (
        API + TWICE + SHARED.format(name="once", options="weight=5") + SHARED.format(name="same", options="key='k'")
    )
    run = release(tests, rig=RIG + f'model = "{model}"\nargs = "--top-k 7 --rope-freq-base 9000"\n')

    assert (run.facts["release"], run.real_boots, production.steps) == ("deploy", "ABBA", ["stop", "start"])
    assert 0 < run.facts["downtime"] < run.record["seconds"]
    assert run.facts["depth"] >= 64
    assert "production will be down for 15 min 0 s at most" in run.output.partition("stopping production")[0]

    assert all(line["production"] for line in run.notes("api"))
    assert run.test("test_api[rig=t]")["skipped_by"] == "rehearsal"
    assert run.test("test_api[rig=t-rehearsal]")["stand_in"]
    assert [line["production"] for line in run.notes("repeated") if line["new"]] == [True, False]
    assert run.notes("repeated")[-1]["seconds"] < run.notes("once")[0]["seconds"], "only a sample is repeated"

    twice, once = run.notes("twice"), run.notes("once")
    assert [line["new"] for line in twice] == [False, True, True, False]
    assert [line["boot"] for line in once] == [line["boot"] for line in twice[:2]]
    assert {line["seconds"] for line in twice} == {4 * once[0]["seconds"]}
    assert not run.notes("same"), "it has the key of another, and so shares its data"
    assert [run.notes(f"{name} compared")[0]["production"] for name in ("twice", "once", "same")] == [True] * 3


def test_the_time_of_a_shared_boot_counts_for_the_test_that_it_serves(release):
    run = release(SHARED.format(name="long", options="lambda server: __import__('time').sleep(1)"))
    assert run.test("test_shared_long")["seconds"] > 2
    lengths = [test["seconds"] for test in run.record["tests"]]
    assert min(lengths) >= 0
    assert sum(lengths) < run.record["seconds"], "no time counts twice"


def test_a_regression_in_the_rehearsal_costs_no_downtime_and_can_be_accepted(release, production, project):
    tests = (
        API
        + """
    result = Result("API")
    if is_new(llama_server):
        result.find(Cause.API_BROKEN, "a field is lost", key="lost")
    judge(result)
"""
    )
    tests = tests.replace("rehearsed", "rehearsed(repeat=True)") + TWICE
    run = release(tests)
    assert (run.facts["release"], run.facts["downtime"], run.real_boots) == ("do-not-deploy", 0, "")
    assert production.steps == []

    accepted = project.cli("accept", run.folder)
    assert accepted.code == 1, "the real launch has not been tested"
    assert "run the same test again" in accepted.output
    assert release(tests).facts["release"] == "deploy"


def test_a_mere_change_in_the_rehearsal_ends_nothing_and_is_accepted_with_no_new_boot(release, production, project):
    tests = """
    result = Result("API")
    if is_new(llama_server):
        result.find(Cause.API_CHANGED, "a field is renamed", key="renamed")
    judge(result)
"""
    run = release(API + tests + TWICE)
    assert (run.facts["release"], run.real_boots) == ("do-not-deploy", "ABBA")
    assert "clients would get other answers" in run.output

    accepted = project.cli("accept", run.folder)
    assert (accepted.code, production.steps) == (0, ["stop", "start"])
    assert "DEPLOY - nothing got worse, but what you have accepted" in accepted.output


def test_what_the_stand_in_cannot_decide_is_left_to_the_real_launch(release):
    tests = (
        API
        + """
    assert not llama_server.launch.rehearsal or pytest.skip("it needs the real model")
    assert not is_new(llama_server)
"""
    )
    run = release(tests + TWICE)
    assert run.test("test_api[rig=t-rehearsal]")["skipped_by"] == "rehearsal"
    assert (run.facts["release"], run.test("test_api[rig=t]")["verdict"]) == ("do-not-deploy", "fail")


def test_without_a_stand_in_the_tests_run_on_the_real_launch(release, project):
    model = encoder_model(project.folder / "bert.gguf")
    run = release(API + TWICE, rig=RIG + f'model = "{model}"\nargs = "--embeddings -c 512"\n')
    assert "nothing was rehearsed" in " ".join(run.facts["notes"])
    assert {line["production"] for line in run.notes("api")} == {False}


def test_with_a_changed_launch_the_rehearsed_tests_also_run_on_the_real_one(release):
    run = release(API + TWICE, "--rig-candidate-args=--rope-freq-base 9000")
    assert [line["production"] for line in run.notes("api") if line["new"]] == [True, False]
    assert run.notes("api")[-1]["seconds"] == pytest.approx(run.notes("twice")[0]["seconds"] * 6 / 20)


def test_production_is_not_stopped_once_the_rehearsal_has_ruled_out_deploy(release, production):
    undecided = """
@pytest.mark.gate_soak
@pytest.mark.rehearsed(repeat=True)
def test_undecided(rig, judge):
    result = Result("Soak")
    result.find(None, "too noisy")
    judge(result)
"""
    run = release(undecided + TWICE)
    assert (run.facts["release"], production.steps) == ("not-shown", [])


def test_faults_of_both_builds_cost_no_further_boot(release):
    failing = "".join(
        f"\n@pytest.mark.gate_g\ndef test_old_fault_{number}(llama_server):\n    pytest.fail('old')\n"
        for number in range(3)
    )
    run = release(API + TWICE + failing)
    assert (run.facts["release"], run.real_boots) == ("deploy", "ABAB")
    assert [run.verdicts[f"test_old_fault_{number}"] for number in range(3)] == ["known-failure"] * 3


@pytest.mark.parametrize(("size", "verdict"), [(1, "deploy"), (2, "do-not-deploy")])
def test_a_fault_that_a_comparison_has_seen_in_both_builds_blocks_only_if_it_has_grown(release, size, verdict):
    test = f"""
def both_are_wrong(old, new):
    result = Result("Both")
    result.find(Cause.API_BROKEN, "wrong", key="wrong", size={size})
    result.baseline_findings = [__import__("dataclasses").replace(result.findings[0], size=1)]
    return result

@pytest.mark.gate_api
@pytest.mark.shares_boots
def test_both(rig, judge):
    judge(*compare(rig, Comparison(lambda server, rng: None, both_are_wrong)))
"""
    assert release(API + TWICE + test).facts["release"] == verdict


def test_a_crash_while_collecting_is_its_own_tests_and_a_comparison_may_ask_for_more(release):
    kills = "lambda server: is_new(server) and os.kill(server.pid, signal.SIGSEGV) or server.complete('Hi', 1)"
    more = "more=lambda old, new: [ExtraBoot(True)] * (len(old) < 3)"
    run = release(API + SHARED.format(name="crashing", options=kills) + SHARED.format(name="more", options=more))
    assert run.facts["release"] == "do-not-deploy"
    assert run.ending("test_shared_crashing")[:2] == ("fail", "server-died")
    assert run.verdicts["test_shared_more"] == "pass"
    assert [line["new"] for line in run.notes("more")] == [False, True, False, False]


FURTHER_PAIRS = """
def together(visits):
    for visit in visits:
        assert visit.server.complete("Hi", 1).generated
        note("together", visit.server)
        {meanwhile}
    return [None, None]

def more(old, new):
    return [ExtraBoot(False), ExtraBoot(True)] * (len(old) < 3)
"""
SETTLED = SHARED.format(name="settled", options="more=more, collect_together=together")


def test_further_pairs_are_alive_at_once(release):
    run = release(API + FURTHER_PAIRS.format(meanwhile="") + SETTLED)
    assert (run.facts["release"], run.real_boots) == ("deploy", "ABBABA")
    assert [line["new"] for line in run.notes("together")] == [True, False] * 2
    assert len(run.notes("settled")) == 2


TAKES_ALL_MEMORY = """
from pytest_rig.runtime.neighbours import Neighbours
measure = Neighbours.measure

def as_if_large(neighbours, alone):
    alone.hosts.telemetry.idle_free["host"] = 1 << 50
    measure(neighbours, alone)

Neighbours.measure = as_if_large
"""
TAKES_MOST_OF_THE_TIME = """
from pytest_rig.runtime.shared_boots import SharedBoots
SharedBoots._seconds_for = lambda *args: 300
"""


@pytest.mark.parametrize(
    ("change", "rig"),
    [(TAKES_ALL_MEMORY, RIG), (TAKES_MOST_OF_THE_TIME, RIG), ("", RIG + 'server.ceiling = "9 GiB"\n')],
    ids=["memory", "time", "ceiling"],
)
def test_further_pairs_go_in_turn_without_room_or_time_for_both(release, change, rig):
    run = release(API + change + FURTHER_PAIRS.format(meanwhile="") + SETTLED, rig=rig)
    assert (run.facts["release"], len(run.notes("settled")), run.notes("together")) == ("deploy", 6, [])


def test_a_pair_that_breaches_a_floor_together_is_made_again_in_turn(release):
    breach = """
        hosts = visit.server.deployment.hosts
        event = {"event": "breach", "device": "host", "error": None, "trace": [], "t": 0, "free": 0, "floor": 1}
        hosts._on_event(hosts.links[None], event)
    """
    run = release(API + FURTHER_PAIRS.format(meanwhile=breach.strip()) + SETTLED)
    assert (run.facts["release"], run.real_boots, len(run.notes("settled"))) == ("deploy", "ABBABABA", 6)
    assert "further boots were made in turn: side by side they ended in floor-breached" in run.facts["notes"]


def test_a_crash_side_by_side_is_not_put_down_to_crowding(release):
    crash = "visit.is_reference or os.kill(visit.server.pid, signal.SIGSEGV) or visit.server.complete('Hi', 1)"
    run = release(API + FURTHER_PAIRS.format(meanwhile=crash) + SETTLED)
    assert (run.facts["release"], run.ending("test_shared_settled")[:2]) == ("do-not-deploy", ("fail", "server-died"))


def test_a_budget_that_is_too_small_is_refused_at_once_and_next_time_before_production_stops(
    release, production, project
):
    tests = API + SHARED.format(name="heavy", options="weight=1e7")
    first = release(tests)
    assert (first.facts["release"], first.real_boots) == ("not-shown", "A")
    assert "--rig-deadline=" in first.test("test_gate_b[")["message"]

    (project.folder / "rig-runs").mkdir(exist_ok=True)
    first.folder.rename(project.folder / "rig-runs" / "earlier")
    second = release(tests)
    assert (second.facts["release"], second.facts["downtime"]) == ("not-shown", 0)
    assert "going by its last run" in second.test("test_gate_b[")["message"]
    assert production.steps == ["stop", "start"]


def test_a_second_boot_that_the_deadline_would_cut_off_is_left_out(release):
    # Each visit makes the clock of the shared boots jump, as if it had taken an hour.
    slow = """
import types
from pytest_rig.runtime import shared_boots
hours = []
shared_boots.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(hours))
"""
    slow += SHARED.format(name="slow", options="hours.append, reference_boots=2, candidate_boots=2")
    run = release(API + slow, "--rig-deadline=1h")
    assert [line["new"] for line in run.notes("slow")] == [False, True]
    assert run.verdicts["test_shared_slow"] == "pass"


# The budget ends a second after a boot of the candidate has begun to work for the comparison.
BUDGET_ENDS = """
from pytest_rig.runtime import shared_boots
shared_boots._LEAST_DELAY = {least_delay}

def runs_out(server, boots=[]):
    boots.append(server)
    alarm = server.deployment.hosts.alarm
    assert 800 < alarm.budget_ends - time.monotonic() < 900
    if len(boots) == {boot}:
        alarm.budget_ends = time.monotonic() + 1
        while True:
            server.complete("Hi", 4)
"""
RUNS_OUT = SHARED.format(name="slow", options="runs_out, reference_boots=2, candidate_boots=2")


def test_a_candidate_that_uses_up_the_budget_is_ended_and_is_slower(release):
    run = release(API + BUDGET_ENDS.format(boot=2, least_delay=0) + RUNS_OUT)
    assert (run.facts["release"], run.real_boots) == ("do-not-deploy", "AB")
    assert run.ending("test_shared_slow")[:2] == ("fail", "slower")
    assert run.verdicts["test_gate_b"] == "inconclusive"


def test_what_was_collected_before_the_budget_ran_out_is_compared_and_production_is_checked(release):
    check = """
@pytest.mark.gate_promote
def test_production(rig):
    with rig.production() as server:
        assert server.complete("Hi", 1).generated
"""
    run = release(API + BUDGET_ENDS.format(boot=3, least_delay=30) + RUNS_OUT + check)
    assert run.verdicts["test_production"] == "pass"
    assert (run.facts["release"], run.real_boots) == ("deploy", "ABB")
    assert len(run.notes("slow compared")) == 1


@pytest.mark.parametrize("ending", ["llama_server.complete('Hi', 1)", "pytest.fail('it may be an old fault')"])
def test_a_test_that_the_budget_ends_is_neither_excused_nor_blamed(release, ending):
    test = f"""
@pytest.mark.gate_g
def test_late(llama_server):
    llama_server.deployment.hosts.alarm.budget_ends = 0
    {ending}
"""
    run = release(API + TWICE + test)
    assert (run.facts["release"], run.verdicts["test_late"]) == ("not-shown", "inconclusive")
