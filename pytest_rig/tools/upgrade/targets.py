"""What a user may name as the build to try, and what exactly that is now."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Literal

from pytest_rig.config.layers import IMAGE, IMAGE_PREFIX
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import has_drive
from pytest_rig.core.outcomes import InputError
from pytest_rig.plan.launch import BUILTIN
from pytest_rig.provision.git import Clone
from pytest_rig.tools.upgrade.releases import LATEST, Releases, release_number

__all__ = ["Target", "must_be_fetched", "release_number", "resolve_target"]

_RELEASE = re.compile(rf"{LATEST}|b[0-9]+|v[0-9]+\.[0-9]+\.[0-9]+")


@dataclass(frozen=True)
class Target:
    """One build. Its kind and name mean the same build tomorrow, unless it is a folder or an image."""

    kind: Literal["release", "pr", "git", "image", "folder"]
    name: str
    """A tag such as b7800, a whole commit, `image:NAME`, or a folder."""
    label: str
    """What to call it."""
    base: Target | None = None
    """For a pull request: the commit from which it branches off."""


def must_be_fetched(text: str) -> bool:
    """Whether a value of `--rig-baseline` or `--rig-candidate` names a release, a pull request or a git ref."""
    if text.startswith(("release:", "pr:", "git:")):
        return True
    return bool(_RELEASE.fullmatch(text)) and not os.path.isdir(text)


def resolve_target(rig: RigConfig, text: str) -> Target:
    """The build that `text` names. No archive is downloaded. Raises InputError if it names none.

    A word with no prefix is a folder if it exists or begins like a path, else a release if it looks like one, and else
    a git ref.
    """
    if not text:
        raise InputError("name a build: a tag such as b7800, latest, pr:NUMBER, a git ref, image:NAME or a folder")
    if text.startswith(IMAGE_PREFIX):
        if not re.match(IMAGE, text.removeprefix(IMAGE_PREFIX)):
            raise InputError(f"{text!r} names no image; write it like image:localhost/llama:b1234")
        return Target("image", text, text)
    if text.startswith("release:"):
        return _release(rig, text.removeprefix("release:"))
    if text.startswith("pr:"):
        return _pull_request(rig, text.removeprefix("pr:"))
    if text.startswith("git:"):
        return _git_ref(rig, text.removeprefix("git:"))
    if text == BUILTIN or text.startswith("~") or has_drive(text):
        return Target("folder", text, text)
    if text.startswith(("/", ".")) or text.endswith("/") or os.path.isdir(text):
        return Target("folder", os.path.abspath(text), text)
    if _RELEASE.fullmatch(text):
        return _release(rig, text)
    if re.fullmatch(r"#?[0-9]{1,6}", text):
        number = text.removeprefix("#")
        raise InputError(f"{text} could be a release or a pull request; write b{number} or pr:{number}")
    try:
        return _git_ref(rig, text)
    except InputError as error:
        raise InputError(f"{text} is no folder and no release's tag, and as a git ref: {error}") from None


def _release(rig: RigConfig, tag: str) -> Target:
    build_tag = Releases.of(rig).build_tag(tag)
    return Target("release", build_tag, build_tag)


def _git_ref(rig: RigConfig, ref: str) -> Target:
    commit = Clone(Releases.of(rig).github.git_url).fetch(ref)
    label = commit[:9] if commit.startswith(ref) else f"{ref} ({commit[:9]})"
    return Target("git", commit, label)


def _pull_request(rig: RigConfig, number: str) -> Target:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", number):
        raise InputError(f"pr:{number} names no pull request; write it like pr:12345")
    github = Releases.of(rig).github
    clone = Clone(github.git_url)
    head = clone.fetch(f"pull/{number}/head")
    described = github.ask(f"pulls/{number}")
    base = described.get("base") if isinstance(described, dict) else None
    if not isinstance(base, dict):  # with no API to ask, it is taken to be for the default branch
        base = {}

    branch = f"refs/heads/{base['ref']}" if "ref" in base else "HEAD"
    merge_base = clone.merge_base(head, clone.fetch(branch))
    if merge_base == head and "sha" in base:  # it has been merged, so the branch as it was then must tell
        merge_base = clone.merge_base(head, clone.fetch(str(base["sha"])))
    if merge_base == head:
        raise InputError(f"pr:{number} has no commit that its branch lacks; name a release or a commit instead")
    baseline = Target("git", merge_base, f"the merge base of pr:{number} ({merge_base[:9]})")
    return Target("pr", head, f"pr:{number} ({head[:9]})", baseline)
