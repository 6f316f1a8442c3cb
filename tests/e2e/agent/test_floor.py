"""The floor, in whole runs of pytest."""

import os
import signal

from faults import ON_A_CARD
from services import free_mib, hog_argv
from support import eventually, is_alive


def test_a_process_that_takes_host_memory_trips_the_floor_and_blocks_the_gate(project):
    project.rig(f'floor = "{free_mib() - 1536} MiB"')
    project.tests(
        f"""
        import subprocess
        pytestmark = pytest.mark.gate_r

        def test_breach(llama_server):
            hog = subprocess.Popen({hog_argv(3072)!r})
            try:
                while hog.poll() is None:
                    llama_server.complete("Go", 1000, ignore_eos=True)
            except Exception:
                pass  # swallowing it does not help
            finally:
                hog.kill()

        def test_same_gate(llama_server): pass
        """
    )
    run = project.run()
    assert run.ending("test_breach") == ("fail", "floor-breached", "server")
    assert "host fell to" in run.test("test_breach")["message"]
    assert "MiB free" in run.test("test_breach")["findings"][0]["lines"][0]
    assert run.verdicts["test_same_gate"] == "blocked"
    assert run.code == 1


def test_the_agent_kills_while_pytest_is_stopped(project, cards):
    project.rig(ON_A_CARD)
    project.tests(
        """
        def test_idle(llama_server, rpc_workers):
            Path("pids").write_text(" ".join(str(view.pid) for view in (llama_server, *rpc_workers)))
            os.kill(os.getpid(), signal.SIGSTOP)
        """
    )
    process = project.start()
    pids = eventually(lambda: (project.folder / "pids").exists() and (project.folder / "pids").read_text().split())
    eventually(lambda: "T (stopped)" in open(f"/proc/{process.pid}/status").read())  # noqa: SIM115
    cards.set(free_mib=100)
    eventually(lambda: not any(is_alive(int(pid)) for pid in pids))
    os.kill(process.pid, signal.SIGCONT)
    run = project.finish(process)
    assert run.ending("test_idle") == ("fail", "floor-breached", "server")
    assert "gpu0 fell to 100 MiB free, under its floor of 256 MiB" in run.test("test_idle")["message"]
    assert run.test("test_idle")["metrics"]["least_free_mib[gpu0]"] == {"value": 100, "unit": "MiB"}
