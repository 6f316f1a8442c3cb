"""How long after a breach the kill signal goes out, on a real NVIDIA GPU, and what the watch costs.

    python benchmarks/floor_latency.py --bin ~/llama-cuda

A server and a worker share card 0. The floor is set just under what they leave free, so the card is never filled, and
a separate process takes a gigabyte. Latency runs from the moment that it asks the driver for the memory.
"""

import argparse
import contextlib
import ctypes
import math
import multiprocessing
import os
import random
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from pytest_rig.agent.linux import procfs
from pytest_rig.config.load import parse_config
from pytest_rig.config.units import GIB, MIB
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.plan.launch import Request
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.session import RigSession

RIG = """
[rigs.gpu]
model = "builtin:tiny?width=1024&layers=8"
args = "-ngl 99 -ts 1,1 -np 1 -c 32768"
env = { LD_LIBRARY_PATH = "${LD_LIBRARY_PATH:-}" }
predict = false
server = { gpu = 0 }
workers = [{ name = "worker", gpu = 0 }]
variants.candidate.bin = "${CUDA_BIN}"
"""


def hog(pipe, uuid):
    """Takes as many bytes as it is told, and answers with when it asked for them. 0 gives them back."""
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert not cuda.cuInit(0)
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not cuda.cuCtxSetCurrent(context)
    pipe.send(None)
    while True:
        size, asked = pipe.recv(), time.monotonic()
        assert not (
            cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(size)) if size else cuda.cuMemFree_v2(memory)
        )
        pipe.send(asked)


class Bench:
    def __init__(self, folder):
        self.session = RigSession(parse_config(RIG, folder / "rigs.toml").rig("gpu"), folder, [Request()])
        self.rig = Rig(self.session, TestContext("floor", 0, folder, 0))
        self.session.take()
        self.link, self.uuid = self.session.hosts.links[None], self.session.hosts.devices.gpus[None][0]["uuid"]
        self._pipe, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=hog, args=(theirs, self.uuid), daemon=True).start()
        self._pipe.recv()
        self.idle = self.free()

    def free(self):
        return self.link.agent.readings()["gpu0"]

    def take(self, size):
        self._pipe.send(size)
        return self._pipe.recv()

    def breach(self, floor, size, *, during_boot):
        """Milliseconds to the kill signal."""
        asked, launch, booted = [], self.rig.plan(floor=f"{floor} B"), len(self.session.boots)
        server = None if during_boot else self.rig.serve(launch, fresh=True)

        def strike():
            while len(self.session.boots) == booted or not (self.session.live and self.session.live.processes):
                time.sleep(0.001)
            time.sleep(random.uniform(0.1, 0.9 if during_boot else 0.2))
            asked.append(self.take(size))

        striker = threading.Thread(target=strike)
        striker.start()
        try:
            (server or self.rig.serve(launch, fresh=True)).complete("Go", 30000, ignore_eos=True)
            raise AssertionError("the floor did not trip")
        except RigFault as fault:
            if fault.finding.cause is not Cause.FLOOR_BREACHED:
                raise
        striker.join()
        killed = self.session.hosts.alarm.breach["t"]
        self.take(0)
        while self.free() < self.idle - 256 * MIB:
            time.sleep(0.01)
        return (killed - asked[0]) * 1000

    @contextlib.contextmanager
    def decoding(self):
        server, done = self.rig.serve(self.rig.plan()), threading.Event()

        def decode():
            while not done.is_set():
                server.complete("Go", 512, ignore_eos=True)

        thread = threading.Thread(target=decode)
        thread.start()
        time.sleep(1)
        yield
        done.set()
        thread.join()

    def nvidia_smi_loop(self, floor):
        """Milliseconds until a loop around nvidia-smi, with no pause in it, sees the breach."""
        argv = ["nvidia-smi", "-i", self.uuid, "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
        asked = []
        striker = threading.Timer(random.uniform(0.05, 0.1), lambda: asked.append(self.take(GIB)))
        striker.start()
        while int(subprocess.check_output(argv)) * MIB >= floor:
            pass
        seen = time.monotonic()
        striker.join()
        self.take(0)
        return (seen - asked[0]) * 1000

    def agent_cpu(self, seconds):
        """The whole agent's share of a core: both floors, telemetry, logs and heartbeats."""
        pid = self.link.facts["pid"]
        before = procfs.stat(pid).cpu
        time.sleep(seconds)
        return (procfs.stat(pid).cpu - before) / os.sysconf("SC_CLK_TCK") / seconds


def show(title, times):
    ordered = sorted(times)
    p99 = ordered[math.ceil(0.99 * len(ordered)) - 1]
    print(
        f"{title:<34}n={len(times):<4} median {statistics.median(times):6.1f}  p99 {p99:6.1f}  max {max(times):6.1f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", required=True, help="a CUDA build with RPC")
    parser.add_argument("--breaches", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=15, help="over which the CPU cost is taken")
    args = parser.parse_args()
    os.environ["CUDA_BIN"] = os.path.abspath(args.bin)
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        try:
            print(bench.session.hosts.devices.gpus[None][0]["name"])
            with bench.decoding():
                floor = bench.free() - GIB // 2
                print(f"the agent during decode: {bench.agent_cpu(args.seconds):.2%} of a core")
                show(
                    "nvidia-smi loop, during decode", [bench.nvidia_smi_loop(floor) for _ in range(args.breaches // 2)]
                )
            show(
                "the floor, during decode", [bench.breach(floor, GIB, during_boot=False) for _ in range(args.breaches)]
            )
            size = bench.idle - floor + GIB
            show(
                "the floor, during a boot",
                [bench.breach(floor, size, during_boot=True) for _ in range(args.breaches // 4)],
            )
        finally:
            bench.session.release()


if __name__ == "__main__":
    main()
