"""bug-report.md: the facts that llama.cpp's issue form asks for, under the form's own headings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.reproduction import DESCRIPTORS, MEMORY, Answer, Request
from pytest_rig.record.contents import REPRODUCE
from pytest_rig.record.model import BootRecord, RunRecord
from pytest_rig.report import digest, files, provenance
from pytest_rig.report.markdown_text import code, escaped, fenced
from pytest_rig.report.regressions import (
    Regression,
    build_name,
    kept_models,
    launch_lines,
    script_command,
    without_homes,
)
from pytest_rig.report.scripts import good_behaviour, number_of

_IN_FULL = 5
"""The regressions of a rig that are described. The others are only listed: an issue holds 65,536 characters."""
_LONGEST_BODY = 2000
_LOG_LINES = 25
_BACKENDS = {
    "cuda": "CUDA", "hip": "HIP", "vulkan": "Vulkan", "metal": "Metal", "sycl": "SYCL", "opencl": "OpenCL",
    "musa": "Musa", "cann": "CANN", "blas": "BLAS", "hexagon": "Hexagon", "openvino": "OpenVINO",
    "virtgpu": "VirtGPU", "webgpu": "WebGPU", "zdnn": "zDNN", "zendnn": "ZenDNN",
}  # fmt: skip
"""The form's name for each backend, by the name of its library."""
_ABOUT_THE_BUILD = re.compile(r"\b(build:? \d+ \(\w+\) with .*|system_info: .*)")
_OUR_TIMESTAMP = re.compile(r"^\[ *\d+\.\d+\] ")
_END_OF_THE_KEY = re.compile(r"(?<=api_keys: \*{4})\S+")
"""llama-server logs the last four characters of its key."""
_INTRODUCTION = (
    "The headings are those of llama.cpp's issue form. pytest-rig has measured these facts; upstream asks that you "
    "write the issue yourself, and file one for each fault. Attach its script, and read it all before you send it."
)


def bug_report(record: RunRecord, regressions: Sequence[Regression], folder: Path) -> str:
    """The text of bug-report.md. The logs that it quotes are read from `folder`."""
    blocks = ["# Bug report for llama.cpp", _INTRODUCTION]
    for rig in record.rigs:
        own = [regression for regression in regressions if regression.test.rig == rig]
        if own and len(record.rigs) > 1:
            blocks.append(f"# Rig {code(rig)}")
        if own:
            blocks += _rig_blocks(record, rig, own, folder)
    text = "\n\n".join(block for block in blocks if block)
    return without_homes(_END_OF_THE_KEY.sub("", text), record) + "\n"


def _rig_blocks(record: RunRecord, rig: str, regressions: Sequence[Regression], folder: Path) -> Iterator[str]:
    facts = record.rigs[rig]
    described = regressions[:_IN_FULL]
    boots = [regression.boot for regression in regressions if regression.boot]
    yield "## Name and Version"
    for title, variant in (("Bad", CANDIDATE), ("Good", BASELINE)):
        yield from _build(record, rig, title, variant, folder)
    if facts.differences:
        yield escaped(f"The two were not started alike: {'; '.join(facts.differences)}.")

    yield "## Operating systems"
    yield _bullets([f"{about.get('system')}, {about.get('machine')}" for about in facts.hosts.values()])
    yield "## GGML backends"
    yield ", ".join(dict.fromkeys(backend for boot in boots for backend in _backends(boot))) or "CPU"
    yield "## Hardware"
    yield _bullets([provenance.hardware(about) for about in facts.hosts.values()])
    yield "## Models"
    yield _bullets([line for regression in described for line in _models(regression, folder)])
    yield "## Which llama.cpp modules do you know to be affected?"
    yield "llama-server"

    yield "## Problem description & steps to reproduce"
    for number, regression in enumerate(described, 1):
        yield from _problem(number, regression, folder)
    if len(regressions) > _IN_FULL:
        yield "### Further faults"
        others = regressions[_IN_FULL:]
        yield _bullets([f"{each.script}: {digest.first_line(each.finding.message, 200)}" for each in others])

    yield "## First Bad Commit"
    yield escaped(_first_bad(record, rig))
    yield "## Relevant log output"
    logs = dict.fromkeys(_log_lines(regression, folder) for regression in described)
    for text in filter(None, logs):
        yield fenced(text, "console")


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in dict.fromkeys(lines))


def _build(record: RunRecord, rig: str, title: str, variant: str, folder: Path) -> Iterator[str]:
    """A build's name, and what its log and its folder say of the compiler and the options."""
    boots = [(number, boot) for number, boot in enumerate(record.rigs[rig].launches, 1) if boot.variant == variant]
    if not boots:
        return
    # A boot of the rehearsal sees no card, and so does not list the options of a card's backend.
    number, boot = min(boots, key=lambda each: (not each[1].build, each[1].rehearsal))
    yield f"{title}: {escaped(build_name(record, rig, variant) or 'it did not become ready')}"
    lines = []
    log = files.file_inside(folder, f"logs/{rig}/boot-{number:03}/{SERVER}.log")
    if log:
        lines += _ABOUT_THE_BUILD.findall(files.excerpt(log, 0, 1 << 16, 1 << 16, ""))[:2]
    for loaded in boot.files.values():
        if image := loaded.get("image"):
            lines.append(f"image: {image.get('name')} ({image.get('digest')})")
    if made_from := record.rigs[rig].upgrade.get("made_from", {}).get(variant):
        lines.append(digest.clipped(made_from, _LONGEST_BODY))
    if lines:
        yield fenced("\n".join(dict.fromkeys(lines)))


def _backends(boot: BootRecord) -> list[str]:
    """The backends that a boot used, by the libraries that its processes loaded."""
    backends = []
    for loaded in boot.files.values():
        for path in loaded.get("sha256", {}):
            match = re.search(r"ggml-([a-z]+)[^/\\]*$", path)
            if match and match[1] in _BACKENDS and not boot.rehearsal:
                backends.append(_BACKENDS[match[1]])
    return (backends or ["CPU"]) + (["RPC"] if len(boot.commands) > 1 else [])


def _models(regression: Regression, folder: Path) -> Iterator[str]:
    boot = regression.boot
    kept = kept_models(regression, folder)
    for facts in (boot.model, *boot.inputs) if boot and boot.model else ():
        if name := kept.get(str(facts.get("path"))):
            yield f"{REPRODUCE}/{name}: generated for the test; attach it"
        else:
            yield provenance.model_text(facts)


def _problem(number: int, regression: Regression, folder: Path) -> Iterator[str]:
    finding = regression.finding
    reproduction = regression.reproduction
    yield f"### {number}. {escaped(digest.first_line(finding.message, 120))}"
    yield fenced(digest.clipped(f"{finding.cause}: {finding.message}", _LONGEST_BODY))
    if regression.test.stand_in:
        yield "It was found on a generated model and the CPU, so it needs neither the real model nor a card."
    yield "Command line:"
    steps = [
        *launch_lines(regression, folder),
        f"{script_command(regression)}  # in a second terminal",
    ]
    yield fenced("\n".join(steps), "sh")
    if reproduction.obstacle:
        yield escaped(f"The script cannot judge this fault: {reproduction.obstacle}.")
    for expectation in reproduction.expectations:
        where = f"{code(expectation.field)} in reply {number_of(expectation.request, reproduction)}"
        if expectation.field in (MEMORY, DESCRIPTORS):
            where = "the growth for each request"
        yield f"The script looks at {where}. On the good build {escaped(good_behaviour(expectation, reproduction))}."
    if reproduction.requests:
        index = reproduction.expectations[0].request if reproduction.expectations else 0
        shown = number_of(index, reproduction)
        yield f"Request {shown} of the script's {len(reproduction.requests)}:"
        yield fenced(_request_text(reproduction.requests[shown - 1]))
    for title, answer in (("good", reproduction.good), ("bad", reproduction.bad)):
        if answer:
            yield f"The {title} build's reply:"
            yield fenced(_answer_text(answer))


def _without_middle(text: str) -> str:
    half = _LONGEST_BODY // 2
    return text if len(text) <= _LONGEST_BODY else f"{text[:half]} [...] {text[-half:]}"


def _request_text(request: Request) -> str:
    headers = [f"{name}: {value}" for name, value in request.headers]
    return "\n".join([f"{request.method} {request.path}", *headers, "", _without_middle(request.body)]).rstrip()


def _answer_text(answer: Answer) -> str:
    head = f"{answer.status} {answer.content_type}".rstrip() if answer.status else "(no whole reply came)"
    return f"{head}\n\n{_without_middle(answer.body)}".rstrip()


def _first_bad(record: RunRecord, rig: str) -> str:
    facts = record.rigs[rig]
    good = facts.last_good or build_name(record, rig, BASELINE)
    if facts.first_bad:
        return f"{facts.first_bad}, found by bisection." + (f" {good} is good." if good else "")
    if good:
        bad = build_name(record, rig, CANDIDATE) or "the bad build"
        return f"Not bisected. It lies after {good}, and no later than {bad}."
    return "Not known: no good build was tried."


def _log_lines(regression: Regression, folder: Path) -> str:
    """The finding's own lines, and the end of what its process logged during the test."""
    finding = regression.finding
    lines = [line for line in finding.lines if not line.startswith(("request: ", "reply: ", "curl "))][:_LOG_LINES]
    ending = f"/{finding.process or SERVER}.log"
    if regression.reproduction.boot:
        ending = f"/boot-{regression.reproduction.boot:03}{ending}"
    logs = [each for each in regression.test.attachments if each.kind == "log" and each.path.endswith(ending)]
    # Among several boots, another one may end in a crash that has nothing to do with this finding.
    path = files.file_inside(folder, logs[0].path) if len(logs) == 1 else None
    if path:
        end = logs[0].end or path.stat().st_size
        start = max(logs[0].start, end - (1 << 15))
        tail = files.excerpt(path, start, end, end, "").splitlines()
        if start > logs[0].start:
            tail = tail[1:]  # it is the end of a line
        tail = [_OUR_TIMESTAMP.sub("", line) for line in tail[-_LOG_LINES:]]
        lines = [line for line in lines if not any(line in logged for logged in tail)] + tail
    return "\n".join(digest.clipped(line, 300) for line in lines)
