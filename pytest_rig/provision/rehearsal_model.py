"""The model of a rehearsal: a tiny built-in one, with the chat templates of the model that it stands in for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import gguf

from pytest_rig.provision.models import builtin_model

_TOKENS = "tokenizer.ggml.tokens"
_WRITTEN_BY_THE_LIBRARY = ("GGUF.", "general.architecture")


def write(path: Path, spec: str, templates: Mapping[str, str], start_token: str, end_token: str) -> None:
    """Write a copy of `builtin:SPEC` that has these templates, by their keys, and these texts for its special tokens.

    With no templates, it has none, so that the server falls back as it does for the real model.
    """
    source = gguf.GGUFReader(builtin_model(spec))
    values = {key: field.contents() for key, field in source.fields.items()}
    tokens = values[_TOKENS]
    for name, text in (("bos", start_token), ("eos", end_token)):
        key = f"tokenizer.ggml.{name}_token_id"
        if text in tokens:
            values[key] = tokens.index(text)
        elif text:
            tokens[values[key]] = text

    writer = gguf.GGUFWriter(path, values["general.architecture"])
    for key, field in source.fields.items():
        if not key.startswith((*_WRITTEN_BY_THE_LIBRARY, "tokenizer.chat_template")):
            item_type = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(key, values[key], field.types[0], item_type)
    for key, text in templates.items():
        writer.add_string(key, text)
    for tensor in source.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
