"""Sizes, durations and shares as people write them."""

from __future__ import annotations

import math
import re

MIB = 1024**2
GIB = 1024**3

_BYTES = {
    "b": 1,
    "kib": 1024,
    "mib": MIB,
    "gib": GIB,
    "tib": 1024**4,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
}
_SECONDS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_NUMBER = r"[0-9]{1,15}(?:[.,][0-9]{1,15})?|\.[0-9]{1,15}"
_QUANTITY = re.compile(rf"\s*+({_NUMBER})\s*+([a-z%]*+)\s*+", re.IGNORECASE)


def _number(text: str) -> float:
    """A number with a decimal point or comma. One like 1,536 is refused, since the comma may group thousands."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{text} can be read two ways; write {text.replace(',', '')} or {text.replace(',', '.')}")
    return float(text.replace(",", "."))


def parse_size(value: object) -> int:
    """Bytes, from text such as "1.5 GiB". Only 0 may go without a unit."""
    match = _QUANTITY.fullmatch(str(value))
    if not match:
        raise ValueError(f'{value!r} is not a size; write it like "1.5 GiB" or "128 MiB"')
    number = _number(match[1])
    unit = match[2].lower()
    if unit in _BYTES:
        return round(number * _BYTES[unit])
    if number == 0 and not unit:
        return 0
    problem = f"has the unknown unit {match[2]!r}" if unit else "has no unit"
    raise ValueError(f'{value!r} {problem}; write "{match[1]} MiB" or "{match[1]} GiB"')


def parse_bandwidth(value: object) -> float:
    """Bytes a second, from bits ("1 Gbit/s", "100 Mbps") or from a size ("110 MB/s")."""
    text = str(value).strip()
    if bits := re.fullmatch(rf"({_NUMBER})\s*([kKmMgG])(?:bit/s|bit|bps|b/s)", text):
        return _number(bits[1]) * _BYTES[f"{bits[2].lower()}b"] / 8
    if text.endswith("B/s"):
        return parse_size(text.removesuffix("/s"))
    raise ValueError(f'{value!r} is not a bandwidth; write it like "1 Gbit/s" or "110 MB/s"')


def parse_duration(value: object) -> float:
    """Seconds, from one or more parts such as "90s" or "1 h 30 min"."""
    text = str(value)
    if not re.fullmatch(rf"(?:\s*(?:{_NUMBER})\s*[a-z]+)+\s*|\s*(?:{_NUMBER})\s*", text, re.IGNORECASE):
        raise ValueError(f'{value!r} is not a duration; write it like "90 s", "10 min" or "2 h"')
    seconds = 0.0
    for digits, unit in _QUANTITY.findall(text):
        number = _number(digits)
        if unit.lower() in _SECONDS:
            seconds += number * _SECONDS[unit.lower()]
        elif number or unit:  # only 0 may go without a unit
            problem = f"has the unknown unit {unit!r}" if unit else "has no unit"
            raise ValueError(f'{value!r} {problem}; write "{digits}s" or "{digits}min"')
    return seconds


def parse_limit(value: object) -> float:
    """A bar's number: plain, a share ("80%" is 0.8) or a size (in MiB, the unit of every memory metric)."""
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match:
        digits, unit = match.groups()
        if not unit:
            return _number(digits)
        if unit == "%":
            return _number(digits) / 100
        if unit.lower() in _BYTES:
            return parse_size(value) / MIB
    raise ValueError(f'{value!r} is not a limit; write a number, a share such as "80%" or a size such as "2 GiB"')


def show_size(size: float) -> str:
    """Bytes as text for people, in GiB or MiB."""
    return f"{size / GIB:.2f} GiB" if abs(size) >= GIB else f"{size / MIB:.0f} MiB"
