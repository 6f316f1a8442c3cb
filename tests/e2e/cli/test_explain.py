"""`pytest-rig explain` on the logs of a real launch."""

import json


def test_explain_reads_saved_logs_as_the_run_did(bench, project):
    server = bench().serve(args="-ts 1,0")
    answer = json.loads(project.cli("explain", "--json", *(view.log.path for view in (server, *server.workers))).output)
    assert answer["placement"] == {place: vars(buffers) for place, buffers in server.placement.items()}
    assert answer["cause"] == "worker-unused"
