"""From rigs.toml to each process's flags and environment."""

import shlex
from pathlib import Path

import pytest
from support import toml

from pytest_rig import InputError
from pytest_rig.config.load import parse_config
from pytest_rig.llama.placement import layers_by_device
from pytest_rig.plan.commands import model_flags
from pytest_rig.plan.launch import Request, resolve


def launch(changes, **request):
    return resolve(parse_config(toml(changes), Path("/rigs/rigs.toml")).rig("t"), Request.of(**request))


def words(changes, **request):
    return shlex.join(model_flags(launch(changes, **request), {"w1": "a:1", "w2": "b:2"}).argv[2:])


def test_later_layers_win_flag_by_flag_across_spellings():
    layers = """
        args = "--ctx-size 1 --fork-flag 1 --no-warmup -ot a=CPU"
        variants.candidate.args = "--fork_flag 2 -t -1"
        cells.c = { args = "-c 2 --warmup -ot b=CPU", unset = "--tensor-split -np" }
    """
    expected = "--rpc a:1,b:2 -ngl 99 --ctx_size 3 -t -1 --fork_flag 2 --warmup -ot b=CPU -ot a=CPU"
    assert words(layers, cell="c", args="--ctx_size 3") == expected


def test_only_a_workers_name_in_braces_is_replaced():
    changes = """args = ['-ot', 'blk\\.[0-9]{2}=RPC0[{w2}]', '--chat-template-kwargs', '{"w1": {w}}']"""
    assert """-ot 'blk\\.[0-9]{2}=RPC0[b:2]' --chat-template-kwargs '{"w1": {w}}'""" in words(changes)


def test_rpc_stays_ahead_of_the_flags_that_name_its_devices():
    assert words('args = "-dev RPC1,RPC0 --rpc {w2},{w1}"').startswith("--rpc b:2,a:1 ")


def test_environment_and_workers_flags_are_layered_too():
    changes = """
        env = { A = "1", B = "1", GONE = "1" }
        workers = [{ name = "w1", args = "--threads 3 -c", env.B = "2" }]
        variants.candidate.worker_env.A = "3"
        cells.c = { unset = "GONE -c" }
    """
    found = launch(changes, cell="c")
    assert (found.server.env, found.workers[0].env) == ({"A": "1", "B": "1"}, {"A": "3", "B": "2"})
    assert found.workers[0].flags.argv == ["--threads", "3", "-c"]


@pytest.mark.parametrize(
    ("variant", "cell"),
    [("args = '-ub 64'", "args = '--ubatch-size 1'"), ("args = '--x 1'", "unset = '--x'"), ("env.X = 1", "env.X = 0")],
)
def test_a_cell_may_not_erase_the_difference_under_test(variant, cell):
    with pytest.raises(InputError, match=r"rigs\.t\.cells\.c overrides .* erases the difference"):
        launch(f"variants.candidate.{variant}\ncells.c.{cell}", cell="c")


def test_unless_it_sweeps_it():
    changes = "variants.candidate.args = '--x 1'\ncells.c = { args = '--x 2', sweep = { flag = '--x', values = [2] } }"
    assert words(changes, cell="c").endswith("--x 2")


def test_the_control_runs_the_candidates_binaries_wherever_those_are():
    config = parse_config(
        toml("variants.control.args = '--x 0'\nserver.bin.candidate = 'own'"), Path("/rigs/rigs.toml")
    )
    assert resolve(config.rig("t"), Request("control")).server.bin == "/rigs/own"
    (replaced,) = config.select("t", {"candidate": "/other"})
    assert {process.bin for process in resolve(replaced, Request("control")).owned} == {"/other"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ('model = "${NO_SUCH_VARIABLE}/m.gguf"', r"rigs\.t\.model: \$\{NO_SUCH_VARIABLE\} is not set"),
        ('model = "builtin:huge"', r"rigs\.t\.model: .*huge"),
        ('args = "llama-server -c 1"', r"rigs\.t\.args: 'llama-server' follows no flag"),
        ("server.gpu = 0\nenv.CUDA_VISIBLE_DEVICES = 1", "remove CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_cannot_be_resolved_names_its_key(changes, message):
    with pytest.raises(InputError, match=message):
        launch(changes)


@pytest.mark.parametrize(
    ("shares", "layers", "offloaded", "expected"),
    [
        ([1, 1], 4, 5, [3, 1]),
        ([27, 38], 64, 65, [27, 37]),
        ([9, 1], 4, 5, [4, 0]),
        ([1], 4, 1, [0]),
        ([1, 1], 4, 0, [0, 0]),
    ],
)
def test_layers_are_dealt_as_llama_cpp_deals_them(shares, layers, offloaded, expected):
    assert layers_by_device(shares, layers, offloaded) == expected
