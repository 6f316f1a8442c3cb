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
def test_gpus_are_passed_by_uuid(tmp_path, is_podman, wanted):
    facts = {"engine": "e", "is_podman": is_podman, "is_rootless": False, "id": "abc"}
    gpus = [{"vendor": "nvidia", "uuid": f"GPU-{each}"} for each in "ab"]
    spec = {"image": facts, "gpus": gpus, "mounts": {}, "args": []}
    line = containers.run_line(spec, "n", ["/app/x", "-c", "1"], {}, str(tmp_path / "env"))
    assert " ".join(wanted) in " ".join(line)
    assert line[-4:] == ["--entrypoint=/app/x", "abc", "-c", "1"]


def test_of_amd_cards_a_container_gets_only_its_own(tmp_path):
    for node in ("card1", "controlD65", "renderD129"):
        (tmp_path / "drm" / node).mkdir(parents=True)
    facts = {"engine": "e", "is_podman": True, "is_rootless": False, "id": "abc"}
    spec = {"image": facts, "gpus": [{"vendor": "amd", "folder": str(tmp_path)}], "mounts": {}, "args": []}
    line = containers.run_line(spec, "n", ["/app/x"], {}, str(tmp_path / "env"))
    assert [word for word in line if "/dev/dri" in word] == ["--device=/dev/dri/card1", "--device=/dev/dri/renderD129"]
