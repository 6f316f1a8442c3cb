"""What the subcommands that read rigs.toml share."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_rig.config.load import load_config, nearest_config
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.config.units import parse_duration
from pytest_rig.core.outcomes import InputError
from pytest_rig.hosts import Hosts
from pytest_rig.plan.launch import with_variables
from pytest_rig.tools.upgrade.options import fetched_builds

_BUILDS = "a folder, image:NAME, release:TAG, pr:NUMBER or git:REF"


def add_rig_options(parser: argparse.ArgumentParser, *, binaries: bool = False) -> None:
    """Add --rig and --config; with `binaries`, also --baseline and --candidate."""
    parser.add_argument(
        "--rig", metavar="NAME[,NAME]", default=os.environ.get("PYTEST_RIG"), help="the rigs; default: $PYTEST_RIG"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: the nearest rigs.toml")
    if binaries:
        for variant in (BASELINE, CANDIDATE):
            parser.add_argument(f"--{variant}", f"--rig-{variant}", metavar="BUILD", help=f"the {variant}: {_BUILDS}")


def duration(text: str) -> float:
    """An argparse type: seconds, from text such as "10 min"."""
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def rigs_of(args: argparse.Namespace, *, default_local: bool = False, fetch: bool = True) -> list[RigConfig]:
    """The rigs that --rig names, with their variables filled in.

    With `default_local` and no --rig: every rig that lies wholly on this machine, so that no host is reached unasked.
    With `fetch`, a baseline or a candidate such as release:TAG is put on the rig's hosts.
    """
    config = load_config(args.config or nearest_config())
    if args.rig:
        bins = {variant: getattr(args, variant, None) for variant in (BASELINE, CANDIDATE)}
        selected = []
        for rig in config.select(args.rig):
            selected += config.select(rig.name, fetched_builds(rig, bins) if fetch else bins)
        return [with_variables(rig) for rig in selected]
    if not default_local:
        raise InputError(f"give --rig=NAME; {config.path} has: {', '.join(config.rigs)}")
    rigs = []
    for rig in config.rigs.values():
        if rig.hosts == [None]:
            with contextlib.suppress(InputError):  # it needs a variable that is not set
                rigs.append(with_variables(rig))
    return rigs


@contextlib.contextmanager
def hosts_of(rig: RigConfig) -> Iterator[Hosts]:
    """The rig's hosts, not yet connected, with a temporary folder for their logs."""
    with tempfile.TemporaryDirectory(prefix="pytest-rig-") as folder:
        hosts = Hosts(rig, Path(folder))
        try:
            yield hosts
        finally:
            hosts.close()
