"""Whether the candidate's change leaves the protected source files alone."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass

from pytest_rig.config.bars import at_most
from pytest_rig.config.layers import Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import Cause, Finding, InputError
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.programs import commit_in, same_commit
from pytest_rig.runtime.server import Server

measures(protected_files_touched=Measure(cause=Cause.ASSERTION))

_SOURCE_KEY = f"variants.{CANDIDATE}.source"


@dataclass(frozen=True)
class _Checkout:
    """The git checkout from which the candidate was built."""

    folder: str
    where: str
    """Where rigs.toml names it, for messages."""

    def git(self, *words: str) -> list[str]:
        """Runs git in the checkout, and returns the lines or the NUL-separated names that it prints."""
        try:
            done = subprocess.run(
                ["git", "-C", self.folder, *words], capture_output=True, encoding="utf-8", errors="replace"
            )
        except OSError as error:
            raise InputError(f"git cannot be run: {error.strerror}") from None
        if done.returncode:
            # Only merge-base fails without a message.
            raise InputError(f"{self.where}: git {words[0]} failed: {done.stderr.strip() or 'no common ancestor'}")
        return [line for line in done.stdout.replace("\0", "\n").split("\n") if line]


def protected_paths(server: Server) -> Result:
    """Checks that the candidate's source differs from the base in none of `state.protected_paths`.

    The diff runs from the common ancestor to the working tree, so what is not committed counts too.
    """
    rig = server.launch.rig
    source = rig.variants.get(server.launch.variant, Variant()).source
    base = _base_revision(rig)
    where = rig.where("state.protected_paths")
    if not source:
        raise InputError(f"{where} needs {_SOURCE_KEY}, to know which diff is meant")
    if not base:
        raise InputError(f"{where} needs state.base (or the baseline's `commit`), to know which diff is meant")
    checkout = _Checkout(expand_path(rig, _SOURCE_KEY, source), rig.where(_SOURCE_KEY))

    result = Result("Protected paths", bars={"protected_files_touched": at_most(0)})
    server.test.add(result)
    server.test.can_be_carried = False  # `--rig-resume` does not watch the source

    (head,) = checkout.git("rev-parse", "HEAD")
    built = commit_in(server.deployment.build or "")
    if not built or not same_commit(head, built):
        message = f"the source is at {head[:9]}, but the binaries are of {built or 'no known commit'}"
        result.find(Cause.WRONG_BUILD, message)

    (ancestor,) = checkout.git("merge-base", "--end-of-options", base, "HEAD")
    if not rig.build.same_binaries and not checkout.git("diff", "--name-only", ancestor):
        result.find(Cause.NOT_MEASURED, f"the source does not differ from {base}; let state.base name the baseline")
    paths = rig.state.protected_paths
    for path in paths:
        if not checkout.git("ls-files", "--cached", "--others", "-z", f"--with-tree={ancestor}", "--", path):
            result.find(Cause.NOT_MEASURED, f"{where}: {path!r} matches no file")

    changed = checkout.git("diff", "--name-only", "--no-renames", "-z", ancestor, "--", *paths)
    untracked = checkout.git("ls-files", "--others", "--exclude-standard", "-z", "--", *paths)
    touched = changed + untracked
    result.measure("protected_files_touched", len(touched))
    message = f"the diff from {ancestor[:9]} touches protected code"
    result.on_miss["protected_files_touched"] = Finding(Cause.ASSERTION, message, None, tuple(touched[:10]))
    return result


def _base_revision(rig: RigConfig) -> str:
    """What the source is compared with: `state.base`, or else the baseline's `commit`. Empty if neither is set."""
    baseline = rig.variants.get(BASELINE, Variant())
    return expand(rig, "state.base", rig.state.base or baseline.commit or "")
