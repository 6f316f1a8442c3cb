"""Turns what a test gathered into its entry in the record, with the bulky parts in files beside it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_rig.agent.secrets import Secrets
from pytest_rig.core.outcomes import Metric
from pytest_rig.judge.judge import Judge
from pytest_rig.judge.results import Result
from pytest_rig.record.contents import file_name
from pytest_rig.record.model import (
    Attachment,
    BarRecord,
    BootRecord,
    FindingRecord,
    LaunchRecord,
    MetricRecord,
    Step,
    TestRecord,
)
from pytest_rig.record.showing import add_reproductions
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.session import RigSession

_UNMASKED_FIELDS = {
    "id", "rig", "gates", "cell", "variant", "twins", "process", "host", "key", "shape", "basis", "carried_from",
    "selector", "verdict", "cause", "metric", "unit", "kind", "path", "lost", "unmatched_events",
}  # fmt: skip
"""The record's parts refer to each other by these. A secret may be an ordinary word, and must not alter them."""
_SHOWN_OF_A_REQUEST = 4000
"""Characters."""


def _metric(metric: Metric) -> MetricRecord:
    """JSON has no infinity and no NaN, so those are recorded as None."""
    value = round(metric.value, 6) if math.isfinite(metric.value) else None
    return MetricRecord(value=value, unit=metric.unit)


def masked(data: Mapping[str, Any], secrets: Secrets) -> dict[str, Any]:
    """A copy of a record's data with the secrets masked in all its text."""
    return dict(secrets.hide_in(_with_safe_keys(data, secrets), _UNMASKED_FIELDS))


def _with_safe_keys(data: Any, secrets: Secrets) -> Any:
    """A copy of the data in which each finding that quotes a secret has a digest in place of its key.

    A key may be made from the words of a log line, in lower case and cut up, where masking would not find the secret.
    """
    if isinstance(data, list):
        return [_with_safe_keys(item, secrets) for item in data]
    if not isinstance(data, Mapping):
        return data
    copied = {name: _with_safe_keys(value, secrets) for name, value in data.items()}
    is_request = {"method", "path", "body"} <= data.keys()
    if is_request:  # its `path` is a URL's, and no file of the record
        copied["path"] = secrets.hide(data["path"])
    is_finding = {"key", "message", "lines"} <= data.keys()
    if is_finding and data["key"] != data.get("cause"):
        quoted = "\n".join([data["message"], *data["lines"]])
        if secrets.hide(quoted) != quoted:
            digest = hashlib.sha256(data["key"].encode(errors="replace")).hexdigest()
            copied["key"] = f"masked[{digest[:8]}]"
    return copied


class Evidence:
    """Writes one test's attachments, and fills in its record."""

    def __init__(self, run_folder: Path, context: TestContext, secrets: Secrets) -> None:
        self._run_folder = run_folder
        self._context = context
        self._secrets = secrets
        self._count = 0

    def attach(self, title: str, content: str | bytes, kind: str = "text", suffix: str = "txt") -> list[Attachment]:
        """Writes a file with its secrets masked. Returns its attachment, or an empty list if the disk is full."""
        self._count += 1
        path = self._context.folder / f"{self._count:02}-{file_name(self._secrets.hide(title))}.{file_name(suffix)}"
        data = content.encode(errors="replace") if isinstance(content, str) else content
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._secrets.hide_bytes(data))
        except OSError as error:
            self._context.notes.append(f"some attachments could not be written: {error.strerror}")
            return []
        return [Attachment(title=title, path=path.relative_to(self._run_folder).as_posix(), kind=kind)]

    def step(self, result: Result, judge: Judge) -> Step:
        """The record of one result. Its texts and tables are written as attachments."""
        judgement = judge.judgements.get(id(result))
        step = Step(title=result.title, judged=bool(judgement), notes=list(result.notes))
        step.seconds = result.seconds
        step.changes = list(result.changes)
        step.metrics = {name: _metric(metric) for name, metric in result.metrics.items()}
        step.findings = [FindingRecord.of(finding) for finding in (judgement or result).findings]
        for finding in step.findings:
            finding.reproduction = None  # it may be large, and the test's own findings have it
        if judgement:
            for each in judgement.bar_checks:
                measured = dict(_metric(each.metric))
                bar = BarRecord(
                    metric=each.name, bar=str(each.bar), gating=each.bar.gating, holds=each.holds, **measured
                )
                step.bars.append(bar)
        for title, text in result.texts.items():
            step.attachments += self.attach(title, text)
        for title, rows in result.tables.items():
            step.attachments += self.attach(title, json.dumps(list(rows), default=str), "table", "json")
        return step

    def logs(self) -> Iterable[Attachment]:
        """For each process that the test used, the part of its log that was written meanwhile."""
        for deployment, starts in self._context.deployments.items():
            for name, log in deployment.logs.items():
                if log.size:
                    path = log.path.relative_to(self._run_folder).as_posix()
                    title = f"{name} log ({deployment.launch}, {deployment.folder.name})"
                    yield Attachment(title=title, path=path, kind="log", start=starts.get(name, 0), end=log.size)

    def fill(self, test: TestRecord, judge: Judge) -> None:
        """Adds all that the test gathered to its record: steps, metrics, attachments, launches and notes."""
        context = self._context
        test.steps = [self.step(result, judge) for result in context.results]
        test.metrics = _test_metrics(context.results, test.steps)
        if context.exchanges:
            exchanges = ["\n".join(exchange.lines(_SHOWN_OF_A_REQUEST)) for exchange in context.exchanges]
            test.attachments += self.attach("requests", "\n\n".join(exchanges))
        test.attachments += self.logs()
        launches = {launch.key: launch for launch in context.launches}.values()
        test.launches = [
            LaunchRecord(variant=each.variant, cell=each.cell, key=each.key, shape=each.shape) for each in launches
        ]
        test.boots = [deployment.number for deployment in context.deployments]
        test.tokens = context.tokens
        test.used_production = context.used_production
        test.notes = self._notes(test)
        add_reproductions(test, context, self._run_folder)

    def _notes(self, test: TestRecord) -> list[str]:
        """The notes of the test, of its deployments and of its steps, each once."""
        notes = [*test.notes, *self._context.notes]
        for deployment in self._context.deployments:
            notes += deployment.notes
        for step in test.steps:
            notes += step.notes
            if step.findings and not step.judged and not test.findings:
                notes.append(f"{step.title} was not judged, and found: {step.findings[0]}")
        return list(dict.fromkeys(notes))


def _test_metrics(results: Sequence[Result], steps: Sequence[Step]) -> dict[str, MetricRecord]:
    """The metrics of all steps in one table. A result's label, or else a number, tells equal names apart."""
    metrics: dict[str, MetricRecord] = {}
    for result, step in zip(results, steps, strict=True):
        for name, metric in step.metrics.items():
            name = _labelled(name, result.label)
            if name in metrics and metrics[name] != metric:
                number = 2
                while f"{name}#{number}" in metrics:
                    number += 1
                name = f"{name}#{number}"
            metrics[name] = metric
    return metrics


def _labelled(name: str, label: str) -> str:
    """`rate` becomes `rate[label]`, and `rate[512]` becomes `rate[512, label]`."""
    if not label:
        return name
    if name.endswith("]"):
        return f"{name[:-1]}, {label}]"
    return f"{name}[{label}]"


def _program_files(deployment: Deployment) -> dict[str, dict[str, Any]]:
    """For each process: its host, the digests of the files that it loaded, and its image if it has one."""
    files: dict[str, dict[str, Any]] = {}
    if not deployment.server:
        return files
    for name, identity in deployment.identities.items():
        files[name] = {"host": identity.host, "sha256": identity.files}
        if identity.image:
            files[name]["image"] = identity.image
    return files


def boot_record(deployment: Deployment) -> BootRecord:
    launch = deployment.launch
    return BootRecord(
        **{name: getattr(launch, name) for name in LaunchRecord.model_fields},
        rehearsal=launch.rig.is_stand_in,
        fresh=deployment.fresh,
        seconds=round(deployment.seconds, 3),
        commands=[dataclasses.asdict(command) for command in deployment.commands],
        files=_program_files(deployment),
        model=deployment.inputs[0] if deployment.inputs else {},
        inputs=deployment.inputs[1:],
        build=deployment.build,
    )


def rig_facts(session: RigSession, known_boots: int, *, at_the_end: bool = False) -> Mapping[str, object]:
    """What the record says of the rig itself: its hosts, production, and the boots after the first `known_boots`.

    It is plain JSON, since it may have to cross from an xdist worker to the controller.
    """
    hosts = session.hosts
    lease = session.lease
    machines = {}
    for link in hosts.links.values():
        measured = {"round_trip_ms": round(link.round_trip * 1000, 2), "gpus": hosts.devices.gpus.get(link.host, [])}
        machines[link.host or "local"] = link.facts["about"] | measured
    facts = {
        "hosts": machines,
        "known_boots": known_boots,
        "launches": [boot_record(each).model_dump() for each in session.boots[known_boots:]],
        "notes": lease.notes,
        "production": lease.production,
        "twins": session.provenance.twins,
        "upgrade": session.provenance.upgrade,
        "problems": [FindingRecord.of(problem).model_dump() for problem in lease.problems],
    }
    if at_the_end:
        run_folder = hosts.folder.parents[1]
        facts["unmatched_events"] = _unmatched_events(session)
        facts["lost"] = [str(log.path.relative_to(run_folder)) for log in hosts.processes.logs if not log.is_whole()]
    return dict(json.loads(json.dumps(masked(facts, hosts.secrets))))


def _unmatched_events(session: RigSession) -> list[str]:
    """The rig's own log events whose pattern has matched nothing: no line of this run, and no sample in rigs.toml."""
    configured = session.hosts.rig.logs
    unmatched = []
    for name in configured.events:
        was_logged = any(log.reading.events[name] for log in session.hosts.processes.logs)
        if not was_logged and name not in configured.samples:
            unmatched.append(name)
    return unmatched
