"""`pytest-rig guard`: a command under the floor."""

import shlex

from services import free_mib, hog_argv
from support import is_alive


def test_a_command_keeps_its_folder_output_and_status_and_gets_the_jobs_that_fit(project):
    project.write("elsewhere/rigs.toml", project.rig(f'host_floor = "{free_mib() - 2560} MiB"').read_text())
    project.env["CMAKE_BUILD_PARALLEL_LEVEL"] = ""
    script = 'echo "$CMAKE_BUILD_PARALLEL_LEVEL job in $(pwd)"; exit 3'
    run = project.cli("guard", "--rig=t", "--config=elsewhere/rigs.toml", "--", "sh", "-c", script)
    assert (run.code, run.output) == (3, f"1 job in {project.folder}\n")


def test_a_compiler_that_breaches_the_floor_is_killed_though_it_left_the_session(project):
    project.rig(f'host_floor = "{free_mib() - 1024} MiB"')
    run = project.cli("guard", "--rig=t", "--", "sh", "-c", f"setsid {shlex.join(hog_argv(2560))} & echo $! >pid; wait")
    assert (run.code, "floor-breached" in run.output) == (1, True)
    assert not is_alive(int((project.folder / "pid").read_text()))
