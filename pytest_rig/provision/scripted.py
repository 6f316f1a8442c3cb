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
_WIDTH = 256
_HEAD_SIZE = 64
_NEXT_PIECE_LOGIT = 100.0
_FIRST_PIECE_LOGIT = 20.0
_PIECE = re.compile(rb"<[^<>\n]{1,40}>|\[[A-Z_/]{3,30}\]|(?s:.)[^<\[]{0,2}")
"""A marker such as <think> or [INST] is one piece, as in a real model. The rest is cut into up to three bytes."""
_END_OF_A_PART = b"<|end|>"
"""Never one token: gpt-oss and similar models go on after it, but llama.cpp would take it for the end by its name."""


def write(path: Path, texts: Sequence[str], templates: Mapping[str, str], start: str, end: str) -> list[int]:
    """Write a model that recites these texts, and return the id of each text's first token.

    `templates` are chat templates by their GGUF key. `start` and `end` are how they spell the BOS and EOS tokens.
    """
    # One character would be the same token as its byte, so such a spelling gets a placeholder.
    spellings = {}
    for number, name in enumerate([start, end]):
        spellings[name] = name if len(name) > 1 else f"<unused {number}>"
    controls = list(dict.fromkeys(spellings.values()))
    end_id = controls.index(spellings[end])

    tokens = [*controls, *BYTES]
    prompt_tokens = len(tokens)
    taken = {_END_OF_A_PART, *(control.encode() for control in controls)}
    chains = []
    for text in texts:
        chain = []
        for piece in _cut(text, taken):
            chain.append(len(tokens))
            tokens.append("".join(BYTES[byte] for byte in piece))
        chains.append(chain)

    header = _header(tokens, len(controls))
    header.add_bos_token_id(0)
    header.add_eos_token_id(end_id)
    for key, template in templates.items():
        header.add_string(key, template)
    for name, values in _weights(len(tokens), prompt_tokens, chains, end_id).items():
        header.add_tensor(f"{name}.weight", values)
    with contextlib.closing(header):
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_tensors_to_file()
    return [chain[0] for chain in chains]


def _cut(text: str, taken: set[bytes]) -> list[bytes]:
    """Cut a text into pieces that can be tokens, and add them to `taken`.

    No two tokens may be spelt alike. So a part that is taken, or is a single byte, is joined to the part after it.
    """
    pieces = []
    pending = b""
    for part in _PIECE.findall(text.encode()):
        pending += part
        if len(pending) > 1 and pending not in taken:
            taken.add(pending)
            pieces.append(pending)
            pending = b""
    if not pending:
        return pieces
    # Nothing follows the last part, so it is joined to the pieces before it until it is new.
    while pieces:
        pending = pieces.pop() + pending
        if pending not in taken:
            break
    taken.add(pending)
    return [*pieces, pending]


def _weights(token_count: int, prompt_tokens: int, chains: Sequence[list[int]], end_id: int) -> dict[str, Array]:
    """The tensors by name. Each chain is the ids of one text's pieces.

    The first `prompt_tokens` ids are those of which a prompt is made, and they all share one code.
    """
    codes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (token_count + 1, _WIDTH))
    prompt_code = codes[-1]
    embedding = codes[:-1].copy()
    embedding[:prompt_tokens] = prompt_code
    # A token's row of the output is the code that it follows. A code times itself is _WIDTH.
    output = np.zeros((token_count, _WIDTH), np.float32)
    for chain in chains:
        output[chain[0]] = prompt_code * _FIRST_PIECE_LOGIT / _WIDTH
        output[chain[1:]] = codes[chain[:-1]] * _NEXT_PIECE_LOGIT / _WIDTH
        output[end_id] += codes[chain[-1]] * _NEXT_PIECE_LOGIT / _WIDTH

    weights: dict[str, Array] = {"token_embd": embedding, "output": output}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        weights[name] = np.ones(_WIDTH, np.float32)
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"):
        weights[f"blk.0.{name}"] = np.zeros((_HEAD_SIZE, _WIDTH), np.float32)
    for name in ("attn_output", "ffn_down"):
        weights[f"blk.0.{name}"] = np.zeros((_WIDTH, _HEAD_SIZE), np.float32)
    return weights


def _header(tokens: Sequence[str], controls: int) -> gguf.GGUFWriter:
    """The header of a model with one layer and these tokens, of which the first `controls` are control tokens."""
    header = gguf.GGUFWriter(None, "llama")
    header.add_context_length(CONTEXT)
    header.add_embedding_length(_WIDTH)
    header.add_feed_forward_length(_HEAD_SIZE)
    header.add_block_count(1)
    header.add_head_count(1)
    header.add_key_length(_HEAD_SIZE)
    header.add_value_length(_HEAD_SIZE)
    header.add_rope_dimension_count(_HEAD_SIZE)
    header.add_layer_norm_rms_eps(1e-6)
    header.add_tokenizer_model("gpt2")
    header.add_tokenizer_pre("gpt-2")
    header.add_token_list(tokens)
    header.add_token_types([gguf.TokenType.CONTROL] * controls + [gguf.TokenType.NORMAL] * (len(tokens) - controls))
    header.add_token_merges([f"{BYTES[0]} {BYTES[0]}"])  # there must be one; with no other, a prompt is read as bytes
    header.add_add_bos_token(False)
    return header
