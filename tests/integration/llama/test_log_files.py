"""A large log is read in constant memory."""

import tracemalloc

import pytest

from pytest_rig.llama.log_files import read_log

LOG = """\
load_tensors: RPC0[a.example:50052] model buffer size =  3000.25 MiB
llama_kv_cache:      CUDA0 KV buffer size =   254.00 MiB
größe: cudaMalloc failed: out of memory
"""


@pytest.mark.parametrize("piece", ["." * 100, "slot update_slots: id 0 | task {} | graphs reused = 1".ljust(99) + "\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_memory_does_not_grow_with_the_log(tmp_path, piece, encoding):
    (tmp_path / "log").write_text("".join(piece.format(number) for number in range(20_000)) + "\n" + LOG, encoding)
    tracemalloc.start()
    try:
        reading = read_log(tmp_path / "log")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reading.placement["CUDA0"].kv_mib == 254
    assert peak < (tmp_path / "log").stat().st_size / 4
