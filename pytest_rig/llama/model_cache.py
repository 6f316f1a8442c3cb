"""Which files llama.cpp loads from its cache when it is given `-hf` or the like.

Newer builds keep Hugging Face's own layout: `models--OWNER--NAME/snapshots/COMMIT/FILE`, with the commit in `refs/`.
Older ones keep all files in one flat folder, with a manifest for each tag. Files from URLs are always in that folder.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pytest_rig.agent.wire import FileFacts
from pytest_rig.llama.flags import Flags

MODEL_FLAGS = ("--hf-repo", "--hf-file", "--model-url", "--docker-repo")
"""They name the main model."""
FLAGS = (*MODEL_FLAGS, "--spec-draft-hf", "--mmproj-url")
VARIABLES = ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")
"""They move the cache."""
REPOSITORY = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]*))?", re.ASCII)
"""The value of `-hf`: a repository, and perhaps a tag such as Q4_K_M."""

_HUB_FOLDERS = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "/hub",
    "XDG_CACHE_HOME": "/huggingface/hub",
    "HOME": "/.cache/huggingface/hub",
    "USERPROFILE": "/.cache/huggingface/hub",
}
_FLAT_FOLDERS = {
    "LLAMA_CACHE": "",
    "LOCALAPPDATA": "/llama.cpp",
    "XDG_CACHE_HOME": "/llama.cpp",
    "HOME": "/.cache/llama.cpp",
}
"""The first of the variables that is set counts, with this after its value."""
FOLDER_VARIABLES = (*_HUB_FOLDERS, "LOCALAPPDATA")

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_DRAFT_HEADS = {
    "draft-mtp": "mtp-",
    "draft-dspark": "dspark-",
    "draft-dflash": "dflash-",
    "draft-eagle3": "eagle3-",
    "draft-dflash2": "dflash-",
    "draft-lilicorr": "dflash-",
}
"""For each `--spec-type` that has a file of its own, what is in that file's name. The preferred ones come first."""
_NOT_A_MODEL = ("imatrix", "mmproj", *_DRAFT_HEADS.values())
_SHARD = re.compile(r"-(\d{5})-of-\d{5}\.gguf$")
_LONGEST_MANIFEST = 1 << 20
_DEEPEST_FOLDER = 8


class NotCached(Exception):
    """The cache does not hold what a flag names."""


class Disk(Protocol):
    """The files of the host that has the cache. An agent is one."""

    def listing(self, folder: str) -> list[str]: ...

    def read_text(self, path: str, limit: int) -> str: ...

    def inspect(self, paths: list[str]) -> list[FileFacts | None]: ...


def hub_folder(env: Mapping[str, str]) -> str:
    """Return the folder in which newer builds keep repositories, in this environment."""
    return _first_folder(_HUB_FOLDERS, env)


def flat_folder(env: Mapping[str, str]) -> str:
    """Return the folder for files from URLs, and for all that older builds download."""
    return _first_folder(_FLAT_FOLDERS, env)


def _first_folder(endings: Mapping[str, str], env: Mapping[str, str]) -> str:
    for variable, ending in endings.items():
        if env.get(variable):
            return env[variable].rstrip("/") + ending
    return "~" + endings["HOME"]


@dataclass(frozen=True)
class _Choice:
    """The files that one layout of the cache has for a repository, as whole paths."""

    model: str | None
    projector: str | None
    heads: dict[str, str]
    """Draft heads, by `--spec-type`."""
    used_at: int
    """When a server last asked the hub about it, in nanoseconds."""


class ModelCache:
    """The cache that a server with the environment `env` uses."""

    def __init__(self, disk: Disk, env: Mapping[str, str]) -> None:
        self._disk = disk
        self._hub = hub_folder(env)
        self._flat = flat_folder(env)

    def as_files(self, flags: Flags) -> Flags:
        """Return the `-m`, `--mmproj`, `-md` and `--spec-type` that load what these flags would download.

        Raises NotCached if a file is missing.
        """
        found: dict[str, str | None] = {}
        requested = [kind for flag in flags.all("--spec-type") for kind in flag.value.split(",") if kind != "none"]
        if flags.value("-hf"):
            found = self._of_repository(flags, requested)
        elif name := flags.value("-dr"):
            found["-m"] = self._flat_file("-dr", _docker_file(name))
        elif url := flags.value("-mu"):
            found["-m"] = _destination(url, flags.value("-m")) or self._flat_file("-mu", _url_file(url))
        if (url := flags.value("--mmproj-url")) and not flags.value("--mmproj"):
            found["--mmproj"] = self._flat_file("--mmproj-url", _url_file(url))
        if flags.value("-hfd"):
            found |= self._of_draft_repository(flags, requested)

        words = []
        for spelling, value in found.items():
            if value:
                words += [spelling, value]
        return Flags.parse(words)

    def _of_repository(self, flags: Flags, requested: Sequence[str]) -> dict[str, str | None]:
        """Return the files that `-hf` brings: the model, and a projector and a draft head unless others are named."""
        name = str(flags.value("-hf"))
        file = flags.value("-hff")
        choice = self._choose("-hf", name, file, ())
        if choice is None:
            destination = flags.value("-m") or ""
            if file and posixpath.basename(destination) == posixpath.basename(file):
                return {"-m": destination}  # older builds download to the path that `-m` gives
            raise self._not_cached("-hf", name, file)

        found = {"-m": choice.model}
        if flags.switch("--mmproj-auto") is not False and "--mmproj" not in flags and "--mmproj-url" not in flags:
            found["--mmproj"] = choice.projector
        if "-md" not in flags and "-hfd" not in flags:
            found["-md"] = next((path for kind, path in choice.heads.items() if kind in requested), None)
        return found

    def _of_draft_repository(self, flags: Flags, requested: Sequence[str]) -> dict[str, str | None]:
        """Return the draft that `-hfd` brings. `-md` then names a file of that repository."""
        name = str(flags.value("-hfd"))
        file = flags.value("-md")
        infers_kind = "--spec-type" not in flags and "--spec-default" not in flags
        kinds = [] if file else [kind for kind in _DRAFT_HEADS if kind in requested or infers_kind]
        choice = self._choose("-hfd", name, file, kinds)
        if choice is None:
            raise self._not_cached("-hfd", name, file)
        for kind in kinds:
            if kind in choice.heads:
                return {"-md": choice.heads[kind], "--spec-type": kind if infers_kind else None}
        return {"-md": choice.model}

    def _choose(self, flag: str, name: str, file: str | None, heads_that_suffice: Sequence[str]) -> _Choice | None:
        """Return a repository's files. If both layouts have them, production's is the one that was used last."""
        match = REPOSITORY.fullmatch(name)
        if not match:
            raise NotCached(f"{flag} {name} is not of the form OWNER/NAME or OWNER/NAME:QUANT")
        repository, tag = match.groups(default="")
        choices = [self._in_hub(repository, tag, file, heads_that_suffice), self._in_flat(name, file)]
        return max(filter(None, choices), key=lambda choice: choice.used_at, default=None)

    def _in_hub(self, repository: str, tag: str, file: str | None, heads_that_suffice: Sequence[str]) -> _Choice | None:
        """Look in the current snapshot, and then in the older ones, the newest first.

        The current one lacks the file if another was downloaded after both production's start and a new commit.
        """
        folder = f"{self._hub}/models--{repository.replace('/', '--')}"
        current, used_at = self._current_commit(folder)
        older = []
        for commit in self._disk.listing(f"{folder}/snapshots"):
            snapshot = f"{folder}/snapshots/{commit}"
            files = self._files_under(snapshot)
            if commit == current and "preset.ini" in files:
                fix = f"give {snapshot}/preset.ini as the rig's `router.preset`"
                raise NotCached(f"{repository} holds a router's preset and no model; {fix}")
            model = (file if file in files else None) if file else best_model(files, tag)
            heads = {}
            for kind, keyword in _DRAFT_HEADS.items():
                if head := best_companion(files, model or "", keyword, tag):
                    heads[kind] = f"{snapshot}/{head}"
            usable = [heads[kind] for kind in heads_that_suffice if kind in heads]
            if not model and not usable:
                continue
            projector = best_companion(files, model or "", "mmproj")
            choice = _Choice(model and f"{snapshot}/{model}", projector and f"{snapshot}/{projector}", heads, used_at)
            if commit == current:
                return choice
            older.append((self._changed_at(choice.model or usable[0]) or 0, choice))
        return max(older, key=lambda pair: pair[0])[1] if older else None

    def _current_commit(self, folder: str) -> tuple[str | None, int]:
        """Return the commit of the branch `main`, or else of another, and when that was written."""
        for branch in sorted(self._disk.listing(f"{folder}/refs"), key=lambda name: name != "main"):
            path = f"{folder}/refs/{branch}"
            written_at = self._changed_at(path)
            if written_at is not None:
                return self._disk.read_text(path, 40), written_at
        return None, 0

    def _files_under(self, folder: str, depth: int = 0) -> list[str]:
        """Return the GGUF files and presets under a folder, relative to it, in the hub's order."""
        files = []
        for name in self._disk.listing(folder):
            if name.endswith((".gguf", ".ini")):
                files.append(name)
            elif depth < _DEEPEST_FOLDER:
                files += [f"{name}/{inner}" for inner in self._files_under(f"{folder}/{name}", depth + 1)]
        return sorted(files)

    def _in_flat(self, name: str, file: str | None) -> _Choice | None:
        """Look where older builds put a repository's files. Without `-hff`, the tag's manifest names them."""
        repository = name
        projector = None
        used_at = None
        if not file:
            repository, _, tag = name.partition(":")
            manifest = f"{self._flat}/manifest={repository.replace('/', '=')}={tag or 'latest'}.json"
            used_at = self._changed_at(manifest)
            if used_at is None:
                return None
            file, projector = _files_in_manifest(self._disk.read_text(manifest, _LONGEST_MANIFEST))

        def path_of(file: str) -> str:
            return f"{self._flat}/" + f"{repository}_{file}".replace("/", "_")

        downloaded_at = self._changed_at(path_of(file)) if file else None
        if not file or downloaded_at is None:
            return None
        # With --no-mmproj the manifest's projector was never downloaded, and `as_files` leaves it out.
        return _Choice(path_of(file), projector and path_of(projector), {}, used_at or downloaded_at)

    def _flat_file(self, flag: str, name: str) -> str:
        path = f"{self._flat}/{name}"
        if self._changed_at(path) is None:
            raise NotCached(f"the file of {flag} is not in llama.cpp's cache: there is no {path}")
        return path

    def _changed_at(self, path: str) -> int | None:
        """Return when a file was last written, or None if there is none."""
        (facts,) = self._disk.inspect([path])
        return facts["mtime"] if facts else None

    def _not_cached(self, flag: str, name: str, file: str | None) -> NotCached:
        wanted = f"{file} of {flag} {name}" if file else f"{flag} {name}"
        folders = " or ".join(dict.fromkeys([self._hub, self._flat]))
        return NotCached(f"{wanted} is not in llama.cpp's cache at {folders}, or this user cannot read it")


def best_model(files: Sequence[str], tag: str) -> str | None:
    """Return the file of a repository that llama.cpp takes for a tag. Of a split model, that is the first part."""
    models = []
    for file in files:
        shard = _SHARD.search(file)
        is_model = file.endswith(".gguf") and not any(word in posixpath.basename(file) for word in _NOT_A_MODEL)
        if is_model and (not shard or int(shard[1]) == 1):
            models.append(file)
    # Some builds take F16 to mean BF16 too. So a file that only ends in the tag is theirs, if there is no other.
    for start in ("(^|[-./])", ""):
        for wanted in [tag] if tag else _DEFAULT_TAGS:
            for file in models:
                if re.search(f"{start}{re.escape(wanted)}[.-]", file, re.IGNORECASE):
                    return file
    return models[0] if models and not tag else None


def best_companion(files: Sequence[str], model: str, keyword: str, tag: str = "") -> str | None:
    """Return the projector or draft head that goes with a model: the file with `keyword` in its path that is nearest.

    It must be in the model's folder or above. The deepest wins, then one with the tag, then the nearest in bits.
    """
    bits = _bits(tag or _tag_of(model))

    def distance(file: str) -> tuple[int, bool, int]:
        has_tag = bool(tag) and f"-{tag}.".upper() in file.upper()
        return -file.count("/"), not has_tag, abs(_bits(_tag_of(file)) - bits)

    candidates = []
    for file in files:
        folder = file[: file.rfind("/") + 1]
        if file.endswith(".gguf") and keyword in file and model.startswith(folder):
            candidates.append(file)
    return min(candidates, key=distance, default=None)


def _tag_of(file: str) -> str:
    match = re.search(r"[-.]([A-Za-z0-9_]+)$", _SHARD.sub("", file).removesuffix(".gguf"))
    return match[1] if match else ""


def _bits(tag: str) -> int:
    """Return the first number in a tag: 4 for Q4_K_M, and 16 for BF16."""
    match = re.search(r"[0-9]{1,9}", tag)
    return int(match[0]) if match else 0


def _files_in_manifest(text: str) -> tuple[str | None, str | None]:
    """Return the model and the projector that an older build's manifest names. A damaged one names neither."""
    try:
        manifest = json.loads(text)
        projector = manifest.get("mmprojFile") or {}
        return str(manifest["ggufFile"]["rfilename"]), projector.get("rfilename")
    except (ValueError, LookupError, TypeError, AttributeError):
        return None, None


def _url_file(url: str) -> str:
    return re.split(r"[?#]", url)[0].rpartition("/")[2]


def _destination(url: str, path: str | None) -> str | None:
    """Return where a URL's file is if `-m` names a path for it. The parts of a split model keep their own names."""
    if path and _SHARD.search(url):
        return posixpath.join(posixpath.dirname(path), _url_file(url))
    return path


def _docker_file(name: str) -> str:
    repository, _, tag = name.partition(":")
    if "/" not in repository:
        repository = f"ai/{repository}"
    return f"{repository.replace('/', '_')}_{tag or 'latest'}.gguf"
