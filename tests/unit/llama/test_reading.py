"""What is read from logs of every backend, old builds and forks. The lines are in the shapes that these print."""

import pytest
from log_reading import read

from pytest_rig import Cause
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.explain import explain
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.programs import commit_in
from pytest_rig.runtime.drift import changed_settings


def placement(text):
    return {place: tuple(vars(buffers).values()) for place, buffers in read(text).placement.items()}


def cause(*texts):
    finding = explain({f"log{number}": read(text) for number, text in enumerate(texts)})
    return finding and (finding.cause, finding.process)


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("0.00.315.020 I load_tensors:        CUDA0 model buffer size =  12.50 MiB", "CUDA0"),
        ("load_tensors:        ROCm1 model buffer size = 12.50 MiB", "ROCm1"),
        ("load_tensors: Metal_Mapped model buffer size = 12.50 MiB", "Metal"),
        ("load_tensors:  MTL0_Mapped model buffer size = 12.50 MiB", "MTL0"),
        ("load_tensors:  CUDA0_Split model buffer size = 12.50 MiB", "CUDA0"),
        ("load_tensors:  Vulkan_Host model buffer size = 12.50 MiB", "host"),
        ("load_tensors:   CPU_REPACK model buffer size = 12.50 MiB", "host"),
        ("load_tensors: RPC[box:50052] model buffer size = 12.50 MiB", "box:50052"),
        ("llm_load_tensors: RPC1[box:50052] buffer size = 12.50 MiB", "box:50052"),
        ("head-1  | [41235] \x1b[32mload_tensors: RPC0[box:1] model buffer size =  12,50 MiB\x1b[0m\r", "box:1"),
    ],
)
def test_a_buffer_line_of_each_kind(line, place):
    assert placement(line) == {place: (12.5, 0, 0)}


def test_what_adds_up_and_what_does_not():
    text = """
        load_tensors: CUDA0 model buffer size = 0.00 MiB
        sched_reserve: CUDA0 compute buffer size = 99.00 MiB
        load_tensors: CUDA0 model buffer size = 100.00 MiB
        load_tensors: RPC0[a:1] model buffer size = 10.00 MiB
        load_tensors: RPC1[a:1] model buffer size = 20.00 MiB
        llama_context: CUDA_Host output buffer size = 5.00 MiB
        llama_kv_cache: CUDA0 KV buffer size = 8.00 MiB
        llama_kv_cache: CUDA0 KV buffer size = 2.00 MiB
        llama_memory_recurrent: CUDA0 RS buffer size = 1.00 MiB
        sched_reserve: CUDA0 compute buffer size = 7.00 MiB
        sched_reserve: CUDA0 compute buffer size = 7.00 MiB
        load_tensors: CUDA0 model buffer size = 3.00 MiB
    """
    assert placement(text) == {"CUDA0": (103, 11, 7), "a:1": (30, 0, 0)}
    assert placement(f"{text}\nsrv load_model: loading model 'again'\n{text}") == placement(text)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("allocating 9.00 MiB on device 0: cudaMalloc failed: out of memory", Cause.OUT_OF_MEMORY),
        ("ROCm error: out of memory", Cause.OUT_OF_MEMORY),
        ("ggml_vulkan: Device memory allocation of size 4294967296 failed.", Cause.OUT_OF_MEMORY),
        ("error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", Cause.OUT_OF_MEMORY),
        ("llama_model_load: error loading model: unable to allocate CUDA0 buffer", Cause.OUT_OF_MEMORY),
        ("llama_model_load: error loading model: unknown model architecture: 'x'", Cause.UNSUPPORTED),
        ("gguf_init_from_file_impl: invalid magic characters: 'html', expected 'GGUF'", Cause.BAD_MODEL),
        ("llama_model_load: invalid value for main_gpu: 0 (available devices: 0)", Cause.BAD_ARGUMENT),
        ("RPC server version mismatch: 3.0.0", Cause.RPC_VERSION_MISMATCH),
        ("srv start: couldn't bind HTTP server socket, hostname: 127.0.0.1, port: 8080", Cause.PORT_IN_USE),
        ("ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected", Cause.CPU_FALLBACK),
        ("common_params_fit_impl: context size reduced from 262144 to 82176", Cause.CONFIG_DRIFT),
        ("ggml/src/ggml-rpc/ggml-rpc.cpp:547: Failed to connect to box:50052", Cause.WORKER_DIED),
        ("CUDA error: an illegal memory access was encountered", Cause.SERVER_DIED),
        ("ggml_cuda_host_malloc: failed to allocate 900.00 MiB of pinned memory: out of memory", None),
        ("llama_model_loader: - kv  12: general.description str = fixes a fatal error", None),
    ],
)
def test_each_sign(line, expected):
    assert cause(line) == (expected and (expected, "log0"))


def test_a_recovery_is_no_cause_but_is_remembered():
    text = "cudaMalloc failed: out of memory\ncompute buffer allocation failed, retrying without pipeline parallelism"
    assert (cause(text), read(text).lost_pipeline) == (None, True)
    assert cause(f"{text}\ncudaMalloc failed: out of memory") == (Cause.OUT_OF_MEMORY, "log0")


def test_a_workers_own_words_come_before_the_servers_echo():
    lost, banner = (
        "ggml-rpc.cpp:569: Remote RPC server crashed or returned malformed response",
        "Starting RPC server v2.0.0",
    )
    loaded = f"load_model: loading model 'm'\n{lost}"
    assert cause(loaded, f"{banner}\ncudaMalloc failed: out of memory") == (Cause.OUT_OF_MEMORY, "log1")
    assert cause(loaded, f"{banner}\nGGML_ASSERT(x) failed") == (Cause.WORKER_DIED, "log1")
    assert cause(loaded, banner) == (Cause.WORKER_DIED, "log0")
    assert cause(lost, banner) == (Cause.RPC_VERSION_MISMATCH, "log1")


DEVICES = "using device CUDA0 (A) (x) - 9 MiB free\nusing device CUDA1 (B) (y) - 9 MiB free\n"
DEVICES += "load_tensors: CUDA0 model buffer size = 1.00 MiB\n"


@pytest.mark.parametrize(
    ("flags", "log", "words"),
    [
        ("-np 3", "", "has 2 slots"),
        ("-np 2 -c 9000", "", "8192 tokens can be used"),
        ("-c 8192", "", "4096 tokens can be used"),
        ("-ngl 99", DEVICES + "load_tensors: offloaded 3/5 layers to GPU", "3 of 5 layers"),
        ("-ctv q5_1", "llama_kv_cache: size = 1 MiB, K (f16): 1 MiB, V (f16): 1 MiB", "the cache is f16"),
        ("-fa on", "llama_context: flash_attn = disabled", "but is off"),
        ("-sm row", DEVICES, "split by layer"),
        (
            "-np 2 -c 8192 -ngl 3 -sm row",
            DEVICES.replace("0 model", "0_Split model") + "offloaded 3/5 layers to GPU",
            None,
        ),
    ],
)
def test_drift(flags, log, words):
    changes = list(changed_settings(Flags.parse(flags.split()), read(log), slots=2, slot_context=4096))
    assert [words in change.message for change in changes] == ([True] if words else [])


def test_flags_are_known_from_help_and_removed_ones_are_not():
    usage = Abilities(
        "-c,    --ctx-size N    size\n--draft N    the argument has been removed. use --spec-draft-n-max\n"
    )
    asked = ("-c", "--ctx-size", "--ctx", "--draft", "--spec-draft-n-max")
    assert [flag for flag in asked if usage.knows(flag)] == ["-c", "--ctx-size"]


@pytest.mark.parametrize(
    ("text", "attention", "needs_level_4"),
    [
        ("-fa,   --flash-attn        enable Flash Attention\n--log-prefix   Enable", ["-fa"], False),
        ("-fa,   --flash-attn [on|off|auto]  set\n - 4: debug\n--log-prefix   Enable", ["-fa", "on"], False),
        ("-fa,   --flash-attn [on|off|auto]  set\n - 4: debug\n--log-prefix, --no-log-prefix", ["-fa", "on"], True),
    ],
    ids=["6191", "7880", "9222"],
)
def test_an_old_builds_ways_are_known_from_its_help(text, attention, needs_level_4):
    assert (Abilities(text).flash_attention_on, Abilities(text).has_trace_level) == (attention, needs_level_4)


@pytest.mark.parametrize("text", ["version: 0.5.0 (build 0, commit 0c1e570)", "version: 6191 (0c1e570)", "b7-0c1e570"])
def test_the_commit_in_each_form(text):
    assert commit_in(text) == "0c1e570"
