"""A server's flags in llama-bench's spelling."""

import pytest

from pytest_rig.llama import bench
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags

OLD_BENCH = Abilities("""
  -ngl, --n-gpu-layers <n>                  (default: 99)
  -fa, --flash-attn <0|1>                   (default: 0)
  -mmp, --mmap <0|1>                        (default: 1)
  -dev, --device <dev0/dev1/...>            (default: auto)
  -t, --threads <n>                         (default: 2)
  -n, --n-gen <n>                           (default: 128)
  --fork-stage <n>                          (default: 0)
""")


@pytest.mark.parametrize(
    ("given", "taken", "left_out"),
    [
        ("-fa on -ngl all --no-mmap", "--flash-attn 1 -ngl 999 --mmap 0", ""),
        ("-fa off -dev RPC0,CUDA0", "--flash-attn 0 --device RPC0/CUDA0", ""),
        ("-t 2 -t 4", "--threads 4", ""),
        ("--fork-stage 8 --fork-other 1", "--fork-stage 8", "--fork-other 1"),
        ("-n 5 -c 512 --host 127.0.0.1", "", "-n 5 -c 512 --host 127.0.0.1"),
    ],
)
def test_no_flag_becomes_a_sweep_or_another_option_of_llama_bench(given, taken, left_out):
    words, rest = bench.translate(Flags.parse(given.split()), OLD_BENCH)
    assert (" ".join(words), " ".join(rest.argv)) == (taken, left_out)


@pytest.mark.parametrize(
    ("given", "rules"),
    [("-cmoe", ["_(ch|)exps=CPU"]), ("-ot attn=RPC0 -ncffn 2", ["attn=RPC0", r"blk\.(0|1)\.ffn_(up|down|gate)\.=CPU"])],
)
def test_tensors_kept_on_the_cpu_stay_there_under_llama_bench(given, rules):
    (flag, value), rest = bench.translate(Flags.parse(given.split()), Abilities("  -ot --override-tensor <rules>"))
    assert (flag, list(rest)) == ("--override-tensor", [])
    assert all(found.endswith(rule) for found, rule in zip(value.split(";"), rules, strict=True))
