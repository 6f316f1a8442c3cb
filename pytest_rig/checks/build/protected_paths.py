"""Gate G: the candidate's change leaves the protected code alone."""

from __future__ import annotations

import subprocess

from pytest_rig.checks.parity.answers import variant_of
from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import Cause, Finding, InputError
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.programs import commit_in, same_commit
from pytest_rig.runtime.server import Server

measures(protected_files_touched=Measure(cause=Cause.ASSERTION))


def protected_paths(server: Server) -> Result:
    """The diff runs from the common ancestor to the working tree, so what is not committed counts too."""
    rig, key = server.launch.rig, f"variants.{CANDIDATE}.source"
    source = variant_of(server.launch).source
    base = expand(
        rig, "state.base", rig.state.base or (BASELINE in rig.variants and rig.variants[BASELINE].commit) or ""
    )
    if not source or not base:
        missing = "state.base (or the baseline's `commit`)" if source else key
        raise InputError(f"{rig.where('state.protected_paths')} needs {missing}, to know which diff is meant")

    def git(*words: str) -> list[str]:
        argv = ["git", "-C", expand_path(rig, key, source), *words]
        try:
            done = subprocess.run(argv, capture_output=True, encoding="utf-8", errors="replace")
        except OSError as error:
            raise InputError(f"git cannot be run: {error.strerror}") from None
        if done.returncode:
            raise InputError(f"{rig.where(key)}: git {words[0]} failed: {done.stderr.strip() or 'no common ancestor'}")
        return [line for line in done.stdout.replace("\0", "\n").split("\n") if line]

    paths, result = rig.state.protected_paths, Result("Protected paths", bars={"protected_files_touched": at_most(0)})
    server.test.add(result)
    server.test.can_be_carried = False
    (head,), built = git("rev-parse", "HEAD"), commit_in(server.deployment.build or "")
    if not built or not same_commit(head, built):
        result.find(
            Cause.WRONG_BUILD, f"the source is at {head[:9]}, but the binaries are of {built or 'no known commit'}"
        )
    (start,) = git("merge-base", "--end-of-options", base, "HEAD")
    touched = git("diff", "--name-only", "--no-renames", "-z", start, "--", *paths)
    touched += git("ls-files", "--others", "--exclude-standard", "-z", "--", *paths)
    if not rig.build.same_binaries and not git("diff", "--name-only", start):
        result.find(Cause.NOT_MEASURED, f"the source does not differ from {base}; let state.base name the baseline")
    for path in paths:
        if not git("ls-files", "--cached", "--others", "-z", f"--with-tree={start}", "--", path):
            result.find(Cause.NOT_MEASURED, f"{rig.where('state.protected_paths')}: {path!r} matches no file")
    result.measure("protected_files_touched", len(touched))
    meaning = Finding(Cause.ASSERTION, f"the diff from {start[:9]} touches protected code", None, tuple(touched[:10]))
    result.on_miss["protected_files_touched"] = meaning
    return result
