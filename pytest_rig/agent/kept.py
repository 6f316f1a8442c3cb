"""A cache of the reference logits that llama-perplexity writes, which keeps those that were used last.

An entry is two files: KEY.kld holds the logits, and KEY.json describes them. The second is written last, so an entry
that has it is complete.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

_ABANDONED_AFTER = 2 * 24 * 3600
"""Seconds after which an unfinished file must be that of a run that was cut short."""


def look_up(folder: str, key: str) -> str:
    """Return an entry's description and mark the entry as used, or return "" if there is none. Makes the folder."""
    os.makedirs(folder, exist_ok=True)
    with contextlib.suppress(OSError):
        os.utime(Path(folder, f"{key}.kld"))
        return Path(folder, f"{key}.json").read_text("utf-8", "replace")
    return ""


def add(folder: str, key: str, draft: str, facts: str, most: int) -> None:
    """Make the file `draft` an entry with the description `facts`, and keep only the `most` last used entries."""
    os.replace(draft, Path(folder, f"{key}.kld"))
    Path(folder, f"{key}.json").write_text(facts, "utf-8")
    with contextlib.suppress(OSError):  # another run may be tidying too
        _remove_old_files(Path(folder), most)


def _remove_old_files(folder: Path, most: int) -> None:
    oldest_first = sorted(folder.iterdir(), key=os.path.getmtime)
    logits = [path for path in oldest_first if re.fullmatch(r"[0-9a-f]+\.kld", path.name)]
    drafts = [path for path in oldest_first if path.suffix == ".partial"]
    for path in logits[:-most]:
        path.unlink(missing_ok=True)
        path.with_suffix(".json").unlink(missing_ok=True)
    for path in drafts:
        if os.path.getmtime(path) < time.time() - _ABANDONED_AFTER:
            path.unlink(missing_ok=True)
