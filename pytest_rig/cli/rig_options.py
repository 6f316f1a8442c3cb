"""What the subcommands that read rigs.toml share."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_rig.config.load import Config, load_config
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.config.units import parse_duration
from pytest_rig.deploy.launch import with_variables
from pytest_rig.deploy.site import Site
from pytest_rig.outcomes import InputError


def add_rig_options(parser: argparse.ArgumentParser, *, binaries: bool = False) -> None:
    parser.add_argument("--rig", metavar="NAME[,NAME]", default=os.environ.get("PYTEST_RIG"), help="or PYTEST_RIG")
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: the nearest rigs.toml")
    if binaries:
        for variant in (BASELINE, CANDIDATE):
            parser.add_argument(f"--{variant}", f"--rig-{variant}", metavar="DIR", help=f"the {variant}'s binaries")


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def config_of(args: argparse.Namespace) -> Config:
    places = (folder / "rigs.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    return load_config(args.config or next(filter(Path.exists, places), Path("rigs.toml")))


def rigs_of(args: argparse.Namespace, *, default_local: bool = False) -> list[RigConfig]:
    """With `default_local` and no --rig: every rig that lies wholly on this machine. No host is reached unasked."""
    config = config_of(args)
    if args.rig:
        bins = {variant: getattr(args, variant, None) for variant in (BASELINE, CANDIDATE)}
        return [with_variables(rig) for rig in config.select(args.rig, bins)]
    if not default_local:
        raise InputError(f"give --rig=NAME; {config.path} has: {', '.join(config.rigs)}")
    rigs = []
    for rig in (rig for rig in config.rigs.values() if rig.hosts == [None]):
        with contextlib.suppress(InputError):
            rigs.append(with_variables(rig))
    return rigs


@contextlib.contextmanager
def site_of(rig: RigConfig) -> Iterator[Site]:
    """Not yet connected. What it logs is thrown away."""
    with tempfile.TemporaryDirectory(prefix="pytest-rig-") as folder:
        site = Site(rig, Path(folder))
        try:
            yield site
        finally:
            site.close()
