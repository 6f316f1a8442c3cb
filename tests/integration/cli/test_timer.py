"""`pytest-rig init --timer`, and what systemd makes of its files."""

import os
import shutil
import subprocess

import pytest

from pytest_rig.cli import main

RIG = """
[rigs.mine]
model = "m.gguf"
upgrade.link = "current"
production = { health = "http://127.0.0.1:1/health", stop = "true", start = "true" }
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my 100% project"
    folder.mkdir()
    (folder / "rigs.toml").write_text(RIG)
    return folder


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units_and_reads_the_command_as_it_was_given(folder, monkeypatch):
    search_path = f"{folder}/$bin:{os.environ['PATH']}"
    monkeypatch.setenv("PATH", search_path)
    monkeypatch.setenv("HOME", str(folder))
    notify = 'mail -s "$PYTEST_RIG_RESULT on $(date +%F)" me\\you'
    assert main(["init", str(folder), "--timer", "--at=4:30", f"--notify={notify}"]) == 0
    units = sorted(folder.glob("pytest-rig-upgrade-mine.*"))
    assert [path.suffix for path in units] == [".service", ".timer"]
    verify = ["systemd-analyze", "verify", *units]
    checked = subprocess.run(verify, capture_output=True, text=True)
    assert (checked.returncode, "pytest-rig-upgrade" in checked.stderr) == (0, False), checked.stderr

    dump = subprocess.run(
        verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    ).stdout
    assert f"WorkingDirectory: {folder}\n" in dump
    for setting in (f"Environment: HOME={folder}", f"Environment: PATH={search_path}", "OOMPolicy: continue"):
        assert f"{setting}\n" in dump
    assert "04:30:00" in dump
    command = next(line for line in dump.splitlines() if "Command Line:" in line)
    assert "--skip-refused --switch" in command
    # systemd shows a word with its own escapes, and turns $$ into $ only as it runs the command.
    assert notify.replace("$", "$$") in command.replace("\\\\", "\0").replace("\\", "").replace("\0", "\\")


def test_without_a_way_to_check_the_result_it_does_not_switch_and_an_edited_unit_is_kept(folder, capsys):
    (folder / "rigs.toml").write_text(RIG.rpartition("production")[0])
    assert main(["init", str(folder), "--timer"]) == 0
    service = folder / "pytest-rig-upgrade-mine.service"
    assert "--switch" not in service.read_text()
    service.write_text("mine")
    assert (main(["init", str(folder), "--timer"]), service.read_text()) == (2, "mine")
    assert main(["init", str(folder), "--timer", "--at=25:00"]) == 2
    assert "is no time of day" in capsys.readouterr().err
