"""The command line's options, checked and resolved."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_rig.config.candidate import with_changed_candidate
from pytest_rig.config.fields import suggest
from pytest_rig.config.gates import Gate, with_needs
from pytest_rig.config.load import load_config
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.config.units import parse_duration
from pytest_rig.core.outcomes import InputError
from pytest_rig.decision.acceptance import Accepted
from pytest_rig.decision.accepted_file import FILE_NAME, read_accepted
from pytest_rig.plan.launch import with_variables
from pytest_rig.plugin.builds import rigs_with_builds
from pytest_rig.plugin.spelling import names_in
from pytest_rig.tools.upgrade.sides import with_production_on_both_sides


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Has pytest show an InputError as a plain message, with no traceback."""
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def path_option(config: pytest.Config, value: str | None) -> Path | None:
    """An option's path, taken from the folder in which pytest was started."""
    return config.invocation_params.dir / Path(value).expanduser() if value else None


def _config_path(config: pytest.Config) -> Path:
    if chosen := path_option(config, config.option.rig_config):
        return chosen
    # With no ini file, pytest's rootdir may be the folder of the tests, or an ancestor of some other argument.
    places = (config.rootpath, config.invocation_params.dir, config.rootpath.parent)
    for place in places:
        if (place / "rigs.toml").exists():
            return place / "rigs.toml"
    return config.rootpath / "rigs.toml"


def missing_rig(config: pytest.Config) -> pytest.UsageError:
    """The error for rig tests that are run without `--rig`. It lists the rigs to choose from."""
    with as_usage_error():
        loaded = load_config(_config_path(config))
    return pytest.UsageError(f"rig tests need --rig=NAME (or PYTEST_RIG); {loaded.path} has: {', '.join(loaded.rigs)}")


def _duration(option: str, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def _with_soak(rig: RigConfig, duration: str) -> RigConfig:
    seconds = _duration("--rig-soak", duration)
    if not seconds:
        raise InputError('--rig-soak: a soak takes time; write it like "10min"')
    return rig.model_copy(update={"soak": rig.soak.model_copy(update={"duration": seconds})})


@dataclass(frozen=True)
class Settings:
    rigs: dict[str, RigConfig]
    gates: dict[str, Gate]
    named: list[str]
    """The gates and other markers that `--rig-gate` and `-m` ask for."""
    only_gates: frozenset[str] | None
    """With `--rig-gate`: those gates, and all that they need."""
    is_release: bool
    """The run ends with a verdict on deploying."""
    accepted: list[Accepted]
    """The findings that `pytest-rig accept` has accepted. Only a release reads them."""
    wait: float
    """Seconds to queue for a busy rig."""
    deadline: float | None
    """Seconds from the start of the run."""
    resume: Path | None
    root: Path
    """The folder that holds rig-runs/."""

    @classmethod
    def of(cls, config: pytest.Config) -> Settings:
        """Reads the options and rigs.toml. Raises InputError if either is wrong."""
        option = config.option
        loaded = load_config(_config_path(config))
        if option.rig_upgrade:
            builds = {BASELINE: option.rig_baseline, CANDIDATE: option.rig_candidate}
            loaded = with_production_on_both_sides(loaded, option.rig, builds)
        rigs = rigs_with_builds(config, loaded)
        if option.rig_candidate_args is not None or option.rig_candidate_model is not None:
            rigs = [with_changed_candidate(rig, option.rig_candidate_args, option.rig_candidate_model) for rig in rigs]
        wanted = [name for names in option.rig_gate or () for name in names.split(",")]
        for name in wanted:
            if name not in loaded.gates:
                raise InputError(f"--rig-gate: there is no gate {name!r}; {suggest(name, loaded.gates, 'gates')}")
            rigs = [loaded.gates[name].defaults(rig) for rig in rigs]
        if option.rig_soak is not None:
            rigs = [_with_soak(rig, option.rig_soak) for rig in rigs]
        is_release = any(loaded.gates[name].decides for name in wanted)
        return cls(
            rigs={rig.name: with_variables(rig) for rig in rigs},
            gates=loaded.gates,
            named=list(dict.fromkeys([*wanted, *names_in(option.markexpr)])),
            only_gates=frozenset(with_needs(loaded.gates, wanted)) if wanted else None,
            is_release=is_release,
            accepted=read_accepted(loaded.path.with_name(FILE_NAME)) if is_release else [],
            wait=_duration("--rig-wait", option.rig_wait) or 0,
            deadline=_duration("--rig-deadline", option.rig_deadline),
            resume=path_option(config, option.rig_resume),
            root=loaded.path.parent if not option.rig_config else config.rootpath,
        )


@dataclass(frozen=True)
class Run:
    """What the only process, or the xdist controller, decides for all."""

    folder: Path
    seed: int
    origin: float
    """The start of the run on the monotonic clock, which all processes of a machine share."""

    @property
    def manifest(self) -> Path:
        """Where xdist workers tell the controller what they collected."""
        return self.folder / "logs" / "collected.json"
