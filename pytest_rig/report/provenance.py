"""What was tested, and on what: the facts that let someone else trust or repeat a run."""

from __future__ import annotations

import collections
import posixpath
import shlex
import time
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_rig.config.units import show_size
from pytest_rig.plan.launch import fingerprint
from pytest_rig.record.model import BootRecord, RunRecord, TestRecord
from pytest_rig.record.series import numbered_boots
from pytest_rig.report.digest import duration, plural

Facts = list[tuple[str, str]]
"""Each is a name and a plain text. Several may have the same name."""

_DIGEST_LENGTH = 12
COMMON_VARIABLES = ("PATH", "HOME", "LANG", "TMPDIR", "USER", "XDG_CONFIG_HOME", "GGML_NO_BACKTRACE")
"""Every process gets these, so they say nothing about a launch."""


def of_run(record: RunRecord) -> Facts:
    """When the run was made, with which seed, and by what command."""
    started = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(record.started))
    return [
        ("run", f"{started}, {duration(record.seconds)}, pytest-rig {record.version}"),
        ("seed", str(record.seed)),
        ("command", shlex.join(record.command)),
    ]


def of_rig(record: RunRecord, name: str) -> Facts:
    """The rig's builds, models, hosts and GPUs, and the state of its production. No fact is given twice."""
    rig = record.rigs[name]
    boots = list(rig.launches)
    for test in record.tests_of(name):
        boots += test.rested_on
    facts = _builds(boots)
    for boot in boots:
        if boot.model:
            facts.append(("stand-in model" if boot.rehearsal else "model", model_text(boot.model)))
    for host, about in rig.hosts.items():
        facts.append((f"host {host}", _host_text(about, is_remote=host != "local")))
        for gpu in about.get("gpus", ()):
            facts.append((f"GPU {gpu.get('index')} on {host}", _gpu_text(gpu)))
    if "was_up" in rig.production:
        facts.append(("production", _production_text(rig.production)))
    return list(dict.fromkeys(facts))


def _builds(boots: list[BootRecord]) -> Facts:
    """What each variant ran. Variants that ran the same share one fact, which has all their names."""
    parts_by_variant: dict[str, list[str]] = collections.defaultdict(list)
    for boot in boots:
        parts_by_variant[boot.variant] += _build_parts(boot)
    variants_by_text = collections.defaultdict(list)
    for variant, parts in parts_by_variant.items():
        text = "; ".join(dict.fromkeys(parts)) or "no server became ready, so the build is not known"
        variants_by_text[text].append(variant)
    return [(", ".join(variants), text) for text, variants in variants_by_text.items()]


def _build_parts(boot: BootRecord) -> Iterator[str]:
    """What identifies the build of one boot: its version, and each process's image and program."""
    if boot.build:
        yield f"build {boot.build}"
    for loaded in boot.files.values():
        image = loaded.get("image")
        if image:
            digest = str(image.get("digest"))[: len("sha256:") + _DIGEST_LENGTH]
            yield f"image {image.get('name')} ({digest})"
        if loaded.get("sha256"):
            yield _program_text(loaded["sha256"])


def _program_text(digests: Mapping[str, str | None]) -> str:
    """A program's name and digest, given the digests by path of the program, which is first, and its libraries."""
    (path, digest), *libraries = digests.items()
    text = f"{posixpath.basename(path)} sha256 {(digest or 'unknown')[:_DIGEST_LENGTH]}"
    if libraries:  # the program's own digest stays the same when a library beside it changes
        library_digests = sorted(str(each) for _, each in libraries)
        text += f" (libraries {fingerprint(library_digests)[:8]})"
    return text


def model_text(model: Mapping[str, Any]) -> str:
    name = posixpath.basename(str(model.get("path")))
    digest = str(model.get("sampled_sha256"))
    return f"{name}, {show_size(model.get('size', 0))}, sampled sha256 {digest[:_DIGEST_LENGTH]}"


def _host_text(about: Mapping[str, Any], is_remote: bool) -> str:
    """What is known of a host's CPU and system, and of the link to it."""
    parts = [about.get("cpu"), about.get("machine")]
    if about.get("cores"):
        parts.append(plural(about["cores"], "core"))
    parts.append(about.get("system"))
    if not about.get("gpus"):
        parts.append("no GPU")
    if is_remote:
        parts.append(f"round trip {about.get('round_trip_ms')} ms")
    return ", ".join(str(part) for part in parts if part)


def hardware(about: Mapping[str, Any]) -> str:
    """A host's CPU and cards, without its name."""
    cpu = f"{about.get('cpu')}, {plural(about.get('cores') or 1, 'core')}"
    return "; ".join([cpu, *map(_gpu_text, about.get("gpus", ()))])


def _gpu_text(gpu: Mapping[str, Any]) -> str:
    parts = []
    if gpu.get("name"):
        parts.append(str(gpu["name"]))
    if gpu.get("driver"):
        parts.append(f"driver {gpu['driver']}")
    if gpu.get("unified"):
        parts.append("unified memory")
    return ", ".join(parts)


def _production_text(production: Mapping[str, Any]) -> str:
    """Production's state before and after the run."""
    if not production["was_up"]:
        return "down before the run, and left down"
    if production.get("is_up") is None:
        return "up before the run, not seen after it"
    if production["is_up"]:
        return "up before the run, healthy after it"
    return "up before the run, DOWN after it"


def titled_boots(record: RunRecord, test: TestRecord) -> list[tuple[str, BootRecord]]:
    """The boots that a test used, each with a title. A pass that was carried over has those of the earlier run."""
    boots = [(f"boot {number}: {launch_name(boot)}", boot) for number, boot in numbered_boots(record, test)]
    return boots or [(f"a boot of the earlier run: {launch_name(boot)}", boot) for boot in test.rested_on]


def launch_name(boot: BootRecord) -> str:
    """The boot's variant, its cell if it has one, and whether it ran on a stand-in."""
    name = f"{boot.variant}, cell {boot.cell}" if boot.cell else boot.variant
    return f"{name}, stand-in" if boot.rehearsal else name


def commands(boot: BootRecord, *, exact: bool = True) -> str:
    """The boot's command lines as a shell would take them, each under a comment that names its process.

    Unless `exact`, folders and the common variables are left out, since they tell of the user's machine.
    """
    lines = []
    for command in boot.commands:
        env = command.get("env", {})
        argv = command.get("argv", [])
        if not exact:
            env = {name: value for name, value in env.items() if name not in COMMON_VARIABLES}
            argv = [_without_folder(word) for word in argv]
        where = f" on {command['host']}" if command.get("host") else ""
        variables = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
        lines.append(f"# {command.get('process')}{where}")
        lines.append(" ".join([*variables, shlex.join(argv)]))
    return "\n".join(lines)


def _without_folder(word: str) -> str:
    """The file's name, if the word is the absolute path of a file. Otherwise the word."""
    if word.startswith("/") and not word.endswith("/"):
        return posixpath.basename(word)
    return word
