"""What the summary says of two different builds. The pinned one plays both."""

from faults import proxied_bin

HYBRID = 'model = "builtin:tiny-hybrid"\nsizes.lengths = [1, 33]\nworkers = []\nunset = "-ts"\n'


def test_the_summary_begins_with_what_the_upgrade_changes(project):
    project.shipped_tests()
    proxied_bin(project.folder / "bin", "state-v4")
    project.rig(HYBRID + 'variants.candidate.bin = "bin"')
    run = project.run("-k", "saved_state")
    assert run.ending("saved_state")[0] == "pass"
    top = "\n".join((run.folder / "summary.md").read_text().splitlines()[:8])
    for text in (top, run.output):
        assert "from 0c1e57098 to 0c1e57098" in text
        assert "version 3 to 4" in text
