"""A model that recites given texts, whatever it is asked.

Each text is cut into pieces, and each piece is a token of its own with a random code. The layer is all zeros, so the
output sees only the last token's code: a piece predicts the next one, and the last one the end. Every other token
predicts all first pieces alike, so that a small logit bias chooses the text.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from pytest_rig.provision.vocabulary import BYTES
from pytest_rig.provision.writer import Array

CONTEXT = 32768
_WIDTH, _HEAD = 256, 64
_SURE, _LIKELY = 100.0, 20.0
"""Logits, of the next piece and of a first one."""
_PIECE = re.compile(rb"<[^<>\n]{1,40}>|\[[A-Z_/]{3,30}\]|(?s:.)[^<\[]{0,2}")
"""A marker is one token, as in a real model. The rest is cut short, also in the middle of characters."""
_END_OF_A_PART = b"<|end|>"
"""gpt-oss and its kin go on after it. As a token of ours, llama.cpp would take it by its name for the end."""


def _cut(text: str, taken: set[bytes]) -> list[bytes]:
    """No two tokens may read alike, so a piece that is taken grows into the next."""
    pieces, rest = [], b""
    for part in _PIECE.findall(text.encode()):
        if len(rest := rest + part) > 1 and rest not in taken:
            taken.add(rest)
            pieces.append(rest)
            rest = b""
    while rest and pieces and (rest := pieces.pop() + rest) in taken:
        pass
    taken.add(rest)
    return [*pieces, rest] if rest else pieces


def write(path: Path, texts: Sequence[str], templates: Mapping[str, str], start: str, end: str) -> list[int]:
    """`start` and `end` are how the templates spell those tokens. Returns each text's first token."""
    spelt = {name: name if len(name) > 1 else f"<unused {n}>" for n, name in enumerate([start, end])}
    controls = list(dict.fromkeys(spelt.values()))
    taken = {_END_OF_A_PART, *(control.encode() for control in controls)}
    tokens, chains = [*controls, *BYTES], []
    for pieces in (_cut(text, taken) for text in texts):
        chains.append(list(range(len(tokens), len(tokens) + len(pieces))))
        tokens += ["".join(BYTES[byte] for byte in piece) for piece in pieces]
    last = controls.index(spelt[end])

    codes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(tokens) + 1, _WIDTH))
    embedding, output = codes[:-1].copy(), np.zeros((len(tokens), _WIDTH), np.float32)
    embedding[: len(controls) + len(BYTES)] = codes[-1]
    for chain in chains:
        output[chain[0]] = codes[-1] * _LIKELY / _WIDTH
        output[chain[1:]] = codes[chain[:-1]] * _SURE / _WIDTH
        output[last] += codes[chain[-1]] * _SURE / _WIDTH

    header = _header(tokens, len(controls))
    header.add_bos_token_id(0)
    header.add_eos_token_id(last)
    for name, template in templates.items():
        header.add_string(name, template)
    weights: dict[str, Array] = {"token_embd": embedding, "output": output}
    weights |= {name: np.ones(_WIDTH, np.float32) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"):
        weights[f"blk.0.{name}"] = np.zeros((_HEAD, _WIDTH), np.float32)
    weights |= {f"blk.0.{name}": np.zeros((_WIDTH, _HEAD), np.float32) for name in ("attn_output", "ffn_down")}
    for name, values in weights.items():
        header.add_tensor(f"{name}.weight", values)
    with contextlib.closing(header):
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_tensors_to_file()
    return [chain[0] for chain in chains]


def _header(tokens: Sequence[str], controls: int) -> gguf.GGUFWriter:
    header = gguf.GGUFWriter(None, "llama")
    header.add_context_length(CONTEXT)
    header.add_embedding_length(_WIDTH)
    header.add_feed_forward_length(_HEAD)
    header.add_block_count(1)
    header.add_head_count(1)
    header.add_key_length(_HEAD)
    header.add_value_length(_HEAD)
    header.add_rope_dimension_count(_HEAD)
    header.add_layer_norm_rms_eps(1e-6)
    header.add_tokenizer_model("gpt2")
    header.add_tokenizer_pre("gpt-2")
    header.add_token_list(tokens)
    header.add_token_types([gguf.TokenType.CONTROL] * controls + [gguf.TokenType.NORMAL] * (len(tokens) - controls))
    header.add_token_merges([f"{BYTES[0]} {BYTES[0]}"])  # there must be one; with no other, a prompt is read as bytes
    header.add_add_bos_token(False)
    return header
