"""A run whose build changes under it does not pass, and `--rig-resume` carries nothing from the old build."""

from faults import copied_bin
from linked_builds import linked_builds, move_link

RIG = "workers = []\nunset = '-ts'\nvariants.candidate.bin = 'bin'"


def test_a_binary_that_is_replaced_during_the_last_test_is_an_error(project):
    copied_bin(project.folder / "bin")
    project.rig(RIG)
    project.tests(
        """
        def test_last(llama_server):
            os.system("cp bin/llama-server next && echo >> next && mv next bin/llama-server")
        """
    )
    run = project.run()
    assert (run.code, run.record["verdict"]) == (1, "error")
    assert "llama-server has changed since this run began" in run.output


def test_resume_follows_a_wrapper_and_says_once_why_it_carries_nothing(project):
    linked_builds(project.folder, "resolved")
    project.rig(RIG)
    project.tests("def test_one(llama_server): pass\ndef test_two(llama_server): pass")
    resume = f"--rig-resume={project.run().folder}"
    assert project.run(resume).test("test_one")["carried_from"]

    move_link(project.folder)
    run = project.run(resume)
    why = "not carried over: the build that server runs for candidate has changed"
    assert [(test["carried_from"], why in test["notes"]) for test in run.record["tests"]] == [(None, True)] * 2
    assert " ".join(run.output.split()).count(why) == 1
