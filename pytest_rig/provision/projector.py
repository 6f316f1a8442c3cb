"""`builtin:tiny-projector`: a vision encoder with random weights, which makes 16 tokens of an image."""

from __future__ import annotations

import functools
import math
from pathlib import Path

import gguf
import numpy as np

from pytest_rig.provision.shape import Shape
from pytest_rig.provision.writer import Array, Tensor, write_gguf

# In pixels.
_IMAGE_SIZE = 64
_PATCH_SIZE = 8
_POOLING = 2
"""A square of this many patches on each side becomes one token."""
_WIDTH = 64


def write(shape: Shape, path: Path) -> None:
    """Write a projector for a model of the shape's width."""
    generator = np.random.default_rng(shape.seed)
    tensors = []
    for name, size in _tensor_sizes(shape).items():
        tensors.append(Tensor(f"{name}.weight", size, functools.partial(_weights, generator, size)))
    write_gguf(path, _header(shape), tensors, f"builtin:{shape.name}")


def _header(shape: Shape) -> gguf.GGUFWriter:
    header = gguf.GGUFWriter(None, "clip")
    header.add_name(shape.name)
    header.add_clip_has_vision_encoder(True)
    header.add_clip_projector_type(gguf.VisionProjectorType.GEMMA3)
    header.add_vision_image_size(_IMAGE_SIZE)
    header.add_vision_patch_size(_PATCH_SIZE)
    header.add_vision_projector_scale_factor(_POOLING)
    header.add_vision_embedding_length(_WIDTH)
    header.add_vision_feed_forward_length(2 * _WIDTH)
    header.add_vision_projection_dim(shape.width)
    header.add_vision_block_count(shape.layers)
    header.add_vision_head_count(1)
    header.add_vision_attention_layernorm_eps(1e-6)
    header.add_vision_use_gelu(True)
    header.add_vision_image_mean([0.5] * 3)
    header.add_vision_image_std([0.5] * 3)
    return header


def _tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Each tensor's dimensions by its name, in the order of the file."""
    patches = (_IMAGE_SIZE // _PATCH_SIZE) ** 2
    sizes: dict[str, tuple[int, ...]] = {
        "v.patch_embd": (_WIDTH, 3, _PATCH_SIZE, _PATCH_SIZE),
        "v.position_embd": (patches, _WIDTH),
        "mm.soft_emb_norm": (_WIDTH,),
        "mm.input_projection": (_WIDTH, shape.width),
    }
    for layer in range(shape.layers):
        block = f"v.blk.{layer}"
        for part in ("q", "k", "v", "out"):
            sizes[f"{block}.attn_{part}"] = (_WIDTH, _WIDTH)
        sizes[f"{block}.ffn_up"] = (2 * _WIDTH, _WIDTH)
        sizes[f"{block}.ffn_down"] = (_WIDTH, 2 * _WIDTH)
    return sizes


def _weights(generator: np.random.Generator, size: tuple[int, ...]) -> Array:
    """Random weights that keep the scale of their input, or ones for a norm, which has one dimension."""
    # A norm takes its draw too. Skipping it would change all later tensors, and so the bytes of cached files.
    drawn = generator.standard_normal(size, np.float32)
    if len(size) == 1:
        return np.ones(size, np.float32)
    inputs = math.prod(size[1:])
    return drawn / math.sqrt(inputs)
