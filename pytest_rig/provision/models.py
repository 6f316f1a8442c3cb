"""What may follow `builtin:` in a rig's `model`, and where each such model is kept."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import cache_dir, locked, once, require_modules, staged
from pytest_rig.provision.progress import say
from pytest_rig.provision.shape import ATTENTION_INTERVAL, Shape

SMOLLM2 = "smollm2"
"""The one model that is downloaded, and that knows a language. All others are generated."""
RECALLING = "tiny-recall"
PROJECTOR = "tiny-projector"
MODELS = (SMOLLM2, "tiny", "tiny-hybrid", "tiny-swa", "tiny-moe", RECALLING, PROJECTOR)

_RECIPE = 2
"""Part of each generated model's name. Raise it when their bytes change, so that caches do not keep the old ones."""

_DEFAULT_LAYERS = {"tiny": 4, "tiny-hybrid": 8, "tiny-swa": 6, "tiny-moe": 4, RECALLING: 3, PROJECTOR: 1}
_MIN_LAYERS = {"tiny-hybrid": ATTENTION_INTERVAL, RECALLING: 2}
"""For the models that have several kinds of layer."""
_ALLOWED_SIZES = {
    "width": range(128, 16384 + 1, 128),
    "layers": range(1, 256 + 1),
    "ctx": range(256, 2**30 + 1),
    "seed": range(2**32),
}


def is_random(spec: str) -> bool:
    """Whether the model is a generated one, whose text is meaningless."""
    return _parse(spec) is not None


def can_recall(spec: str) -> bool:
    """Whether the model can repeat a marker from earlier in its context."""
    return spec.partition("?")[0] in (SMOLLM2, RECALLING)


def _download_error_file() -> Path:
    """The file that says why SmolLM2 could not be downloaded. It exists only after a failure."""
    return cache_dir() / "models" / f"{SMOLLM2}-unavailable.txt"


def stand_in(spec: str) -> tuple[str, str] | None:
    """For a model whose download has failed: the model that runs in its place, and a line that says so. Else None."""
    if spec != SMOLLM2 or not _download_error_file().exists() or builtin_model(spec, make=False).exists():
        return None
    reason = _download_error_file().read_text("utf-8", "replace")
    message = (
        f"builtin:{RECALLING} stands in for builtin:{spec}, so what needs real language is skipped; "
        f"`pytest-rig setup` tries again ({reason})"
    )
    return RECALLING, message


def try_download(spec: str, *, again: bool = False) -> None:
    """Download the model, if it is the one that needs that. Afterwards either it is there, or it has a stand-in.

    A failure is remembered, and the download is repeated only with `again`.
    """
    if spec != SMOLLM2 or builtin_model(spec, make=False).exists():
        return
    if stand_in(spec) and not again:
        return
    try:
        builtin_model(spec)
    except InputError as error:
        reason = str(error).splitlines()[0][:160]
        with locked(_download_error_file()), staged(_download_error_file()) as partial:
            partial.write_text(reason, "utf-8", "replace")
        replacement = stand_in(spec)
        if replacement:  # unless another run has downloaded it meanwhile
            _, message = replacement
            say(message)


def builtin_model(spec: str, *, make: bool = True) -> Path:
    """The GGUF file of `builtin:SPEC`, which is made if it is missing. With `make=False`, only its path."""
    shape = _parse(spec)
    if shape is None:
        name = "smollm2-135m-q8_0-r1.gguf"
    else:
        name = f"{shape.name}-w{shape.width}-l{shape.layers}-c{shape.ctx}-s{shape.seed}-r{_RECIPE}.gguf"
    path = cache_dir() / "models" / name
    if not make:
        return path
    if shape is None:
        return once(path, _write_smollm2)
    return once(path, lambda partial: _write_generated(shape, partial))


def _write_smollm2(path: Path) -> None:
    require_modules("builtin:smollm2", "huggingface_hub", "ml_dtypes", "safetensors")
    from pytest_rig.provision import smollm2

    smollm2.convert(smollm2.download(), path)


def _write_generated(shape: Shape, path: Path) -> None:
    from pytest_rig.provision import projector, recalling, tiny  # these load NumPy, which is slow

    if shape.name == RECALLING:
        recalling.write(shape, path)
    elif shape.name == PROJECTOR:
        projector.write(shape, path)
    else:
        tiny.write(shape, path)


def _parse(spec: str) -> Shape | None:
    """The shape that a spec such as "tiny?width=256&layers=8" asks for, or None for SmolLM2. Raises InputError."""
    name, _, query = spec.partition("?")
    if name not in MODELS:
        choices = ", ".join(f"builtin:{model}" for model in MODELS)
        raise _bad_spec(spec, f"no such built-in model; use one of {choices}")
    if name == SMOLLM2:
        if query:
            raise _bad_spec(spec, f"only the tiny models take sizes; write builtin:{name}")
        return None

    sizes = _parse_sizes(spec)
    sizes.setdefault("layers", _DEFAULT_LAYERS[name])
    min_layers = _MIN_LAYERS.get(name, 1)
    if sizes["layers"] < min_layers:
        raise _bad_spec(spec, f"layers must be at least {min_layers}, or the model lacks one of its kinds of layer")
    return Shape(name, **sizes)


def _parse_sizes(spec: str) -> dict[str, int]:
    """The sizes that follow the question mark in a generated model's spec. Raises InputError."""
    name, _, query = spec.partition("?")
    sizes: dict[str, int] = {}
    if not query:
        return sizes
    for pair in query.split("&"):
        key, _, value = pair.partition("=")
        if key not in _ALLOWED_SIZES:
            keys = ", ".join(_ALLOWED_SIZES)
            raise _bad_spec(spec, f"{key!r} is not one of {keys}; write e.g. builtin:{name}?width=256&layers=8")
        if name == RECALLING and key in ("width", "seed"):
            raise _bad_spec(spec, f"its weights are not random, so it has no {key}; leave that out")
        if key in sizes:
            raise _bad_spec(spec, f"{key} is given twice; keep one")
        allowed = _ALLOWED_SIZES[key]
        if not re.fullmatch(r"[0-9]{1,12}", value) or int(value) not in allowed:
            kind = f"a multiple of {allowed.step}" if allowed.step > 1 else "a whole number"
            raise _bad_spec(spec, f"{key} must be {kind} from {allowed[0]} to {allowed[-1]}")
        sizes[key] = int(value)
    return sizes


def _bad_spec(spec: str, problem: str) -> InputError:
    return InputError(f"builtin:{spec}: {problem}")
