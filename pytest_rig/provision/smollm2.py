"""`builtin:smollm2`: a real chat model, downloaded by name and converted to Q8_0 without torch."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 of the weights)
import numpy as np
from safetensors import safe_open

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.progress import say
from pytest_rig.provision.writer import Array, Tensor, write_gguf

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def download() -> Path:
    """Download the model's files into the Hugging Face cache, and return their folder. Raises InputError."""
    from huggingface_hub import snapshot_download

    say(f"Downloading {REPOSITORY} (270 MB)")
    advice = "check the connection to huggingface.co (or HF_ENDPOINT), or use builtin:tiny, which needs no download"
    try:
        folder = Path(snapshot_download(REPOSITORY, allow_patterns=list(_FILES)))
    except Exception as error:  # the hub passes on the errors of whichever HTTP library its version uses
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot download {REPOSITORY}: {reason}\n{advice}") from error
    missing = [name for name in _FILES if not (folder / name).is_file()]
    if missing:
        raise InputError(f"the download of {REPOSITORY} lacks {', '.join(missing)}; {advice}")
    return folder


def convert(folder: Path, path: Path) -> None:
    """Write the downloaded model in `folder` as a GGUF file, with its matrices in Q8_0."""
    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_bytes())
    header = _header(config)
    _add_tokenizer(header, config, tokenizer)
    header.add_chat_template(tokenizer_config["chat_template"])

    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(folder / "model.safetensors", framework="numpy") as weights:

        def read(key: str) -> Array:
            values: Array = weights.get_tensor(key).astype(np.float32)
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                return _interleave(values, head_size)
            return values

        tensors = []
        for key in sorted(weights.keys()):
            shape = tuple(weights.get_slice(key).get_shape())
            kind = gguf.GGMLQuantizationType.Q8_0 if len(shape) == 2 else gguf.GGMLQuantizationType.F32
            name = gguf_names[key.removesuffix(".weight")]
            tensors.append(Tensor(f"{name}.weight", shape, partial(read, key), kind))
        write_gguf(path, header, tensors, "builtin:smollm2")


def _interleave(matrix: Array, head_size: int) -> Array:
    """The matrix with the rows of each head reordered from two halves to interleaved pairs.

    RoPE in Transformers pairs row i of a head with row i + half, and in llama.cpp it pairs neighbours.
    """
    halves = matrix.reshape(-1, 2, head_size // 2, matrix.shape[1])
    return halves.swapaxes(1, 2).reshape(matrix.shape)


def _header(config: dict[str, Any]) -> gguf.GGUFWriter:
    """A GGUF header with the sizes in the model's config.json."""
    header = gguf.GGUFWriter(None, "llama")
    header.add_name(REPOSITORY.partition("/")[2])
    header.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    header.add_context_length(config["max_position_embeddings"])
    header.add_embedding_length(config["hidden_size"])
    header.add_feed_forward_length(config["intermediate_size"])
    header.add_block_count(config["num_hidden_layers"])
    header.add_head_count(config["num_attention_heads"])
    header.add_head_count_kv(config["num_key_value_heads"])
    header.add_layer_norm_rms_eps(config["rms_norm_eps"])
    header.add_rope_freq_base(config["rope_theta"])
    return header


def _add_tokenizer(header: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    """Add the tokens and merges of the model's tokenizer.json to the header."""
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=lambda token: ids[token])
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    header.add_tokenizer_model("gpt2")
    header.add_tokenizer_pre("smollm")
    header.add_token_list(tokens)
    header.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    merges = tokenizer["model"]["merges"]  # each is "a b" in older files, and ["a", "b"] in newer ones
    header.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    header.add_bos_token_id(config["bos_token_id"])
    header.add_eos_token_id(config["eos_token_id"])
    header.add_add_bos_token(False)
