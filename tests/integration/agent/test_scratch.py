"""Where the scratch folder lies, which takes a worker's cache and saved slots."""

from pathlib import Path


def scratch_of(session):
    session.hosts.connect(None)
    return Path(session.hosts.links[None].facts["scratch"])


def test_it_is_on_a_disk_and_goes_with_the_run(bench, monkeypatch):
    monkeypatch.delenv("TMPDIR")
    session = bench().session
    scratch = scratch_of(session)
    assert (scratch.parent, scratch.is_dir()) == (Path("/var/tmp"), True)
    session.release()
    assert not scratch.exists()


def test_tmpdir_moves_it(bench, sandbox):
    assert scratch_of(bench().session).parent == sandbox / "tmp"
