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

# A hook that calls us has these set, and they would turn every command on the user's own checkout.
_NOT_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


@dataclass(frozen=True)
class Repository:
    folder: Path

    def git(self, *words: str, allow: tuple[int, ...] = (0,)) -> str:
        if not shutil.which("git"):
            raise InputError("bisecting needs git; install it")
        argv = ["git", "-C", str(self.folder), "-c", f"core.hooksPath={os.devnull}", *words]
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode not in allow:
            raise InputError(f"git {words[0]} failed in {self.folder}: {(done.stderr or done.stdout).strip()}")
        return done.stdout.strip()

    def commit(self, revision: str, option: str) -> str:
        found = self.git("rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}", allow=(0, 1))
        if not found:
            raise InputError(f"{option} {revision}: {self.folder} has no such commit; fetch it, or check the name")
        return found

    def precedes(self, old: str, new: str) -> bool:
        return old != new and self.git("merge-base", old, new, allow=(0, 1)) == old

    def describe(self, commit: str) -> str:
        return self.git("show", "--no-patch", "--no-show-signature", "--format=%h %s", commit)

    @contextlib.contextmanager
    def worktree(self, folder: Path, commit: str) -> Iterator[Worktree]:
        """`folder` is ours: what a killed run left there goes first."""

        def clear() -> None:
            remove(folder)
            self.git("worktree", "remove", "--force", "--force", str(folder), allow=(0, 128))

        clear()
        try:
            self.git("worktree", "add", "--detach", str(folder), commit)
            yield Worktree(folder)
        finally:
            clear()


class Worktree(Repository):
    def check_out(self, commit: str) -> None:
        """Files that do not change keep their times, and so are not compiled again."""
        self.git("checkout", "--quiet", "--force", "--detach", commit)

    def start(self, good: str, bad: str) -> None:
        self.git("bisect", "start", "--no-checkout", bad, good, "--")

    def mark(self, commit: str, mark: Mark) -> None:
        self.git("bisect", mark, commit, allow=(0, 2))  # 2: only skipped commits are left

    def _marked(self, mark: Mark) -> list[str]:
        return self.git("for-each-ref", "--format=%(objectname)", f"refs/bisect/{mark}*").split()

    @property
    def suspects(self) -> list[str]:
        """Newest first, which is the one known to be bad."""
        return self.git("rev-list", "--topo-order", *self._marked("bad"), "--not", *self._marked("good"), "--").split()

    def next_commit(self) -> str | None:
        skipped = self._marked("skip")
        untried = [commit for commit in self.suspects[1:] if commit not in skipped]
        chosen = self.git("rev-parse", "BISECT_HEAD")
        return chosen if chosen in untried else next(iter(untried), None)
