"""Gives each new fault of a test its reproduction, and keeps the generated models that those need."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path, PurePath

from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, RigFault, Verdict
from pytest_rig.core.reproduction import Answer, Reproduction
from pytest_rig.provision.cache import cache_dir
from pytest_rig.record.contents import REPRODUCE, model_name
from pytest_rig.record.folder import open_atomically
from pytest_rig.record.model import FindingRecord, TestRecord
from pytest_rig.record.reproducing import ENDS_THE_SERVER, Boot, reproduce, with_expectations, with_replies
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment

_LARGEST_MODEL = 64 << 20
_PATIENCE = 600
"""Seconds. Whoever runs a script may have a far slower machine."""
_PIECE = 1 << 20
_LONGEST_REPLY = 6000
"""Characters. A report shows no more of one."""


def add_reproductions(test: TestRecord, context: TestContext, run_folder: Path) -> None:
    """Fills in `reproduction` for the test's findings that blame the build."""
    findings = [each for each in test.findings if each.verdict is Verdict.FAIL or each.variant == CANDIDATE]
    if test.pre_existing or not findings:
        return
    own = [each for each in context.deployments if each.launch.variant == CANDIDATE]
    own = own or [each for each in context.deployments if each.launch.variant != BASELINE]
    if not own:
        return
    others = [each for each in context.deployments if each not in own]
    # A comparison may have collected from its boots before its test began.
    since = 0.0 if others else test.started or 0.0
    repeats = [each for repeat in context.repeats for each in repeat.deployments]
    good = [each for each in (*others, *repeats) if each.launch.variant == BASELINE] or others
    bad_boots = [_boot(each, since) for each in own]
    good_boots = [_boot(each, since) for each in good]

    for finding in findings:
        shown = _reproduction(finding, own, bad_boots, good_boots)
        deployment = next(each for each in own if each.number == shown.boot)
        timeout = shown.timeout or _timeout(finding, deployment, [*bad_boots, *good_boots])
        good_reply, bad_reply = _shortened(shown.good), _shortened(shown.bad)
        finding.reproduction = dataclasses.replace(shown, timeout=timeout, good=good_reply, bad=bad_reply)
        _keep_generated_models(deployment, run_folder / REPRODUCE)


def _boot(deployment: Deployment, since: float) -> Boot:
    traffic = deployment.client.traffic
    history = traffic.entries
    entries = [entry for entry in history if entry.sent >= since]
    kind = repr((deployment.launch.cell, deployment.launch.request.overrides))
    return Boot(deployment.number, kind, history, entries, deployment.fault is not None, traffic.has_private_requests)


def _reproduction(
    finding: FindingRecord, own: Sequence[Deployment], bad: Sequence[Boot], good: Sequence[Boot]
) -> Reproduction:
    """The check's own reproduction, completed, or else one that is derived from the requests."""
    given = finding.reproduction
    if given is None:
        return reproduce(finding, bad, good)
    shown = with_replies(with_expectations(given), bad, good)
    got_no_reply = finding.cause in ENDS_THE_SERVER or (given.bad and given.bad.status is None)
    if not (shown.expectations or shown.obstacle or got_no_reply):
        shown = dataclasses.replace(shown, obstacle="its check has not said how to tell a good reply from a bad one")
    return dataclasses.replace(shown, boot=_boot_with(given.launch, own).number)


def _boot_with(arguments: Sequence[str], boots: Sequence[Deployment]) -> Deployment:
    """The last boot whose server had these arguments, and so has the right files and variables; or else the last."""
    for boot in reversed(boots):
        port = str(boot.ports.get(SERVER))
        if boot.inputs and boot.inputs[0]["path"] in arguments and port in arguments:
            return boot
    return boots[-1]


def _timeout(finding: FindingRecord, deployment: Deployment, boots: Sequence[Boot]) -> float:
    """Far longer than any healthy request has taken."""
    answered = [entry for boot in boots for entry in boot.history if entry.status and not entry.broke_off]
    longest = max((entry.ended - entry.sent for entry in answered if entry.ended), default=0)
    if finding.cause == Cause.STALLED:  # the script will have to wait that long
        return round(max(deployment.launch.rig.timeouts.stall, 3 * longest))
    return round(max(_PATIENCE, 10 * longest))


def _shortened(answer: Answer | None) -> Answer | None:
    if answer is None or len(answer.body) <= _LONGEST_REPLY:
        return answer
    half = _LONGEST_REPLY // 2
    return dataclasses.replace(answer, body=f"{answer.body[:half]} [...] {answer.body[-half:]}")


def _keep_generated_models(deployment: Deployment, folder: Path) -> None:
    """Copies the boot's generated models into `folder`. Nobody else has them, and some are gone after the run."""
    link = deployment.hosts.links[deployment.launch.server.host]
    ours = (PurePath(cache_dir(), "models"), PurePath(link.facts["scratch"]))
    for facts in deployment.inputs:
        path = PurePath(facts["path"])
        is_generated = path.suffix == ".gguf" and any(path.is_relative_to(parent) for parent in ours)
        copy = folder / model_name(facts)
        if not is_generated or not 0 < (facts["size"] or 0) <= _LARGEST_MODEL or copy.exists():
            continue
        # A full disk or a lost host must not cost the test its record. The report then names the model only.
        with contextlib.suppress(OSError, RigFault):
            folder.mkdir(exist_ok=True)
            with open_atomically(copy) as file:
                if link.host is None:
                    file.write(Path(path).read_bytes())
                    continue
                for offset in range(0, facts["size"], _PIECE):
                    file.write(base64.b64decode(link.agent.read_bytes(path=facts["path"], offset=offset, size=_PIECE)))
