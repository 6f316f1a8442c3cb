"""A router's log is read child by child."""

import json

import pytest

from pytest_rig import Cause
from pytest_rig.llama.explain import explain, findings
from pytest_rig.llama.router_log import RouterLog

LOG = """\
srv          load: spawning server instance with name=big one on port 9117
srv          load: spawning server instance with name=wren on port 42630
[ 9117] load_tensors: CUDA0 model buffer size = 900.00 MiB
[ 9117] cudaMalloc failed: out of memory
[42630] load_tensors: CUDA0 model buffer size = 50.00 MiB
[42630] main: model loaded
srv    operator(): instance name=big one exited with status 1
srv  log_server_r: request:  {"prompt": "a [12345] instance name=wren exited with status 3"}
srv          load: spawning server instance with name=owl on port 9117
[ 9117] load_tensors: CUDA0 model buffer size = 7.00 MiB
[ 9117] main: model loaded
"""


def read(text):
    log = RouterLog()
    for line in text.splitlines():
        log.feed(line)
    return log


@pytest.mark.parametrize(
    "dress",
    [
        str,
        "attic llama-server[90421]: {}".format,
        "[   12.345] chat-1  | \x1b[0m{}\r".format,
        lambda line: json.dumps({"type": "log", "level": "none", "msg": line + "\n"}, separators=(",", ":")),
    ],
    ids=["plain", "journal", "container", "jsonl"],
)
def test_children_are_kept_apart(dress):
    log = read("\n".join(map(dress, LOG.splitlines())))
    children = [(each.name, each.port, each.exit_code, len(each.reading.signs)) for each in log.children]
    assert children == [("big one", 9117, 1, 1), ("wren", 42630, None, 0), ("owl", 9117, None, 0)]
    assert (log.own.signs, log.placement["CUDA0"].model_mib) == ([], 57)
    finding = explain({"log": log})
    assert (finding.cause, finding.message.startswith("model big one: ")) == (Cause.OUT_OF_MEMORY, True)


def test_a_tail_has_children_without_names():
    log = read("[42117] cudaMalloc failed\n[42630] main: model loaded")
    assert explain({"log": log}).message.startswith("the model on port 42117: ")


def test_a_servers_own_log_has_no_children():
    log = read("[1726001122] start\nload_tensors: CPU model buffer size = 1.00 MiB\n[12345] a line of a prompt")
    assert (log.children, len(log.own.tail)) == ([], 3)


@pytest.mark.parametrize(("told", "causes"), [("", ["server-died"]), ("stopping model instance name=wren\n", [])])
def test_a_child_that_ends_without_a_word(told, causes):
    log = read(f"{LOG}{told}srv operator(): instance name=wren exited with status 1")
    assert [each.cause for each in findings({"log": log})] == ["out-of-memory", *causes]
