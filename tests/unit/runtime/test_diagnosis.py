"""The key and the size of a process's end."""

import os
import signal
from pathlib import Path

import pytest

from pytest_rig.agent.secrets import Secrets
from pytest_rig.config.protocol import Logs
from pytest_rig.hosts.log import Log
from pytest_rig.hosts.processes import Process
from pytest_rig.runtime.diagnosis import diagnose

SERVED = "slot      release: id  0 | task 1 | stop processing: n_tokens = 9, truncated = 0\n"
THROWN = "terminate called after throwing an instance of 'std::runtime_error'\n  what():  "
CUDA_ABORT = "\n/src/ggml/src/ggml-cuda/ggml-cuda.cu:109: CUDA error"


def process(text, code=None, name="server", is_withheld=False):
    log = Log(Path(os.devnull), Logs(), Secrets(), 0)
    if is_withheld:
        log.withhold()
    log.add(text + "\n", 0)
    made = Process(name, name, None, log)
    if code is not None:
        made.handle({"event": "exit", "code": code, "t": 0})
    return made


def end(log, code=-signal.SIGABRT):
    return diagnose(process(log, code), [], {})


@pytest.mark.parametrize(
    ("log", "key"),
    [
        ("/a/b/src/llama-kv-cache.cpp:812: GGML_ASSERT(n == 1) failed", "assert[llama-kv-cache.cpp: n == 1]"),
        ("D:\\a\\src\\llama-kv-cache.cpp:90: GGML_ASSERT(n == 1) failed", "assert[llama-kv-cache.cpp: n == 1]"),
        ("GGML_ASSERT: /old/llama-kv-cache.cpp:7: n == 1", "assert[llama-kv-cache.cpp: n == 1]"),
        ("llama-server: /s/unicode.cpp:3: int f(): Assertion `n < 4' failed.", "assert[unicode.cpp: n < 4]"),
        ("Assertion failed: (found), function apply, file sampler.cpp, line 71.", "assert[sampler.cpp: (found)]"),
        ("/s/ggml-rpc.cpp:77: tensor 'blk.3' at 0x7f3c is 12.5 MiB over", "abort[ggml-rpc.cpp: tensor at is mib over]"),
        (THROWN + "Empty stack after piece: secret (41)", "exception[std::runtime_error: empty stack after piece]"),
        ("[  3.100] double free or corruption (!prev)", "abort[double free or corruption prev]"),
        (
            "0.01.002.003 E CUDA error: misaligned address" + CUDA_ABORT,
            "gpu-fault[cuda error misaligned address] abort[ggml-cuda.cu: cuda error]",
        ),
        ("all is well", "signal=sigabrt"),
    ],
)
def test_the_key_of_a_crash_holds_nothing_that_varies(log, key):
    assert end(log).key == key


def test_different_crashes_have_different_keys():
    logs = [
        "/s/llama-kv-cache.cpp:1: fatal error",
        "/s/ggml-rpc.cpp:1: fatal error",
        "/s/ggml-rpc.cpp:1: GGML_ASSERT(ne[0] == 1) failed",
        "/s/ggml-rpc.cpp:1: GGML_ASSERT(ne[1] == 1) failed",
        "CUDA error: misaligned address" + CUDA_ABORT,
        "CUDA error: invalid argument" + CUDA_ABORT,
        THROWN + "Invalid diff",
        THROWN + "Invalid input",
    ]
    assert len({end(log).key for log in logs}) == len(logs)


@pytest.mark.parametrize(
    ("log", "code", "key"),
    [
        ("", -signal.SIGSEGV, "signal=sigsegv"),
        ("./serve.sh: line 6: 41377 Segmentation fault ./llama-server", 128 + signal.SIGSEGV, "signal=sigsegv"),
        ("", 3, "status=3"),
        ("", 0xC0000005, "status=0xc0000005"),
    ],
)
def test_a_silent_end_is_known_by_its_signal_or_status(log, code, key):
    assert end(log, code).key == key


def test_an_earlier_crash_is_larger():
    assert end("").size == 1
    assert end(SERVED * 30).size > 1.25 * end(SERVED * 200).size
    assert end(SERVED).size < 1.25 * end(SERVED * 3).size, "a lost line or two must not decide"


def test_a_workers_crash_is_sized_by_what_its_server_served():
    worker = process("/s/ggml-rpc.cpp:1: fatal error", -signal.SIGABRT, "w1")
    finding = diagnose(process(SERVED * 30), [worker], {})
    assert (finding.process, finding.key) == ("w1", "abort[ggml-rpc.cpp: fatal error]")
    assert finding.size == end(SERVED * 30).size


def test_crashes_in_a_withheld_log_differ_and_give_no_text_away():
    logs = ["/s/secret.cpp:1: one", "/s/secret.cpp:2: one", "/s/secret.cpp:1: another"]
    ends = [diagnose(process(SERVED * 30 + log, -signal.SIGABRT, is_withheld=True), [], {}) for log in logs]
    assert ends[0].key == ends[1].key != ends[2].key
    assert "secret" not in repr(ends)
    assert ends[0].size == end(SERVED * 30).size
