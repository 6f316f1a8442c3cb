"""The files and folders that a llama.cpp command reads and writes, by the flags and variables that name them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_rig.llama.flags import Flags

MODELS = ("--mmproj", "--spec-draft-model", "--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled")
"""Flags that name a GGUF file other than the main model."""
TEXTS = (
    "--chat-template-file",
    "--api-key-file",
    "--grammar-file",
    "--json-schema-file",
    "--lookup-cache-static",
    "--ui-config-file",
    "--ssl-key-file",
    "--ssl-cert-file",
)
"""Flags that name some other file that the server needs."""
READ = ("--model", *MODELS, *TEXTS, "--models-preset", "--models-dir", "--media-path", "--path", "--file")
"""Flags that name a file or a folder that is only read."""

# --prompt-cache, --logdir and -ld are in older builds, and --sql-save-file is in ik_llama.cpp.
READ_AND_WRITTEN = ("--lookup-cache-dynamic", "--prompt-cache")
"""Flags that name a file that is loaded at the start, and may be updated later."""
WRITTEN = ("--log-file", "--kl-divergence-base", "--save-all-logits", "--sql-save-file", *READ_AND_WRITTEN)
"""Flags that name a file that is written."""
WRITTEN_IN = ("--slot-save-path", "--log-prompts-dir", "--logdir", "-ld")
"""Flags that name a folder in which files are written."""

VARIABLES_WRITTEN = ("LLAMA_ARG_LOG_FILE", "MTMD_DEBUG_EMBEDDINGS", "APIR_LLAMA_CPP_LOG_TO_FILE")
"""Environment variables that name a file that is written."""
VARIABLES_WRITTEN_IN = (
    "GGML_ET_PROFILE",
    "GGML_OPENCL_KERNEL_CACHE_DIR",
    "GGML_OPENVINO_CACHE_DIR",
    "GGML_OPENVINO_COMPILED_MODEL_CACHE_DIR",
    "GGML_OPENVINO_SPILL_DIR",
)
"""Environment variables that name a folder in which files are written."""
WRITING_FLAGS_BY_VARIABLE = {"LLAMA_LOG_FILE": "--log-file", "LLAMA_ARG_SLOT_SAVE_PATH": "--slot-save-path"}
"""The variables that older or newer builds than the pinned one have for a flag that writes."""
NEWER_VARIABLES_WRITTEN = ("LLAMA_MOE_CACHE_TRACE",)
"""Like `VARIABLES_WRITTEN`, in newer builds than the pinned one."""

CACHE_VARIABLE = "LLAMA_CACHE"
"""Where a worker with `--cache` keeps tensors. It beats every other variable that moves llama.cpp's cache."""
DOWNLOADING = ("--hf-repo", "--spec-draft-hf", "--model-url", "--mmproj-url", "--docker-repo")
"""Flags that make the server fetch a model into llama.cpp's cache, or update the one that is there."""


def shards(path: str) -> list[str]:
    """Every file of the model at `path`. llama.cpp finds the other parts of a split model by the name of the first."""
    match = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path, re.S)
    if not match:
        return [path]
    stem, total = match.groups()
    others = [f"{stem}-{number:05}-of-{total}.gguf" for number in range(2, int(total) + 1)]
    return [path, *others]


def named(flags: Flags, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield (flag name, path) for each path that one of the flags in `names` gives."""
    for flag in flags:
        if flag.name not in names or not flag.value:
            continue
        if flag.name.startswith(("--lora", "--control-vector")):
            # These take a list, in which each path may end in a scale: a.gguf:0.5,b.gguf
            for item in flag.value.split(","):
                yield flag.name, re.sub(r":-?[\d.]+$", "", item)
        else:
            yield flag.name, flag.value
