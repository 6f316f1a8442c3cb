"""`pytest-rig plan`, which needs no hardware."""

import json
import shutil
from pathlib import Path

from support import REPOSITORY


def test_plan_prints_2xrtx_without_its_hardware(project):
    shutil.copy(REPOSITORY / "rigs.toml", project.folder)
    project.shipped_tests()
    project.env |= {"MODEL_DIR": "/m", "PYTEST_ADDOPTS": "-p rig"}
    plan = json.loads(project.cli("plan", "--rig=2xrtx", "--json", "-m", "gate_r or cell_c").output)
    worker, server = next(x for x in plan["launches"] if (x["variant"], x["cell"]) == ("candidate", "c"))["processes"]
    assert worker["argv"][1:] == ["-H", "127.0.0.1", "-p", "<port of rtx3060>"]
    assert (worker["env"]["CUDA_VISIBLE_DEVICES"], worker["env"]["GGML_CUDA_ENABLE_UNIFIED_MEMORY"]) == (
        "<UUID of 3060>",
        "1",
    )
    assert server["argv"][0] == str(Path.home() / "llama-port/build/bin/llama-server")
    assert " ".join(server["argv"]).endswith(
        "-m /m/Qwen3.8-27B-UD-Q5_K_M.gguf --rpc 127.0.0.1:<port of rtx3060> -ts 27,38 -ngl 99 -np 2 -c 524288 -fa on "
        "-ub 512 -ctk q8_0 -ctv q5_1 --no-kv-unified --jinja --rope-scaling yarn --rope-scale 5 --yarn-orig-ctx 32768 "
        "--cache-reuse 64 --cache-ram 1024 --spec-type draft-mtp -ctkd q8_0 -ctvd q5_1 --kv-stream-stage-mib 2048"
    )
    assert [(boot["variant"], boot["cell"]) for boot in plan["boots"]] == [
        ("candidate", None),
        ("control", None),
        ("candidate", "c"),
    ]
    assert "192.0.2.4:50053" in project.cli("plan", "--rig=4xspark", "-m", "gate_r").output
