"""All that a run was asked to show gets an outcome, and what has none is not a pass."""

import json
import shutil

import pytest
from faults import ON_A_CARD
from support import wrapper_bin

from pytest_rig import provision

TWO = "pytestmark = pytest.mark.gate_r\ndef test_one(rig): pass\ndef test_two(rig): assert Path('mended').exists()"


def reports(run):
    """The terminal, Markdown, JUnit and Allure."""
    allure = b"".join(path.read_bytes() for path in sorted(run.folder.glob("allure-results/*"))).decode(
        "unicode_escape"
    )
    return [run.output, *((run.folder / name).read_text() for name in ("summary.md", "junit.xml")), allure]


def is_partial(run):
    gate = run.record["rigs"]["t"]["gate_details"]["gate_r"]
    return gate["ran"] < gate["total"] and all("partial" in text for text in reports(run))


def test_a_skipped_test_does_not_excuse_a_bar_that_nothing_measured(project):
    project.rig("bars = { energy_per_token = { max = 0.000001 } }")
    project.tests("def test_one(llama_server, judge): judge(prefill(llama_server))\ndef test_two(rig): pytest.skip()")
    run = project.run()
    assert (run.code, run.ending("test_one")[:2]) == (1, ("error", "not-measured"))
    assert all("energy_per_token" in text for text in reports(run))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-m", "gate_r or gate_gg"], "did you mean 'gate_g'"),
        (["-m", "gate_r or gate_g", "--rig-strict"], "gate_g was asked for, and no test has that marker"),
        (["--rig-gate=gate_g"], "gate_g was asked for, and no test has that marker"),
    ],
)
def test_a_gate_that_is_asked_for_must_have_a_test(project, options, words):
    project.rig()
    project.tests("@pytest.mark.gate_r\ndef test_one(rig): pass")
    run = project.run(*options)
    assert (run.code, words in run.output) == (4, True)


@pytest.mark.parametrize("marker", ["gate_rr", "lanch(args='-c 64')", "require('gpu')"])
def test_a_misspelt_marker_is_refused(project, marker):
    project.rig()
    project.tests(f"@pytest.mark.{marker}\ndef test_one(rig): pass")
    run = project.run()
    assert (run.code, "did you mean" in run.output) == (4, True)


@pytest.mark.parametrize("launch", ["cell='quik'", "variant='candidat'"])
def test_a_cell_or_a_variant_that_no_rig_has_is_an_error(project, launch):
    project.rig("cells.quick = {}")
    project.tests(f"def test_one(rig): pass\n@pytest.mark.launch({launch})\ndef test_two(llama_server): pass")
    run = project.run()
    assert (run.code, run.verdicts["test_two"], "did you mean" in run.output) == (1, "error", True)


def test_a_file_that_skips_itself_leaves_its_gates_partial(project):
    project.rig()
    project.tests("@pytest.mark.gate_r\ndef test_one(rig): pass")
    project.tests("pytest.importorskip('absent')\n@pytest.mark.gate_r\ndef test_two(rig): pass", "test_other.py")
    run = project.run()
    assert (is_partial(run), "test_other.py" in run.output) == (True, True)
    assert project.run("--rig-strict").code == 1


@pytest.mark.parametrize("option", ["--lf", "--sw", "rigtests/test_it.py::test_two", "rigtests/test_it.py"])
def test_tests_that_pytest_leaves_uncollected_leave_their_gate_partial(project, option):
    project.rig()
    project.tests(TWO)
    project.tests("@pytest.mark.gate_r\ndef test_early(rig): pass", "test_first.py")
    project.has_cache = True
    assert project.run(*[option] * option.startswith("--")).code != 0
    project.write("mended", "")
    run = project.run(option)
    assert (run.code, is_partial(run), run.record["rigs"]["t"]["gate_details"]["gate_r"]["total"]) == (0, True, 3)


def test_a_failing_unittest_case_fails_and_blocks_like_any_other(project):
    project.rig()
    project.tests(
        """
        import unittest
        @pytest.mark.gate_b
        class Old(unittest.TestCase):
            def test_old(self): self.assertEqual(1, 2)
        @pytest.mark.gate_r
        def test_later(rig): pass
        """
    )
    assert project.run().verdicts == {"test_old": "fail", "test_later": "blocked"}


def test_a_rerun_does_not_erase_a_crash(project):
    project.rig()
    project.tests(
        """
        def test_it(llama_server):
            if not Path("once").exists():
                Path("once").touch()
                os.kill(llama_server.pid, signal.SIGSEGV)
            llama_server.complete("Go", 2)
        """
    )
    run = project.run("-p", "rerunfailures", "--reruns=2")
    assert (run.code, run.ending("test_it")) == (1, ("fail", "server-died", "server"))


@pytest.mark.parametrize("following", ["", "def test_next(llama_server): pass"])
def test_a_crash_in_a_teardown_is_that_tests(project, following):
    project.rig()
    project.tests(
        f"""
        @pytest.fixture
        def crash(llama_server):
            yield
            os.kill(llama_server.pid, signal.SIGSEGV)
        def test_crashes(crash): pass
        {following}
        """
    )
    run = project.run()
    assert (run.code, run.ending("test_crashes")) == (1, ("fail", "server-died", "server"))
    assert run.verdicts.get("test_next", "pass") == "pass"


@pytest.mark.parametrize("then", ["pass", "pytest.skip()"])
def test_catching_what_judge_raises_does_not_help(project, then):
    project.rig()
    project.tests(
        f"""
        def test_it(llama_server, judge):
            try: judge(prefill(llama_server), reuse=at_least(2))
            except Exception: {then}
        """
    )
    assert project.run().ending("test_it")[:2] == ("fail", "cache-not-reused")


def test_a_model_that_is_replaced_in_mid_run_is_noticed(project):
    shutil.copy(provision.builtin_model("tiny"), project.folder / "m.gguf")
    shutil.copy(provision.builtin_model("tiny?seed=1"), project.folder / "other.gguf")
    project.rig('model = "m.gguf"')
    project.tests(
        """
        def test_first(llama_server): os.replace("other.gguf", "m.gguf")
        @pytest.mark.launch(fresh=True)
        def test_last(llama_server): pass
        """
    )
    run = project.run()
    assert run.ending("test_last")[:2] == ("error", "bad-model")
    assert len({boot["model"]["sampled_sha256"] for boot in run.record["rigs"]["t"]["launches"]}) == 2


@pytest.mark.parametrize("ending", ["", "; exit 1", "; true"])
def test_a_crash_behind_a_wrapper_is_no_refusal(project, llama_bin, ending):
    crash = "sh -c 'echo Unsupported cache type: x; kill -SEGV $$'"
    wrapper_bin(project.folder / "bin", llama_bin, server=f"{crash}{ending or '; exit'}")
    project.rig('variants.candidate.bin = "bin"\nmodes.m = { refused = "Unsupported cache type" }')
    project.shipped_tests()
    assert project.run("-m", "gate_modes").ending("test_boots")[:2] == ("fail", "server-died")


def test_a_limit_on_an_event_that_never_matched_says_so_unless_a_sample_proves_the_pattern(project):
    project.rig("logs.events.spills = 'spilt'\nbars.spills.max = 0")
    project.tests("def test_it(llama_server, judge): judge(prefill(llama_server))")
    run = project.run()
    assert run.record["rigs"]["t"]["unmatched_events"] == ["spills"]
    assert all("spills" in text for text in reports(run)[:2])
    project.rig("logs.events.spills = 'spilt'\nlogs.samples.spills = 'kv: spilt 3'\nbars.spills.max = 0")
    assert project.run().record["rigs"]["t"]["unmatched_events"] == []
    project.rig("logs.events.spills = 'spilt'\nlogs.samples.spills = 'kv: spilled 3'")
    assert "does not match its sample" in project.run().output


def test_a_breach_is_not_held_against_a_later_gate(project, cards):
    project.rig(ON_A_CARD + "quality = { context = 128, chunks = 2 }")
    project.shipped_tests()
    project.tests(
        """
        import json
        def free(mib):
            cards = json.loads(Path(os.environ["FAKE_NVML"]).read_text())
            Path("new").write_text(json.dumps([cards[0] | {"free_mib": mib}, cards[1]]))
            os.replace("new", os.environ["FAKE_NVML"])

        @pytest.mark.gate_perf
        def test_breach(llama_server):
            free(1)
            try:
                while True: llama_server.complete("Go")
            finally: free(9000)
        """
    )
    run = project.run("-k", "test_breach or test_predicts")
    assert run.verdicts == {"test_breach": "fail", "test_predicts_like_the_baseline": "pass"}


@pytest.mark.parametrize("key", ["secret", "thisrig", "candidate"])
def test_a_key_that_is_an_ordinary_word_spoils_no_name(project, key):
    project.rig(f'[rigs.thisrig]\nextends = "base"\nargs = "--api-key {key}"\nserver.api_key = "{key}"')
    project.tests("def test_secret(llama_server): pass")
    run = project.run(rig="thisrig")
    assert (run.code, run.verdicts) == (0, {"test_secret": "pass"})


@pytest.mark.parametrize(
    "body", ["raise AssertionError(HALF)", "pytest.skip(HALF)", "judge(Result(HALF, notes=[HALF], texts={HALF: HALF}))"]
)
def test_half_of_a_surrogate_pair_is_only_text(project, body):
    project.rig()
    project.tests(f"HALF = 'a' + chr(0xD800)\ndef test_it(judge): {body}")
    run = project.run()
    assert ("INTERNALERROR" in run.output, "ud800" in json.dumps(run.test("test_it"))) == (False, True)
    assert len(reports(run)) == 4


# Whatever happens to a run, a gate reads as a whole pass only if all of it was shown.
