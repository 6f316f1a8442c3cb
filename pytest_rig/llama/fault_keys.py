"""Names the fault that a log shows, in words that stay the same from build to build and from run to run.

A key keeps what the program's source says: a file's base name, an asserted expression, the fixed words of a message.
It drops what varies: line numbers, folders, addresses, values and quoted text.

    assert[llama-kv-cache.cpp: n_tokens > 0]
    abort[ggml-rpc.cpp: fatal error]
    exception[std::runtime_error: invalid diff]
    gpu-fault[cuda error misaligned address]

Where the log says nothing, the runtime gives the key: `signal=sigsegv`, `status=3` or `oom-killer` for an end, and
`no-progress`, `frozen`, `silent-at-boot` or `boot-timeout[the model to load]` for a stall.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_rig.llama.reading import Reading
from pytest_rig.llama.signs import KINDS, Sign

_LONGEST_TEXT = 120
_FILE = r"(?P<file>[\w+-][\w.+-]*\.(?:cc?|[ch]pp|cuh?|h|mm?))"

# In order: ggml today, older ggml, glibc, macOS and Windows, and musl.
_ASSERTIONS = (
    re.compile(_FILE + r":\d+: (?:GGML|LLAMA)_ASSERT\((?P<expression>.*)\) failed"),
    re.compile(r"(?:GGML|LLAMA)_ASSERT: .*?" + _FILE + r":\d+: (?P<expression>.*)"),
    re.compile(_FILE + r":\d+: .*Assertion [`'](?P<expression>.*)' failed"),
    re.compile(r"Assertion failed: (?P<expression>.*?), (?:function .*, )?file .*?" + _FILE + r", line \d+"),
    re.compile(r"Assertion failed: (?P<expression>.*) \(.*?" + _FILE + r": \w+: \d+\)"),
)
_ABORT = re.compile(_FILE + r":\d+: (?P<text>.*)")
_ABORT_IN_ANY_FILE = re.compile(r"\S*?" + _FILE + r":\d+: ")
_EXCEPTION_TYPE = re.compile(r"(?:throwing an instance of '|exception of type )([\w:]+\w)")
_EXCEPTION_TEXT = re.compile(r"(?:\bwhat\(\): +|exception of type \S+: )(.*)")

_QUOTED = re.compile(r"""(?<!\w)(?:'.*?(?:'|$)|".*?(?:"|$)|`.*?(?:[`']|$))""")
_PATH_OR_ADDRESS = re.compile(r"\S*[/\\]\S*|\S+:\d+\b")
_WORD = re.compile(r"(?<![\w.])[A-Za-z_][\w:-]*")


def _fixed_words(text: str) -> str:
    """Return a message in lower case, without its quoted text, paths, addresses, numbers and punctuation."""
    text = _QUOTED.sub(" ", text)
    text = _PATH_OR_ADDRESS.sub(" ", text)
    words = [word.rstrip(":") for word in _WORD.findall(text)]
    return " ".join(words).lower()[:_LONGEST_TEXT].rstrip()


def _opening_words(text: str) -> str:
    """Return the fixed words of an error's text up to its first colon, after which it may repeat a request."""
    first_line = text.strip().partition("\n")[0]
    return _fixed_words(first_line.partition(": ")[0])


def key_in_log(reading: Reading, sign: Sign | None) -> str | None:
    """Return the key of the fault that ended a process, or None if its log does not say which fault that was.

    `sign` is the most telling sign in `reading`. Both it and the abort count where there are both, because one
    abort can serve many faults: every CUDA error aborts at the same place.
    """
    parts = []
    if sign and sign.kind.role != "end" and sign.kind is not KINDS["abort"]:
        parts.append(_sign_key(sign))
    if abort := _abort_key(_abort_lines(reading)):
        parts.append(abort)
    elif sign and sign.kind is KINDS["abort"]:
        parts.append(_sign_key(sign))
    return " ".join(parts) or None


def _abort_lines(reading: Reading) -> list[str]:
    """Return the lines in which the process may have said why it aborted, the earliest first."""
    lines = [reading.crash_line] if reading.crash_line else []
    for sign in reading.signs:
        if sign.kind is KINDS["abort"]:
            lines += sign.lines
    # signs.toml knows an abort by the names of llama.cpp's files. In any other file, it is among the last lines.
    lines += [line for line in reading.tail if _ABORT_IN_ANY_FILE.match(line)]
    return lines


def _abort_key(lines: Sequence[str]) -> str | None:
    """Return the key of the first assertion, abort or uncaught exception in these lines, if there is one."""
    for line in lines:
        for pattern in _ASSERTIONS:
            if assertion := pattern.search(line):
                # The expression is source text, so its numbers are no values and stay.
                expression = " ".join(assertion["expression"].split())
                return f"assert[{assertion['file']}: {expression}]".lower()
        if abort := _ABORT.search(line):
            return f"abort[{abort['file'].lower()}: {_fixed_words(abort['text'])}]"

    text = "\n".join(lines)
    exception_type = _EXCEPTION_TYPE.search(text)
    if exception_type is None:
        return None
    exception_text = _EXCEPTION_TEXT.search(text)
    if exception_text is None:
        return f"exception[{exception_type[1].lower()}]"
    return f"exception[{exception_type[1].lower()}: {_opening_words(exception_text[1])}]"


def _sign_key(sign: Sign) -> str:
    """Return the kind of a sign with the fixed words of its first line, which leave out the logger's prefix."""
    if sign.kind.is_from_rig:
        return f"pattern[{sign.kind.pattern}]"
    line = sign.lines[0]
    match = re.search(sign.kind.pattern, line)
    start = match.start() if match else 0
    return f"{sign.kind.name}[{_fixed_words(line[start:])}]"
