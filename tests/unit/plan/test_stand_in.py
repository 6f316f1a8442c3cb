"""The rig of a rehearsal."""

from pathlib import Path

import pytest
from support import toml

from pytest_rig.config.load import parse_config
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.plan.stand_in import serves_alike, stand_in_rig

RIG = """
model = "/models/big.gguf"
args = '''-c 262144 -t 16 -ot exps=CPU -dev CUDA0 -md /models/draft.gguf --spec-type draft-mtp --mmproj /models/eye.gguf
  --lora /models/a.gguf --rope-scale 4 -ncmoe 8 -ctk q8_0 --jinja --reasoning-format none --fork-flag 3'''
env = { LLAMA_ARG_N_GPU_LAYERS = "9", LLAMA_ARG_CACHE_REUSE = "64", FORK_SETTING = "$${literal}" }
server = { gpu = 0, ceiling = "1 GiB" }
workers = [{ name = "ours", gpu = 1, args = "-d CUDA0" }, { name = "theirs", endpoint = "192.0.2.1:50052" }]
variants.candidate.args = "--top-k 7"
"""


def stand_in(variant, **options):
    rig = parse_config(toml(RIG), Path("/project/rigs.toml")).rig("t")
    models = {"baseline": "/scratch/old.gguf", "candidate": "/scratch/new.gguf"}
    return resolve(stand_in_rig(rig, models, **options), Request(variant))


def test_it_keeps_what_holds_for_any_model_and_names_no_card_or_file_of_the_real_one():
    launch = stand_in("candidate")
    kept = "--cache-reuse 64 -np 2 -ctk q8_0 --jinja --reasoning-format none --fork-flag 3 --top-k 7"
    assert " ".join(launch.server.flags.argv) == f"{kept} -c 32768 -t 1 -ngl 99"
    assert (launch.model, launch.server.env) == ("/scratch/new.gguf", {"FORK_SETTING": "${literal}"})
    assert [(worker.name, worker.flags.argv) for worker in launch.workers] == [("ours", ["-t", "1"])]
    assert not any(process.config.gpu or process.config.ceiling for process in launch.owned)
    assert (launch.rehearsal, launch.writes_language) == (True, False)
    assert "--top-k" not in stand_in("baseline").server.flags


def test_the_cautious_one_has_nothing_of_a_forks_own():
    launch = stand_in("candidate", only_stock_flags=True)
    assert ("--fork-flag" in launch.server.flags, launch.server.env) == (False, {})


@pytest.mark.parametrize(
    ("changes", "is_alike"),
    [
        ('args = "-ot exps=CPU --spec-type ngram-mod --fork-flag"', True),
        ('args = "-md draft.gguf"', False),
        ('args = "--mmproj eye.gguf"', False),
        ('args = "--lora a.gguf"', False),
        ('args = "--logit-bias 5-inf"', False),
        ('args = "--embeddings"', False),
        ('args = "--kv-unified-per-slot 4096"', False),
        ('args = "--gpt-oss-20b-default"', False),
        ('args = "--spec-type ngram-mod,draft-mtp"', False),
        ('env.LLAMA_ARG_MODEL_DRAFT = "draft.gguf"', False),
        ('variants.candidate.args = "--override-kv a=int:1"', False),
        ('variants.candidate.model = "other.gguf"', False),
    ],
)
def test_it_serves_alike_unless_it_lacks_something_that_requests_pass_through(changes, is_alike):
    rig = parse_config(toml(changes), Path("/project/rigs.toml")).rig("t")
    assert serves_alike(rig, stand_in_rig(rig, {"baseline": "/a.gguf", "candidate": "/a.gguf"})) == is_alike


def test_it_loads_no_file_of_the_real_model_in_another_builds_spelling():
    changes = 'args = "--shard /m/b.gguf"\nenv = { LLAMA_ARG_MODEL_DRAFT = "/m/d.gguf", LLAMA_ARG_SHARD = "/m/c.gguf" }'
    rig = parse_config(toml(changes), Path("/project/rigs.toml")).rig("t")
    server = resolve(stand_in_rig(rig, {"candidate": "/a.gguf"}), Request()).server
    assert ("--shard" in server.flags, server.env) == (False, {})


def test_the_cautious_one_keeps_its_libraries_and_cannot_vouch_for_a_variable_under_test():
    changes = 'variants.candidate.env = { LD_LIBRARY_PATH = "/new/lib", FORK_SETTING = 1 }'
    rig = parse_config(toml(changes), Path("/project/rigs.toml")).rig("t")
    models = {"baseline": "/a.gguf", "candidate": "/a.gguf"}
    cautious = stand_in_rig(rig, models, only_stock_flags=True)
    assert resolve(cautious, Request()).server.env == {"LD_LIBRARY_PATH": "/new/lib"}
    assert not serves_alike(rig, cautious)
    assert serves_alike(rig, stand_in_rig(rig, models))
