"""`builtin:tiny` and its hybrid, sliding-window and MoE forms: random weights, scaled so that faults show in the text.

With a usual initialisation attention averages the context away, and greedy output is a short loop that
ignores the prompt. Here attention is sharp and weighs as much as the current token, so each word depends on what came
before and where; but not so sharp that rounding is amplified into what looks like a fault.

Channel 0 of the residual stream is a constant: the embedding sets it and no layer writes to it. The output
matrix uses it as a bias, which keeps every token but the vocabulary's words from being sampled.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from pytest_rig.provision.shape import ATTENTION_INTERVAL, Shape
from pytest_rig.provision.vocabulary import MADE_UP
from pytest_rig.provision.writer import Array, Tensor, write_gguf

_SHARPNESS = 5.0
"""Standard deviation of attention scores."""
_MIXING = 1.0
"""What all layers' attention adds to the residual stream, where the embedding adds 1."""
_LOGIT_SPREAD = 3.0
_NO_REPEAT = 15.0
"""How hard a token votes against itself as the next one. Without it, repetition feeds on itself."""
_MUTED_LOGIT = -60.0
_CONV_KERNEL = 4
_WINDOW = 64
_EXPERTS = 4
_EXPERTS_USED = 2
_ARCHITECTURES = {"tiny": "llama", "tiny-moe": "llama", "tiny-hybrid": "qwen35", "tiny-swa": "gemma3"}


def write(shape: Shape, path: Path) -> None:
    """Write the random model that the shape names."""
    model = _RandomModel(shape)
    write_gguf(path, model.header(), list(model.tensors()), f"builtin:{shape.name}")


class _RandomModel:
    """The header and the tensors of one random model."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.is_hybrid = shape.name == "tiny-hybrid"
        self.is_gemma = shape.name == "tiny-swa"  # the architecture that gives it a sliding window
        self.has_experts = shape.name == "tiny-moe"
        self.width = shape.width
        # CUDA's flash attention has kernels for both sizes, and both hold whole blocks of a quantised KV cache.
        self.head_size = 64 if shape.width < 1024 else 128
        self.heads = shape.width // self.head_size
        self.kv_heads = self.heads // 4 if self.heads % 8 == 0 else self.heads
        self.ffn_width = 2 * shape.width

    def header(self) -> gguf.GGUFWriter:
        header = gguf.GGUFWriter(None, _ARCHITECTURES[self.shape.name])
        header.add_name(self.shape.name)
        header.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        header.add_context_length(self.shape.ctx)
        header.add_embedding_length(self.width)
        header.add_feed_forward_length(self.ffn_width)
        header.add_block_count(self.shape.layers)
        header.add_head_count(self.heads)
        header.add_head_count_kv(self.kv_heads)
        header.add_layer_norm_rms_eps(1e-6)
        header.add_rope_freq_base(10000.0)
        header.add_rope_dimension_count(self.head_size)
        if self.is_hybrid:
            pairs = self.head_size // 2
            # Its RoPE divides a head's pairs of channels among three axes.
            header.add_rope_dimension_sections([(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0])
            header.add_uint32("qwen35.full_attention_interval", ATTENTION_INTERVAL)
            header.add_ssm_conv_kernel(_CONV_KERNEL)
            header.add_ssm_inner_size(self.width)
            header.add_ssm_state_size(self.head_size)
            header.add_ssm_time_step_rank(self.heads)
            header.add_ssm_group_count(self.heads)
        if self.is_gemma:
            header.add_sliding_window(_WINDOW)
        if self.has_experts:
            header.add_expert_count(_EXPERTS)
            header.add_expert_used_count(_EXPERTS_USED)
        MADE_UP.add_to(header)
        return header

    def tensors(self) -> Iterator[Tensor]:
        """Every tensor, in the order of the file."""
        embedding = self._matrix("token_embd", len(MADE_UP.tokens), self.width, gain=math.sqrt(self.width))
        with_constant = _with_slice_set(embedding, np.s_[:, 0], 1.0)
        if self.is_gemma:  # it multiplies its embedding by the root of its width
            yield replace(with_constant, values=lambda: with_constant.values() / math.sqrt(self.width))
        else:
            yield with_constant

        for layer in range(self.shape.layers):
            block = f"blk.{layer}"
            yield _constant(f"{block}.attn_norm.weight", self.width, 1.0)
            if self.is_hybrid and (layer + 1) % ATTENTION_INTERVAL != 0:
                yield from self._recurrence(block)
            else:
                yield from self._attention(block)
            yield from self._feed_forward(block)

        yield _constant("output_norm.weight", self.width, 1.0)
        scores = self._matrix("output", len(MADE_UP.tokens), self.width, gain=_LOGIT_SPREAD)
        output = replace(scores, values=lambda: scores.values() - _NO_REPEAT / self.width * embedding.values())
        first_word = len(MADE_UP.tokens) - len(MADE_UP.words)
        yield _with_slice_set(output, np.s_[:first_word, 0], _MUTED_LOGIT)

    def _attention(self, block: str) -> Iterator[Tensor]:
        """The tensors of one layer's attention."""
        if self.is_hybrid or self.is_gemma:
            # These normalise their queries and keys, so the sharpness must be in the norm.
            query_width = 2 * self.width if self.is_hybrid else self.width  # the hybrid has a gate beside each query
            yield self._matrix(f"{block}.attn_q", query_width, self.width)
            yield _constant(f"{block}.attn_q_norm.weight", self.head_size, _SHARPNESS)
            yield _constant(f"{block}.attn_k_norm.weight", self.head_size, 1.0)
        else:
            yield self._matrix(f"{block}.attn_q", self.width, self.width, gain=_SHARPNESS)
        kv_width = self.kv_heads * self.head_size
        yield self._matrix(f"{block}.attn_k", kv_width, self.width)
        yield self._matrix(f"{block}.attn_v", kv_width, self.width)
        # The hybrid's gate halves what its attention adds, and it has few such layers.
        gain = 3 * _MIXING if self.is_hybrid else _MIXING
        yield self._into_residual(f"{block}.attn_output", self.width, gain)

    def _recurrence(self, block: str) -> Iterator[Tensor]:
        """The tensors that a recurrent layer of the hybrid has in place of attention."""
        yield self._matrix(f"{block}.attn_qkv", 3 * self.width, self.width)
        yield self._matrix(f"{block}.attn_gate", self.width, self.width)
        convolution = self._matrix(f"{block}.ssm_conv1d", 3 * self.width, _CONV_KERNEL)
        yield replace(convolution, kind=gguf.GGMLQuantizationType.F32)
        yield self._matrix(f"{block}.ssm_alpha", self.heads, self.width)
        yield self._matrix(f"{block}.ssm_beta", self.heads, self.width)
        yield _constant(f"{block}.ssm_dt.bias", self.heads, 0.0)
        # Decay per token: the first head forgets within tens of tokens, the last hardly at all.
        yield Tensor(f"{block}.ssm_a", (self.heads,), lambda: -np.geomspace(0.05, 0.001, self.heads))
        yield _constant(f"{block}.ssm_norm.weight", self.head_size, 1.0)
        yield self._into_residual(f"{block}.ssm_out", self.width, 1.0)

    def _feed_forward(self, block: str) -> Iterator[Tensor]:
        """The tensors of one layer that follow its attention or recurrence."""
        norm = "post_attention_norm" if self.is_hybrid else "ffn_norm"
        yield _constant(f"{block}.{norm}.weight", self.width, 1.0)
        parts = [
            self._matrix(f"{block}.ffn_gate", self.ffn_width, self.width),
            self._matrix(f"{block}.ffn_up", self.ffn_width, self.width),
            self._into_residual(f"{block}.ffn_down", self.ffn_width, 1.0),
        ]
        if self.has_experts:
            yield from map(_as_experts, parts)
            router = self._matrix(f"{block}.ffn_gate_inp", _EXPERTS, self.width)
            yield replace(router, kind=gguf.GGMLQuantizationType.F32)
        else:
            yield from parts
        if self.is_gemma:  # with weights of 1, its extra norms would undo the scaling by depth
            for norm in ("post_attention_norm", "post_ffw_norm"):
                yield _constant(f"{block}.{norm}.weight", self.width, _MIXING / math.sqrt(2 * self.shape.layers))

    def _into_residual(self, name: str, inputs: int, gain: float) -> Tensor:
        """A matrix whose output is added to the residual stream, but for the constant in channel 0.

        It is scaled by the number of layers, so that a deep model behaves like a shallow one.
        """
        matrix = self._matrix(name, self.width, inputs, gain / math.sqrt(self.shape.layers))
        return _with_slice_set(matrix, np.s_[0, :], 0.0)

    def _matrix(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
        """A random matrix that turns inputs of typical size 1 into outputs of typical size `gain`."""

        def values() -> Array:
            # Each matrix has a random stream of its own, so it can be computed again, and in any order.
            generator = np.random.default_rng([self.shape.seed, zlib.crc32(name.encode())])
            matrix = generator.random((outputs, inputs), dtype=np.float32)
            matrix -= 0.5
            matrix *= gain * math.sqrt(12 / inputs)  # a uniform draw has a variance of 1/12
            return matrix

        return Tensor(f"{name}.weight", (outputs, inputs), values, gguf.GGMLQuantizationType.F16)


def _as_experts(matrix: Tensor) -> Tensor:
    """A stack of one matrix for each expert: this matrix, with its inputs rotated by another amount."""

    def values() -> Array:
        first = matrix.values()
        return np.stack([np.roll(first, expert, axis=1) for expert in range(_EXPERTS)])

    return Tensor(matrix.name.replace(".weight", "_exps.weight"), (_EXPERTS, *matrix.shape), values, matrix.kind)


def _constant(name: str, size: int, value: float) -> Tensor:
    """A vector with the same value everywhere."""
    return Tensor(name, (size,), lambda: np.full(size, value, np.float32))


def _with_slice_set(tensor: Tensor, where: tuple[int | slice, int | slice], value: float) -> Tensor:
    """A copy of the matrix, in which the elements at `where` have this value."""

    def values() -> Array:
        matrix = tensor.values()
        matrix[where] = value
        return matrix

    return replace(tensor, values=values)
