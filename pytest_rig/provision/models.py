"""What may follow `builtin:` in a rig's `model`, and where each such model is kept."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import cache_dir, locked, once, require_modules, staged
from pytest_rig.provision.progress import say
from pytest_rig.provision.shape import ATTENTION_INTERVAL, Shape

SPEAKING, RECALLING, PROJECTOR = "smollm2", "tiny-recall", "tiny-projector"
MODELS = (SPEAKING, "tiny", "tiny-hybrid", "tiny-swa", "tiny-moe", RECALLING, PROJECTOR)

_RECIPE = 2
"""Part of each generated model's name. Raise it when their bytes change, so that caches do not keep the old ones."""

_LAYERS = {
    "tiny": (4, 1),
    "tiny-hybrid": (8, ATTENTION_INTERVAL),
    "tiny-swa": (6, 1),
    "tiny-moe": (4, 1),
    RECALLING: (3, 2),
    PROJECTOR: (1, 1),
}
"""By default, and at least."""
_SIZES = {
    "width": range(128, 16384 + 1, 128),
    "layers": range(1, 256 + 1),
    "ctx": range(256, 2**30 + 1),
    "seed": range(2**32),
}


def is_random(spec: str) -> bool:
    """Whether the model's text is meaningless."""
    return _parse(spec) is not None


def can_recall(spec: str) -> bool:
    return spec.partition("?")[0] in (SPEAKING, RECALLING)


def _excuse() -> Path:
    """Holds the reason why the one model that is downloaded could not be had."""
    return cache_dir() / "models" / f"{SPEAKING}-unavailable.txt"


def stand_in(spec: str) -> tuple[str, str] | None:
    """The model that runs in place of one whose download has failed, and a line that says so."""
    if spec != SPEAKING or not _excuse().exists() or builtin_model(spec, make=False).exists():
        return None
    why = _excuse().read_text("utf-8", "replace")
    return RECALLING, (
        f"builtin:{RECALLING} stands in for builtin:{spec}, so what needs real language is skipped; "
        f"`pytest-rig setup` tries again ({why})"
    )


def try_download(spec: str, *, again: bool = False) -> None:
    """Afterwards either the model is there, or it has a stand-in. A failure is remembered until asked `again`."""
    if spec != SPEAKING or builtin_model(spec, make=False).exists() or (stand_in(spec) and not again):
        return
    try:
        builtin_model(spec)
    except InputError as error:
        with locked(_excuse()), staged(_excuse()) as partial:
            partial.write_text(str(error).splitlines()[0][:160], "utf-8", "replace")
        if found := stand_in(spec):
            say(found[1])


def builtin_model(spec: str, *, make: bool = True) -> Path:
    """The GGUF file of `builtin:SPEC`. With `make=False`, only where it is or would be."""
    shape = _parse(spec)
    stem = f"{shape.name}-w{shape.width}-l{shape.layers}-c{shape.ctx}-s{shape.seed}" if shape else ""
    path = cache_dir() / "models" / (f"{stem}-r{_RECIPE}.gguf" if shape else "smollm2-135m-q8_0-r1.gguf")
    return once(path, lambda partial: _write(shape, partial)) if make else path


def _write(shape: Shape | None, path: Path) -> None:
    if shape:
        from pytest_rig.provision import projector, recalling, tiny

        {RECALLING: recalling.write, PROJECTOR: projector.write}.get(shape.name, tiny.write)(shape, path)
    else:
        require_modules("builtin:smollm2", "huggingface_hub", "ml_dtypes", "safetensors")
        from pytest_rig.provision import smollm2

        smollm2.convert(smollm2.download(), path)


def _parse(spec: str) -> Shape | None:
    def wrong(problem: str) -> InputError:
        return InputError(f"builtin:{spec}: {problem}")

    name, _, query = spec.partition("?")
    if name not in MODELS:
        raise wrong("no such built-in model; use one of " + ", ".join(f"builtin:{model}" for model in MODELS))
    if name not in _LAYERS:
        if query:
            raise wrong(f"only the tiny models take sizes; write builtin:{name}")
        return None

    sizes: dict[str, int] = {}
    for pair in query.split("&") if query else ():
        key, _, value = pair.partition("=")
        if key not in _SIZES:
            raise wrong(f"{key!r} is not one of {', '.join(_SIZES)}; write e.g. builtin:{name}?width=256&layers=8")
        if name == RECALLING and key in ("width", "seed"):
            raise wrong(f"its weights are not random, so it has no {key}; leave that out")
        if key in sizes:
            raise wrong(f"{key} is given twice; keep one")
        allowed = _SIZES[key]
        if not re.fullmatch(r"[0-9]{1,12}", value) or int(value) not in allowed:
            kind = f"a multiple of {allowed.step}" if allowed.step > 1 else "a whole number"
            raise wrong(f"{key} must be {kind} from {allowed[0]} to {allowed[-1]}")
        sizes[key] = int(value)

    usual, fewest = _LAYERS[name]
    shape = Shape(name, **{"layers": usual} | sizes)
    if shape.layers < fewest:
        raise wrong(f"layers must be at least {fewest}, or the model lacks one of its kinds of layer")
    return shape
