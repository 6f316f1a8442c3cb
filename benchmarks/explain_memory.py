"""Peak memory and speed of `pytest-rig explain` as a log grows: python benchmarks/explain_memory.py [MIB ...]

The log is a boot, then a busy server's lines with ever-new numbers, then a fault, which must still be found.
A last log is one single line.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

MIB = 1024**2
BOOT = "load_tensors: RPC0[127.0.0.1:50052] model buffer size =  3000.25 MiB\n"
FAULT = "\nggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory\n"
REQUEST = """\
{0}.01.002 I slot launch_slot_: id  {1} | task {0} | processing task, is_child = 0
{0}.01.003 I slot update_slots: id  {1} | task {0} | prompt processing done, n_tokens = {2}, batch.n_tokens = {2}
{0}.02.004 I slot print_timing: id  {1} | task {0} | eval time = {2}.25 ms / 64 tokens ( 9.1 ms per token)
{0}.02.005 I slot print_timing: id  {1} | task {0} | graphs reused = {0}
{0}.02.006 I slot      release: id  {1} | task {0} | stop processing: n_tokens = {2}, truncated = 0
"""


def traffic() -> Iterator[str]:
    return (REQUEST.format(task, task % 2, task * 7919 % 65536) for task in itertools.count())


def measure(title: str, pieces: Iterable[str], mib: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        with log.open("w") as file:
            size = file.write(BOOT)
            for piece in pieces:
                if (size := size + file.write(piece)) >= mib * MIB:
                    break
            file.write(FAULT)
        start = time.monotonic()
        argv = [sys.executable, "-m", "pytest_rig.cli", "explain", "--json", str(log)]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
            answer = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
    assert answer["cause"] == "out-of-memory"
    assert answer["placement"]["127.0.0.1:50052"]["model_mib"] == 3000.25
    cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - start
    print(f"{title:<9}{mib:>6} MiB   peak {usage.ru_maxrss / 1024:5.1f} MiB   CPU {cpu:5.1f} s   wall {wall:5.1f} s")


if __name__ == "__main__":
    sizes = [int(size) for size in sys.argv[1:]] or [1, 1024]
    for mib in sizes:
        measure("traffic", traffic(), mib)
    measure("one line", itertools.repeat("." * MIB), max(sizes))
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
