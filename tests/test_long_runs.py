"""Deadlines, resuming, notification and a full disk."""

import os
import shutil
import subprocess

import pytest
from faults import altered_model, copied_bin
from support import eventually, processes_of

from pytest_rig import Verdict, provision
from pytest_rig.record.folder import read_record
from pytest_rig.record.ledger import Ledger
from pytest_rig.record.model import RunRecord, TestRecord


def test_the_deadline_ends_the_run_and_restores_production(project, production):
    project.rig(f'timeouts = {{ restore = "20 s" }}\n{production.table()}')
    project.tests("def test_long(llama_server): time.sleep(600)\ndef test_later(llama_server): pass")
    run = project.run("--rig-deadline=10s")
    assert (run.code, run.record["verdict"]) == (1, "interrupted")
    assert run.verdicts == {"test_long": "interrupted", "test_later": "not-run"}
    assert (production.steps, production.is_up()) == (["stop", "start"], True)


def test_the_agent_keeps_the_deadline_when_pytest_cannot(project, production, sandbox):
    project.rig(production.table())
    project.tests(
        """
        def test_stuck(llama_server):
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            while not Path("go on").exists(): time.sleep(0.05)
        """
    )
    process = project.start("--rig-deadline=12s")
    eventually(lambda: production.steps == ["stop", "start"] and production.is_up())
    assert all("rig_agent" in argv for argv in processes_of(sandbox).values())
    (project.folder / "go on").touch()
    run = project.finish(process)
    assert (run.verdicts, production.steps) == ({"test_stuck": "interrupted"}, ["stop", "start"])


def test_resume_keeps_passes_only_where_nothing_has_changed(project):
    folder = copied_bin(project.folder / "bin")
    for name in ("same", "edited"):
        shutil.copy(provision.builtin_model("tiny"), project.folder / f"{name}.gguf")
    rig = """
        variants.other.bin = "bin"
        [rigs.t.cells]
        same.model = "same.gguf"
        model.model = "edited.gguf"
        args.args = "-c {}"
        bars.bars.reuse.min = {}
    """
    project.rig(rig.format(1024, 0.5))
    project.tests(
        """
        @pytest.mark.launch(cell="same")
        def test_same(llama_server): pass
        @pytest.mark.launch(cell="same")
        def test_failed(llama_server): assert Path("mended").exists()
        @pytest.mark.launch(cell="model")
        def test_model(llama_server): pass
        @pytest.mark.launch(cell="args")
        def test_args(llama_server): pass
        @pytest.mark.launch(cell="bars")
        def test_bars(llama_server, judge): judge(prefill(llama_server))
        @pytest.mark.launch(variant="other")
        def test_binary(llama_server): pass
        def test_no_boot(rig): pass
        """
    )
    first = project.run()
    project.rig(rig.format(2048, 0.6))
    (project.folder / "mended").touch()
    altered_model(project.folder / "edited.gguf", "tiny", "blk.1.attn_q.weight", 1.01)
    (folder / "libggml-rpc.so.9").write_bytes((folder / "libggml-rpc.so").read_bytes() + b"rebuilt")
    (folder / "libggml-rpc.so.0").unlink()  # the old file stays, as after a change of version
    (folder / "libggml-rpc.so.0").symlink_to("libggml-rpc.so.9")

    second = project.run(f"--rig-resume={first.folder}", "-v")
    assert (second.code, second.record["seed"]) == (0, first.record["seed"])
    assert [test["id"] for test in second.record["tests"] if test["carried_from"]] == [
        "rigtests/test_it.py::test_same[rig=t]"
    ]
    assert "CARRIED OVER" in second.output

    third = project.run(f"--rig-resume={second.folder}")
    assert (third.record["rigs"]["t"]["boots"], third.test("test_same")["carried_from"]) == (0, str(first.folder))


def test_notify_gets_the_summary_on_a_failure_only(project):
    project.rig("""notify = 'cat > "told-$PYTEST_RIG_VERDICT"; exit 7'""")
    project.tests("def test_good(rig): pass\ndef test_bad(rig): assert False, '$(touch hacked)'")
    project.run("-k", "good")
    assert not list(project.folder.glob("told*"))
    run = project.run()
    assert (project.folder / "told-fail").read_text() == (run.folder / "summary.md").read_text()
    assert "notify: exited with status 7" in run.output
    assert not (project.folder / "hacked").exists()


@pytest.fixture
def small_disk(sandbox):
    def mount(size):
        disk.mkdir()
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], capture_output=True
        ).returncode:
            pytest.skip("a small file system cannot be mounted here")
        return disk

    disk = sandbox / "disk"
    yield mount
    if os.path.ismount(disk):
        subprocess.run(["umount", "--lazy", disk], check=True)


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
    ledger.expect([TestRecord(id="test_it", rig="t", description="x" * 1_100_000)], [])
    ledger.amend("test_it", Verdict.FAIL, "first")
    ledger.save()
    eventually(lambda: read_record(tmp_path).tests[0].message == "first")
    ledger.amend("test_it", Verdict.FAIL, "last")
    ledger.save()
    ledger.close(cut_short=False)
    record = read_record(tmp_path)
    assert (record.verdict, record.tests[0].message) == (Verdict.FAIL, "last")
