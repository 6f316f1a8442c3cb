"""A pytest plugin that writes down every boot, request and stop of a run, for bare.py to repeat.

PYTHONPATH=benchmarks TAPE=FILE pytest -p tape ...
"""

import contextlib
import json
import os
import time
from pathlib import Path

from pytest_rig.hosts.processes import Processes
from pytest_rig.llama.client import Client
from pytest_rig.runtime import session

steps = []


def _note(kind, began, **facts):
    steps.append({"kind": kind, "began": began, "ended": time.monotonic(), **facts})


def pytest_configure():
    start, request, stop = Processes.start, Client._request, session.stop

    def noted_start(processes, command, log_path=None):
        began, process = time.monotonic(), start(processes, command, log_path)
        if log_path:  # the others are the harness's own questions, such as --help
            scratch = process.link.facts["scratch"]
            _note("start", began, name=command.process, argv=command.argv, env=command.env, scratch=scratch)
        return process

    @contextlib.contextmanager
    def noted_request(client, path, body=None, **options):
        began = time.monotonic()
        with request(client, path, body, **options) as pieces:
            yield pieces
        if path != "/health":
            _note("request", began, url=client.url + path, body=body)

    def noted_stop(deployment, **options):
        began = time.monotonic()
        stop(deployment, **options)
        _note("stop", began)

    Processes.start, Client._request, session.stop = noted_start, noted_request, noted_stop


def pytest_unconfigure():
    Path(os.environ["TAPE"]).write_text(json.dumps(sorted(steps, key=lambda step: step["began"])))
