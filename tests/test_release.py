"""gate_release: its word, its exit status and its screen. The suite here is small, and the servers are real."""

import json

import pytest
from support import REPOSITORY

from pytest_rig.cli import main
from pytest_rig.config.load import parse_config

RIG = """
workers = []
unset = "-ts"
variants.candidate.args = "--seed 7"
"""
GATES = ("b", "r", "scenarios", "api", "g", "cost", "perf", "soak")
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
        project.rig(rig)
        project.tests(suite + more)
        project.write("rigtests/test_gate_release.py", (REPOSITORY / "rigtests/test_gate_release.py").read_text())
        outcome = project.run("rigtests", "--rig-gate=gate_release", *options)
        outcome.word = outcome.record["rigs"]["t"]["release"]
        outcome.screen = " ".join(outcome.output.partition("rig verdict")[2].split())
        assert (outcome.code == 0) == (outcome.word == "deploy")
        assert f"rig t: {outcome.word.replace('-', ' ').upper()}" in outcome.screen
        assert outcome.word.replace("-", " ") in (outcome.folder / "summary.md").read_text().splitlines()[0]
        return outcome

    return run


def test_equal_builds_are_not_told_that_the_release_gate_does_not_apply(release):
    run = release(rig=RIG.replace("--seed 7", ""))
    assert run.word == "deploy"
    assert "not covered the baseline and the candidate are the same" in run.screen


def test_what_does_not_apply_or_fails_on_both_builds_does_not_block_and_what_is_mended_is_told(release):
    more = """
@pytest.mark.gate_t
@pytest.mark.requires("gpu")
def test_needs_a_gpu(llama_server): pass

@pytest.mark.gate_g
def test_both_fail(llama_server):
    pytest.fail(f"slot {llama_server.pid} is wrong")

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
        "better mended: assertion in test_subject (an old bug",
        "both builds assertion: slot",
        "gates that do not apply: gate_t",
        "neither build can show it: the model is too weak",
    ):
        assert words in run.screen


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
    "a crash": ["is_new and os.kill(llama_server.pid, signal.SIGSEGV)", "llama_server.complete('Hello', 1)"],
    "an ability that it has lost": ["is_new and pytest.skip('the build has no /v1/messages')"],
}


@pytest.mark.parametrize("lines", WORSE.values(), ids=WORSE)
@pytest.mark.sampled(2)
def test_a_regression_is_not_deployed_and_spares_the_rig_the_long_gates(release, lines):
    run = release(api_test(*lines))
    assert run.word == "do-not-deploy"
    assert (run.verdicts["test_cost"], run.verdicts["test_soak"]) == ("pass", "blocked")
    assert "worse" in run.screen
    assert "left out once the answer was no" in run.screen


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
        ({"suite": SUITE}, "nothing was compared with a baseline"),
        ({"rig": RIG + 'args = "--no-such-flag"'}, "has no flag --no-such-flag"),
    ],
    ids=[
        "undecided",
        "perhaps lost",
        "a launch that works on neither",
        "deselected",
        "missing",
        "no baseline",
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
        ('args = "-c 1024"', ["decode 8", "decode 8 at 471"]),
        ("perf.depths = [0]", ["decode 8"]),
        ('model = "builtin:tiny-hybrid"', ["decode 8", "decode 8 at 900"]),
    ],
)
def test_decode_is_also_timed_behind_the_longest_prompt_that_fits(release, rig, timed):
    run = release(TIMED, "-s", "-k", "test_timed or test_r or test_b", rig=RIG + rig)
    assert str(timed) in run.output


def test_it_needs_every_gate_and_a_users_gate_of_that_name_stays_theirs(tmp_path):
    def gate(table):
        return parse_config(f'{table}\n[rigs.a]\nmodel = "m"', tmp_path / "rigs.toml").gates["gate_release"]

    assert {"gate_soak", "gate_api", "mine"} <= set(gate("[gates.mine]").needs)
    assert "later" not in gate('[gates.later]\nneeds = ["gate_release"]').needs
    theirs = gate('[gates.gate_release]\nneeds = ["gate_b"]')
    assert (theirs.needs, theirs.decides) == (("gate_b",), False)


def test_the_shipped_suite_runs_the_cheap_tests_first_and_plan_knows_the_time(project):
    project.shipped_tests()
    project.rig()
    project.env["PYTEST_ADDOPTS"] = "-p rig"
    plan = json.loads(project.cli("plan", "--rig=t", "--gate=gate_release", "--json").output)
    names = [test.partition("::")[0] for boot in plan["boots"] for test in boot["tests"]]
    order = [name.removeprefix("rigtests/test_gate_").removesuffix(".py") for name in dict.fromkeys(names)]
    assert (order[:2], order[-3:]) == (["b", "r"], ["soak", "perf", "promote"])
    assert len(plan["boots"]) <= 16
    assert plan["time"]["seconds"] is None

    run = project.run("-k", "holds_its_share")
    time = json.loads(project.cli("plan", "--rig=t", "--gate=gate_release", "--runs=.", "--json").output)["time"]
    assert time["seconds"] == round(run.test("holds_its_share")["seconds"], 1)
    assert time["never_run"] == time["tests"] - 1


def test_update_brings_in_new_gates_and_keeps_what_was_edited(tmp_path, capsys):
    suite = tmp_path / "rigtests"
    suite.mkdir()
    for path in (REPOSITORY / "tests/released/rigtests").iterdir():
        (suite / path.stem).write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    edited = (suite / "test_gate_perf.py").read_bytes() + b"# mine\n"
    (suite / "test_gate_perf.py").write_bytes(edited)
    assert main(["init", "--update", str(tmp_path)]) == 0
    assert "-# mine" in capsys.readouterr().out
    assert (suite / "test_gate_perf.py").read_bytes() == edited
    for name in ("test_gate_release.py", "test_cell_d.py"):
        assert (suite / name).read_bytes() == (REPOSITORY / "rigtests" / name).read_bytes()
    assert not (tmp_path / "rigs.toml").exists()

    (suite / "test_gate_soak.py").unlink()
    assert main(["init", "--update", str(tmp_path)]) == 0
    assert not (suite / "test_gate_soak.py").exists()
    assert main(["init", "--update", str(suite)]) == 2


def test_update_replaces_what_an_earlier_init_wrote(tmp_path, monkeypatch):
    from pytest_rig.cli import init

    assert main(["init", str(tmp_path)]) == 0
    (tmp_path / "rigtests/test_gate_r.py").write_text("# mine\n")
    newer = {name: f"{text}# newer\n" for name, text in init._starter(False).items()}
    monkeypatch.setattr(init, "_starter", lambda _: newer)
    assert main(["init", "--update", str(tmp_path)]) == 0
    assert (tmp_path / "rigtests/test_gate_b.py").read_text().endswith("# newer\n")
    assert (tmp_path / "rigtests/test_gate_r.py").read_text() == "# mine\n"
    assert "newer" not in (tmp_path / "rigs.toml").read_text() + (tmp_path / "conftest.py").read_text()
