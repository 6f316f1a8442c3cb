"""The ways in which upstream tells people to start a server go from `import` to a verdict with no edit."""

import subprocess

import pytest
from model_caches import fill_hub
from unified import unified_bin

from pytest_rig import provision


@pytest.fixture(scope="module")
def unified(tmp_path_factory):
    return unified_bin(tmp_path_factory.mktemp("unified"))


def imported(project, script):
    project.write("start.sh", f"export CUDA_VISIBLE_DEVICES=\n{script} -c 1024 -t 1\n")
    with (project.folder / "rigs.toml").open("w") as file:
        assert project.start_cli("import", "start.sh", stdout=file, stderr=subprocess.DEVNULL).wait() == 0


def test_a_launch_with_hf(project, llama_bin):
    models = {"wren-Q8_0.gguf": "tiny", "mmproj-wren-F16.gguf": "tiny-projector"}
    files = {name: provision.builtin_model(spec) for name, spec in models.items()}
    snapshot = fill_hub(project.folder / "hf/hub", "org/wren", files)
    imported(project, f"HF_HOME={project.folder}/hf {llama_bin}/llama-server -hf org/wren:Q8_0")
    project.tests(f"""
        @pytest.mark.launch(variants=["baseline", "candidate"])
        def test_same_files(rig):
            for variant in ("baseline", "candidate"):
                props = rig.serve(rig.plan(variant)).call("/props")
                assert props["model_path"] == "{snapshot}/wren-Q8_0.gguf"
                assert props["model_alias"] == "org/wren:Q8_0"
                assert props["modalities"]["vision"]
    """)
    run = project.run("rigtests", "--rig-candidate-args=--seed 7", rig="start")
    assert (run.code, run.verdicts) == (0, {"test_same_files": "pass"})


def test_a_launch_with_llama_serve(project, unified):
    imported(project, f"{unified}/llama serve -m {provision.builtin_model('tiny')}")
    project.tests(f"""
        def test_served(llama_server):
            assert os.readlink(f"/proc/{{llama_server.pid}}/exe") == "{unified}/llama"
            assert llama_server.flags.value("-c") == "1024"
            assert llama_server.complete("Hello", 2).generated
    """)
    run = project.run("rigtests", rig="start")
    assert (run.code, run.verdicts) == (0, {"test_served": "pass"})
    assert f"{unified}/llama" in (run.folder / "run.json").read_text()
