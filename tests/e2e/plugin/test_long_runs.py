"""Deadlines, notification and a full disk."""

from support import eventually, processes_of

from pytest_rig import Verdict
from pytest_rig.decision.account import Manifest
from pytest_rig.plugin.ledger import Ledger
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RunRecord, TestRecord


def begun_with_a_deadline(project, production):
    """A run whose test has begun. On a machine too slow for one deadline, it gets a later one."""
    for seconds in (10, 30, 90):
        (production.folder / "steps").write_text("")
        process = project.start(f"--rig-deadline={seconds}s")
        eventually(lambda: (project.folder / "begun").exists() or process.poll() is not None, 120)  # noqa: B023
        if (project.folder / "begun").exists():
            return process
        project.finish(process)
    raise AssertionError("no test began")


def test_the_deadline_ends_the_run_and_restores_production(project, production):
    project.rig(f'timeouts = {{ restore = "20 s" }}\n{production.table()}')
    project.tests(
        "def test_long(llama_server): Path('begun').touch(); time.sleep(600)\ndef test_later(llama_server): pass"
    )
    run = project.finish(begun_with_a_deadline(project, production))
    assert (run.code, run.record["verdict"]) == (1, "interrupted")
    assert run.verdicts == {"test_long": "interrupted", "test_later": "not-run"}
    assert (production.steps, production.is_up()) == (["stop", "start"], True)


def test_the_agent_keeps_the_deadline_when_pytest_cannot(project, production, sandbox):
    project.rig(production.table())
    project.tests(
        """
        def test_stuck(llama_server):
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            Path("begun").touch()
            while not Path("go on").exists(): time.sleep(0.05)
        """
    )
    process = begun_with_a_deadline(project, production)
    eventually(lambda: production.steps == ["stop", "start"] and production.is_up(), 120)
    assert all("rig_agent" in argv for argv in processes_of(sandbox).values())
    (project.folder / "go on").touch()
    run = project.finish(process)
    assert (run.verdicts, production.steps) == ({"test_stuck": "interrupted"}, ["stop", "start"])


def test_notify_gets_the_summary_on_a_failure_only(project):
    project.rig("""notify = 'cat > "told-$PYTEST_RIG_VERDICT"; exit 7'""")
    project.tests("def test_good(rig): pass\ndef test_bad(rig): assert False, '$(touch hacked)'")
    project.run("-k", "good")
    assert not list(project.folder.glob("told*"))
    run = project.run()
    assert (project.folder / "told-fail").read_text() == (run.folder / "summary.md").read_text()
    assert "notify: exited with status 7" in run.output
    assert not (project.folder / "hacked").exists()


def test_too_little_disk_stops_nothing(project, production, small_disk):
    project.rig(production.table())
    project.tests("def test_one(llama_server): pass")
    run = project.run(f"--rig-out={small_disk('8m')}/run")
    assert (run.code, "of disk free" in run.output, production.steps) == (1, True, [])


def test_a_disk_that_fills_up_does_not_stop_the_clean_up(project, production, small_disk):
    disk = small_disk("300m")
    project.env["PYTEST_RIG_STATE_DIR"] = str(disk / "state")
    project.rig(production.table())
    project.tests(
        f"""
        def test_fills(llama_server):
            os.system("cat /dev/zero > {disk}/filler")
            for _ in range(20): llama_server.complete("Go", 2)
        """
    )
    run = project.run(f"--rig-out={disk}/run")
    assert (run.code, "could not be written" in run.output, "Traceback" in run.output) == (1, True, False)
    assert (production.steps, production.is_up()) == (["stop", "start"], True)
    run.folder = disk / "run"
    assert run.record["verdict"] == "interrupted"


def test_a_large_record_catches_up_by_itself_and_is_whole_at_the_end(tmp_path):
    ledger = Ledger(tmp_path, RunRecord(rigs={"t": {}}), {})
    ledger.expect(Manifest(selected=[{"test": TestRecord(id="test_it", rig="t", description="x" * 1_100_000)}]))
    ledger.amend("test_it", Verdict.FAIL, "first")
    ledger.save()
    eventually(lambda: read_record(tmp_path).tests[0].message == "first")
    ledger.amend("test_it", Verdict.FAIL, "last")
    ledger.save()
    ledger.close(cut_short=False)
    record = read_record(tmp_path)
    assert (record.verdict, record.tests[0].message) == (Verdict.FAIL, "last")


def test_lines_logged_while_the_disk_was_full_are_not_lost(project, small_disk):
    disk = small_disk("300m")
    project.rig()
    project.tests(
        f"""
        def test_full_for_a_while(llama_server):
            os.system("cat /dev/zero > {disk}/filler")
            for length in range(300, 320): llama_server.complete([300] * length, 1, cache_prompt=False)
            with pytest.raises(Exception, match="is the disk full"): llama_server.log.text
            os.remove("{disk}/filler")
            assert all(f" {{length}} tokens" in llama_server.log for length in range(300, 320))
        """
    )
    assert project.run(f"--rig-out={disk}/run").code == 0


def test_a_run_whose_record_cannot_be_written_does_not_say_pass(project, small_disk):
    disk = small_disk("300m")
    project.rig()
    project.tests(f'def test_it(rig): os.system("mount -o remount,ro {disk}")')
    run = project.run(f"--rig-out={disk}/run")
    assert (run.code, "could not be written" in run.output, "verdict: pass" in run.output) == (1, True, False)
