"""Archives that are damaged or unsafe, and the store that they are unpacked into."""

import io
import os
import stat
import tarfile
import zipfile

import pytest

from pytest_rig.agent import unpack
from pytest_rig.agent.builds import BuildRequests
from pytest_rig.agent.wire import Refusal

SERVER = ("top/llama-server", b"program")


def tar_of(*members):
    """Each member is a name with its content, or with a type and the name that it links to."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, content, *link in members:
            entry = tarfile.TarInfo(name)
            entry.mode = 0o4700
            if link:
                entry.type, entry.linkname = content, link[0]
            else:
                entry.size = len(content)
            tar.addfile(entry, None if link else io.BytesIO(content))
    return data.getvalue()


def zip_of(*members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in members:
            zipped.writestr(name, content)
    return data.getvalue()


def link(name, destination):
    return name, tarfile.SYMTYPE, destination


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(unpack, "ALWAYS_ALLOWED", 100_000)
    monkeypatch.setattr(unpack, "MOST_MEMBERS", 20)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def run(archive):
        (tmp_path / "archive").write_bytes(archive)
        BuildRequests().install_build(str(tmp_path / "store/b1"), {"it.tar.gz": str(tmp_path / "archive")}, {})
        return tmp_path / "store/b1"

    return run


def damaged_checksum():
    archive = bytearray(tar_of(SERVER))
    archive[-6] ^= 1
    return bytes(archive)


BAD = {
    "up": (tar_of(SERVER, ("../../../../escaped", b"x")), "leads out"),
    "zip up": (zip_of(SERVER, ("..\\..\\escaped", b"x")), "leads out"),
    "drive": (zip_of(SERVER, ("C:/escaped", b"x")), "leads out"),
    "link out": (tar_of(SERVER, link("top/out", "../../../../archive")), "leads out"),
    "link out of the top folder": (tar_of(SERVER, link("top/out", "../../0/top/llama-server")), "leads out"),
    "file through a link": (tar_of(SERVER, link("top/up", "../../../.."), ("top/up/escaped", b"x")), "one name"),
    "link through a link": (tar_of(link("up", "../../.."), link("up/escaped", "x")), "one name"),
    "hard link out": (tar_of(SERVER, ("top/out", tarfile.LNKTYPE, "../../../archive")), "leads out"),
    "pipe": (tar_of(SERVER, ("top/pipe", tarfile.FIFOTYPE, "")), "no file, folder or link"),
    "bomb": (tar_of(SERVER, ("top/zeros", bytes(200_000))), "times its size"),
    "zip bomb": (zip_of(SERVER, ("top/zeros", bytes(200_000))), "times its size"),
    "many": (tar_of(*[(f"top/{number}", b"") for number in range(21)]), "more than 20 files"),
    "twice": (tar_of(SERVER, SERVER), "one name"),
    "cut": (tar_of(SERVER)[:-20], "cannot be unpacked"),
    "checksum": (damaged_checksum(), "CRC"),
    "web page": (b"<html>Sign in</html>", "neither"),
    "no server": (tar_of(("top/README", b"")), "no llama-server"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_is_refused_and_leaves_nothing(install, tmp_path, case):
    archive, reason = BAD[case]
    with pytest.raises(Refusal, match=reason):
        install(archive)
    assert {path.name for path in tmp_path.rglob("*")} == {"archive", "store", ".lock"}


def test_an_absolute_name_is_refused(install, tmp_path):
    with pytest.raises(Refusal, match="leads out"):
        install(tar_of(SERVER, (str(tmp_path / "escaped"), b"x")))
    assert not (tmp_path / "escaped").exists()


def test_links_are_kept_and_any_user_can_run_the_build_whatever_the_umask(install):
    earlier = os.umask(0o077)
    try:
        hard_link = ("top/same", tarfile.LNKTYPE, "top/llama-server")
        folder = install(tar_of(link("top/lib.so", "sub/lib.so.1"), SERVER, ("top/sub/lib.so.1", b"code"), hard_link))
    finally:
        os.umask(earlier)
    assert [(folder / name).read_bytes() for name in ("lib.so", "same")] == [b"code", b"program"]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, folder / "sub", folder / "same")}
    assert modes == {0o755}


def test_an_old_zip_and_what_a_kill_left_behind(install, tmp_path):
    (tmp_path / "store/.partial/build").mkdir(parents=True)
    folder = install(zip_of(("build/bin/llama-server", b"program")))
    assert os.access(folder / "llama-server", os.X_OK)
    assert sorted(os.listdir(folder.parent)) == [".lock", "b1"]


def test_a_build_in_place_is_never_replaced_and_only_ours_is_removed(install, tmp_path):
    agent = BuildRequests()
    folder = install(tar_of(SERVER))
    (folder / "llama-server").write_bytes(b"patched")
    with pytest.raises(Refusal, match="has changed"):
        install(tar_of(SERVER))
    assert (folder / "llama-server").read_bytes() == b"patched"

    (folder.parent / "mine").mkdir()
    assert agent.builds_in(str(folder.parent)) == [str(folder)]
    with pytest.raises(Refusal, match="not a build"):
        agent.remove_build(str(folder.parent / "mine"))
    agent.remove_build(str(folder))
    assert sorted(os.listdir(folder.parent)) == [".lock", "mine"]
