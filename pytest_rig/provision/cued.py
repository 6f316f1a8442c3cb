"""A model whose logits are exact, so that no build, batch size or attention kernel can round them differently.

Left alone, it babbles: the last token chooses a fixed distribution over a few words, on which every sampler has an
effect. A cue anywhere in the prompt makes it recite that cue's script instead, and then stop.

Every weight is a small multiple of a power of two, so sums are exact in any order. The residual stream is so small
beside the norms' epsilon that each norm only multiplies by its weight. One attention head finds the cue. The
feed-forward layer has a unit for each step of each script. A second head averages the prompt, which only embeddings
and ranks can see.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from pytest_rig.provision import projector
from pytest_rig.provision.shape import Shape
from pytest_rig.provision.vocabulary import BYTES
from pytest_rig.provision.writer import Array

_ARCHITECTURE = "qwen3"  # it has a head for reranking
_CONTEXT = 8192
_HEAD = 32
"""The size of a head, and so the most cues and the number of distributions."""
_SMALL = 2.0**-24
_GATE = 128
"""SiLU gives exactly this for it, and exactly zero for its negative."""
_FIRST_PIECE_LOGIT = 64
_NEXT_PIECE_LOGIT = 256
_MARKER = re.compile(rb"<[^<>\n]{1,40}>|\[[A-Z_/]{3,30}\]")
_PIECE = re.compile(_MARKER.pattern + rb"|(?s:.)[^<\[]{0,3}")
_END_OF_A_PART = b"<|end|>"
"""Never one token: gpt-oss and similar models go on after it, but llama.cpp would take it for the end by its name."""
_INFILL_TOKENS = (b"<|fim_prefix|>", b"<|fim_suffix|>", b"<|fim_middle|>", b"<|repo_name|>", b"<|file_sep|>")

# Where each part of the residual stream begins. Two codes of a token follow: the last one's, and the next one's.
_CONSTANT = 0
_IS_CUE = 1
_OWN_CUE, _FOUND_CUE, _STATE, _AVERAGE, _CODES = range(_HEAD, 6 * _HEAD, _HEAD)


def pieces_of(text: str) -> list[bytes]:
    """Cuts a text into a script. A marker such as <think> is one piece, as in a real model.

    No piece may come twice, or be a byte with which a prompt could end. Such a part is joined to the one after it.
    """
    pieces: list[bytes] = []
    pending = b""
    for part in _PIECE.findall(text.encode()):
        pending += part
        if len(pending) > 1 and pending not in pieces and pending != _END_OF_A_PART:
            pieces.append(pending)
            pending = b""
    while pending and pieces:
        pending = pieces.pop() + pending
        if pending not in pieces:
            break
    return [*pieces, pending] if pending else pieces


class CuedModel:
    """The model, and the adapters and the projector that fit it.

    A byte's id is its value. The words follow from 256, then the end token, the start token and those of infill.
    """

    def __init__(self, words: Sequence[str], scripts: Mapping[str, Sequence[bytes]], start: str, end: str) -> None:
        """A word is a space and two letters. `scripts` go by their cues. `start` and `end` spell BOS and EOS."""
        self._words = [word.encode() for word in words]
        self._scripts = {cue.encode(): pieces for cue, pieces in scripts.items()}
        # One character would be the same token as its byte, so such a spelling gets a placeholder.
        self._end = end.encode() if len(end) > 1 else b"<|unused end|>"
        self._start = start.encode() if len(start) > 1 else b"<|unused start|>"
        self._word_starts = list(dict.fromkeys(word[:2] for word in self._words))

        tokens = [bytes([byte]) for byte in range(256)]
        tokens += [*self._words, self._end, self._start, *_INFILL_TOKENS, *self._word_starts, *self._scripts]
        tokens += itertools.chain.from_iterable(scripts.values())
        self._ids = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
        self._radix = 8 * math.ceil(math.sqrt(len(self._ids)) / 8)
        self._width = _CODES + 4 * self._radix

    def write(self, path: Path, templates: Mapping[str, str], seed: int = 0) -> None:
        """Writes the model. `templates` are chat templates by their GGUF key. `seed` chooses how it babbles."""
        header = self._header()
        for key, template in templates.items():
            header.add_string(key, template)
        weights = {"token_embd": self._embedding(), "output": self._output(seed), "cls.output": self._ranking()}
        weights |= self._attention() | self._feed_forward()
        for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
            weights[name] = np.full(self._width, 1 / _SMALL, np.float32)
        _write(path, header, {f"{name}.weight": values for name, values in weights.items()})

    def write_adapter(self, path: Path, word: int) -> None:
        """Writes a LoRA adapter that makes the word with this number likelier."""
        header = gguf.GGUFWriter(None, _ARCHITECTURE)
        header.add_type(gguf.GGUFType.ADAPTER)
        header.add_string(gguf.Keys.Adapter.TYPE, "lora")
        header.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 1.0)
        down = _zeros(1, self._width)
        down[0, _CONSTANT] = 1
        up = _zeros(len(self._ids), 1)
        up[self._ids[self._words[word]]] = 8 + 2.0**-11  # the fraction keeps it from tying with another word
        _write(path, header, {"output.weight.lora_a": down, "output.weight.lora_b": up})

    def write_projector(self, path: Path) -> None:
        """Writes a projector whose tokens are all zeros: a picture takes room in the prompt, and changes no logit."""
        projector.write(Shape("projector", layers=1, width=self._width), path)
        for tensor in gguf.GGUFReader(path, "r+").tensors:
            if tensor.name == "mm.input_projection.weight":
                tensor.data[...] = 0

    def _code(self, token: bytes) -> list[int]:
        """The two channels that stand for a token, counted from the start of a code."""
        high, low = divmod(self._ids[token], self._radix)
        return [high, self._radix + low]

    def _as_last(self, token: bytes) -> list[int]:
        return [_CODES + channel for channel in self._code(token)]

    def _as_next(self, token: bytes) -> list[int]:
        return [_CODES + 2 * self._radix + channel for channel in self._code(token)]

    def _embedding(self) -> Array:
        embedding = _zeros(len(self._ids), self._width)
        for token, number in self._ids.items():
            embedding[number, [_CONSTANT, _STATE + number % _HEAD, *self._as_last(token)]] = _SMALL
        for number, cue in enumerate(self._scripts):
            embedding[self._ids[cue], [_IS_CUE, _OWN_CUE + number]] = _SMALL
        return embedding

    def _attention(self) -> dict[str, Array]:
        query, key, value = (_zeros(2 * _HEAD, self._width) for _ in range(3))
        unturned = _HEAD // 2 - 1  # RoPE's slowest channel
        query[unturned, _CONSTANT] = _SMALL
        key[unturned, _IS_CUE] = _SMALL
        value[:_HEAD, _OWN_CUE : _OWN_CUE + _HEAD] = np.eye(_HEAD)
        value[_HEAD:, _STATE : _STATE + _HEAD] = np.eye(_HEAD)
        output = _zeros(self._width, 2 * _HEAD)
        output[_FOUND_CUE : _FOUND_CUE + _HEAD, :_HEAD] = np.eye(_HEAD) * _SMALL
        output[_AVERAGE : _AVERAGE + _HEAD, _HEAD:] = np.eye(_HEAD) * _SMALL * 8
        sharpening = np.full(_HEAD, 32 / _SMALL, np.float32)
        parts = {"q": query, "k": key, "v": value, "output": output, "q_norm": sharpening, "k_norm": sharpening}
        return {f"blk.0.attn_{name}": values for name, values in parts.items()}

    def _steps(self) -> list[tuple[list[int], bytes, int]]:
        """Each step of each script: the channels that must all be on, the token that then comes, and its logit."""
        steps = []
        for number, pieces in enumerate(self._scripts.values()):
            cue = _FOUND_CUE + number
            steps.append(([cue], pieces[0], _FIRST_PIECE_LOGIT))
            for last, following in itertools.pairwise([*pieces, self._end]):
                steps.append(([cue, *self._as_last(last)], following, _NEXT_PIECE_LOGIT))
        return steps

    @property
    def _units(self) -> int:
        return _HEAD * (len(self._steps()) // _HEAD + 1)

    def _feed_forward(self) -> dict[str, Array]:
        gate = _zeros(self._units, self._width)
        up = _zeros(self._units, self._width)
        down = _zeros(self._width, self._units)
        up[:, _CONSTANT] = 1 / _GATE
        for unit, (channels, following, logit) in enumerate(self._steps()):
            gate[unit, channels] = 2 * _GATE
            gate[unit, _CONSTANT] = _GATE - 2 * _GATE * len(channels)
            down[self._as_next(following), unit] = logit * _SMALL
        return {"blk.0.ffn_gate": gate, "blk.0.ffn_up": up, "blk.0.ffn_down": down}

    def _output(self, seed: int) -> Array:
        """In each state the words come first, then the end, then visible ASCII, and then the rest. No two tie."""
        generator = np.random.default_rng(seed)
        output = _zeros(len(self._ids), self._width)
        words = [self._ids[word] for word in self._words]
        visible = list(range(ord(" "), ord("~") + 1))
        for state in range(_STATE, _STATE + _HEAD):
            output[:, state] = -24 - np.arange(len(self._ids)) / 256
            output[visible, state] = -10 - generator.permutation(len(visible)) / 64
            output[self._ids[self._end], state] = -9
            gaps = generator.integers(64, 512, len(words)) / 1024
            output[generator.permutation(words), state] = 3 - np.cumsum(gaps)
        for token, number in self._ids.items():
            output[number, self._as_next(token)] = 1
        return output

    def _ranking(self) -> Array:
        head = _zeros(2, self._width)
        head[0, _AVERAGE : _AVERAGE + _HEAD] = np.random.default_rng(0).integers(-4, 5, _HEAD) / 4
        return head

    def _kind(self, token: bytes) -> gguf.TokenType:
        is_marker = bool(_MARKER.fullmatch(token))
        if token in (self._start, self._end) or (is_marker and token.startswith((b"<|", b"["))):
            return gguf.TokenType.CONTROL
        if is_marker or token in self._scripts:
            return gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL

    def _header(self) -> gguf.GGUFWriter:
        header = gguf.GGUFWriter(None, _ARCHITECTURE)
        header.add_context_length(_CONTEXT)
        header.add_embedding_length(self._width)
        header.add_feed_forward_length(self._units)
        header.add_block_count(1)
        header.add_head_count(2)
        header.add_key_length(_HEAD)
        header.add_value_length(_HEAD)
        header.add_rope_freq_base(1e20)
        header.add_layer_norm_rms_eps(1.0)
        header.add_classifier_output_labels(["yes", "no"])

        kinds = [self._kind(token) for token in self._ids]
        spellings = []
        for token, kind in zip(self._ids, kinds, strict=True):
            spellings.append(_spelt(token) if kind is gguf.TokenType.NORMAL else token.decode())
        header.add_tokenizer_model("gpt2")
        header.add_tokenizer_pre("gpt-2")
        header.add_token_list(spellings)
        header.add_token_types(kinds)
        merged = [*self._word_starts, *self._words]
        header.add_token_merges([f"{_spelt(token[:-1])} {_spelt(token[-1:])}" for token in merged])
        header.add_bos_token_id(self._ids[self._start])
        header.add_eos_token_id(self._ids[self._end])
        header.add_add_bos_token(True)
        return header


def _spelt(token: bytes) -> str:
    return "".join(BYTES[byte] for byte in token)


def _zeros(outputs: int, inputs: int) -> Array:
    return np.zeros((outputs, inputs), np.float32)


def _write(path: Path, header: gguf.GGUFWriter, weights: Mapping[str, Array]) -> None:
    for name, values in weights.items():
        header.add_tensor(name, values)
    with contextlib.closing(header):
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_tensors_to_file()
