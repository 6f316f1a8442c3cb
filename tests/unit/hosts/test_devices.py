"""Naming GPUs, showing them to a process, and choosing their floors."""

import pytest
from support import ending, toml

from pytest_rig.config.load import parse_config
from pytest_rig.hosts.devices import Devices, find_gpu, visibility
from pytest_rig.plan.launch import Request, resolve

CARDS = [
    {"index": 0, "uuid": "GPU-aaaa", "pci": "00000000:01:00.0", "name": "NVIDIA GeForce RTX 5060 Ti"},
    {"index": 1, "uuid": "GPU-bbbb", "pci": "00000000:0A:00.0", "name": "NVIDIA GeForce RTX 3060"},
]


@pytest.mark.parametrize("wanted", ["GPU-bbbb", "gpu-bb", "0000:0a:00.0", "0A:00", "1", "3060", "rtx 30"])
def test_every_way_to_name_a_gpu(wanted):
    assert find_gpu(wanted, CARDS) is CARDS[1]


@pytest.mark.parametrize(("wanted", "words"), [("RTX", "fits 2 GPUs"), ("4090", "no GPU is"), ("2", "no GPU is")])
def test_a_name_must_fit_exactly_one_gpu(wanted, words):
    with pytest.raises(LookupError, match=words):
        find_gpu(wanted, CARDS)


NVIDIA = {"vendor": "nvidia", "index": 0, "uuid": "GPU-aaaa", "pci": "01:00.0", "name": "RTX", "unified": False}
APU = {"vendor": "amd", "index": 1, "uuid": "AMD-0000:c5:00.0", "pci": "c5:00.0", "name": "Radeon", "unified": True}


def test_the_other_vendors_cards_are_hidden():
    assert visibility([NVIDIA], [NVIDIA, APU]) == {"CUDA_VISIBLE_DEVICES": "GPU-aaaa", "ROCR_VISIBLE_DEVICES": ""}
    assert visibility([APU], [NVIDIA, APU]) == {
        "CUDA_VISIBLE_DEVICES": "",
        "ROCR_VISIBLE_DEVICES": "1",
        "HIP_VISIBLE_DEVICES": "0",
    }


def test_a_container_counts_only_its_own_amd_cards():
    assert visibility([APU], [APU], in_container=True) == {"ROCR_VISIBLE_DEVICES": "0"}


def test_a_card_beside_an_apu_keeps_its_own_floor(tmp_path):
    rig = parse_config(toml('server.gpu = ["RTX", "Radeon"]'), tmp_path / "rigs.toml").rig("t")
    devices = Devices(rig)
    devices.learn(None, {"gpus": [NVIDIA, APU], "nvml": None})
    assert [device.name for device in devices.of(rig.server)] == ["gpu0", "host"]
    assert [(each["name"], each["unified"]) for each in devices.watch_list(None)] == [("host", True), ("gpu0", False)]


GIB = 1 << 30
STRIX_HALO = APU | {"index": 0, "unified": False, "has_memory_set_aside": True}


def devices_of(tmp_path, server, gpus, nvml=None):
    text = toml(f'workers = []\nfloor = "3 GiB"\nhost_floor = "1 GiB"\n{server}')
    rig = parse_config(text, tmp_path / "rigs.toml").rig("t")
    devices = Devices(rig)
    devices.learn(None, {"gpus": gpus, "nvml": nvml})
    return devices, resolve(rig, Request())


@pytest.mark.parametrize(
    ("server", "gpus", "floors"),
    [
        ('server.gpu = "all"', [NVIDIA, APU], {"gpu0": 3, "host": 1}),
        ("server.gpu = 0", [NVIDIA, APU | {"index": 0}], {"gpu0": 3, "host": 1}),
        ('server.gpu = ["RTX", "Radeon"]', [NVIDIA, APU], {"gpu0": 3, "host": 3}),
        ('server.memory = "unified"', [NVIDIA, APU], {"gpu0": 3, "host": 3}),
        ('server.memory = "unified"', [NVIDIA], {"host": 3}),
        ('server.gpu = "all"', [APU], {"host": 3}),
        ('server.gpu = "all"', [STRIX_HALO], {"amd0": 3, "host": 1}),
        ('server.gpu = "CUDA0"', [STRIX_HALO], {"amd0": 3, "host": 1}),
        ('server.memory = "unified"', [STRIX_HALO], {"amd0": 3, "host": 1}),
    ],
)
def test_each_memory_has_its_floor(tmp_path, server, gpus, floors):
    devices, launch = devices_of(tmp_path, server, gpus)
    assert devices.floors(launch) == {name: size * GIB for name, size in floors.items()}
    assert {device["name"] for device in devices.watch_list(None)} == set(floors)


@pytest.mark.parametrize(
    ("server", "gpus", "least"),
    [
        ('server.gpu = "all"', [NVIDIA, APU], 1),
        ('server.gpu = "all"', [], 0),
        ('server = { gpu = "all", args = "-dev RPC0,RPC1" }', [NVIDIA], 0),
        ('server.gpu = "all"', [APU], 1),
        ('server.gpu = "all"\nunset = "-ngl"', [APU], 0),
        ('server.gpu = ["RTX", "Radeon"]', [NVIDIA, APU], 2),
        ('server = { gpu = ["RTX", "Radeon"], args = "-dev CUDA0" }', [NVIDIA, APU], 1),
    ],
)
def test_how_many_cards_a_launch_must_use(tmp_path, server, gpus, least):
    devices, launch = devices_of(tmp_path, server, gpus)
    assert devices.least_in_use(launch.server) == least


def test_all_cards_are_not_taken_for_none_when_the_driver_fails(tmp_path):
    devices, launch = devices_of(tmp_path, 'server.gpu = "all"', [], "RM has detected an NVML/RM version mismatch.")
    assert "cards cannot be listed" in ending(devices.floors, launch).message
