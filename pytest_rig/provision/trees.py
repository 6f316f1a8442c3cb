"""Builds for `setup`: of a local tree, of a git ref, or of the pinned tree with other options."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import cache_dir, locked, staged
from pytest_rig.provision.compiler import QUICK, BuildError, build, toolchain
from pytest_rig.provision.pinned import IDENTITY, pinned_source
from pytest_rig.provision.progress import say

_MANIFEST = ".pytest-rig-files"
"""Lists what we put in a folder, which is all that we may replace."""


@dataclass(frozen=True)
class Recipe:
    """How to build, and where the binaries go (by default, a folder in the cache). Each method returns that folder."""

    cmake_options: Sequence[str] = ()
    extra_targets: Sequence[str] = ()
    out: Path | None = None
    quick: bool = False
    """As the built-in binaries are built, in half the time. Otherwise it is an ordinary Release build."""

    def build_local(self, source: Path) -> Path:
        return self._build_tree(source, ())

    def build_pinned(self) -> Path:
        self._check()
        return self._build_tree(pinned_source(), IDENTITY)

    def build_git(self, url: str, ref: str) -> Path:
        """All refs of a URL share one checkout and build folder, so a second ref compiles only what differs."""
        self._check()
        url = os.path.abspath(url) if os.path.exists(url) else url
        home = self._home(url, "git")
        with locked(home):
            commit = _check_out(url, ref, home / "source")
            built = self._compile(home / "source", home / "build")
            return publish(built, self.out or home / f"bin-{commit[:12]}")

    def _build_tree(self, source: Path, identity: Sequence[str]) -> Path:
        self._check()
        home = self._home(str(source.resolve()), "tree")
        with locked(home):
            return publish(self._compile(source, home / "build", identity), self.out or home / "bin")

    def _compile(self, source: Path, build_dir: Path, identity: Sequence[str] = ()) -> Path:
        options = [*identity, *QUICK * self.quick, *self.cmake_options]
        try:
            return build(source, build_dir, options, extra_targets=self.extra_targets)
        except BuildError as error:
            if not (self.quick and re.search(r"^FAILED: .*/Unity/", error.log.read_text(errors="replace"), re.M)):
                raise
        say("Some of this tree's files cannot be compiled as one, so they are compiled apart")
        return build(source, build_dir, [*options, "-DRIG_COMPILE_APART=ON"], extra_targets=self.extra_targets)

    def _check(self) -> None:
        """Refuse now what would otherwise be refused after minutes of work."""
        toolchain(self.cmake_options)
        if self.out:
            check_replaceable(self.out)

    def _home(self, origin: str, kind: str) -> Path:
        key = hashlib.sha256(json.dumps([origin, *self.cmake_options, *["quick"] * self.quick]).encode()).hexdigest()
        return cache_dir() / "builds" / f"{kind}-{key[:12]}"


def publish(binaries: Path, out: Path) -> Path:
    """Make `out` a copy of `binaries`. What was there stays until the copy is whole."""
    out = out.resolve()
    with locked(out):
        check_replaceable(out)
        with staged(out) as partial:
            shutil.copytree(binaries, partial, symlinks=True)
            (partial / _MANIFEST).write_text("\n".join([_MANIFEST, *os.listdir(binaries)]))
    return out


def check_replaceable(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file; choose a new or empty output folder")
    ours = (out / _MANIFEST).read_text().splitlines() if (out / _MANIFEST).exists() else []
    if foreign := sorted(set(os.listdir(out)) - set(ours)):
        raise InputError(f"{out} holds {foreign[0]}, which setup did not put there; choose a new or empty folder")


def _check_out(url: str, ref: str, tree: Path) -> str:
    """Fetch with history, from which llama.cpp counts its build number. Returns the commit."""
    if not shutil.which("git"):
        raise InputError("building from a git URL needs git; install it")
    if not re.fullmatch(r"\w[^\s:*?^~\[\\]*", ref):
        raise InputError(f"{ref!r} is not a ref; give a branch, a tag, a commit or e.g. pull/123/head")
    shown = re.sub(r"//[^/]*@", "//", url)  # without a token

    def git(*arguments: str) -> str:
        argv = ["git", f"--git-dir={tree / '.git'}", f"--work-tree={tree}", *arguments]
        done = subprocess.run(argv, cwd=tree, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode != 0:
            said = "".join(f"\n    {line}" for line in done.stderr.replace(url, shown).splitlines()[-6:] if line)
            raise InputError(f"cannot get {ref} from {shown}; check the URL and the ref{said}")
        return done.stdout.strip()

    say(f"Fetching {ref} from {shown}")
    tree.mkdir(parents=True, exist_ok=True)
    git("init", "--quiet")
    try:
        git("fetch", "--quiet", "--no-tags", "--", url, f"+{ref}:refs/wanted")
        wanted = "refs/wanted"
    except InputError:
        if not re.fullmatch(r"[0-9a-f]{4,64}", ref):
            raise
        git("fetch", "--quiet", "--prune", "--", url, "+refs/heads/*:refs/remotes/origin/*")  # a short hash
        wanted = ref
    commit = git("rev-parse", "--verify", f"{wanted}^{{commit}}")
    git("checkout", "--quiet", "--force", "--detach", commit)
    return commit
