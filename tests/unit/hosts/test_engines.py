"""Errors of container engines, as Docker 20.10, 28.2 and 29.5 and podman word them."""

import pytest

from pytest_rig.hosts import engines

HINT = "\n\nRun 'docker run --help' for more information"
DAEMON = "docker: Error response from daemon: "
NO_PROGRAM = 'runc create failed: unable to start container process: exec: "/app/x": stat /app/x: no such file'


@pytest.mark.parametrize(
    ("status", "output", "said", "is_missing"),
    [
        (127, DAEMON + NO_PROGRAM + HINT, "stat /app/x", True),
        (127, f"Error: runc: {NO_PROGRAM}", "stat /app/x", True),
        (127, "Error: crun: executable file `/app/x` not found in $PATH: No such file or directory", "crun", True),
        (127, DAEMON + 'adding custom device "/app/x": no such file or directory' + HINT, "custom device", False),
        (125, "unknown flag: --bad\n\nUsage:  docker run [OPTIONS] IMAGE" + HINT, "unknown flag: --bad", False),
        (125, "unknown flag: --bad\nSee 'docker run --help'.", "unknown flag: --bad", False),
        (125, DAEMON + "error running hook\nnvidia-container-cli: no driver" + HINT, "hook nvidia-container", False),
        (125, "", "status 125", False),
        (1, "failed to connect to the docker API at unix:///run/docker.sock; check if", "docker.sock", False),
    ],
)
def test_an_engines_error_is_given_without_its_hint(status, output, said, is_missing):
    error = engines.engine_error(status, output.splitlines())
    assert said in error
    assert "--help" not in error
    assert engines.says_program_is_missing(error, "/app/x") == is_missing


@pytest.mark.parametrize(
    ("status", "output"),
    [
        (127, "/app/x: error while loading shared libraries: libgomp.so.1: cannot open shared object file"),
        (127, "/app/x: symbol lookup error: /app/x: undefined symbol: llama_decode"),
        (1, "Error: the model is broken"),
    ],
)
def test_a_programs_own_failure_is_not_the_engines(status, output):
    assert engines.engine_error(status, [output]) is None
