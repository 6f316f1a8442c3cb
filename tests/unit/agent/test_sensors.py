"""Sensors that read files, on made-up /proc and /sys trees."""

import pytest

from pytest_rig.agent.system import AmdMemory, HostMemory, amd_gpus
from pytest_rig.hosts.devices import find_gpu, visibility

GIB = 1 << 30
MEMINFO = "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 33554432 kB\nSwapTotal: 4096 kB\nSwapFree: 1024 kB\n"


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return str(root)


def test_host_memory_is_what_is_available(tmp_path):
    sensor = HostMemory(tree(tmp_path, {"proc/meminfo": MEMINFO}))
    assert sensor.read() == (32 * GIB, 64 * GIB)
    assert sensor.details() == {"swap": 3072 * 1024}


@pytest.mark.parametrize(("limit", "free"), [(8 * GIB, 4 * GIB), (60 * GIB, 32 * GIB), ("max", 32 * GIB)])
def test_a_tighter_cgroup_counts_with_its_cache_as_free(tmp_path, limit, free):
    files = {
        "proc/meminfo": MEMINFO,
        "proc/self/cgroup": "0::/jobs/one\n",
        "sys/fs/cgroup/jobs/one/memory.max": "max",
        "sys/fs/cgroup/jobs/memory.max": limit,
        "sys/fs/cgroup/jobs/memory.current": 7 * GIB,
        "sys/fs/cgroup/jobs/memory.stat": f"anon 1\ninactive_file {GIB}\nactive_file {2 * GIB}\n",
    }
    assert HostMemory(tree(tmp_path, files)).read()[0] == free


def test_the_older_cgroup_interface(tmp_path):
    files = {
        "proc/meminfo": MEMINFO,
        "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"active_file 5\ntotal_inactive_file {GIB}\ntotal_active_file 0\n",
    }
    assert HostMemory(tree(tmp_path, files)).read() == (GIB, 4 * GIB)


def test_a_kernel_that_gives_no_figure_is_an_error_and_not_zero(tmp_path):
    with pytest.raises(IndexError):
        HostMemory(tree(tmp_path, {"proc/meminfo": "MemTotal: 1 kB\n"})).read()


def test_an_amd_card_is_found_and_read(tmp_path):
    facts = {"mem_info_vram_total": 24 * GIB, "mem_info_vram_used": GIB, "unique_id": "c0ffee\n"}
    facts |= {"product_name": "Radeon RX 7900 XTX\n", "gpu_busy_percent": 40, "hwmon/hwmon3/power1_average": 90_000_000}
    root = tree(tmp_path, {f"sys/devices/0000:03:00.0/{name}": text for name, text in facts.items()})
    for card in ("card1", "card1-DP-1"):
        (tmp_path / "sys/class/drm" / card).mkdir(parents=True)
        (tmp_path / "sys/class/drm" / card / "device").symlink_to(tmp_path / "sys/devices/0000:03:00.0")
    (gpu,) = amd_gpus(root)
    assert find_gpu("7900", [gpu]) is find_gpu("03:00.0", [gpu]) is gpu
    assert visibility([gpu]) == {"ROCR_VISIBLE_DEVICES": "GPU-c0ffee"}
    sensor = AmdMemory(gpu["folder"])
    tree(tmp_path, {"sys/devices/0000:03:00.0/mem_info_vram_used": 20 * GIB})
    assert sensor.read() == (4 * GIB, 24 * GIB)
    assert sensor.details() == {"utilisation": 40, "power": 90}


@pytest.mark.parametrize(("table", "unified"), [("\x78\0\1\3", False), ("\x78\0\2\1", True), ("\x78\0\3\0", True)])
def test_an_amd_apu_has_unified_memory(tmp_path, table, unified):
    facts = {"mem_info_vram_total": GIB, "mem_info_vram_used": 0, "gpu_metrics": table}
    root = tree(tmp_path, {f"sys/class/drm/card0/device/{name}": text for name, text in facts.items()})
    assert [gpu["unified"] for gpu in amd_gpus(root)] == [unified]


@pytest.mark.parametrize(("may_borrow", "free"), [(16, 26 + 15), (60, 26 + 32)])
def test_memory_set_aside_for_an_apu_counts_with_what_it_can_borrow(tmp_path, may_borrow, free):
    facts = {"mem_info_vram_total": 96 * GIB, "mem_info_vram_used": 70 * GIB, "gpu_metrics": "\x78\0\3\0"}
    facts |= {"mem_info_gtt_total": may_borrow * GIB, "mem_info_gtt_used": GIB}
    files = {f"sys/class/drm/card0/device/{name}": text for name, text in facts.items()}
    root = tree(tmp_path, files | {"proc/meminfo": MEMINFO})
    (gpu,) = amd_gpus(root)
    assert not gpu["unified"]
    assert AmdMemory(gpu["folder"], root).read() == (free * GIB, (96 + may_borrow) * GIB)
