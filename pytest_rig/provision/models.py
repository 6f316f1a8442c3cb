"""What may follow `builtin:` in a rig's `model`, and where each such model is kept."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_rig.outcomes import InputError
from pytest_rig.provision.cache import cache_dir, once, require_modules

MODELS = ("smollm2", "tiny", "tiny-hybrid")

_RECIPE = 1
"""Part of every file name. Raise it when a model's bytes change, so that caches do not keep the old ones."""

ATTENTION_INTERVAL = 4
"""In the hybrid, every fourth layer is attention and the others are recurrent."""


@dataclass(frozen=True)
class Shape:
    """All that decides the bytes of a random model."""

    hybrid: bool
    layers: int
    width: int = 128
    ctx: int = 262144
    seed: int = 0

    @property
    def name(self) -> str:
        return "tiny-hybrid" if self.hybrid else "tiny"


_SHAPES = {shape.name: shape for shape in (Shape(hybrid=False, layers=4), Shape(hybrid=True, layers=8))}
_SIZES = {
    "width": range(128, 16384 + 1, 128),
    "layers": range(1, 256 + 1),
    "ctx": range(256, 2**30 + 1),
    "seed": range(2**32),
}


def is_random(spec: str) -> bool:
    """Whether the model's text is meaningless."""
    return _parse(spec) is not None


def builtin_model(spec: str, *, make: bool = True) -> Path:
    """The GGUF file of `builtin:SPEC`. With `make=False`, only where it is or would be."""
    shape = _parse(spec)
    stem = f"{shape.name}-w{shape.width}-l{shape.layers}-c{shape.ctx}-s{shape.seed}" if shape else "smollm2-135m-q8_0"
    path = cache_dir() / "models" / f"{stem}-r{_RECIPE}.gguf"
    return once(path, lambda partial: _write(shape, partial)) if make else path


def _write(shape: Shape | None, path: Path) -> None:
    if shape:
        require_modules(f"builtin:{shape.name}", "gguf")
        from pytest_rig.provision import tiny

        tiny.write(shape, path)
    else:
        require_modules("builtin:smollm2", "gguf", "huggingface_hub", "ml_dtypes", "safetensors")
        from pytest_rig.provision import smollm2

        smollm2.convert(smollm2.download(), path)


def _parse(spec: str) -> Shape | None:
    def wrong(problem: str) -> InputError:
        return InputError(f"builtin:{spec}: {problem}")

    name, _, query = spec.partition("?")
    if name not in MODELS:
        raise wrong("no such built-in model; use one of " + ", ".join(f"builtin:{model}" for model in MODELS))
    if name not in _SHAPES:
        if query:
            raise wrong(f"only the tiny models take sizes; write builtin:{name}")
        return None

    sizes: dict[str, int] = {}
    for pair in query.split("&") if query else ():
        key, _, value = pair.partition("=")
        if key not in _SIZES:
            raise wrong(f"{key!r} is not one of {', '.join(_SIZES)}; write e.g. builtin:{name}?width=256&layers=8")
        if key in sizes:
            raise wrong(f"{key} is given twice; keep one")
        allowed = _SIZES[key]
        if not re.fullmatch(r"[0-9]{1,12}", value) or int(value) not in allowed:
            kind = f"a multiple of {allowed.step}" if allowed.step > 1 else "a whole number"
            raise wrong(f"{key} must be {kind} from {allowed[0]} to {allowed[-1]}")
        sizes[key] = int(value)

    shape = replace(_SHAPES[name], hybrid=_SHAPES[name].hybrid, **sizes)
    if shape.hybrid and shape.layers < ATTENTION_INTERVAL:
        raise wrong(f"layers must be at least {ATTENTION_INTERVAL}, or the model has no attention layer")
    return shape
