"""`pytest-rig init --update`."""

import pytest
from support import REPOSITORY

from pytest_rig.cli import init, main


@pytest.fixture
def older_project(tmp_path, monkeypatch):
    """Written by a version whose files had another last line, and which had no test_gate_release.py."""
    older = {name: f"{text}# older\n" for name, text in init._suite_files(with_workflow=False).items()}
    del older["rigtests/test_gate_release.py"]
    with monkeypatch.context() as patch:
        patch.setattr(init, "_suite_files", lambda with_workflow: older)
        assert main(["init", str(tmp_path)]) == 0
    return tmp_path


def is_as_shipped(path):
    return path.read_bytes() == (REPOSITORY / "rigtests" / path.name).read_bytes()


def test_update_brings_in_new_gates_and_keeps_what_was_edited(older_project, capsys):
    suite = older_project / "rigtests"
    (older_project / "rigs.toml").unlink()
    for path in suite.glob("*.py"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    edited = (suite / "test_gate_perf.py").read_bytes() + b"# mine\n"
    (suite / "test_gate_perf.py").write_bytes(edited)
    assert main(["init", "--update", str(older_project)]) == 0
    assert "-# mine" in capsys.readouterr().out
    assert (suite / "test_gate_perf.py").read_bytes() == edited
    assert is_as_shipped(suite / "test_gate_release.py")
    assert is_as_shipped(suite / "test_cell_d.py")
    assert not (older_project / "rigs.toml").exists()

    (suite / "test_gate_soak.py").unlink()
    assert main(["init", "--update", str(older_project)]) == 0
    assert not (suite / "test_gate_soak.py").exists()
    assert main(["init", "--update", str(suite)]) == 2


def test_update_replaces_what_an_earlier_init_wrote(older_project):
    own_files = dict.fromkeys(("rigtests/test_gate_r.py", "rigs.toml", "conftest.py"), "# mine\n")
    for name, text in own_files.items():
        (older_project / name).write_text(text)
    (older_project / "rigtests/test_gate_t.py").write_bytes(b"# caf\xe9\n")
    assert main(["init", "--update", str(older_project)]) == 0
    assert is_as_shipped(older_project / "rigtests/test_gate_b.py")
    assert {name: (older_project / name).read_text() for name in own_files} == own_files
    assert (older_project / "rigtests/test_gate_t.py").read_bytes() == b"# caf\xe9\n"


def test_without_digests_a_file_is_replaced_only_once_it_is_removed(older_project, capsys):
    path = older_project / "rigtests/test_gate_b.py"
    (older_project / "rigtests/.written.json").unlink()
    assert main(["init", "--update", str(older_project)]) == 0
    assert "to get ours, remove it and run this again" in capsys.readouterr().out
    assert not is_as_shipped(path)
    path.unlink()
    assert main(["init", "--update", str(older_project)]) == 0
    assert is_as_shipped(path)
