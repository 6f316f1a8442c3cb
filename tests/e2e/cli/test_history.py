"""`pytest-rig history` on real runs."""

import json

from sample_history import cli


def test_real_runs_line_up_across_seeds(project, capsys):
    project.tests("def test_it(llama_server, judge): judge(prefill(llama_server))")
    project.rig()
    assert [project.run("rigtests").code for _ in range(2)] == [0, 0]
    (series,) = json.loads(cli(capsys, "history", project.folder, "--metric=prefill_rate", "--json")[1])
    assert [point["run"] for point in series["points"]] == ["run1", "run2"]
    assert (series["model"][:5], series["work"]) == ("tiny-", "Prefill of 96 tokens")
