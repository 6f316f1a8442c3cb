"""The preset format. tests/integration/cli/test_import.py compares its reading with a real router's."""

import pytest

from pytest_rig.llama.preset import PresetError, parse_preset


def test_a_section_overrides_the_shared_settings():
    preset = parse_preset("[*]\nc = 8\nt = 2\n[a]\nctx-size = 16 ; more\n[b]\nm = /b#1", "p.ini")
    assert [(model.name, model.line, model.words) for model in preset.models] == [
        ("a", 4, ["--ctx-size", "16", "-t", "2"]),
        ("b", 6, ["-c", "8", "-t", "2", "-m", "/b"]),
    ]
    assert preset.notes == [(7, "as in llama.cpp, the value of m ends at its #")]


def test_a_line_that_llama_cpp_refuses_is_named():
    with pytest.raises(PresetError, match=r"p\.ini:2: is neither"):
        parse_preset("[a]\n--jinja", "p.ini")
