"""Planted faults against the shipped suite: each is caught by the gate that should catch it, with the right cause.

The faults are real flags, altered weights, libraries or state, and wrapper scripts. A proxy in front of the real server
stands in only where nothing else can. A corrupted KV cache and a real context shift are tested with the recall scenario
itself, and dying or frozen processes with the diagnosis.
"""

from dataclasses import dataclass, field

import needs
import pytest
from faults import altered_model, copied_bin, edited_source, proxied_bin, router_faults
from support import USUAL_ARGS, toml, wrapper_bin

from pytest_rig import provision

HYBRID = 'model = "builtin:tiny-hybrid"\nsizes = { lengths = [1, 33], sequences = 3 }\nargs = "--ctx-checkpoints 0"\n'
CHAT = 'model = "builtin:tiny-recall"\nworkers = []\nunset = "-ts"\nargs = "-c 2048 -fa off"\n'
SPEECH = CHAT.replace("tiny-recall", "smollm2")
SHORT_D = "cells.d.sizes = { turns = 1, new_tokens = 8, generated = 128 }\n"
SHORT_C = "cells.c.sizes = { depth = 160, conversations = 1, generated = 24 }\n"
ONE_BUILD = "build.same_binaries = true\n"
CANDIDATE_IN_BIN = 'variants.candidate.bin = "bin"\n'
W2_IN_BIN = 'workers = [{ name = "w1" }, { name = "w2", bin = { candidate = "bin", baseline = "bin" } }]\n'
CONTROL = "variants.control = {}\n"
F16_WARNING = "no FlashAttention vector kernel compiled for K/V types q8_0-q8_0, converting K and V to f16 instead"


def wrapper(**bodies):
    return lambda folder: wrapper_bin(folder / "bin", provision.builtin_bin(), **bodies)


def proxy(fault):
    return lambda folder: proxied_bin(folder / "bin", fault)


def library(edit):
    return lambda folder: copied_bin(folder / "bin", ("libggml-rpc", edit))


def slower_at_depth(folder):
    proxied_bin(folder / "steady", "rate=22,22")
    proxied_bin(folder / "bin", "rate=22,10")


def other_weights(folder):
    """A router of two models, whose candidate reads the second from a file with one tensor changed."""
    (folder / "second.gguf").symlink_to(provision.builtin_model("tiny"))
    (folder / "models.ini").write_text(f"[first]\nmodel = builtin:tiny\n[second]\nmodel = {folder}/second.gguf\n")
    altered = altered_model(folder / "altered.gguf", "tiny", "blk.1.attn_output.weight", 1.5)
    variables = f"LD_PRELOAD={router_faults(folder)} FAULT=other-weights MODEL={altered}"
    wrapper_bin(folder / "bin", provision.builtin_bin(), f'export {variables}; exec "$REAL" "$@"')


@dataclass
class Fault:
    what: str
    gate: str
    cause: str
    rig: str
    plant: object = None
    process: str | None = "server"
    options: list = field(default_factory=list)


FAULTS = [
    Fault("a worker with another ggml library", "gate_b", "build-skew", ONE_BUILD + W2_IN_BIN, library(lambda data: data + b"\0"), "w2"),
    Fault("a build of another commit than declared", "gate_b", "wrong-build", ONE_BUILD + 'variants.candidate.commit = "1234567"'),
    Fault("a candidate that is a copy of the baseline", "gate_b", "wrong-build", CANDIDATE_IN_BIN, library(bytes)),
    Fault("a required symbol that a worker lacks", "gate_b", "wrong-build", ONE_BUILD + 'build.symbols = ["llama_decode"]', None, "w1"),
    Fault("a wrapper that drops a required variable", "gate_b", "config-drift", ONE_BUILD + W2_IN_BIN + 'env.STREAM = 1\nbuild.env = ["STREAM=1"]', wrapper(worker='unset STREAM; exec "$REAL" "$@"'), "w2"),
    Fault("a control that changes the output", "gate_b", "parity-broken", ONE_BUILD + 'variants.control.args = "--rope-freq-base 1000"'),
    Fault("a test program that succeeds with 0 of 0 tests", "gate_b", "bar-missed", ONE_BUILD + """build.commands.ops.run = "echo '0/0 tests passed'" """),
    Fault("a test program that fails", "gate_b", "assertion", ONE_BUILD + """build.commands.ops.run = ["sh", "-c", "echo 8/9 tests passed; exit 1"]"""),
    Fault("a KV type that the build refuses", "gate_t", "unsupported", 'kv_types = [{ k = "q8_0", v = "q3_K" }]'),
    Fault("a worker that converts KV to F16", "gate_t", "config-drift", W2_IN_BIN + 'kv_types = [{ k = "q8_0", v = "q8_0" }]', wrapper(worker=f'echo "{F16_WARNING}"; exec "$REAL" "$@"'), "w2"),
    Fault("a split that leaves a worker empty", "gate_r", "worker-unused", 'args = "-ts 1,0"', None, "w2"),
    Fault("a feature that is inert in a worker", "gate_r", "feature-inactive", "variants.candidate.args = '-lm none'\nfeature.evidence = 'load_mode = none'", None, "w1"),
    Fault("evidence that shows with the feature off", "gate_r", "not-measured", CONTROL + "feature = { evidence = 'load_mode', processes = ['server'] }"),
    Fault("an `-ot` rule that matches nothing", "gate_r", "feature-inactive", "args = '-ot ffn_up=CPU -ot exps=CPU'"),
    Fault("an `-ot` rule that moves tensors to where they were", "gate_r", "feature-inactive", "args = '-ot blk.0.ffn=RPC0[{w1}]'"),
    Fault("output that changes over RPC", "gate_r", "parity-broken", CANDIDATE_IN_BIN + "same_without_rpc = true", wrapper(server='case "$*" in *--rpc*) set -- "$@" --rope-freq-base 1000;; esac; exec "$REAL" "$@"')),
    Fault("a 1% change in one layer's decay", "gate_g", "parity-broken", HYBRID + 'variants.candidate.model = "altered.gguf"\n', lambda folder: altered_model(folder / "altered.gguf", "tiny-hybrid", "blk.1.ssm_a", 1.01), options=["-k", "saved_state"]),
    Fault("a diff that touches protected code", "gate_g", "assertion", HYBRID + 'variants.candidate = { bin = "bin", source = "source" }\nstate = { base = "HEAD~", protected_paths = "src/rec*" }', edited_source, None),
    Fault("a restore that damages the state", "gate_g", "kv-lost", HYBRID + CANDIDATE_IN_BIN, proxy("restores-damaged"), options=["-k", "restored"]),
    Fault("a stale checkpoint (the pinned build's own bug)", "gate_g", "leak", 'model = "builtin:tiny-hybrid"\nworkers = []', options=["-k", "independent"]),
    Fault("a candidate with `--no-jinja`", "gate_api", "api-broken", 'variants.candidate.args = "--no-jinja"', options=["-k", "tools_and"]),
    Fault("a feature that changes the RoPE base", "cell_a", "parity-broken", CONTROL + 'variants.candidate.args = "--rope-freq-base 1000"\ncells.a = {}'),
    Fault("a cached prompt that passes for a cold one", "cell_a", "not-cold", CONTROL + CANDIDATE_IN_BIN + "cells.a = {}", proxy("always-cached")),
    Fault("a disabled prompt cache", "cell_a", "cache-not-reused", CONTROL + 'variants.candidate.args = "--no-cache-prompt"\ncells.a = {}'),
    Fault("a fresh boot's first request that diverges, on slot 1 with the cache on", "cell_a", "parity-broken", 'args = "-np 2"\nvariants.control.bin = "builtin"\n' + CANDIDATE_IN_BIN + "cells.a = {}", proxy("spoils-the-first-request")),
    Fault("two slots that are served one at a time", "cell_b", "no-overlap", CANDIDATE_IN_BIN + "cells.b.sizes.generated = 64", proxy("one-at-a-time")),
    Fault("an assert when two requests run at once", "cell_b", "server-died", CANDIDATE_IN_BIN + "cells.b.sizes.generated = 256", proxy("asserts-on-two")),
    Fault("an error in mid-stream", "cell_b", "request-failed", CANDIDATE_IN_BIN + "cells.b = {}", proxy("fails-mid-stream")),
    Fault("turns that come back short", "cell_b", "request-failed", CANDIDATE_IN_BIN + "cells.b = {}", proxy("short-replies")),
    Fault("decode at or under the collapse rate", "cell_b", "collapse", "cells.b.collapse = 100000"),
    Fault("memory use over a ceiling", "cell_b", "bar-missed", 'server.ceiling = "1 MiB"\ncells.b = {}'),
    Fault("more log events than their limit", "cell_b", "bar-missed", "logs.events.launches = 'launch_slot_'\ncells.b.bars.launches.max = 2"),
    Fault("a broken norm, which makes the model babble", "cell_c", "degenerate-output", SPEECH + SHORT_C + 'variants.candidate.args = "--override-kv llama.attention.layer_norm_rms_epsilon=float:1000"'),
    Fault("a build that drops old context, warm and cold alike", "cell_c", "bar-missed", CHAT + SHORT_C.replace("160", "600") + CANDIDATE_IN_BIN, proxy("forgets-the-start")),
    Fault("a marker that crosses between slots", "cell_d", "leak", CHAT + SHORT_D + CANDIDATE_IN_BIN, proxy("leaks")),
    Fault("a workload larger than the context", "cell_d", "context-overflow", CHAT + "cells.d.sizes.new_tokens = 8000"),
    Fault("a switch that the build cannot boot with", "cell_e", "unsupported", 'cells.e.matrix.split = { row.args = "-sm row" }'),
    Fault("decode that is equal at first, and falls by half at depth", "gate_perf", "slower", CANDIDATE_IN_BIN + 'variants.baseline.bin = "steady"\nperf = { metrics = ["decode"], generated = 16, depths = [0, 400], repeats = 1, pairs = 4 }', slower_at_depth),
    Fault("a candidate that answers otherwise than the baseline", "gate_promote", "parity-broken", 'sizes.lengths = [33]\nvariants.candidate.args = "--rope-freq-scale 0.5"', options=["-k", "answers"]),
    Fault("a router that answers its second model from other weights", "gate_router", "parity-broken", CANDIDATE_IN_BIN + 'router.preset = "models.ini"\nserved_model = "first"', other_weights, options=["-k", "reaches"]),
]  # fmt: skip


CASES = [pytest.param(fault, USUAL_ARGS, id=f"two slots-{fault.what}") for fault in FAULTS] + [
    pytest.param(fault, "-t 1", id=f"default launch-{fault.what}", marks=pytest.mark.sampled(10)) for fault in FAULTS
]


@pytest.mark.parametrize(("fault", "args"), CASES)
def test_the_right_gate_catches_it(project, fault, args):
    if "smollm2" in fault.rig:
        needs.language()
    project.shipped_tests()
    project.write(
        "rigs.toml",
        toml(fault.rig)
        .replace(USUAL_ARGS, args)
        .replace("predict =", "perf.in_cells = false\npredict =")
        .replace(':tiny"', ':tiny?ctx=8192"'),
    )
    if fault.plant:
        fault.plant(project.folder)
    run = project.run("-m", fault.gate, "--rig-seed=1", *fault.options)
    caught = [(test["cause"], test["process"]) for test in run.record["tests"] if test["verdict"] in ("fail", "error")]
    assert caught[:1] == [(fault.cause, fault.process)]
    assert run.record["rigs"]["t"]["gates"][fault.gate] in ("fail", "error")
    assert run.code == 1
