"""`-hf` and its relatives become the files that llama.cpp has in its cache."""

import os
from pathlib import Path

import pytest
from model_caches import fill_flat, fill_hub

from pytest_rig.config.load import parse_config
from pytest_rig.plan import commands
from pytest_rig.plan.launch import Request, resolve

FILES = [
    *("wren-BF16.gguf", "wren-F16.gguf", "wren-Q4_K_M.gguf", "wren-Q8_0.gguf", "wren-imatrix-Q2_K.gguf"),
    *("mmproj-wren-F16.gguf", "mmproj-wren-Q8_0.gguf", "mtp-wren-Q4_0.gguf", "mtp-wren-Q8_0.gguf"),
    *("Q6_K/wren-Q6_K-00002-of-00002.gguf", "Q6_K/wren-Q6_K-00001-of-00002.gguf", "Q6_K/mmproj-F32.gguf"),
]


@pytest.fixture
def plan(tmp_path):
    def plan(args, more="", env=None, request=None):
        env = env or f"LLAMA_CACHE = '{tmp_path}'"
        text = f"format = 1\n[rigs.t]\nargs = '{args}'\nenv = {{ {env} }}\nvariants.candidate.bin = '/b'\n{more}"
        return resolve(parse_config(text, tmp_path / "rigs.toml").rig("t"), request or Request())

    return plan


def files_of(launch):
    paths = [launch.model, launch.server.flags.value("--mmproj"), launch.server.flags.value("-md")]
    return [path and Path(path).name for path in paths]


@pytest.mark.parametrize(
    ("args", "files"),
    [
        ("-hf org/wren", ["wren-Q4_K_M.gguf", "mmproj-wren-Q8_0.gguf", None]),
        ("-hfr org/wren:f16", ["wren-F16.gguf", "mmproj-wren-F16.gguf", None]),
        ("-hf org/wren:Q6_K", ["wren-Q6_K-00001-of-00002.gguf", "mmproj-F32.gguf", None]),
        ("-hf org/wren -hff wren-Q8_0.gguf --no-mmproj", ["wren-Q8_0.gguf", None, None]),
        ("-hf org/wren --mmproj /own.gguf", ["wren-Q4_K_M.gguf", "own.gguf", None]),
        ("-hf org/wren -mmu https://files.example/eye.gguf", ["wren-Q4_K_M.gguf", "eye.gguf", None]),
        ("-hf org/wren:Q8_0 --no-mmproj --spec-type draft-mtp", ["wren-Q8_0.gguf", None, "mtp-wren-Q8_0.gguf"]),
        ("-hf org/wren --no-mmproj -hfd org/small", ["wren-Q4_K_M.gguf", None, "small-Q8_0.gguf"]),
        ("-hf org/small -hfd org/wren -md wren-F16.gguf", ["small-Q8_0.gguf", None, "wren-F16.gguf"]),
        ("-hf old/wren:Q5_K_M", ["old_wren_q5_wren.gguf", "old_wren_mmproj.gguf", None]),
        ("-hf old/wren -hff q5/wren.gguf", ["old_wren_q5_wren.gguf", None, None]),
        ("-hf old/wren -hff w.gguf -m /models/w.gguf", ["w.gguf", None, None]),
        ("-mu https://files.example/a/eye.gguf?download=true", ["eye.gguf", None, None]),
        ("-mu https://files.example/eye.gguf -m /models/kept.gguf", ["kept.gguf", None, None]),
        ("-dr wren", ["ai_wren_latest.gguf", None, None]),
    ],
)
def test_the_files_that_flags_mean(plan, tmp_path, args, files):
    fill_hub(tmp_path, "org/wren", FILES)
    fill_hub(tmp_path, "org/small", ["small-Q8_0.gguf"])
    fill_flat(tmp_path, "old/wren", "Q5_K_M", "q5/wren.gguf", "mmproj.gguf")
    for name in ("eye.gguf", "ai_wren_latest.gguf"):
        (tmp_path / name).write_text("GGUF")
    launch = plan(args)
    assert files_of(launch) == files
    assert not any(flag in launch.server.settings for flag in ("-hf", "-hff", "-hfd", "-mu", "-mmu", "-dr"))


def test_a_draft_repositorys_head_sets_the_kind_of_speculation(plan, tmp_path):
    fill_hub(tmp_path, "org/wren", ["wren-Q8_0.gguf"])
    fill_hub(tmp_path, "org/head", ["eagle3-wren-Q8_0.gguf"])
    launch = plan("-hf org/wren -hfd org/head")
    assert (files_of(launch)[2], launch.server.flags.value("--spec-type")) == ("eagle3-wren-Q8_0.gguf", "draft-eagle3")


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_variables_move_the_cache_and_stand_for_flags(plan, tmp_path, variable, folder):
    snapshot = fill_hub(tmp_path / folder, "org/wren", FILES)
    launch = plan("", env=f"{variable} = '{tmp_path}', LLAMA_ARG_HF_REPO = 'org/wren:Q8_0', LLAMA_ARG_NO_MMPROJ = 1")
    assert (launch.model, files_of(launch)[1]) == (str(snapshot / "wren-Q8_0.gguf"), None)
    assert launch.server.flags.value("--alias") == "org/wren:Q8_0"
    assert "LLAMA_ARG_HF_REPO" not in launch.server.env


def test_a_launch_with_no_variable_of_its_own_takes_the_shells(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path))
    fill_hub(tmp_path, "org/wren", FILES)
    assert files_of(plan("-hf org/wren", env="OTHER = 1"))[0] == "wren-Q4_K_M.gguf"


@pytest.mark.parametrize(("manifest_time", "name"), [(1, "wren-Q8_0.gguf"), (2**31, "org_wren_flat.gguf")])
def test_of_two_layouts_the_one_last_used_counts(plan, tmp_path, manifest_time, name):
    fill_hub(tmp_path, "org/wren", ["wren-Q8_0.gguf"])
    os.utime(fill_flat(tmp_path, "org/wren", "latest", "flat.gguf"), (manifest_time, manifest_time))
    assert files_of(plan("-hf org/wren"))[0] == name


def test_a_run_keeps_its_files_when_the_cache_moves_on(plan, tmp_path):
    first = fill_hub(tmp_path, "org/wren", ["wren-Q8_0.gguf", "wren-F16.gguf"])
    model = plan("-hf org/wren:Q8_0").model
    second = fill_hub(tmp_path, "org/wren", ["wren-Q8_0.gguf"], commit="d1" * 20)
    assert plan("-hf org/wren:Q8_0").model == model == str(first / "wren-Q8_0.gguf")
    assert plan("-hf org/wren").model == str(second / "wren-Q8_0.gguf")
    assert plan("-hf org/wren:F16").model == str(first / "wren-F16.gguf")


def test_the_last_layer_that_names_a_model_wins(plan, tmp_path):
    fill_hub(tmp_path, "org/wren", FILES)
    assert files_of(plan("-hf org/wren", request=Request.of(model="/other.gguf"))) == ["other.gguf", None, None]
    assert files_of(plan("-m /own.gguf", "model = 'x'", request=Request.of(args="-hf org/wren")))[0] == FILES[2]
    assert plan("", "model = '/own.gguf'", request=Request.of(args="-mu https://files.example/a")).missing_download


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("-hf org/wren:Q2_K", "-hf org/wren:Q2_K is not in llama.cpp's cache at"),
        ("-hf org/wren -hfd org/none", "-hfd org/none is not in"),
        ("-hf ../../wren", "is not of the form OWNER/NAME"),
        ("-hf org/presets", "holds a router's preset"),
        ("-hf old/torn", "-hf old/torn is not in"),
    ],
)
def test_what_the_cache_lacks_is_named(plan, tmp_path, args, words):
    fill_hub(tmp_path, "org/wren", FILES)
    fill_hub(tmp_path, "org/presets", ["preset.ini"])
    fill_flat(tmp_path, "old/torn", "latest", "a.gguf").write_text('{"ggufFile": [')
    assert words in plan(args).missing_download


def test_a_routers_models_get_their_files_too(plan, tmp_path):
    snapshot = fill_hub(tmp_path, "org/wren", FILES)
    (tmp_path / "models.ini").write_text("[mine]\nhf = org/wren:F16\nc = 64\n[absent]\nhf-repo = org/none\n")
    launch = plan("", "router.preset = 'models.ini'\nserved_model = 'mine'")
    assert launch.model == str(snapshot / "wren-F16.gguf")
    assert "org/wren" not in launch.router.text
    assert str(snapshot / "mmproj-wren-F16.gguf") in launch.server.more_files
    assert launch.router.models["absent"].value("-hf") == "org/none"


def test_no_build_is_let_near_the_hub_or_an_older_cache(plan):
    binding = commands.Binding("program", "127.0.0.1", "1", "/scratch", {})
    env = commands.environment(plan("", "model = '/m.gguf'").server, binding)
    assert env["LLAMA_OFFLINE"] == env["LLAMA_ARG_OFFLINE"] == "1"


@pytest.mark.parametrize("choice", ["--spec-default", "--spec-type none"])
def test_no_kind_of_speculation_is_inferred_once_one_is_chosen(plan, tmp_path, choice):
    fill_hub(tmp_path, "org/wren", FILES)
    launch = plan(f"-hf org/wren -hfd org/wren:Q8_0 {choice}")
    assert files_of(launch)[2] == "wren-Q8_0.gguf"
    assert launch.server.flags.value("--spec-type") != "draft-mtp"


def test_a_model_from_docker_keeps_its_name(plan, tmp_path):
    (tmp_path / "ai_wren_latest.gguf").write_text("GGUF")
    assert plan("-dr wren").server.flags.value("--alias") == "wren"
