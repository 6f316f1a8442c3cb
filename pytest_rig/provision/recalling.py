"""`builtin:tiny-recall`: weights that are set, not trained, so that it continues a text as it continued before.

Every token has a code of plus and minus ones. The residual stream holds a constant, the codes of the latest tokens,
and a place for the answer.

- In the first layer, head j attends to the token j places back, and copies its code.
- In the last layer, one head finds the place that followed the same few tokens as the present one, and copies the
  code that it finds there into the answer.
- Layers between them, and all feed-forward weights, are zero.

So a right answer needs the KV cache of the very place at which the marker was said, however far back that is.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import gguf
import numpy as np

from pytest_rig.provision.shape import Shape
from pytest_rig.provision.vocabulary import Vocabulary
from pytest_rig.provision.writer import Array, Tensor, write_gguf

_PLACES = "attic cellar kitchen garden stable tower cabin office library workshop chapel garage"
VOCABULARY = Vocabulary([*_PLACES.split(), "door", "locker", "is", '"'])
"""The words by which one marker's question differs from another's. Each must be one token, to lie within the match."""

_WIDTH = 128
_HEAD_SIZE = 128
_CODE_SIZE = 16
_MATCH_WEIGHTS = (8.0, 7.0, 6.0, 5.0, 4.0)
"""The weight of each of the latest tokens, the newest first. One that differs costs at least 8 times its weight."""
_HEADS = len(_MATCH_WEIGHTS)
_ROPE_BASE = 1e20
"""So large that RoPE does not rotate the upper part of a head, where codes are matched, at any depth."""
_POSITION_WEIGHTS = np.array([60.0] * 2 + [30.0] * 14)
"""The weight of each of the pairs of channels that RoPE does rotate. A neighbour of the wanted place scores 35 less."""
_CERTAINTY = 1.0
"""The answer's logit lies at least 8 times this above any other."""
_MUTED_LOGIT = -60.0
_ANSWER = slice(_WIDTH - _CODE_SIZE, _WIDTH)
"""The channels of the residual stream that hold the code of the next token."""


def _code_of(back: int) -> slice:
    """Where the residual stream keeps the code of the token that many places back. Channel 0 is the constant."""
    return slice(1 + back * _CODE_SIZE, 1 + (back + 1) * _CODE_SIZE)


def _codes(count: int) -> Array:
    """So many rows of plus and minus ones, any two of which differ in four places or more.

    They are words of the extended Hamming code: an even number of bits is set, and those bits' positions XOR to zero.
    """
    words = []
    for number in range(1 << _CODE_SIZE):
        if number.bit_count() % 2:
            continue
        bits = [(number >> position) & 1 for position in range(_CODE_SIZE)]
        set_positions = [position for position, bit in enumerate(bits) if bit]
        if reduce(operator.xor, set_positions, 0) == 0:
            words.append(bits)
    chosen = np.random.default_rng(0).permutation(words)[:count]
    return np.where(chosen, 1.0, -1.0)


def write(shape: Shape, path: Path) -> None:
    """Write the model. Only the shape's layers and context matter."""
    header = gguf.GGUFWriter(None, "llama")
    header.add_name(shape.name)
    header.add_file_type(gguf.LlamaFileType.ALL_F32)
    header.add_context_length(shape.ctx)
    header.add_embedding_length(_WIDTH)
    header.add_feed_forward_length(_WIDTH)
    header.add_block_count(shape.layers)
    header.add_head_count(_HEADS)
    header.add_head_count_kv(1)
    header.add_key_length(_HEAD_SIZE)
    header.add_value_length(_HEAD_SIZE)
    header.add_layer_norm_rms_eps(1e-6)
    header.add_rope_freq_base(_ROPE_BASE)
    header.add_rope_dimension_count(_HEAD_SIZE)
    VOCABULARY.add_to(header)
    tensors = [_tensor(f"{name}.weight", values) for name, values in _weights(shape.layers)]
    write_gguf(path, header, tensors, f"builtin:{shape.name}")


def _tensor(name: str, values: Array) -> Tensor:
    return Tensor(name, values.shape, lambda: values.astype(np.float32))


def _weights(layers: int) -> Iterator[tuple[str, Array]]:
    """Each tensor's name and values, in the order of the file."""
    codes = _codes(len(VOCABULARY.tokens))
    embedding = np.zeros((len(codes), _WIDTH))
    embedding[:, 0] = 1
    embedding[:, _code_of(0)] = codes
    yield "token_embd", embedding

    for layer in range(layers):
        attention = _Attention()
        if layer == 0:
            attention.look_back()
        elif layer == layers - 1:
            attention.match()
        codes_in_stream = 1 if layer == 0 else 1 + _HEADS
        yield f"blk.{layer}.attn_norm", _undo_norm(codes_in_stream)
        # The factor cancels the one by which attention divides its scores.
        yield f"blk.{layer}.attn_q", math.sqrt(_HEAD_SIZE) * attention.queries.reshape(-1, _WIDTH)
        yield f"blk.{layer}.attn_k", attention.key
        yield f"blk.{layer}.attn_v", attention.value
        yield f"blk.{layer}.attn_output", attention.outputs.reshape(_WIDTH, -1)
        yield f"blk.{layer}.ffn_norm", np.ones(_WIDTH)
        for part in ("gate", "up", "down"):
            yield f"blk.{layer}.ffn_{part}", np.zeros((_WIDTH, _WIDTH))

    output = np.zeros((len(codes), _WIDTH))
    output[:, 0] = [0 if VOCABULARY.is_plain_text(token) else _MUTED_LOGIT for token in VOCABULARY.tokens]
    output[:, _ANSWER] = _CERTAINTY * codes
    yield "output_norm", _undo_norm(2 + _HEADS)  # the token's own code, those before it, and the answer
    yield "output", output


def _undo_norm(codes: int) -> Array:
    """The weights of an RMS norm that leave unchanged a residual stream with the constant and so many codes."""
    return np.full(_WIDTH, math.sqrt((1 + codes * _CODE_SIZE) / _WIDTH))


class _Attention:
    """One layer's attention weights, which add nothing until `look_back` or `match` has set them.

    All heads share one key and one value. The value is the token's own code.
    """

    def __init__(self) -> None:
        self.queries = np.zeros((_HEADS, _HEAD_SIZE, _WIDTH))
        self.key = np.zeros((_HEAD_SIZE, _WIDTH))
        self.value = np.zeros((_HEAD_SIZE, _WIDTH))
        self.value[:_CODE_SIZE, _code_of(0)] = np.eye(_CODE_SIZE)
        self.outputs = np.zeros((_WIDTH, _HEADS, _HEAD_SIZE))

    def look_back(self) -> None:
        """Make each head copy the code of the token a fixed number of places back.

        The key is a constant, and a head's query is that key rotated back by as many RoPE steps as it is to look.
        """
        pair_starts = 2 * np.arange(len(_POSITION_WEIGHTS))
        angles_per_step = _ROPE_BASE ** (-pair_starts / _HEAD_SIZE)
        self.key[pair_starts, 0] = 1
        for head in range(_HEADS):
            back = head + 1
            self.queries[head, pair_starts, 0] = _POSITION_WEIGHTS * np.cos(back * angles_per_step)
            self.queries[head, pair_starts + 1, 0] = -_POSITION_WEIGHTS * np.sin(back * angles_per_step)
            self.outputs[_code_of(back), head, :_CODE_SIZE] = np.eye(_CODE_SIZE)

    def match(self) -> None:
        """Make the first head attend to the token that followed the latest tokens before, and copy it as the answer."""
        for back, weight in enumerate(_MATCH_WEIGHTS):
            unrotated = slice(_HEAD_SIZE - (back + 1) * _CODE_SIZE, _HEAD_SIZE - back * _CODE_SIZE)
            self.queries[0, unrotated, _code_of(back)] = weight * np.eye(_CODE_SIZE)
            self.key[unrotated, _code_of(back + 1)] = np.eye(_CODE_SIZE)
        self.outputs[_ANSWER, 0, :_CODE_SIZE] = np.eye(_CODE_SIZE)
