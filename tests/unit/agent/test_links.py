import os
from pathlib import Path

from pytest_rig.agent import links


def test_another_user_can_reach_an_archive_through_the_layout_of_a_source_tree(tmp_path):
    archive = tmp_path / "b7800"
    archive.mkdir()
    umask = os.umask(0o077)
    try:
        target = Path(links.target_for(str(tmp_path / "current"), "build/bin", str(archive)))
    finally:
        os.umask(umask)
    assert (target / "build" / "bin").resolve() == archive.resolve()
    assert {folder.stat().st_mode & 0o777 for folder in (target.parent, target, target / "build")} == {0o755}
