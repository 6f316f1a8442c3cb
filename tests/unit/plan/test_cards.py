from pathlib import Path

import pytest
from support import toml

from pytest_rig.config.load import parse_config
from pytest_rig.hosts.devices import Devices
from pytest_rig.plan.cards import without_cards
from pytest_rig.plan.launch import Request, resolve

ON_CARDS = """
args = "-c 64 -dev CUDA0,RPC0 -ts 3,1 -ot exps=CUDA0 -ngl 99"
unset = "GGML_VK_VISIBLE_DEVICES"
floor = "3 GiB"
host_floor = "1 GiB"
env = { LLAMA_ARG_MAIN_GPU = 1, KEPT = 1 }
server = { gpu = [0, 1], floor = "4 GiB", args = "-devd CUDA1" }
workers = [{ name = "w1", memory = "unified", args = "-d CUDA0 -t 1", env = { CUDA_VISIBLE_DEVICES = 0 } }]
variants.candidate.args = "-sm row"
cells.c = { args = "-ts 1,1", floor = "5 GiB" }
"""


@pytest.mark.parametrize("cell", [None, "c"])
def test_a_rig_without_cards_names_none_and_has_only_the_hosts_floor(cell):
    rig = without_cards(parse_config(toml(ON_CARDS), Path("/rigs/rigs.toml")).rig("t"))
    launch = resolve(rig, Request(cell=cell))
    server, worker = launch.owned
    for flag in ("-dev", "-devd", "-ts", "-ot", "-sm", "-mg"):
        assert flag not in server.settings
    assert (server.flags.value("-c"), server.flags.value("-ngl")) == ("64", "99")
    assert worker.flags.argv == ["-t", "1"]
    assert server.env == worker.env == {"KEPT": "1"}
    assert not server.unset

    devices = Devices(rig)
    card = {"index": 0, "uuid": "GPU-0", "vendor": "nvidia", "unified": False}
    devices.learn(None, {"gpus": [card], "nvml": None})
    assert devices.floors(launch) == {"host": 1 << 30}
