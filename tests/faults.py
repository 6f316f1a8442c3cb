"""Ways to make a real llama.cpp go wrong."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy
from support import wrapper_bin

from pytest_rig import provision

FAKES = Path(__file__).parent / "fakes"


def proxied_bin(folder, fault):
    return wrapper_bin(folder, provision.builtin_bin(), f'exec {sys.executable} {FAKES}/proxy.py {fault} "$REAL" "$@"')


def copied_bin(folder, edit=None):
    """The real binaries. `edit` is (library, function from its bytes to other bytes)."""
    real = provision.builtin_bin()
    folder.mkdir()
    for path in real.iterdir():
        if path.is_symlink():
            (folder / path.name).symlink_to(path.readlink())
        elif edit and path.name.startswith(edit[0]):
            (folder / path.name).write_bytes(edit[1](path.read_bytes()))
        else:
            shutil.copy(path, folder)
    return folder


def edited_source(folder):
    """A checkout whose HEAD the binaries claim to be, with an edit in the protected code."""

    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", folder / "source", *identity, *words], text=True).strip()

    (folder / "source/src").mkdir(parents=True)
    git("init", "-q")
    for text in ("stock", "edited"):
        (folder / "source/src/recurrent.cpp").write_text(text)
        git("add", ".")
        git("commit", "-qm", text)
    proxied_bin(folder / "bin", f"commit={git('rev-parse', 'HEAD')}")


def altered_model(path, name, tensor, factor):
    shutil.copy(provision.builtin_model(name), path)
    (found,) = (each for each in gguf.GGUFReader(path, "r+").tensors if each.name == tensor)
    found.data[...] *= factor
    found.data.flush()
    return path


def router_faults(folder):
    """Compiles the library that gives a real router the fault that the variable FAULT names, and returns its path."""
    subprocess.run(["cc", "-shared", "-fPIC", FAKES / "router.c", "-o", folder / "router.so", "-ldl"], check=True)
    return folder / "router.so"


def split_model(stem):
    """builtin:tiny as STEM-00001-of-00002.gguf and its second part."""
    reader = gguf.GGUFReader(provision.builtin_model("tiny"))
    writer = gguf.GGUFWriter(stem, "llama", split_max_tensors=len(reader.tensors) // 2 + 1)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class FakeCards:
    def __init__(self, folder, monkeypatch):
        self._path = folder / "nvml.json"
        self._cards = [
            {"name": "NVIDIA GeForce RTX 5060 Ti", "uuid": "GPU-aaaa", "free_mib": 15000},
            {"name": "NVIDIA GeForce RTX 3060", "uuid": "GPU-bbbb", "free_mib": 11000},
        ]
        self.set()
        monkeypatch.setenv("FAKE_NVML", str(self._path))
        monkeypatch.setenv("PYTHONPATH", str(FAKES))
        monkeypatch.syspath_prepend(FAKES)
        monkeypatch.delitem(sys.modules, "pynvml", raising=False)  # `init`, run in this process, imports the real one

    def set(self, card=0, **facts):
        self._cards[card] |= facts
        self._path.with_suffix(".new").write_text(json.dumps(self._cards))
        os.replace(self._path.with_suffix(".new"), self._path)

    def follow_workers(self, *free_mib, server='exec "$REAL" "$@"'):
        """Binaries whose workers pass for CUDA's, and take their real memory from their card's `free_mib`."""
        folder = self._path.parent
        for number, free in enumerate(free_mib):
            (users := folder / self._cards[number]["uuid"]).mkdir(exist_ok=True)
            self.set(number, free_mib=free, users=str(users))
        enter = f"""sh -c ': >"{folder}/$CUDA_VISIBLE_DEVICES/$$"; exec "$@"' - "$REAL" "$@" 2>&1"""
        real = provision.builtin_bin()
        wrapper_bin(folder / "bin", real, server, f"{enter} | sed -u 's/ CPU: / CUDA0: /'")
        for tool in ("llama-fit-params", "llama-perplexity"):
            if not (folder / "bin" / tool).exists():
                (folder / "bin" / tool).symlink_to(real / tool)
        return folder / "bin"


# The CPU build has no device of its own, so the head is told to use the workers' alone.
ON_A_CARD = 'server = { gpu = "5060", args = "-dev RPC0,RPC1" }\n'


def encoder_model(path):
    """A BERT with random weights and a ranking head, which cannot generate."""
    width, rng, writer = 64, numpy.random.default_rng(0), gguf.GGUFWriter(path, "bert")
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *(f"{mark}{letter}" for mark in ("\u2581", "") for letter in ascii_lowercase),
    ]
    sizes = {"context_length": 512, "embedding_length": width, "feed_forward_length": width, "block_count": 1}
    for name, value in (sizes | {"attention.head_count": 1, "pooling_type": 1}).items():
        writer.add_uint32(f"bert.{name}", value)
    writer.add_layer_norm_eps(1e-6)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_type_count(1)
    for name, number in {"padding": 0, "unknown": 1, "bos": 2, "seperator": 3, "eos": 3, "mask": 0}.items():
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", number)
    rows = {"token_embd": len(tokens), "position_embd": 512, "cls": width, "cls.output": 1}
    rows |= {f"blk.0.{name}": width for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")}
    for name, count in rows.items():
        writer.add_tensor(f"{name}.weight", rng.standard_normal((count, width), numpy.float32) / 8)
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        writer.add_tensor(f"{name}.weight", numpy.ones(width, numpy.float32))
        writer.add_tensor(f"{name}.bias", numpy.zeros(width, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
