"""The shipped gate_cost, run as a user would."""

NO_REUSE = 'variants.candidate.env.LLAMA_GRAPH_REUSE_DISABLE = "1"\n'


def test_the_shipped_gate_fails_and_a_bar_holds_a_counter(project):
    project.shipped_tests()
    project.rig(NO_REUSE + "bars.round_trips.max = 0.5")
    run = project.run("-m", "gate_cost")
    assert run.code == 1
    assert run.ending("no_costlier") == ("fail", "costlier", "w1")
    assert "round_trips[w1 decode] is 0.99" in run.test("no_costlier")["message"]
