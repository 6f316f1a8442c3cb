"""`pytest-rig explain` on logs as they were saved: encodings, huge lines and bad paths."""

import gzip
import json

import pytest
from support import REPOSITORY

from pytest_rig.cli import main

LOG = """\
load_tensors: RPC0[a.example:50052] model buffer size =  3000.25 MiB
llama_kv_cache:      CUDA0 KV buffer size =   254.00 MiB
größe: cudaMalloc failed: out of memory
"""


@pytest.fixture
def explain(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PYTEST_RIG", raising=False)

    def run(data, *options):
        (tmp_path / "ü.log").write_bytes(data)
        code = main(["explain", str(tmp_path / "ü.log"), *options])
        return code, "".join(capsys.readouterr())

    return run


def is_read_rightly(explain, data):
    answer = json.loads(explain(data, "--json")[1])
    sizes = answer["placement"]["a.example:50052"]["model_mib"], answer["placement"]["CUDA0"]["kv_mib"]
    return (answer["cause"], *sizes) == ("out-of-memory", 3000.25, 254)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_way_a_log_was_saved_changes_nothing(explain, encoding, newline):
    assert is_read_rightly(explain, LOG.replace("\n", newline).encode(encoding))


@pytest.mark.parametrize(
    "data",
    [
        LOG.encode("utf-16")[:-1],
        b"\xff\xfd\x80 torn\n" + LOG.encode(),
        b"\0" * 10_000 + LOG.encode(),
        b"." * 10**6 + b"\n" + LOG.encode(),
        LOG.replace(" ", "\u00a0").encode(),
    ],
    ids=["cut off", "stray bytes", "truncated by logrotate", "a huge line", "copied from a page"],
)
def test_damage_does_not_hide_the_rest(explain, data):
    assert is_read_rightly(explain, data)


@pytest.mark.parametrize(
    ("data", "message"),
    [(gzip.compress(LOG.encode()), "is compressed; unpack it"), (b"GGUF\3\0\0\0", "is a model, not a log")],
    ids=["gzip", "model"],
)
def test_a_file_that_is_no_log_is_refused(explain, data, message):
    code, output = explain(data)
    assert (code, message in output) == (2, True)


def test_an_empty_log_is_called_empty(explain):
    assert "ü.log: is empty" in explain(b"")[1]


def test_a_logs_text_cannot_steer_the_terminal(explain):
    assert "\\x1b]0;x\\x07" in explain(b"\x1b]0;x\x07 cudaMalloc failed")[1]


def test_bad_paths_are_named(tmp_path, capsys):
    for path, message in {tmp_path / "no.log": "No such file", tmp_path: "name the logs in it"}.items():
        assert main(["explain", str(path)]) == 2
        assert message in capsys.readouterr().err


FORK_LOG = """\
0.41.300.118 I llama_context: experimental block KV streaming enabled, {} = 2048.00 MiB
3.12.540.096 I kv_stream_adapt: active 49152, resident 220, ring 8, samples 1, misses 0, copy busy 0.0%, peak 1
4.48.902.415 W kv_stream_adapt: adaptive KV partition: resident pages/layer 220 -> 204, ring slots 8 -> 152
6.30.117.842 W kv_stream_adapt: adaptive KV partition: resident pages/layer 204 -> 190, ring slots 152 -> 278
"""
FORK = ("--rig=2xrtx", f"--config={REPOSITORY / 'rigs.toml'}")


@pytest.mark.parametrize("word", ["stage", "arena"])
def test_the_example_rigs_patterns_match_its_forks_lines(explain, word):
    patterns = json.loads(explain(FORK_LOG.format(word).encode(), *FORK, "--json")[1])["patterns"]
    assert {key: found["count"] for key, found in patterns.items()} == {
        "feature.evidence": 1,
        "logs.events.repartitions": 2,
    }


def test_a_refusal_to_stream_is_no_evidence_and_a_pattern_without_a_line_is_shown(explain):
    refusal = b"E failed to initialize the context: block KV streaming enabled but no KV layers on the streaming device"
    assert explain(refusal, *FORK)[1].count("NO LINE matches") == 2
