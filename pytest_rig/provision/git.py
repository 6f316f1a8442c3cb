"""A repository's history in the cache, from which any commit can be checked out."""

from __future__ import annotations

import hashlib
import re
import shutil
import subprocess
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import cache_dir, locked
from pytest_rig.provision.progress import say


class Clone:
    """The commits fetched from one URL, with their history, from which llama.cpp counts its build number."""

    def __init__(self, url: str) -> None:
        if not shutil.which("git"):
            raise InputError("building from a git URL needs git; install it")
        self._url = url
        self._public_url = re.sub(r"//[^/]*@", "//", url)  # without a password or token
        self._folder = cache_dir() / "sources" / f"git-{hashlib.sha256(url.encode()).hexdigest()[:12]}"

    def fetch(self, ref: str) -> str:
        """Fetch a branch, a tag, a commit or another ref, and return its commit."""
        if not re.fullmatch(r"\w[^\s:*?^~\[\\]*", ref):  # git would take anything else for an option or a pattern
            raise InputError(f"{ref!r} is not a ref; give a branch, a tag, a commit or e.g. pull/123/head")
        problem = f"cannot get {ref} from {self._public_url}; check the URL and the ref"
        say(f"Fetching {ref} from {self._public_url}")
        with locked(self._folder):
            self._create(self._folder)
            try:
                self._git(
                    self._folder, problem, "fetch", "--quiet", "--no-tags", "--", self._url, f"+{ref}:refs/wanted"
                )
                revision = "refs/wanted"
            except InputError:
                if not re.fullmatch(r"[0-9a-f]{4,64}", ref):
                    raise
                # A short hash cannot be fetched by name, so it is looked for in all the branches.
                branches = "+refs/heads/*:refs/remotes/origin/*"
                self._git(self._folder, problem, "fetch", "--quiet", "--prune", "--", self._url, branches)
                revision = ref
            commit = self._git(self._folder, problem, "rev-parse", "--verify", f"{revision}^{{commit}}")
            self._git(self._folder, problem, "update-ref", f"refs/fetched/{commit}", commit)
        return commit

    def merge_base(self, one: str, other: str) -> str:
        """The newest commit that two fetched commits both descend from."""
        problem = f"{one[:9]} and {other[:9]} have no history in common"
        with locked(self._folder):
            commit = self._git(self._folder, problem, "merge-base", one, other)
            self._git(self._folder, problem, "update-ref", f"refs/fetched/{commit}", commit)
        return commit

    def check_out(self, commit: str, tree: Path) -> None:
        """Put a fetched commit in the folder `tree`, which the caller has locked. Unchanged files keep their time."""
        problem = f"cannot check out {commit[:9]} in {tree}"
        self._create(tree)
        source = f"+refs/fetched/{commit}:refs/wanted"
        self._git(tree, problem, "fetch", "--quiet", "--no-tags", "--", str(self._folder), source)
        self._git(tree, problem, "checkout", "--quiet", "--force", "--detach", commit)

    def _create(self, tree: Path) -> None:
        """Make an empty repository if there is none, and remove the locks that a git that was killed has left."""
        tree.mkdir(parents=True, exist_ok=True)
        for lock in (*tree.glob(".git/*.lock"), *tree.glob(".git/refs/**/*.lock")):
            lock.unlink()
        self._git(tree, f"cannot make a repository in {tree}", "init", "--quiet")

    def _git(self, tree: Path, problem: str, *arguments: str) -> str:
        """Run git in a repository of ours, and return its output. If it fails, `problem` starts the InputError."""
        argv = ["git", f"--git-dir={tree / '.git'}", f"--work-tree={tree}", *arguments]
        done = subprocess.run(argv, cwd=tree, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode != 0:
            lines = done.stderr.replace(self._url, self._public_url).splitlines()
            raise InputError(problem + "".join(f"\n    {line}" for line in lines[-6:] if line))
        return done.stdout.strip()
