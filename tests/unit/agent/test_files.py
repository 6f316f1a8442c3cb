"""A file is hashed once, and never taken for what it was before."""

import hashlib
import os

from pytest_rig.agent import files


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_a_link_has_the_digest_of_where_it_leads_now(tmp_path):
    link = tmp_path / "libggml.so"
    for version in (b"old", b"new"):
        (target := tmp_path / version.decode()).write_bytes(version)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        assert files.digest(str(link)) == files.digest(str(target)) == sha256(version)
    target.unlink()
    assert files.digest(str(link)) is None


def test_a_file_replaced_with_its_size_and_date_kept_is_hashed_again(tmp_path):
    library, update = tmp_path / "libggml.so", tmp_path / "update"
    for path in (library, update):
        path.write_bytes(path.name[:3].encode())
        os.utime(path, ns=(0, 0))
    assert files.digest(str(library)) == sha256(b"lib")
    update.replace(library)
    assert files.digest(str(library)) == sha256(b"upd")
