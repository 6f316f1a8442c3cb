"""reproduce/NAME.sh: a regression as a POSIX shell script that needs only a running server and curl.

A script's limit on speed fits only the machine of the test. It cannot judge costs, a card's memory, overlap, a fallback
to the CPU or the requests of `replay`. The scripts have run only with dash and mawk.
"""

from __future__ import annotations

import json
import re
import shlex
import textwrap
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.reproduction import API_KEY, DESCRIPTORS, MEMORY, SECONDS, Expectation, Reproduction, Request, Rule
from pytest_rig.record.model import RunRecord
from pytest_rig.report.digest import clipped, printable
from pytest_rig.report.regressions import (
    Regression,
    build_name,
    kept_models,
    launch_lines,
    model_names,
    script_command,
    without_homes,
)

_DEFAULT_TIMEOUT = 300
_PHRASES = {
    Rule.EQUALS: "it is {value}",
    Rule.PRESENT: "it is there",
    Rule.ABSENT: "there is none",
    Rule.TYPE: "its type is {value}",
    Rule.NEVER_TYPE: "its type is never {value}",
    Rule.COUNT: "there are {value}",
    Rule.TEXT: "it is {value}",
    Rule.CONTAINS: "it contains {value}",
    Rule.LACKS: "it does not contain {value}",
    Rule.NOT_EMPTY: "it is not empty",
    Rule.AT_LEAST: "it is at least {value}",
    Rule.AT_MOST: "it is at most {value}",
    Rule.NEAR: "it is within {limit:.3g} of the baseline's numbers on average",
    Rule.SAME_AS: "it is the same as in reply {value}",
    Rule.DIFFERS_FROM: "it differs from that in reply {value}",
}
_GROWTH_UNITS = {MEMORY: "KiB of memory", DESCRIPTORS: "open files"}


def script(record: RunRecord, regression: Regression, folder: Path) -> str:
    """The script's text. It exits with 1 if the fault shows, 0 if it does not, and 2 if it cannot tell."""
    reproduction = regression.reproduction
    lines = ["#!/bin/sh", *_header(record, regression, folder), ""]
    lines.append(f"TIMEOUT=${{TIMEOUT:-{round(reproduction.timeout or _DEFAULT_TIMEOUT)}}}")
    lines += ["", "requests() {", *_indented(list(_request_lines(reproduction)) or [":"]), "}"]
    lines += ["", "main() {", *_indented(['begin "$@"', *_steps(regression, folder)]), "}", ""]
    library = files("pytest_rig.report").joinpath("reproduce.sh").read_text("utf-8")
    return without_homes("\n".join(lines), record) + "\n" + library


def good_behaviour(expectation: Expectation, reproduction: Reproduction) -> str:
    """What a good build does at the expectation's field, such as "it is at least 12"."""
    value = json.dumps(expectation.value, ensure_ascii=False)
    if expectation.rule in (Rule.SAME_AS, Rule.DIFFERS_FROM):
        value = str(_other_number(expectation, reproduction))
    elif expectation.rule in (Rule.TYPE, Rule.NEVER_TYPE):
        value = str(expectation.value)
    elif isinstance(expectation.value, float):
        value = f"{expectation.value:.4g}"
    elif isinstance(expectation.value, tuple) and len(expectation.value) == 1:
        return f"it is within {expectation.limit:.3g} of {expectation.value[0]:.6g}"
    unit = _GROWTH_UNITS.get(expectation.field, "")
    return _PHRASES[expectation.rule].format(value=f"{clipped(value, 200)} {unit}".strip(), limit=expectation.limit)


def number_of(index: int, reproduction: Reproduction) -> int:
    """A request's number in the script, from 1, given its index, which may count from the end."""
    return index % max(len(reproduction.requests), 1) + 1


def _other_number(expectation: Expectation, reproduction: Reproduction) -> int:
    return number_of(expectation.value if isinstance(expectation.value, int) else 0, reproduction)


def is_about_speed(expectation: Expectation) -> bool:
    return expectation.field == SECONDS or expectation.field.endswith(("_per_second", "_ms"))


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _comment(text: str, *, wrap: bool = True) -> list[str]:
    """Comment lines that no character of the text can end."""
    lines = []
    for line in printable(text).split("\n"):
        parts = textwrap.wrap(line, 116, break_long_words=False, break_on_hyphens=False) if wrap else [line]
        lines += [f"# {part}".rstrip() for part in parts or [""]]
    return lines


def _header(record: RunRecord, regression: Regression, folder: Path) -> Iterator[str]:
    finding = regression.finding
    rig = regression.test.rig
    yield from _comment(f"Shows a fault of llama-server ({finding.cause}): {clipped(finding.message, 600)}\n")
    for title, variant in (("Bad build: ", CANDIDATE), ("Good build:", BASELINE)):
        if name := build_name(record, rig, variant):
            yield from _comment(f"{title} {name}")
    yield from _comment("\nStart a fresh server:")
    for line in launch_lines(regression, folder):
        yield from _comment(f"    {line}", wrap=False)
    if kept := kept_models(regression, folder):
        yield from _comment(f"Generated for the test, and kept beside this script: {', '.join(kept.values())}")
    yield from _comment(f"Then run:\n    {script_command(regression)}\n", wrap=False)
    yield from _comment("It exits with 1 if the fault shows, with 0 if it does not, and with 2 if it cannot tell.")
    yield from _comment("LLAMA_API_KEY is the server's key, if it has one. TIMEOUT is the seconds that make a hang.")
    for expectation in regression.reproduction.expectations:
        if is_about_speed(expectation):
            yield from _comment(
                "LIMIT is for the machine of the test. On another, set it between both builds' figures."
            )
        elif expectation.field in _GROWTH_UNITS:
            yield from _comment(f"Run it on the machine of the {finding.process}, whose process id is LLAMA_PID.")


def _is_plain(text: str) -> bool:
    """Whether the text can stand in a script as it is, and does nothing to a terminal that shows it."""
    return printable(text) == text


def _escaped(data: bytes) -> str:
    """The bytes as an argument of `printf %b`."""
    spelt = re.sub(rb"[^ -\[\]-~]", lambda match: b"\\0%03o" % match[0][0], data)
    return shlex.quote(spelt.decode("ascii"))


def _quoted(text: str) -> str:
    """A shell word that stands for exactly this text."""
    if _is_plain(text):
        return shlex.quote(text)
    return f'"$(printf %b {_escaped(text.encode(errors="replace"))})"'


def _request_lines(reproduction: Reproduction) -> Iterator[str]:
    requests = reproduction.requests
    for index, request in enumerate(requests):
        has_company = index + 1 < len(requests) and requests[index + 1].with_previous
        yield " ".join(["start" if has_company else "send", str(index + 1), *_request_words(request)])


def _request_words(request: Request) -> Iterator[str]:
    yield _quoted(request.method)
    yield _quoted("/" + request.path.removeprefix("/"))  # or a path could change the URL's host
    if request.encoding == "utf-8" and _is_plain(request.body):
        yield shlex.quote(request.body)
    else:
        yield _escaped(request.body.encode("latin-1" if request.encoding == "latin-1" else "utf-8", "replace"))
        yield "--escaped"
    if not request.with_key:
        yield "--no-key"
    if request.hangs_up:
        yield "--hang-up"
    for name, value in request.headers:
        yield '"${LLAMA_API_KEY:-}"'.join(_quoted(part) for part in f"{name}: {value}".split(API_KEY))


def _steps(regression: Regression, folder: Path) -> Iterator[str]:
    """The body of the script's `main`."""
    reproduction = regression.reproduction
    if not reproduction.requests and not reproduction.obstacle:
        yield '[ "$(status_of /health)" = 200 ] || fault "the server has not come up at $url; see its output"'
        yield "echo 'the fault does not show: the server is up'"
        return
    yield "require_server"
    growths = [each for each in reproduction.expectations if each.field in _GROWTH_UNITS]
    if growths and regression.finding.process not in (None, SERVER):
        yield '[ -n "${LLAMA_PID:-}" ] || cannot_tell "set LLAMA_PID to the process id of the worker"'
    # Memory is judged after a warm-up, in which the server's buffers reach their size.
    first_rounds = max(reproduction.rounds // 3, 1) if growths else reproduction.rounds
    yield "requests" if first_rounds == 1 else f"repeat {first_rounds}"
    if reproduction.obstacle:
        yield f"cannot_tell {_quoted(f'no reply can show this fault: {reproduction.obstacle}')}"
        return
    if not reproduction.expectations:
        yield "sleep 1"
        yield '[ "$(status_of /health)" = 200 ] || fault "the server no longer answers"'
    # A crash is a fault on any model. But on another model a good build's replies differ, and a bad one's may not.
    if names := model_names(regression, folder):
        yield " ".join(["require_model", *map(_as_in_json, names)])
    for expectation in reproduction.expectations:
        yield _check(expectation, reproduction, max(reproduction.rounds - first_rounds, 1))
    yield "echo 'the fault does not show'"


def _check(expectation: Expectation, reproduction: Reproduction, later_rounds: int) -> str:
    """The command that judges one expectation."""
    says = _quoted(good_behaviour(expectation, reproduction))
    field = _quoted(expectation.field)
    number = number_of(expectation.request, reproduction)
    value = _value(expectation, reproduction)
    if expectation.field in _GROWTH_UNITS:
        return f"expect_growth {says} {field} {later_rounds} {later_rounds * len(reproduction.requests)} {value}"
    if is_about_speed(expectation) and isinstance(expectation.value, int | float):
        timed = reproduction.requests[number - 1]
        numbers = [str(index) for index, each in enumerate(reproduction.requests, 1) if each == timed]
        limit = f"${{LIMIT:-{expectation.value:.4g}}}"
        says = f'"it is {expectation.rule.replace("-", " ")} {limit}"'
        return f"expect_median {says} '{' '.join(numbers)}' {field} {expectation.rule} \"{limit}\""
    command = f"expect {says} {number} {field} {expectation.rule} {value}"
    return f"{command} {expectation.limit!r}" if expectation.rule is Rule.NEAR else command


def _value(expectation: Expectation, reproduction: Reproduction) -> str:
    """The expectation's value as a shell word. The script compares strings in the form that JSON gives them."""
    value = expectation.value
    if expectation.rule in (Rule.SAME_AS, Rule.DIFFERS_FROM):
        return f'"$(text_at {_other_number(expectation, reproduction)} {_quoted(expectation.field)})"'
    if isinstance(value, tuple):
        return _quoted(" ".join(map(repr, value)))
    if isinstance(value, str) and expectation.rule is not Rule.EQUALS:
        return _as_in_json(value)
    return _quoted(json.dumps(value, ensure_ascii=False))


def _as_in_json(text: str) -> str:
    """A shell word for the text as it stands between the quotes of a JSON string."""
    return _quoted(json.dumps(text, ensure_ascii=False)[1:-1])
