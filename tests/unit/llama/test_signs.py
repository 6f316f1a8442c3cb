"""Logs of every backend get their cause, and healthy ones get none. The logs are model-written."""

import json
import re
from types import SimpleNamespace

import pytest
from log_reading import read
from support import REPOSITORY

from pytest_rig.cli import main
from pytest_rig.llama.explain import explain
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.log_files import read_log
from pytest_rig.llama.signs import KINDS, TABLE
from pytest_rig.runtime.drift import device_findings, unasked_changes

FIELD = REPOSITORY / "tests/field"
RIGHT = {
    "server-died": "cuda-invalid-argument c-assert ggml-assert-old-form abort-heap-corruption rocm-memory-fault"
    " vulkan-device-lost",
    "out-of-memory": "metal-oom-then-loaded oom-killer-journal sycl-out-of-memory fork-cannot-fit"
    " router-one-child-fails",
    "wrong-build": "dyld-library-missing metal-init-fails rocblas-tensile-missing no-cpu-backend",
    "unsupported": "template-bad-alloc vulkan-device-not-created no-https template-refuses-roles",
    "bad-model": "adapter-of-another-model repository-not-found",
    "feature-inactive": "draft-dropped",
    "rig-unfit": "rdma-retries-exceeded",
    "context-overflow": "shared-kv-exhausted request-too-long",
    "worker-died": "rpc-crash-tail",
    "config-drift": "template-fell-back",
    "cache-not-reused": "hybrid-prefills-again",
    "cpu-fallback": "vulkan-software-device",
    None: "fork-split-buffer fork-device-line vulkan-pinned-two-lines rdma-healthy offline-from-cache",
}
CAUSES = {name: cause for cause, names in RIGHT.items() for name in names.split()}


def cause(*texts):
    finding = explain({f"log{number}": read(text) for number, text in enumerate(texts)})
    return finding and finding.cause


@pytest.mark.parametrize("prefix", ["", "Feb 11 22:41:07 attic llama-server[9042]: ", "chat-1  | ", "[   12.345] "])
@pytest.mark.parametrize("path", sorted(FIELD.glob("*.log")), ids=lambda path: path.stem)
def test_a_log_from_the_field(path, prefix, tmp_path):
    (tmp_path / "log").write_text("".join(prefix + line for line in path.read_text().splitlines(True)))
    finding = explain({"log": read_log(tmp_path / "log")})
    assert (finding and finding.cause) == CAUSES[path.stem]


@pytest.mark.parametrize("name", KINDS)
def test_each_pattern_decides_its_sample(name):
    for pattern, sample in TABLE["kinds"][name]["lines"]:
        assert re.search(pattern, sample), sample
        assert [sign.kind for sign in read(sample).signs] == [KINDS[name]], sample


@pytest.mark.parametrize(("pattern", "sample"), TABLE["quotes"] + TABLE["harmless"])
def test_each_exception_silences_its_sample(pattern, sample):
    assert re.search(pattern, sample)
    assert read(f"{sample} CUDA error: out of memory").signs == []


BOOT, LOADED = "srv    load_model: loading model 'a.gguf'\n", "main: model loaded\n"
DONE = "slot      release: id  0 | task 1 | stop processing: n_tokens = 9, truncated = 0\n"
AGAIN = "slot update_slots: id  0 | task 4 | forcing full prompt re-processing due to lack of cache data\n"
LOST = "ggml-rpc.cpp:602: Remote RPC server crashed or returned malformed response\n"
TOO_LONG = "srv    send_error: task id = 1, error: request (900 tokens) exceeds the available context size\n"
VULKAN = "load_tensors: Vulkan0 model buffer size = 9.00 MiB\n"
SOFTWARE = "ggml_vulkan: 0 = Radeon RX 6600 (radv) | uma: 0\nggml_vulkan: 1 = llvmpipe (LLVM 19) | uma: 0\n"
NO_SPECULATION = "srv    load_model: speculative decoding not supported by this context\n"
QUOTE = "0.01.002.003 W common_chat_peg_parse: unparsed peg-native output: It says\n"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("error loading model: vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "out-of-memory"),
        ("error loading model: vk::Queue::submit: ErrorDeviceLost", "server-died"),
        ("error loading model: mmap failed: Cannot allocate memory\nexiting due to model loading", "out-of-memory"),
        ("radv/amdgpu: Not enough memory for command submission.\nvk::Queue::submit: ErrorDeviceLost", "out-of-memory"),
        ("terminate called after throwing an instance of 'std::bad_alloc'\nAborted (core dumped)", "out-of-memory"),
        ("ROCm error: invalid argument", "server-died"),
        ("CUDA error: invalid device ordinal", "server-died"),
        ("CUDA error: an illegal instruction was encountered", "server-died"),
        ("warning: current allocated size is greater than the recommended max working set size\n" + LOADED, None),
        ("greater than the recommended max working set size\ncommand buffer 0 failed with status 5", "out-of-memory"),
        ("command buffer 0 failed with status 5\nerror: Caused GPU Timeout Error\n" + LOADED, "server-died"),
        ("failed to compile pipeline: base = 'dummy_kernel'\n- the tensor API is not supported - disabling", None),
        ("ggml_cuda_init: failed to initialize CUDA: out of memory\n" + LOADED, "cpu-fallback"),
        ("ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected\n" + VULKAN, None),
        ("ggml_vulkan: No devices found.\nload_tensors: Meta() model buffer size = 9.00 MiB", "cpu-fallback"),
        (SOFTWARE + VULKAN, None),
        (SOFTWARE + VULKAN + VULKAN.replace("n0", "n1"), "cpu-fallback"),
        (LOADED + "ggml_vulkan: Failed to allocate pinned memory.\nggml_vulkan: vk::x: ErrorOutOfHostMemory", None),
        (
            "ggml_vulkan: Failed to allocate pinned memory.\nggml_vulkan: Memory allocation of size 9 failed.",
            "out-of-memory",
        ),
        (LOADED + "radv/amdgpu: Failed to allocate a buffer:\n" + DONE, None),
        (BOOT + "cudaMalloc failed: out of memory\nexiting due to model loading error\n" + BOOT + LOADED, None),
        (BOOT + "CUDA error: out of memory\nggml-cuda.cu:94: CUDA error\n" + BOOT + LOADED, "out-of-memory"),
        (LOADED + "cudaMalloc failed: out of memory\n" + BOOT + LOADED, "out-of-memory"),
        ("kernel: Out of memory: Killed process 71 (firefox) total-vm:9100kB", None),
        ('"OOMKilled": false,', None),
        ("[1]+  Killed                  ./llama-server", "server-died"),
        ("[1]    4021 IOT instruction  ./llama-server", "server-died"),
        ("chat-1 exited with code 143\nchat-1 exited with code 0", None),
        ("failed to fit params to free device memory: n_gpu_layers already set by user to 99, abort", None),
        ("setting n_batch = n_ubatch = 512 to avoid assertion failure", None),
        (TOO_LONG + "Segmentation fault", "server-died"),
        ("slot update_slots: id  0 | task 4 | n_past = 3, slot.prompt.tokens.size() = 900\n" + AGAIN, None),
        ("slot operator(): id  0 | task 4 | checking checkpoint with [90, 90] against 3...\n" + AGAIN, None),
        (
            "slot operator(): id  0 | task 4 | checking checkpoint with [900, 900] against 800...\n" + AGAIN,
            "cache-not-reused",
        ),
        (LOST + "#4 0x7f in ggml_backend_rpc_graph_compute ()", "worker-died"),
        (DONE + LOST, "worker-died"),
        ("RDMA CQ poll timeout\n" + LOST, "worker-died"),
        (NO_SPECULATION + LOADED, None),
        ("srv  load_model: loading draft model 'b.gguf'\n" + NO_SPECULATION + LOADED, "feature-inactive"),
        ("the target and draft vocabs are not compatible - tokens will be translated between the two", None),
        ("failed to resolve commit for a/b\nllama_model_loader: loaded meta data\nAborted", "server-died"),
        ("failed to apply lora adapter: failed to allocate buffer for lora adapter", "out-of-memory"),
        ('got exception: {"message":"Jinja Exception: no role GGML_ABORT Illegal instruction"}', "unsupported"),
        ('srv  log_server_r: request:  {"prompt": "got exception: Jinja Exception: no"}', None),
        (QUOTE + "CUDA error: out of memory\nAborted (core dumped)\n" + DONE, None),
        (QUOTE + "free(): invalid pointer", "server-died"),
        (QUOTE + "free(): invalid pointer\n" + BOOT + LOADED + DONE, "server-died"),
        ('got exception: {"error":{"code":500,"message":"vk::Queue::submit: ErrorDeviceLost"}}', "server-died"),
    ],
)
def test_a_line_is_read_with_those_around_it(log, expected):
    assert cause(log) == expected


def test_the_best_cause_of_several_logs_wins():
    assert cause("Killed", "Out of memory: Killed process 71 (llama-server) total-vm:9kB") == "out-of-memory"
    assert cause("Starting RPC server v7.0.0\nggml_vulkan: No devices found.", "Aborted") == "server-died"


def test_quoted_text_neither_ends_a_launch_nor_undoes_a_fault():
    assert [sign.fatal for sign in read(QUOTE + "ErrorDeviceLost").signs] == [False]
    assert cause('cudaMalloc failed\nsrv  log_server_r: request: {"prompt": "main: model loaded"}') == "out-of-memory"


def test_a_split_buffer_goes_to_its_devices(tmp_path, capsys):
    placement = read_log(FIELD / "fork-split-buffer.log").placement
    sizes = {place: (each.model_mib, each.kv_mib) for place, each in placement.items()}
    assert sizes == {"CUDA0": (6104.2, 768), "CUDA1": (6743.2, 768), "host": (417.5, 0)}
    (tmp_path / "log").write_text("llm_load_tensors: CUDA_Split buffer size = 100.00 MiB")
    main(["explain", "--json", str(tmp_path / "log")])
    answer = json.loads(capsys.readouterr().out)
    assert (answer["placement"], "100.00 MiB more are split" in answer["notes"][0]) == ({}, True)


@pytest.mark.parametrize("speaker", ["CUDA0", "llama_model_load"])
def test_a_device_line_without_brackets(speaker):
    assert read(f"{speaker}: using device CUDA0 - 14820 MiB free").devices["CUDA0"].free_mib == 14820


@pytest.mark.parametrize(
    ("log", "causes"),
    [
        ((FIELD / "fork-device-line.log").read_text(), []),
        ((FIELD / "fork-split-buffer.log").read_text(), []),
        ("ggml_vulkan: No devices found.\nload_tensors: CUDA0 model buffer size = 9.00 MiB", []),
        ("ggml_cuda_init: failed to initialize CUDA: unknown error\n" + VULKAN, ["cpu-fallback"]),
        ((FIELD / "vulkan-software-device.log").read_text(), ["cpu-fallback"]),
    ],
    ids=["a fork", "split buffers", "an idle backend", "perhaps another GPU", "a software device"],
)
def test_whether_a_run_counts_its_gpu_as_used(log, causes):
    server = SimpleNamespace(name="server", config=SimpleNamespace(gpu="0"), flags=Flags.parse([]))
    assert [finding.cause for finding in device_findings(server, read(log), has_gpu=True)] == causes


def test_a_replaced_template_is_drift_unless_the_server_does_not_chat():
    reading = read_log(FIELD / "template-fell-back.log").own
    assert ["chatml" in change.message for change in unasked_changes(Flags.parse([]), reading)] == [True]
    assert list(unasked_changes(Flags.parse(["--embeddings"]), reading)) == []
