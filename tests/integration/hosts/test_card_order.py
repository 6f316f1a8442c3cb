"""An imported launch gets the cards that production has, in the same order. NVML and CUDA are stand-ins."""

import subprocess
import uuid

import pytest
from support import REPOSITORY, ending

from pytest_rig import Cause
from pytest_rig.cli import importing, main
from pytest_rig.config.load import parse_config
from pytest_rig.hosts import Hosts
from pytest_rig.plan.launch import Request, resolve, with_variables

SLOW, FAST = (f"GPU-{uuid.UUID(letter * 32)}" for letter in "ab")
"""In the order of their slots, which is NVML's."""


def build_cuda(folder, *options):
    source = REPOSITORY / "tests/fakes/cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", *options, "-o", folder / "libcuda.so.1", source], check=True)
    return folder


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    return build_cuda(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def shown(sandbox, cards, cuda, llama_bin, capsys, monkeypatch):
    """Imports a script, and gives the cards that each of its processes is shown."""
    cards.set(0, uuid=SLOW)
    cards.set(1, uuid=FAST)
    monkeypatch.setattr(importing, "gpus_here", lambda: [{"uuid": SLOW}, {"uuid": FAST}])

    def shown(script, library=cuda):
        (sandbox / "start.sh").write_text(f"cd {llama_bin}\nexport LD_LIBRARY_PATH={library}\n{script}\n")
        assert main(["import", str(sandbox / "start.sh")]) == 0
        rig = with_variables(parse_config(capsys.readouterr().out, sandbox / "rigs.toml").rig("start"))
        hosts = Hosts(rig, sandbox / "logs")
        try:
            hosts.connect(None)
            bindings = [hosts.programs.binding(process) for process in resolve(rig, Request()).owned]
            return [binding.gpu_env["CUDA_VISIBLE_DEVICES"].split(",") for binding in bindings]
        finally:
            hosts.close()

    return shown


SERVE = "./llama-server -m /m.gguf"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{SERVE} -ts 3,1 -ot exps=CUDA0", [[FAST, SLOW]]),
        (f"CUDA_DEVICE_ORDER=PCI_BUS_ID {SERVE} -ts 3,1 -ot exps=CUDA0", [[SLOW, FAST]]),
        (f"CUDA_VISIBLE_DEVICES=1,0 {SERVE}", [[SLOW, FAST]]),
        (f"CUDA_VISIBLE_DEVICES=${{CARD:-0}} {SERVE}", [[FAST]]),
        (f"NVIDIA_VISIBLE_DEVICES=0,1 {SERVE}", [[FAST, SLOW]]),
        (f"{SERVE} -dev CUDA0 -md /draft.gguf", [[FAST, SLOW]]),
        (f"./rpc-server -d CUDA1 -p 50060 &\n{SERVE} --rpc 127.0.0.1:50060 -dev CUDA0,RPC0", [[FAST], [SLOW]]),
    ],
)
def test_the_cards_are_productions_in_its_order(shown, script, expected):
    assert shown(script) == expected


def test_a_script_has_the_order_that_its_users_shell_sets(shown, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert shown(f"{SERVE} -ts 3,1") == [[SLOW, FAST]]


def test_different_cards_in_an_unknown_order_are_refused(shown, sandbox):
    found = ending(shown, f"{SERVE} -ts 3,1", build_cuda(sandbox, "-DINIT_RESULT=999"))
    assert found.cause is Cause.FLOOR_UNMEASURABLE
    assert "cuInit returned 999" in found.message


def test_all_cards_of_a_host_that_has_none_means_the_cpu(bench):
    server = bench('workers = []\nserver.gpu = "all"').serve()
    assert server.complete("Once", 2).tokens
