"""The harness's CPU time and memory with ten times the turns, the depth, the log or the tests.

    python benchmarks/scaling.py [CASE...]

The server is real. Its model is one recurrent layer, because attention over 500,000 tokens takes hours on a CPU.
Its prompt cache is off, since it logs every entry at every request, and the log would grow as the tests squared.
"""

import argparse
import sys

import gguf
import numpy as np
from measuring import cost_of, meets, project, scratch

from pytest_rig import provision
from pytest_rig.provision.vocabulary import MADE_UP
from pytest_rig.provision.writer import Tensor, write_gguf

RIG = """
[rigs.bench]
model = "recurrent.gguf"
args = "-np 2 -c 1048576 -t 1 --cache-ram 0"
floor = "256 MiB"
timeouts.stall = "10 min"
variants.candidate.bin = "bin"
"""
SERVER = '#!/bin/sh\ncase "$*" in *--port*) cat "$(dirname "$0")/../chatter.log";; esac\nexec "{real}" "$@"\n'
LINE = "0.12.{0:03}.123 I slot print_timing: id  0 | task {0} | n_decoded = {0:6}, tg = 47.09 t/s, n_tokens = 1{0}\n"
TESTS = {
    "turns": "def test_it(llama_server): multiturn(llama_server, 2, {size}, new_tokens=16, generated=64)",
    "depth": "def test_it(llama_server): assert plant(llama_server, {size}, 1)['depth'] >= {size}",
    "log": "def test_it(llama_server, judge): judge(composition(llama_server))",
    "tests": "@pytest.mark.parametrize('n', range({size}))\ndef test_it(llama_server, n): prefill(llama_server, 32, 4)",
}
SIZES = {"turns": (1, 10, 100), "depth": (200, 50_000, 500_000), "log": (0, 10, 100), "tests": (1, 100, 1000)}
"""Next to nothing, then one and ten times the size. The log's is in MB."""


def write_model(path):
    """`builtin:tiny`'s words around one small Mamba block."""
    header = gguf.GGUFWriter(None, "mamba")
    sizes = {"context_length": 2**20, "embedding_length": 128, "block_count": 1, "ssm.inner_size": 256}
    for key, size in (sizes | {"ssm.conv_kernel": 4, "ssm.state_size": 8, "ssm.time_step_rank": 8}).items():
        header.add_uint32(f"mamba.{key}", size)
    header.add_layer_norm_rms_eps(1e-6)
    MADE_UP.add_to(header)
    tiny = gguf.GGUFReader(provision.builtin_model("tiny")).tensors
    values = {tensor.name: tensor.data.astype(np.float32) for tensor in tiny if not tensor.name.startswith("blk")}
    weights = {"attn_norm": 128, "ssm_in": (512, 128), "ssm_conv1d": (256, 4), "ssm_x": (24, 256), "ssm_dt": (256, 8)}
    block = {f"{name}.weight": shape for name, shape in (weights | {"ssm_out": (128, 256)}).items()}
    block |= {"ssm_conv1d.bias": 256, "ssm_dt.bias": 256, "ssm_a": (256, 8), "ssm_d": 256}
    values |= {f"blk.0.{name}": np.full(shape, -0.01, np.float32) for name, shape in block.items()}
    write_gguf(path, header, [Tensor(name, array.shape, array.copy) for name, array in values.items()], "the model")


def cost(folder, case, size):
    chatter = "".join(map(LINE.format, range(1000)))
    (folder / "chatter.log").write_text(chatter * (size * 10**6 // len(chatter) if case == "log" else 0))
    test = f"from pytest_rig import composition, multiturn, plant, prefill\n{TESTS[case].format(size=size)}"
    return cost_of(project(folder, RIG, test), folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(SIZES))
    cases, met = parser.parse_args().cases or list(SIZES), []
    with scratch() as folder:
        write_model(folder / "recurrent.gguf")
        (folder / "bin").mkdir()
        (folder / "bin/llama-server").write_text(SERVER.format(real=provision.builtin_bin() / "llama-server"))
        (folder / "bin/llama-server").chmod(0o755)
        for case in cases:
            fixed, one, ten = costs = [cost(folder, case, size) for size in SIZES[case]]
            print(*(f"{case} {size}: {each}" for size, each in zip(SIZES[case], costs, strict=True)), sep="\n")
            print(f"CPU time beyond the first run's: {(ten.cpu - fixed.cpu) / max(one.cpu - fixed.cpu, 0.01):.1f} x")
            met += [meets("CPU time", ten.cpu / one.cpu, 10), meets("memory", ten.mib / one.mib, 10)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
