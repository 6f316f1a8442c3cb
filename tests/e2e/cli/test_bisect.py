"""`pytest-rig bisect` on a small git history, whose CMake project builds wrappers of the real programs."""

import json
import signal
import subprocess

import pytest
from support import eventually, wrapper_bin

from pytest_rig.cli import main

CMAKE = """
cmake_minimum_required(VERSION 3.14)
project(llama.cpp NONE)
foreach(tool llama-server ggml-rpc-server)
    set(script ${CMAKE_SOURCE_DIR}/src/${tool}.sh)
    add_custom_command(OUTPUT ${tool}.o DEPENDS ${script} COMMENT "compiling ${tool}"
        COMMAND sh -n ${script} COMMAND cp ${script} ${tool}.o)
    add_custom_target(${tool} DEPENDS ${tool}.o COMMAND mkdir -p bin COMMAND cp ${tool}.o bin/${tool})
endforeach()
"""
GOOD, BAD, BROKEN = 'exec "$REAL" "$@"', 'exec "$REAL" "$@" -ts 1,0', "if then"
GATE = "def test_it(llama_server, judge): judge(composition(llama_server))"


def git(source, *words):
    argv = ["git", "-C", source, "-c", "user.name=t", "-c", "user.email=t@example.invalid", *words]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def history(project, llama_bin, tmp_path):
    """Commits one server after another, and returns the commits. Models and binaries stay in the real cache."""

    def make(*servers):
        source, commits = project.folder / "source", []
        project.write("source/CMakeLists.txt", CMAKE)
        git(source, "init", "-q")
        for number, server in enumerate(servers):
            wrapper_bin(source / "src", llama_bin, server=f"# {number}\n{server}")
            for name in ("llama-server", "ggml-rpc-server"):  # CMake would take these names for the targets
                (source / "src" / name).replace(source / "src" / f"{name}.sh")
            git(source, "add", ".")
            git(source, "commit", "-qm", f"Change {number}")
            commits.append(git(source, "rev-parse", "HEAD"))
        return commits

    (tmp_path / "cache").mkdir()
    for kept in (llama_bin, llama_bin.parent / "models"):
        (tmp_path / "cache" / kept.name).symlink_to(kept)
    project.env = {"PYTEST_RIG_CACHE": str(tmp_path / "cache"), "PYTEST_ADDOPTS": "-p rig"}
    project.rig()
    project.tests(GATE)
    return make


def words(commits, *more):
    ends = ["--good", commits[0], "--bad", commits[-1]]
    return ["bisect", *ends, "--source=source", "--out=out", *more, "--", "rigtests", "--rig=t"]


def steps(project):
    return json.loads((project.folder / "out" / "bisect.json").read_text())


def is_untouched(source, head):
    state = git(source, "rev-parse", "HEAD"), git(source, "for-each-ref", "refs/bisect")
    return state == (head, "") and len(git(source, "worktree", "list").splitlines()) == 1


def test_it_finds_the_planted_commit_past_an_unbuildable_one(project, history, tmp_path):
    commits = history(GOOD, GOOD, BROKEN, GOOD, BAD, BAD)
    unsaved = project.write("source/src/llama-server.sh", "work in progress")
    run = project.cli(*words(commits))
    assert (run.code, f"first bad commit: {commits[4]} Change 4" in run.output) == (0, True)
    marks = {commits.index(step["commit"]): step["mark"] for step in steps(project)["steps"]}
    assert marks == {5: "bad", 0: "good", 2: "skip", 3: "good", 4: "bad"}
    assert "worker-unused" in run.output
    assert is_untouched(project.folder / "source", commits[-1])
    assert unsaved.read_text() == "work in progress"
    (last_build,) = (path.read_text() for path in tmp_path.glob("cache/builds/bisect-*/build/build.log"))
    assert ("compiling llama-server" in last_build, "compiling ggml-rpc-server" in last_build) == (True, False)


def test_an_inconclusive_commit_is_skipped_and_stays_a_suspect(project, history):
    project.tests("""
        from pytest_rig import Cause
        def test_it(rig, judge):
            result, bins = Result("speed"), [Path(rig.plan(side).server.bin) for side in ("baseline", "candidate")]
            assert "# 0" in (bins[0] / "llama-server").read_text(), "the good commit is the baseline"
            script = (bins[1] / "llama-server").read_text()
            if "# 0" not in script:
                result.find(None if "# 1" in script else Cause.SLOWER, "so it seems")
            judge(result)
        """)
    commits = history(GOOD, GOOD, GOOD)
    run = project.cli(*words(commits))
    assert (run.code, steps(project)["suspects"]) == (1, [commits[2], commits[1]])
    assert "first bad commit:" not in run.output


@pytest.mark.parametrize(
    ("servers", "rig", "complaint"),
    [
        ((GOOD, GOOD), "", "no test fails at --bad"),
        ((BAD, BAD), "", "fails as --bad does"),
        ((BROKEN, BAD), "", "must build"),
        ((GOOD, BAD), 'server.gpu = "no such card"', "the rig is at fault"),
        ((GOOD, BAD), "misspelt = 1", "pytest ran no rig test"),
    ],
)
@pytest.mark.sampled(3)
def test_no_commit_is_blamed_unless_the_ends_are_as_claimed(project, history, servers, rig, complaint):
    project.rig(rig)
    commits = history(*servers)
    run = project.cli(*words(commits))
    assert (run.code, complaint in run.output) == (2, True)
    assert is_untouched(project.folder / "source", commits[-1])


def test_sigterm_ends_the_step_and_removes_the_worktree(project, history):
    project.tests("def test_it(llama_server): Path('began').touch(); time.sleep(100)")
    commits = history(GOOD, BAD)
    process = project.start_cli(*words(commits))
    eventually((project.folder / "began").exists, 120)
    process.send_signal(signal.SIGTERM)
    assert project.finish(process).code == 130
    assert is_untouched(project.folder / "source", commits[-1])


def test_bad_input_is_refused_before_any_build(project, history, monkeypatch, capsys):
    commits = history(GOOD, BAD)
    monkeypatch.chdir(project.folder)
    for argv, complaint in [
        (words(commits[::-1]), "are they swapped"),
        (words(["nonesuch", "HEAD"]), "has no such commit"),
        (words(commits, "--source=rigtests"), "not the top folder of a git checkout"),
        (words(commits, "--out=rigtests"), "is in use"),
        (words(commits)[:-3], "say what judges a commit"),
        ([*words(commits), "--rig-candidate=x"], "cannot be in the selection"),
    ]:
        assert (main(argv), complaint in capsys.readouterr().err) == (2, True)


def test_no_commit_is_blamed_if_the_good_one_was_not_shown_to_pass(project, history):
    project.tests("""
        from pytest_rig import Cause
        def test_it(rig, judge):
            result, script = Result("answers"), Path(rig.plan("candidate").server.bin, "llama-server").read_text()
            result.find(Cause.SERVER_DIED if "# 0" in script else Cause.LEAK, "so it seems")
            judge(result)
        """)
    commits = history(GOOD, GOOD)
    run = project.cli(*words(commits))
    assert (run.code, steps(project)["suspects"]) == (1, [commits[1], commits[0]])
    assert "--good was not shown to pass" in run.output
