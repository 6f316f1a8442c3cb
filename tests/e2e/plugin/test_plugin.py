"""The plugin as its users meet it: options, order, verdicts, the record and the exit status."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from support import REPOSITORY, wrapper_bin

EVERY_VERDICT = """
def result(cause="", **metrics):
    made = Result("made up")
    for name, value in metrics.items():
        made.measure(name, value, "t/s")
    if cause != "":
        made.find(cause, "planted")
    return made

def test_pass(judge): judge(result(mine=5), mine=at_least(5))
def test_every_miss(judge): judge(result(mine=5, other=float("nan")), mine=at_most(4), other=at_most(1))
def test_recorded_only(judge): judge(result(mine=5), mine=at_most(4, gating=False))
def test_assert(rig): assert 1 == 2
def test_typo(judge): judge(result(mine=5), mien=at_most(9))
def test_bug(rig): None.x
def test_undecided(judge): judge(result(None))
def test_known(rig): assert False
def test_known_but_otherwise(judge): judge(result(mine=5), mine=at_most(4))
def test_known_but_mended(rig): pass
@pytest.mark.xfail(reason="as marked")
def test_xfail(rig): assert False
@pytest.mark.requires("gpu")
def test_lacking(rig): pass
@pytest.mark.launch(cell="absent")
def test_no_cell(llama_server): pass
@pytest.mark.skip(reason="by hand")
def test_skip(rig): pass
@pytest.mark.launch(args="--no-such-flag")
def test_no_boot(llama_server): pass
def test_unjudged(llama_server): prefill(llama_server)
def test_dead_worker(rpc_workers): os.kill(rpc_workers[0].pid, signal.SIGKILL)
def test_boots_anew(llama_server): Path("pid").write_text(str(llama_server.pid))
@pytest.mark.launch(variants=["candidate"])
def test_dies_unused(rig): os.kill(int(Path("pid").read_text()), signal.SIGKILL)
"""


def test_every_verdict_reaches_the_record_junit_and_allure(project):
    project.rig(
        'known_failures = [{ test = "test_known*", reason = "listed", cause = "assertion" }]\n'
        '[rigs.u]\nextends = "base"\ncells.absent = {}'
    )
    project.tests(EVERY_VERDICT)
    run = project.run("--junitxml=own.xml", "-rA")
    found = {
        test["id"].split("::test_")[1].split("[")[0]: (test["verdict"], test["cause"]) for test in run.record["tests"]
    }
    assert found == {
        "pass": ("pass", None),
        "every_miss": ("fail", "bar-missed"),
        "recorded_only": ("pass", None),
        "assert": ("fail", "assertion"),
        "typo": ("error", "not-measured"),
        "bug": ("error", "harness-error"),
        "undecided": ("inconclusive", None),
        "known": ("known-failure", "assertion"),
        "known_but_otherwise": ("fail", "bar-missed"),
        "known_but_mended": ("pass", None),
        "xfail": ("known-failure", "assertion"),
        "lacking": ("skipped", None),
        "no_cell": ("skipped", None),
        "skip": ("skipped", None),
        "no_boot": ("error", "bad-argument"),
        "unjudged": ("pass", None),
        "dead_worker": ("fail", "worker-died"),
        "boots_anew": ("pass", None),
        "dies_unused": ("fail", "server-died"),
    }
    assert (run.code, run.record["verdict"], run.record["format"]) == (1, "error", 1)
    assert "5 failed, 5 passed, 3 skipped, 2 xfailed, 3 errors, 1 inconclusive" in run.output
    assert len(run.test("every_miss")["findings"]) == 2
    assert "did you mean 'mine'" in run.test("typo")["message"]
    assert "passes now" in run.test("mended")["notes"][0]
    assert run.test("unjudged")["metrics"]["prefill_rate"]["unit"] == "t/s"
    assert "pytest_rig/" not in run.output, "no traceback leads through our code"

    passes = sorted(test["id"].split("::")[1] for test in run.record["tests"] if test["verdict"] == "pass")
    for path in (run.folder / "junit.xml", project.folder / "own.xml"):
        cases = ElementTree.parse(path).iter("testcase")
        assert (
            sorted(case.get("name") for case in cases if not {e.tag for e in case} & {"failure", "error", "skipped"})
            == passes
        )
    allure = [json.loads(path.read_text()) for path in (run.folder / "allure-results").glob("*-result.json")]
    assert (len(allure), sum(result["status"] == "passed" for result in allure)) == (19, 5)


GATES = """
def note(request):
    with open("order", "a") as file: file.write(request.node.originalname + " ")

@pytest.mark.cell_f
def test_f(llama_server, request): note(request)
@pytest.mark.mine
def test_mine(request): note(request)
@pytest.mark.gate_r
def test_r(rig, request): note(request); assert rig.name != os.environ.get("BAD")
@pytest.mark.gate_r
def test_r2(rig, request): note(request)
@pytest.mark.gate_b
def test_b(rig, request): note(request)
"""


def test_gates_run_in_order_and_a_failure_blocks_only_its_own_rig(project):
    project.rig('[rigs.u]\nextends = "base"\n[gates.mine]\ntitle = "My own"\nneeds = "cell_a"')
    project.tests(GATES)
    project.env["BAD"] = "t"
    run = project.run("--strict-markers", rig="t,u")
    assert (project.folder / "order").read_text() == "test_b test_r test_r2 test_b test_r test_r2 test_f test_mine "
    t, u = (run.record["rigs"][name] for name in "tu")
    assert [t["gates"][gate] for gate in ("gate_b", "gate_t", "gate_r", "cell_f", "mine")] == [
        "pass", "not-run", "fail", "blocked", "blocked",
    ]  # fmt: skip
    assert (t["verdict"], t["boots"], u["verdict"], u["boots"]) == ("fail", 0, "pass", 1)
    assert "needs gate_r" in run.test("test_mine[rig=t]")["message"]


def test_a_gate_can_be_run_with_all_that_it_needs_or_in_part(project):
    project.rig("[gates.mine]")
    project.tests(GATES)
    assert list(project.run("--rig-gate=gate_r").verdicts) == ["test_b", "test_r", "test_r2"]
    part = project.run("-m", "gate_r", "-k", "r2")
    rig = part.record["rigs"]["t"]
    assert (rig["gates"]["gate_b"], rig["gate_details"]["gate_r"]["ran"], rig["gate_details"]["gate_r"]["total"]) == (
        "not-run",
        1,
        2,
    )
    assert "partial" in part.output


def test_tests_of_a_gate_are_ordered_to_save_boots(project):
    project.rig('cells.c = { args = "-c 1024", bars.reuse.min = 2 }')
    project.tests(
        """
        pytestmark = pytest.mark.gate_r
        def test_1(llama_server): pass
        @pytest.mark.launch(cell="c")
        def test_2(llama_server, judge):
            assert llama_server.slot_context == 512
            judge(prefill(llama_server), reuse=at_least(0))
        def test_3(llama_server, safety_floor):
            assert safety_floor.least_free["host"] > safety_floor.floors["host"] == 256
        @pytest.mark.launch(fresh=True)
        def test_4(llama_server): pass
        """
    )
    run = project.run()
    assert run.verdicts == {"test_1": "pass", "test_3": "pass", "test_4": "pass", "test_2": "fail"}
    assert list(run.verdicts) == ["test_1", "test_3", "test_4", "test_2"]
    assert run.record["rigs"]["t"]["boots"] == 3
    assert "the bar is at least 2" in run.test("test_2")["message"], "the cell's bar overrides the test's"


def test_a_cells_bar_that_nothing_measured_is_an_error(project):
    project.rig("cells.c.bars.overlap.min = 0.5")
    project.tests('@pytest.mark.launch(cell="c")\ndef test_one(llama_server, judge): judge(prefill(llama_server))')
    assert project.run().ending("test_one")[:2] == ("error", "not-measured")


@pytest.mark.parametrize(
    ("body", "options", "code"),
    [
        ("pytest.skip()", [], 1),
        ("raise RigFault.of(None, 'unsure')", [], 1),
        ("raise RigFault.of(None, 'unsure')", ["--rig-strict"], 1),
        ("pass", ["-k", "nothing"], 5),
    ],
)
def test_what_was_not_shown_does_not_exit_as_a_pass(project, body, options, code):
    project.rig()
    project.tests(f"from pytest_rig import RigFault\n@pytest.mark.gate_r\ndef test_one(rig): {body}")
    run = project.run(*options)
    assert (run.code, run.record["verdict"] == "pass") == (code, False)


def test_a_gate_that_was_asked_for_and_not_decided_does_not_exit_with_0_even_if_it_is_listed(project):
    project.rig('known_failures = [{ test = "test_speed", reason = "noisy" }]')
    project.tests(
        """
        @pytest.mark.gate_r
        def test_placed(rig): pass
        @pytest.mark.gate_perf
        def test_speed(judge):
            result = Result("Speed")
            result.find(None, "decode is 0.49x (0.2 to 1.1)")
            judge(result)
        """
    )
    run = project.run("--rig-gate=gate_perf")
    assert (run.code, run.record["verdict"]) == (1, "inconclusive")
    assert "its entry in known_failures does not apply" in " ".join(run.output.split())


OLD_OR_NEW = """
from pytest_rig import Cause, Finding

def fails(server, judge, is_failing, cause=Cause.LEAK, **keywords):
    findings = [Finding(cause, "planted", key="planted", **keywords)] if is_failing else []
    judge(Result("Planted", launch=server.launch, findings=findings))

WEAK = dict(cause=None, may_be_the_model=True, suspects=Cause.KV_LOST)

@pytest.fixture
def prompt(tmp_path): return "Hello"
@pytest.fixture
def client(llama_server): return llama_server

def test_on_both(llama_server, judge, prompt, tmp_path): fails(llama_server, judge, True)
def test_only_new(llama_server, judge): fails(llama_server, judge, "--seed" in llama_server.flags)
def test_cannot_be_repeated(client, judge): fails(client, judge, True)
def test_weak_model(llama_server, judge): fails(llama_server, judge, True, **WEAK)
def test_weak_build(llama_server, judge): fails(llama_server, judge, "--seed" in llama_server.flags, **WEAK)
"""


def test_a_wrong_answer_or_a_weak_model_is_tried_on_the_baseline(project):
    project.rig('workers = []\nunset = "-ts"\nvariants.candidate.args = "--seed 7"')
    project.tests(OLD_OR_NEW)
    run = project.run()
    found = {name: (run.test(name)["verdict"], run.test(name)["pre_existing"]) for name in run.verdicts}
    assert found == {
        "test_on_both": ("fail", True),
        "test_only_new": ("fail", False),
        "test_cannot_be_repeated": ("fail", False),
        "test_weak_model": ("skipped", False),
        "test_weak_build": ("fail", False),
    }
    assert run.test("weak_model")["message"] == "neither build can show it: planted"
    assert run.test("weak_build")["cause"] == "kv-lost"


def test_a_failure_stands_if_the_baseline_cannot_be_asked(project, llama_bin):
    broken = wrapper_bin(project.folder / "old", llama_bin, server="exit 3")
    project.rig(f'workers = []\nunset = "-ts"\nvariants.baseline.bin = "{broken}"')
    project.tests(OLD_OR_NEW)
    test = project.run("-k", "on_both").test("on_both")
    assert (test["verdict"], test["cause"], test["pre_existing"]) == ("fail", "leak", False)
    assert [finding["cause"] for finding in test["baseline_findings"]] == ["server-died"]


def test_strict_fails_a_skipped_gate_beside_a_passed_one(project):
    project.rig()
    project.tests("@pytest.mark.gate_b\ndef test_b(): pytest.skip()\n@pytest.mark.gate_r\ndef test_r(): pass")
    run = project.run("--rig-strict")
    assert (run.code, "gate_b on t is skipped" in run.output) == (1, True)


def test_the_seed_replays_the_prompts(project):
    project.rig()
    project.tests("def test_one(llama_server): print('SAID', prefill(llama_server).cold.text)")
    first = project.run("-s")
    again, other = (project.run("-s", f"--rig-seed={first.record['seed'] + n}") for n in (0, 1))
    said = [run.output.partition("SAID")[2].partition("\n")[0] for run in (first, again, other)]
    assert said[0] == said[1] != said[2]


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ("", [], "rig tests need --rig=NAME (or PYTEST_RIG); {}/rigs.toml has: base, t"),
        ("", ["--rig=nope"], "there is no rig 'nope'; choose one of: base, t"),
        ("flor = 1", ["--rig=t"], "rigs.t.flor: unknown key; did you mean 'floor'?"),
        ("bars.decode_rat.min = 1", ["--rig=t"], "nothing measures 'decode_rat'; did you mean 'decode_rate'?"),
        ("", ["--rig=t", "--rig-gate=gate_x"], "there is no gate 'gate_x'"),
        ("", ["--rig=t", "--rig-wait=5"], "--rig-wait: '5' has no unit"),
        ("", ["--rig=t", "--rig-resume=nowhere"], "nowhere/run.json: cannot be read"),
    ],
)
def test_bad_input_is_a_short_usage_error(project, changes, options, words):
    project.rig(changes)
    project.tests("def test_one(llama_server): pass")
    run = project.run("-q", *options, rig=None)
    assert (run.code, words.format(project.folder) in run.output, "Traceback" in run.output) == (4, True, False)
    assert not list(project.folder.glob("rig-runs/*/"))


def test_2xrtx_says_what_this_machine_lacks(project, cards):
    cards.set(0, name="Some other card")
    cards.set(1, name="Some other card")
    shutil.copy(REPOSITORY / "rigs.toml", project.folder)
    project.shipped_tests()
    project.env["HOME"] = str(project.folder)
    run = project.run("-m", "gate_r", rig="2xrtx")
    message = run.test("test_every_worker")["message"]
    keys = ("server.gpu", "workers[0].gpu", "variants.candidate.bin", "model")
    assert all(f"rigs.toml: rigs.2xrtx.{key}: " in message for key in keys)
    assert (run.code, len(message.splitlines()), run.record["rigs"]["2xrtx"]["boots"]) == (1, 5, 0)
    assert not list((project.folder.parent / "state").glob("*.lock"))


def test_other_projects_are_unaffected(project):
    project.write(
        "test_theirs.py",
        """
        import sys, pytest
        @pytest.fixture
        def rig(): return "their own"
        @pytest.mark.smoke
        def test_theirs(rig):
            assert rig == "their own"
            assert not {"pydantic", "requests", "rich", "pytest_rig.runtime"} & set(sys.modules)
        """,
    )
    assert project.run(rig=None).code == 0
    assert not (project.folder / "rig-runs").exists()


def test_an_earlier_run_in_the_chosen_folder_is_kept(project):
    project.rig()
    project.tests("def test_one(rig): pass")
    first = project.run("--rig-seed=1")
    assert project.finish(project.start(f"--rig-out={first.folder}", "--rig-seed=2")).code == 0
    assert (first.record["seed"], json.loads((first.folder / "earlier/run.json").read_text())["seed"]) == (2, 1)


def test_a_failed_subtest_fails_its_test(project):
    project.rig()
    project.tests(
        """
        def test_one(rig, subtests):
            with subtests.test(): assert 0
            with subtests.test(): pytest.skip()
            with subtests.test(): pass
        """
    )
    assert project.run().verdicts == {"test_one": "fail"}


def test_a_rigs_bar_that_nothing_measured_is_an_error(project):
    project.rig('bars = { "peak_used_mib[gpu7]".max = 1 }')
    project.tests("def test_one(llama_server): pass\ndef test_other(rig): pass")
    assert project.run("-k", "one").ending("test_one")[:2] == ("error", "not-measured")


@pytest.mark.parametrize(
    ("marker", "words"),
    [
        ('requires(setting="perf.incells")', "a rig has no such key"),
        ('requires("gpus")', "did you mean 'gpu'?"),
        ('each("x")', "write each(NAME"),
        ('launch(variants="baseline")', "give a list of names"),
        ('launch(arg="-c 1")', "did you mean 'args'?"),
    ],
)
def test_a_wrong_marker_says_what_to_write(project, marker, words):
    project.rig()
    project.tests(f"@pytest.mark.{marker}\ndef test_one(rig): pass")
    run = project.run()
    assert (run.code != 0, words in run.output, "INTERNALERROR" in run.output) == (True, True, False)
