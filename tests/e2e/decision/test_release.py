"""gate_release: its verdict, its exit status and its screen. The suite here is small, and the servers are real."""

import json

import pytest
from support import REPOSITORY, toml

RIG = """
workers = []
unset = "-ts"
variants.candidate.args = "--seed 7"
"""
GATES = ("b", "r", "scenarios", "api", "diff", "g", "cost", "quality", "perf", "soak")
SUITE = "".join(
    f"""
@pytest.mark.gate_{gate}
def test_{gate}(llama_server):
    assert llama_server.complete("Hello", 1).generated
"""
    for gate in GATES
)
COMPARES = """
@pytest.mark.gate_b
@pytest.mark.launch(variants=["baseline", "candidate"])
def test_both_boot(rig):
    for variant in ("baseline", "candidate"):
        rig.serve(rig.plan(variant))
"""
NEW = 'is_new = "--seed" in llama_server.flags'


def api_test(*lines):
    body = "".join(f"    {line}\n" for line in (NEW, *lines))
    return f"\n@pytest.mark.gate_api\ndef test_subject(llama_server, judge):\n{body}"


@pytest.fixture
def release(project):
    def run(more="", *options, rig=RIG, suite=SUITE + COMPARES):
        if rig is None:
            project.write("rigs.toml", toml(RIG).replace('baseline = { bin = "builtin" }, ', ""))
        else:
            project.rig(rig)
        project.tests(suite + more)
        project.write("rigtests/test_gate_release.py", (REPOSITORY / "rigtests/test_gate_release.py").read_text())
        outcome = project.run("rigtests", "--rig-gate=gate_release", *options)
        outcome.word = outcome.record["rigs"]["t"]["release"]
        outcome.screen = " ".join(outcome.output.partition("rig verdict")[2].split())
        outcome.summary = " ".join((outcome.folder / "summary.md").read_text().replace("\\", "").split())
        assert (outcome.code == 0) == (outcome.word == "deploy")
        assert (outcome.record["rigs"]["t"]["verdict"] == "pass") == (outcome.word == "deploy")
        assert f"rig t: {outcome.word.replace('-', ' ').upper()}" in outcome.screen
        assert outcome.word.replace("-", " ") in (outcome.folder / "summary.md").read_text().splitlines()[0]
        return outcome

    return run


def test_equal_builds_are_not_told_that_the_release_gate_does_not_apply(release):
    run = release(rig=RIG.replace("--seed 7", ""))
    assert run.word == "deploy"
    assert "differs nothing: both have the same files and launch" in run.screen


def test_what_does_not_apply_or_fails_on_both_builds_does_not_block_and_what_is_mended_is_told(release):
    more = """
@pytest.mark.gate_t
@pytest.mark.requires("gpu")
def test_needs_a_gpu(llama_server): pass

@pytest.mark.gate_g
def test_both_fail(llama_server):
    pytest.fail("a slot is wrong")

@pytest.mark.gate_scenarios
def test_weak_model(llama_server, judge):
    result = Result("weak")
    result.find(None, "the model is too weak")
    judge(result)

@pytest.mark.cell_b
def test_needs_g(llama_server): pass
"""
    run = release(more + api_test("assert is_new, 'an old bug'"), "--rig-strict")
    assert run.word == "deploy"
    assert (run.test("both_fail")["verdict"], run.test("both_fail")["pre_existing"]) == ("known-failure", True)
    assert run.verdicts["test_needs_g"] == "pass"
    for words in (
        "baseline 0c1e57098 to candidate 0c1e57098",
        "better fixed: assertion in test_subject (an old bug",
        "old faults assertion: a slot",
        "neither build can show it: the model is too weak",
    ):
        assert words in run.screen
    assert "gates that do not apply: gate_t" in run.summary.replace("`", "")


WORSE = {
    "a failure of its own": ["assert not is_new"],
    "another failure than the baseline's": ["pytest.fail('streams break' if is_new else 'tools break')"],
    "the baseline's failure, but far worse": [
        "result = Result('leaks', launch=llama_server.launch)",
        "result.measure('leaks', 9 if is_new else 1)",
        "judge(result, leaks=at_most(0))",
    ],
    "a doubt that the baseline does not raise": [
        "from pytest_rig import Cause, Finding",
        "judge(Result('repeats', findings=[Finding(None, 'it wavers', suspects=Cause.PARITY_BROKEN)] * is_new))",
    ],
    "a bar that only it misses": [
        "result = Result('recall', launch=llama_server.launch)",
        "[result.measure('recall', 0, of=f'slot {n}') for n in ([1] if is_new else [0])]",
        "judge(result, recall=at_least(1))",
    ],
    "another status": ["pytest.fail(f'the server answered {500 if is_new else 400}')"],
    "a new fault behind one that both builds have": [
        "from pytest_rig import Cause, Finding",
        "judge(Result('old', findings=[Finding(Cause.API_BROKEN, 'old', key='old')]))",
        "judge(Result('new', findings=[Finding(Cause.LEAK, 'new', key='new')] if is_new else []))",
    ],
    "a crash": ["is_new and os.kill(llama_server.pid, signal.SIGSEGV)", "llama_server.complete('Hello', 1)"],
}


@pytest.mark.parametrize("lines", WORSE.values(), ids=WORSE)
@pytest.mark.sampled(2)
def test_a_regression_is_not_deployed_and_spares_the_rig_the_long_gates(release, lines):
    run = release(api_test(*lines))
    assert run.word == "do-not-deploy"
    assert (run.verdicts["test_cost"], run.verdicts["test_soak"]) == ("pass", "blocked")
    assert "worse" in run.screen
    assert "left out once the answer was no" in run.summary


def test_an_ability_that_the_candidate_has_lost_is_a_regression(release):
    run = release(api_test("is_new and pytest.skip('the build has no /v1/messages')"))
    assert (run.word, run.test("baseline_can[rig=t]")["cause"]) == ("do-not-deploy", "unsupported")


ABORT = """
def abort(server, source_file):
    with open(f"/proc/{server.pid}/fd/2", "w") as log:
        print(f"/src/{source_file}:120: GGML_ASSERT(n > 0) failed", file=log)
    os.kill(server.pid, signal.SIGABRT)
    server.complete("Hello", 1)
"""


def test_an_abort_is_not_excused_by_another_abort_of_the_baseline(release):
    run = release(ABORT + api_test("abort(llama_server, 'llama-kv-cache.cpp' if is_new else 'ggml-rpc.cpp')"))
    assert run.word == "do-not-deploy"
    test = run.test("test_subject")
    assert "llama-kv-cache.cpp" in test["findings"][0]["key"]
    assert "ggml-rpc.cpp" in test["baseline_findings"][0]["key"]


def test_what_a_shared_abort_kept_from_being_measured_is_not_shown_and_the_other_gates_go_on(release):
    long_prompt = """
@pytest.mark.gate_perf
def test_long_prompt(llama_server):
    abort(llama_server, "llama-kv-cache.cpp")

@pytest.mark.gate_promote
def test_afterwards(llama_server): pass
"""
    run = release(ABORT + long_prompt)
    assert run.word == "not-shown"
    assert "kept the rest from being measured" in run.screen
    assert (run.verdicts["test_long_prompt"], run.verdicts["test_afterwards"]) == ("known-failure", "pass")


@pytest.mark.parametrize("keywords", ["", "key='replies', size=count"], ids=["with no size", "with a size"])
def test_many_degenerate_answers_are_not_excused_by_one_of_the_baselines(release, keywords):
    test = api_test(
        "from pytest_rig import Cause",
        "count, result = 20 if is_new else 1, Result('answers', launch=llama_server.launch)",
        f"result.find(Cause.DEGENERATE_OUTPUT, f'{{count}} of 20 replies are degenerate', {keywords})",
        "judge(result)",
    )
    assert release(test).word == "do-not-deploy"


def test_a_suite_that_lacks_a_gate_or_has_it_switched_off_is_not_shown(release):
    suite = SUITE.replace("gate_quality", "gate_g")
    suite = suite.replace("def test_perf", "@pytest.mark.skip(reason='too slow')\ndef test_perf")
    suite = suite.replace("def test_soak", "@pytest.mark.skipif(True, reason='too long')\ndef test_soak")
    run = release(suite=suite + COMPARES)
    assert run.word == "not-shown"
    assert "the suite has no test of gate_quality" in run.screen
    assert "a `skip` marker switches it off: too slow" in run.screen
    assert "no test of gate_soak ran to its end" in run.screen


def test_a_folder_that_pytest_is_told_to_ignore_is_not_shown(release, project):
    for folder in ("by_glob", "by_conftest", "build"):  # pytest passes over the last by default
        project.tests("@pytest.mark.gate_api\ndef test_it(rig): assert 0", f"{folder}/deeper/test_{folder}.py")
    project.write("rigtests/data/prompts.txt", "A folder without tests is none of our business.")
    project.write("rigtests/conftest.py", "collect_ignore = ['by_conftest', 'data']")
    run = release("", "--ignore-glob=*by_glob")
    assert run.word == "not-shown"
    unread = [file["path"] for file in run.record["unread"]]
    assert unread == ["rigtests/build", "rigtests/by_conftest", "rigtests/by_glob"]


def test_without_a_baseline_the_screen_says_so(release):
    run = release(rig=None, suite=SUITE)
    assert run.word == "not-shown"
    assert "candidate 0c1e57098, with no baseline" in run.screen
    assert "never ready" not in run.screen


TOKEN_COUNTS = """
from pytest_rig import Cause, Comparison, Result

def collect(server, rng):
    return {"tokens": len(server.tokenize(f"Number {rng.random()}")), "slots": server.slots}

def judge_counts(old, new):
    result = Result("Counts")
    for name in old:
        if new[name] < old[name]:
            result.find(Cause.PARITY_BROKEN, f"fewer {name}", key=name, size=old[name] - new[name])
    return result

COUNTS = Comparison(collect, judge_counts)
"""
USES_IT = """
from counts import COUNTS
from pytest_rig import compare

@pytest.mark.gate_counts
@pytest.mark.launch(variants=["baseline", "candidate"])
def test_counts(rig, judge):
    judge(*compare(rig, COUNTS, COUNTS))
"""


def test_a_new_comparing_gate_takes_a_check_a_test_and_a_declaration(release, project):
    declared = RIG + '[gates.gate_counts]\nneeds = ["gate_r"]\nrequired = true'
    assert "the suite has no test of gate_counts" in release(rig=declared).screen

    project.write("rigtests/counts.py", TOKEN_COUNTS)
    project.tests(USES_IT, "test_gate_counts.py")
    run = release(rig=declared.replace("--seed 7", "--seed 7 -np 1"))
    assert run.word == "do-not-deploy"
    test = run.test("test_counts")
    assert [(finding["key"], finding["size"]) for finding in test["findings"]] == [("slots", 1)]
    assert len(test["boots"]) == 2, "one boot of each side serves both comparisons"


def finds(cause, size='float(os.environ["SIZE"])'):
    return api_test(
        "from pytest_rig import Cause, Finding",
        f"findings = [Finding(Cause.{cause}, 'planted', key='planted', size={size})] if is_new else []",
        "judge(Result('Planted', findings=findings))",
    )


def test_a_trade_is_accepted_at_its_size_and_for_that_pair_of_builds(release, project):
    project.env["SIZE"] = "10"
    refused = release(finds("COSTLIER"))
    assert (refused.word, refused.verdicts["test_soak"]) == ("do-not-deploy", "pass")
    assert "pytest-rig accept run1" in refused.screen

    accepted = project.cli("accept", refused.folder)
    assert (accepted.code, "rig t: DEPLOY" in accepted.output) == (0, True)
    assert (refused.record["verdict"], refused.record["rigs"]["t"]["release"]) == ("pass", "deploy")
    assert "deploy" in (refused.folder / "summary.md").read_text().splitlines()[0]
    assert project.cli("accept", refused.folder).code == 2

    assert release(finds("COSTLIER")).word == "deploy"
    assert release(finds("COSTLIER"), rig=RIG.replace("--seed 7", "--seed 8")).word == "do-not-deploy"
    project.env["SIZE"] = "20"
    assert release(finds("COSTLIER")).word == "do-not-deploy"


def test_corrupt_output_ends_the_run_and_is_accepted_only_by_its_key(release, project):
    refused = release(finds("KV_LOST", 1))
    assert "pytest-rig accept" not in refused.screen
    unnamed, misspelt = project.cli("accept", refused.folder), project.cli("accept", refused.folder, "plantd")
    assert (unnamed.code, "name its key: planted" in unnamed.output) == (2, True)
    assert (misspelt.code, "did you mean 'planted'" in misspelt.output) == (2, True)
    assert not (project.folder / "rig-accepted.toml").exists()

    assert project.cli("accept", refused.folder, "planted").code == 1
    assert refused.record["rigs"]["t"]["release"] == "not-shown", "the later gates never ran"
    assert release(finds("KV_LOST", 1)).word == "deploy"


def test_a_changed_launch_is_named_and_its_cost_is_listed(release, project):
    project.write("rigtests/test_gate_cost.py", (REPOSITORY / "rigtests/test_gate_cost.py").read_text())
    run = release("", "--rig-candidate-args=-c 16384", rig=None)
    assert run.word == "deploy"
    assert "differs -c 8192 -> -c 16384" in run.screen
    assert "KV cache on host rose from" in run.screen


def test_a_candidate_that_refuses_the_launch_is_not_deployed(release):
    assert release(rig=RIG.replace("--seed 7", "--no-such-flag")).word == "do-not-deploy"


UNDECIDED = """
@pytest.mark.gate_perf
def test_undecided(judge):
    result = Result("speed")
    result.find(None, "too noisy")
    judge(result)
"""
BOTH_BROKEN = "\n@pytest.mark.gate_r\ndef test_placed(llama_server):\n    assert not llama_server\n"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"more": UNDECIDED}, "too noisy"),
        (
            {"more": api_test("is_new and pytest.skip('it has no tools')", "assert 0")},
            "the baseline tries test_subject",
        ),
        ({"more": BOTH_BROKEN}, "as on the baseline"),
        ({"options": ["-k", "not test_perf"]}, "1 of the 1 tests of gate_perf were not selected"),
        ({"suite": SUITE.replace("gate_soak", "gate_g") + COMPARES}, "the suite has no test of gate_soak"),
        ({"suite": SUITE}, "nothing was compared with the baseline, as no test that ran has booted it"),
        ({"rig": RIG + 'args = "--no-such-flag"'}, "has no flag --no-such-flag"),
    ],
    ids=[
        "undecided",
        "perhaps lost",
        "a launch that works on neither",
        "deselected",
        "missing",
        "baseline never booted",
        "refused by both",
    ],
)
def test_what_applies_and_was_not_decided_is_not_shown(release, changes, said):
    run = release(changes.pop("more", ""), *changes.pop("options", ()), **changes)
    assert run.word == "not-shown"
    assert said in run.screen


TIMED = """
@pytest.mark.gate_perf
def test_timed(rig):
    from pytest_rig import speed
    print(list(speed(rig, metrics="decode", prefill=[64, 900], generated=8, pairs=2).ratios["candidate"]))
"""


@pytest.mark.parametrize(
    ("rig", "timed"),
    [
        ('args = "-c 1024"', ["decode 8", "decode 8 at 471", "decode x2"]),
        ("perf.depths = [0]", ["decode 8", "decode x2"]),
        ('model = "builtin:tiny-hybrid"', ["decode 8", "decode 8 at 900", "decode x2"]),
    ],
)
def test_decode_is_also_timed_behind_the_longest_prompt_that_fits(release, rig, timed):
    run = release(TIMED, "-s", "-k", "test_timed or test_r or test_b", rig=RIG + rig)
    assert str(timed) in run.output


def test_the_shipped_suite_boots_four_times_and_plan_knows_the_time(project):
    project.shipped_tests()
    project.rig()
    project.env["PYTEST_ADDOPTS"] = "-p rig"
    plan = json.loads(project.cli("plan", "--rig=t", "--gate=gate_release", "--json").output)
    names = [test.partition("::")[0] for boot in plan["boots"] for test in boot["tests"]]
    assert "rigtests/test_gate_perf.py" in names
    shared = [boot["variant"] for boot in plan["boots"] if any("gate_perf" in test for test in boot["tests"])]
    assert shared == ["baseline", "candidate", "candidate", "baseline"]
    assert len(plan["boots"]) == 6, "two are llama-perplexity's, if they fit"
    assert plan["time"]["seconds"] is None

    run = project.run("-k", "holds_its_share")
    time = json.loads(project.cli("plan", "--rig=t", "--gate=gate_release", "--runs=.", "--json").output)["time"]
    assert time["seconds"] == round(run.test("holds_its_share")["seconds"], 1)
    assert time["never_run"] == time["tests"] - 1
