"""What `--rig` switches on."""

from __future__ import annotations

import contextlib
import secrets
import time
from pathlib import Path

import pytest

from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.core import lifeline
from pytest_rig.plugin.collection import Collection
from pytest_rig.plugin.recorder import Recorder
from pytest_rig.plugin.runner import Runner
from pytest_rig.plugin.settings import Run, Settings, as_usage_error, path_option
from pytest_rig.record.folder import new_folder
from pytest_rig.record.resume import PreviousRun


def activate(config: pytest.Config) -> None:
    """Registers our parts. An xdist worker runs tests, the controller records, and a lone process does both."""
    lifeline.watch()
    register = config.pluginmanager.register
    from_controller = getattr(config, "workerinput", {}).get("rig_run")
    with as_usage_error():
        settings = Settings.of(config)
        earlier = PreviousRun(settings.resume) if settings.resume else None
        for marker in settings.gates.keys() - STANDARD_GATES.keys():
            config.addinivalue_line("markers", f"{marker}: rig gate: {settings.gates[marker].title}")
        collection = Collection(config, settings)
        register(collection, "rig-collection")
        if config.option.collectonly:
            return
        if from_controller:
            folder, seed, origin = from_controller
            run = Run(Path(folder), seed, origin)
        else:
            run = _new_run(config, settings, earlier)

    if from_controller:
        from pytest_rig.plugin.xdist import XdistWorker

        worker = XdistWorker(config, run)
        register(worker, "rig-xdist")
        register(Runner(config, settings, run, collection, earlier, worker), "rig-runner")
        return

    if settings.is_release:
        _leave_failures_to_the_screen(config)
    recorder = Recorder(config, settings, run, collection)
    register(recorder, "rig-recorder")
    if config.getoption("dist", "no") != "no" and config.getoption("tx", None):
        from pytest_rig.plugin.xdist import XdistController

        register(XdistController(settings, run, recorder), "rig-xdist")
    else:
        register(Runner(config, settings, run, collection, earlier, recorder.ledger), "rig-runner")


def _leave_failures_to_the_screen(config: pytest.Config) -> None:
    """Turns off pytest's own lists of failures, unless the user has asked for them. They repeat a release's screen."""
    if config.option.tbstyle == "auto":
        config.option.tbstyle = "no"
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if config.option.reportchars == "fE":
        config.option.reportchars = "N"
        if reporter:
            reporter.reportchars = ""


def _new_run(config: pytest.Config, settings: Settings, earlier: PreviousRun | None) -> Run:
    """Picks the run's seed, and makes its folder, which stays locked until pytest ends."""
    chosen = path_option(config, config.option.rig_out)
    if earlier and chosen and chosen.resolve() == earlier.folder:
        raise pytest.UsageError("--rig-out is the folder of --rig-resume; give the new run a folder of its own")
    seed = config.option.rig_seed
    if seed is None:
        seed = earlier.record.seed if earlier else secrets.randbelow(10**9)
    holding = contextlib.ExitStack()
    config.add_cleanup(holding.close)
    folder = holding.enter_context(new_folder(settings.root, chosen, list(settings.rigs)))
    return Run(folder, seed, time.monotonic())
