"""llama.cpp's preset files as launches. The format itself is in `llama/preset.py`."""

from __future__ import annotations

from pytest_rig.llama.preset import PresetError, parse_preset
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Program


def programs_in(source: Source) -> list[Program]:
    """Return one start of llama-server for each model of a preset, and note its surprising lines on the source."""
    try:
        preset = parse_preset(source.text, str(source.path))
    except PresetError as error:
        raise source.refuse(error.line, error.problem) from None
    for line, note in preset.notes:
        source.note(line, note)
    return [Program(source, model.line, model.words, title=model.name) for model in preset.models]
