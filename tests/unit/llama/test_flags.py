"""Splitting arguments, and overriding them flag by flag."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_rig.config.fields import split_arguments
from pytest_rig.llama.flags import Flags


def flags(text, **options):
    return Flags.parse(split_arguments(text), **options)


@pytest.mark.parametrize(
    ("earlier", "later", "merged"),
    [
        ("-c 1 -np 2", "--ctx-size 3", "--ctx-size 3 -np 2"),
        ("--ctx_size 1", "--ctx-size=3", "--ctx-size=3"),
        ("-t -1 -s -1", "-t 4", "-t 4 -s -1"),
        ("--no-warmup -nkvo", "--warmup --kv-offload", "--warmup --kv-offload"),
        ("--fork-x 1 --no-fork-y", "--fork_x 2 3 --fork-y", "--fork_x 2 3 --fork-y"),
        ("-ot a=CPU -c 1", "--override-tensor b=CPU -ot c=CPU", "--override-tensor b=CPU -ot c=CPU -ot a=CPU -c 1"),
        ("--lora a", "--lora b", "--lora a --lora b"),
        ("--rpc a:1 -dev RPC0", "-dev CUDA0 --rpc b:1", "--rpc b:1 -dev CUDA0"),
        ("-fa -c 1", "-fa on", "-fa on -c 1"),
        ("-fa -amb 512", "-fa on", "-fa on -amb 512"),
        ("--no-host --host a", "--host b", "--no-host --host b"),
        ("-a -dashed -c 1", "-a x", "-a x -c 1"),
    ],
)
def test_a_later_layer_overrides(earlier, later, merged):
    assert flags(earlier).then(flags(later)).argv == merged.split()


def test_a_workers_flags_are_not_the_servers():
    worker = flags("-c -p 1", worker=True)
    assert worker.then(flags("--port 2", worker=True)).argv == ["-c", "--port", "2"]
    assert ("--cache" in worker, "--ctx-size" in worker) == (True, False)


def test_values_and_switches():
    given = flags("-c 1 --ctx-size=-2 -ngl all -nkvo -kvu --no-own")
    assert (given.number("-c"), given.number("-ngl"), given.value("-b")) == (-2, None, None)
    assert [given.switch(name) for name in ("--kv-offload", "-kvu", "--own", "--jinja")] == [False, True, False, None]


def test_a_value_before_any_flag_is_refused():
    with pytest.raises(ValueError, match="'llama-server' follows no flag"):
        flags("llama-server -c 1")


def test_a_string_keeps_its_backslashes_and_its_hashes():
    text = "-ot blk\\.1=CPU -m 'D:\\a b' \\ \n -a #1\u00a0-j '{\"a\": 1}'"
    assert split_arguments(text) == ("-ot", "blk\\.1=CPU", "-m", "D:\\a b", "-a", "#1", "-j", '{"a": 1}')


SPELLINGS = ["-c", "--ctx-size", "--ctx_size", "-t", "--threads", "-ot", "--override-tensor", "--lora", "--own"]
FLAG = st.tuples(st.sampled_from(SPELLINGS), st.sampled_from(["1", "-1", "a=b", "x y", ""])) | st.tuples(
    st.sampled_from(["-kvo", "-nkvo", "--no-kv-offload", "--turbo", "--no-turbo"])
)
LAYER = st.lists(FLAG, max_size=6).map(lambda groups: Flags.parse([word for group in groups for word in group]))


@given(st.lists(FLAG))
def test_parsing_keeps_every_flag_with_its_value(groups):
    assert [flag.words for flag in Flags.parse([word for group in groups for word in group])] == groups


@given(LAYER, LAYER)
def test_later_flags_win_and_the_others_stay(earlier, later):
    merged = earlier.then(later)
    assert Flags.parse(merged.argv) == merged
    for name in {flag.name for flag in (*earlier, *later)}:
        old, new = earlier.all(name), later.all(name)
        assert merged.all(name) == {"--override-tensor": new + old, "--lora": old + new}.get(name, new or old)


@given(LAYER, LAYER, LAYER)
def test_layers_can_be_merged_in_any_grouping(one, two, three):
    assert one.then(two).then(three) == one.then(two.then(three))


@given(LAYER, st.sampled_from([*SPELLINGS, "-nkvo", "--no-turbo"]))
def test_without_removes_one_flag_in_every_spelling(layer, spelling):
    rest = layer.without([spelling])
    assert spelling not in rest
    assert len(rest.items) == len(layer.items) - len(layer.all(spelling))
