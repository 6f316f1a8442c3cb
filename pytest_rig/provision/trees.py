"""Builds for `setup`: of a local tree, of a git ref, or of the pinned tree with other options."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import cache_dir, locked, staged
from pytest_rig.provision.compiler import QUICK, BuildError, build, toolchain
from pytest_rig.provision.git import Clone
from pytest_rig.provision.pinned import IDENTITY, pinned_source
from pytest_rig.provision.progress import say

_MANIFEST = ".pytest-rig-files"
"""The file that lists what we put in an output folder, which is all that we may replace there."""


@dataclass(frozen=True)
class Recipe:
    """How to build, and where the binaries go (by default, a folder in the cache). Each method returns that folder."""

    cmake_options: Sequence[str] = ()
    extra_targets: Sequence[str] = ()
    out: Path | None = None
    quick: bool = False
    """Build as the built-in binaries are built, in half the time. Otherwise it is an ordinary Release build."""

    def build_local(self, source: Path) -> Path:
        """Build the user's tree as it is on disk."""
        self._check_can_build()
        return self._build_tree(source, ())

    def build_pinned(self) -> Path:
        """Build the pinned tree. The built-in binaries stay as they are."""
        self._check_can_build()
        return self._build_tree(pinned_source(), IDENTITY)

    def build_git(self, url: str, ref: str) -> Path:
        """Fetch and build a ref. All refs of a URL share a build folder, so a second compiles only what differs."""
        self._check_can_build()
        if os.path.exists(url):
            url = os.path.abspath(url)
        work_dir = self._work_dir(url, "git")
        clone = Clone(url)
        commit = clone.fetch(ref)
        with locked(work_dir):
            clone.check_out(commit, work_dir / "source")
            binaries = self._compile(work_dir / "source", work_dir / "build", ())
            return publish(binaries, self.out or work_dir / f"bin-{commit[:12]}")

    def _build_tree(self, source: Path, version_options: Sequence[str]) -> Path:
        """Build a tree that is on disk, and copy the binaries to their folder."""
        work_dir = self._work_dir(str(source.resolve()), "tree")
        with locked(work_dir):
            binaries = self._compile(source, work_dir / "build", version_options)
            return publish(binaries, self.out or work_dir / "bin")

    def _compile(self, source: Path, build_dir: Path, version_options: Sequence[str]) -> Path:
        """Compile the tree, and return the folder of its binaries within `build_dir`."""
        options = list(version_options)
        if self.quick:
            options += QUICK
        options += self.cmake_options
        try:
            return build(source, build_dir, options, extra_targets=self.extra_targets)
        except BuildError as error:
            # A quick build compiles groups of small files as one, which not every tree allows.
            a_group_failed = re.search(r"^FAILED: .*/Unity/", error.log.read_text(errors="replace"), re.MULTILINE)
            if not (self.quick and a_group_failed):
                raise
        say("Some of this tree's files cannot be compiled as one, so they are compiled apart")
        return build(source, build_dir, [*options, "-DRIG_COMPILE_APART=ON"], extra_targets=self.extra_targets)

    def _check_can_build(self) -> None:
        """Raise InputError now for what would otherwise be refused after minutes of work."""
        toolchain(self.cmake_options)
        if self.out:
            check_replaceable(self.out)

    def _work_dir(self, origin: str, kind: str) -> Path:
        """The folder in the cache for builds of this URL or path with these options."""
        settings = [origin, *self.cmake_options]
        if self.quick:
            settings.append("quick")
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        return cache_dir() / "builds" / f"{kind}-{digest[:12]}"


def publish(binaries: Path, out: Path) -> Path:
    """Make `out` a copy of the folder `binaries`, and return it. What was there stays until the copy is whole."""
    out = out.resolve()
    with locked(out):
        check_replaceable(out)
        with staged(out) as partial:
            shutil.copytree(binaries, partial, symlinks=True)
            (partial / _MANIFEST).write_text("\n".join([_MANIFEST, *os.listdir(binaries)]))
    return out


def check_replaceable(out: Path) -> None:
    """Raise InputError unless `out` is missing, or is a folder that holds only what `publish` put there."""
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file; choose a new or empty output folder")
    manifest = out / _MANIFEST
    ours = manifest.read_text().splitlines() if manifest.exists() else []
    foreign = sorted(set(os.listdir(out)) - set(ours))
    if foreign:
        raise InputError(f"{out} holds {foreign[0]}, which setup did not put there; choose a new or empty folder")
