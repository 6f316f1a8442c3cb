"""Build llama.cpp and make the built-in models.

With no options this makes what `bin = "builtin"` and `model = "builtin:..."` name, which a run would
otherwise make when it first needs them.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision import MODELS, Recipe, builtin_bin, builtin_model, stand_in, try_download
from pytest_rig.provision.trees import check_replaceable, publish


def add_arguments(parser: argparse.ArgumentParser) -> None:
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument("--source", type=Path, metavar="DIR", help="build this llama.cpp tree, not the pinned one")
    origin.add_argument("--git", metavar="URL", help="build this repository, not the pinned tree")
    parser.add_argument("--ref", help="with --git: a branch, tag, commit or pull/N/head (default: HEAD)")
    parser.add_argument(
        "--cmake", action="append", default=[], metavar="OPTION", help="e.g. --cmake=-DGGML_CUDA=ON; repeatable"
    )
    parser.add_argument("--target", action="append", default=[], metavar="NAME", help="also build this; repeatable")
    parser.add_argument("--quick", action="store_true", help="optimise as little as the built-in build does")
    parser.add_argument("--out", type=Path, metavar="DIR", help="put the binaries in this folder (default: the cache)")
    parser.add_argument("--no-models", action="store_true", help="make no models")
    parser.add_argument("--json", action="store_true", help='print {"bin": DIR, "models": {NAME: PATH}}')


def run(args: argparse.Namespace) -> int:
    """Make the binaries and the models, and print where they are."""
    binaries = _make_binaries(args)
    models = {} if args.no_models else _make_models()
    if args.json:
        print(json.dumps({"bin": str(binaries), "models": models}, indent=2))
    else:
        print(f"{'bin':<23}{binaries}")
        for name, path in models.items():
            print(f"{'builtin:' + name:<23}{path}")
    return 0


def _make_models() -> dict[str, str]:
    """Make every built-in model, and return their paths by name. One that cannot be downloaded is left out."""
    for name in MODELS:
        try_download(name, again=True)
    return {name: str(builtin_model(name)) for name in MODELS if not stand_in(name)}


def _make_binaries(args: argparse.Namespace) -> Path:
    """Build what the options ask for, by default the built-in binaries, and return their folder."""
    if args.ref is not None and args.git is None:
        raise InputError("--ref needs --git URL; for a local repository, give its folder as the URL")
    if args.git == "":
        raise InputError("--git is empty; give the repository's URL")
    out = args.out.expanduser() if args.out else None
    recipe = Recipe(args.cmake, args.target, out, args.quick)
    if args.git:
        return recipe.build_git(args.git, "HEAD" if args.ref is None else args.ref)
    if args.source:
        return recipe.build_local(args.source.expanduser())
    if args.cmake or args.target:
        return recipe.build_pinned()
    if out:
        check_replaceable(out)
        return publish(builtin_bin(), out)
    return builtin_bin()
