import pytest

from pytest_rig import composition, multiturn, parity, prefill, recall

pytestmark = pytest.mark.smoke


@pytest.mark.gate_r
def test_r(llama_server, judge):
    judge(composition(llama_server))


def test_recall(llama_server, judge):
    judge(recall(llama_server))


def test_mt_real(llama_server, judge):
    judge(multiturn(llama_server, late_recall=True))


@pytest.mark.launch(cell="quick")
def test_mt(llama_server, judge):
    judge(multiturn(llama_server))


@pytest.mark.launch(cell="quick")
def test_prefill(llama_server, judge):
    judge(prefill(llama_server))


@pytest.mark.launch(cell="quick", variants=["baseline", "candidate"])
def test_parity(rig, judge):
    judge(parity(rig, warm=True, every_slot=True))
