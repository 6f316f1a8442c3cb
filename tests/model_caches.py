"""Fills llama.cpp's cache by hand, as its own downloads would."""

import hashlib
import json
import os
import shutil

COMMIT = "c0" * 20


def _put(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    if source:
        shutil.copyfile(source, path)
    else:
        path.write_text("GGUF")


def fill_hub(cache, repository, files, commit=COMMIT):
    """The layout of newer builds. `files` are names, or a table from names to real files. Returns the snapshot."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    snapshot = folder / "snapshots" / commit
    for name, source in (files if isinstance(files, dict) else dict.fromkeys(files)).items():
        blob = folder / "blobs" / hashlib.sha256(f"{commit}{name}".encode()).hexdigest()
        _put(blob, source)
        link = snapshot / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(commit)
    return snapshot


def fill_flat(cache, repository, tag, model, projector=None, source=None):
    """The layout of older builds. Returns the manifest."""
    manifest = {"ggufFile": {"rfilename": model}}
    if projector:
        manifest["mmprojFile"] = {"rfilename": projector}
    for name in filter(None, (model, projector)):
        _put(cache / f"{repository}_{name}".replace("/", "_"), source)
    path = cache / f"manifest={repository.replace('/', '=')}={tag}.json"
    path.write_text(json.dumps(manifest))
    return path
