"""`git bisect` in a worktree of our own, so that the user's checkout, branch and own bisection stay as they are."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import remove

Mark = Literal["good", "bad", "skip"]

# A git hook that calls us has these set, and they would point every command at the user's own checkout.
_NOT_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


@dataclass(frozen=True)
class Repository:
    """A git checkout."""

    folder: Path

    def git(self, *args: str, allowed_statuses: tuple[int, ...] = (0,)) -> str:
        """Run git here, without the user's hooks, and return its output. Raises InputError if it fails."""
        if not shutil.which("git"):
            raise InputError("bisecting needs git; install it")
        argv = ["git", "-C", str(self.folder), "-c", f"core.hooksPath={os.devnull}", *args]
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode not in allowed_statuses:
            raise InputError(f"git {args[0]} failed in {self.folder}: {(done.stderr or done.stdout).strip()}")
        return done.stdout.strip()

    def commit(self, revision: str, option: str) -> str:
        """The full hash of the revision that the user gave for `option`. Raises InputError if there is none."""
        wanted = f"{revision}^{{commit}}"
        found = self.git("rev-parse", "--quiet", "--verify", "--end-of-options", wanted, allowed_statuses=(0, 1))
        if not found:
            raise InputError(f"{option} {revision}: {self.folder} has no such commit; fetch it, or check the name")
        return found

    def is_ancestor(self, old: str, new: str) -> bool:
        """Whether the commit `old` is in the history of another commit, `new`. Both are full hashes."""
        return old != new and self.git("merge-base", old, new, allowed_statuses=(0, 1)) == old

    def describe(self, commit: str) -> str:
        """The commit's short hash and its subject."""
        return self.git("show", "--no-patch", "--no-show-signature", "--format=%h %s", commit)

    @contextlib.contextmanager
    def worktree(self, folder: Path, commit: str) -> Iterator[Worktree]:
        """Check the commit out in `folder` while the block lasts. What a killed run left there is removed first."""

        def clear() -> None:
            remove(folder)
            # Forced twice, it removes a locked worktree too. Status 128 means that git knows of none there.
            self.git("worktree", "remove", "--force", "--force", str(folder), allowed_statuses=(0, 128))

        clear()
        try:
            self.git("worktree", "add", "--detach", str(folder), commit)
            yield Worktree(folder)
        finally:
            clear()


class Worktree(Repository):
    """A checkout of our own, in which a bisection runs."""

    def check_out(self, commit: str) -> None:
        """Check out a commit. Files that do not change keep their times, and so are not compiled again."""
        self.git("checkout", "--quiet", "--force", "--detach", commit)

    def start_bisect(self, good: str, bad: str) -> None:
        self.git("bisect", "start", "--no-checkout", bad, good, "--")

    def mark(self, commit: str, mark: Mark) -> None:
        self.git("bisect", mark, commit, allowed_statuses=(0, 2))  # 2: only skipped commits are left

    def _marked(self, mark: Mark) -> list[str]:
        """The commits that have this mark. Of the bad ones git keeps only the oldest."""
        return self.git("for-each-ref", "--format=%(objectname)", f"refs/bisect/{mark}*").split()

    def suspects(self) -> list[str]:
        """The commits that may be the first bad one, newest first. The newest is known to be bad."""
        return self.git("rev-list", "--topo-order", *self._marked("bad"), "--not", *self._marked("good"), "--").split()

    def next_commit(self) -> str | None:
        """The commit to test next, which is git's choice if that is still untested. None when the search is over."""
        skipped = self._marked("skip")
        untested = [commit for commit in self.suspects()[1:] if commit not in skipped]
        if not untested:
            return None
        chosen = self.git("rev-parse", "BISECT_HEAD")
        return chosen if chosen in untested else untested[0]
