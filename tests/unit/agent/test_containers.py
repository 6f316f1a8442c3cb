"""The command line that runs a container."""

import pytest

from pytest_rig.agent.linux import containers


@pytest.mark.parametrize(
    ("is_podman", "wanted"),
    [
        (True, ["--device=nvidia.com/gpu=GPU-a", "--device=nvidia.com/gpu=GPU-b"]),
        (False, ["--gpus", '"device=GPU-a,GPU-b"']),
    ],
)
def test_gpus_are_passed_by_uuid(is_podman, wanted):
    facts = {"engine": "e", "is_podman": is_podman, "is_rootless": False, "id": "abc"}
    gpus = [{"vendor": "nvidia", "uuid": f"GPU-{each}"} for each in "ab"]
    spec = {"image": facts, "gpus": gpus, "mounts": {}, "args": []}
    line = containers.run_line(spec, "n", ["/app/x", "-c", "1"], [])
    assert " ".join(wanted) in " ".join(line)
    assert line[-4:] == ["--entrypoint=/app/x", "abc", "-c", "1"]


def test_of_amd_cards_a_container_gets_only_its_own(tmp_path):
    for node in ("card1", "controlD65", "renderD129"):
        (tmp_path / "drm" / node).mkdir(parents=True)
    facts = {"engine": "e", "is_podman": True, "is_rootless": False, "id": "abc"}
    spec = {"image": facts, "gpus": [{"vendor": "amd", "folder": str(tmp_path)}], "mounts": {}, "args": []}
    line = containers.run_line(spec, "n", ["/app/x"], [])
    assert [word for word in line if "/dev/dri" in word] == ["--device=/dev/dri/card1", "--device=/dev/dri/renderD129"]


def test_docker_keeps_its_daemons_limits_and_runs_as_this_user_under_userns_remap():
    facts = {"engine": "e", "is_podman": False, "is_rootless": False, "id": "abc"}
    line = containers.run_line({"image": facts, "gpus": [], "mounts": {}, "args": []}, "n", ["/app/x"], [])
    assert "--userns=host" in line
    assert not any(word.startswith("--ulimit") for word in line)
