"""The shipped suite on a model that generates no text."""

from faults import encoder_model


def test_smoke_checks_the_embeddings_and_skips_the_text_workloads(project):
    project.shipped_tests()
    model = encoder_model(project.folder / "bert.gguf")
    # The slots are too small for the text workloads, which must be skipped before that is held against the launch.
    project.rig(f'''
        model = "{model}"
        workers = []
        unset = "-ts"
        args = "--embeddings -c 512"
        build.same_binaries = true
    ''')
    run = project.run("-m", "smoke")
    assert run.code == 0
    assert run.test("test_embeddings")["verdict"] == run.test("holds_its_share")["verdict"] == "pass"
    workloads = [test for test in run.record["tests"] if "gate_scenarios" in test["gates"]]
    assert {test["verdict"] for test in workloads} == {"skipped"}
    assert sum("only embeds or reranks" in test["message"] for test in workloads) >= 3
