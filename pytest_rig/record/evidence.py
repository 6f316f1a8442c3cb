"""What a test gathered -> its entry in the record, with the bulky parts in files beside it."""

from __future__ import annotations

import dataclasses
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
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.session import RigSession

_NAMES = {"id", "rig", "gates", "cell", "variant", "twins", "process", "host", "key", "shape", "basis", "carried_from"}
_NAMES |= {"selector", "verdict", "cause", "metric", "unit", "kind", "path", "lost", "unmatched_events"}


def _metric(metric: Metric) -> MetricRecord:
    return MetricRecord(value=round(metric.value, 6) if math.isfinite(metric.value) else None, unit=metric.unit)


def masked(data: Mapping[str, Any], secrets: Secrets) -> dict[str, Any]:
    """A key may be an ordinary word. It is left in the names by which a record hangs together."""
    return dict(secrets.hide_in(data, _NAMES))


class Evidence:
    def __init__(self, run_folder: Path, context: TestContext, secrets: Secrets) -> None:
        self._run_folder, self._context, self._secrets = run_folder, context, secrets
        self._count = 0

    def attach(self, title: str, content: str | bytes, kind: str = "text", suffix: str = "txt") -> list[Attachment]:
        """Empty if the disk is full."""
        self._count += 1
        path = self._context.folder / f"{self._count:02}-{file_name(self._secrets.hide(title))}.{file_name(suffix)}"
        data = self._secrets.hide_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except OSError as error:
            self._context.notes.append(f"some attachments could not be written: {error.strerror}")
            return []
        return [Attachment(title=title, path=path.relative_to(self._run_folder).as_posix(), kind=kind)]

    def step(self, result: Result, judge: Judge) -> Step:
        judgement = judge.judgements.get(id(result))
        step = Step(title=result.title, judged=bool(judgement), notes=list(result.notes))
        step.seconds = result.seconds
        step.metrics = {name: _metric(metric) for name, metric in result.metrics.items()}
        step.findings = [FindingRecord.of(finding) for finding in (judgement or result).findings]
        step.bars = [
            BarRecord(metric=r.name, bar=str(r.bar), gating=r.bar.gating, holds=r.holds, **dict(_metric(r.metric)))
            for r in (judgement.rulings if judgement else ())
        ]
        for title, text in result.texts.items():
            step.attachments += self.attach(title, text)
        for title, rows in result.tables.items():
            step.attachments += self.attach(title, json.dumps(list(rows), default=str), "table", "json")
        return step

    def logs(self) -> Iterable[Attachment]:
        for deployment, starts in self._context.deployments.items():
            for name, log in deployment.logs.items():
                if log.size:
                    path = log.path.relative_to(self._run_folder).as_posix()
                    title = f"{name} log ({deployment.launch}, {deployment.folder.name})"
                    yield Attachment(title=title, path=path, kind="log", start=starts.get(name, 0), end=log.size)

    def fill(self, test: TestRecord, judge: Judge) -> None:
        context = self._context
        test.steps = [self.step(result, judge) for result in context.results]
        test.metrics = _flatten(context.results, test.steps)
        if context.exchanges:
            test.attachments += self.attach(
                "requests", "\n\n".join("\n".join(each.lines(4000)) for each in context.exchanges)
            )
        test.attachments += self.logs()
        launches = {launch.key: launch for launch in context.launches}.values()
        test.launches = [LaunchRecord(variant=x.variant, cell=x.cell, key=x.key, shape=x.shape) for x in launches]
        test.boots = [deployment.number for deployment in context.deployments]
        test.tokens, test.used_production = context.tokens, context.used_production
        test.pre_existing = context.pre_existing and bool(test.findings)
        notes = [
            *test.notes,
            *context.notes,
            *(note for deployment in context.deployments for note in deployment.notes),
        ]
        for step in test.steps:
            notes += step.notes
            if step.findings and not step.judged and not test.findings:
                notes.append(f"{step.title} was not judged, and found: {step.findings[0]}")
        test.notes = list(dict.fromkeys(notes))


def _flatten(results: Sequence[Result], steps: Sequence[Step]) -> dict[str, MetricRecord]:
    """A name that a test measures again gets its result's label, or a number."""
    metrics: dict[str, MetricRecord] = {}
    for result, step in zip(results, steps, strict=True):
        for name, metric in step.metrics.items():
            if result.label:
                name = f"{name[:-1]}, {result.label}]" if name.endswith("]") else f"{name}[{result.label}]"
            if metrics.get(name, metric) != metric:
                name = next(free for number in range(2, len(steps) + 2) if (free := f"{name}#{number}") not in metrics)
            metrics[name] = metric
    return metrics


def _boot(deployment: Deployment) -> BootRecord:
    launch = deployment.launch
    return BootRecord(
        **{name: getattr(launch, name) for name in LaunchRecord.model_fields},
        fresh=deployment.fresh,
        seconds=round(deployment.seconds, 3),
        commands=[dataclasses.asdict(command) for command in deployment.commands],
        files={
            name: {"host": each.host, "sha256": each.files} | ({"image": each.image} if each.image else {})
            for name, each in deployment.identities.items()
            if deployment.server
        },
        model=next(iter(deployment.inputs), {}),
        inputs=deployment.inputs[1:],
        build=deployment.build,
    )


def rig_facts(session: RigSession, known_boots: int, *, at_the_end: bool = False) -> Mapping[str, object]:
    """For `Ledger.learn`, which has the first `known_boots`. Plain JSON, since it may cross from an xdist worker."""
    hosts, lease = session.hosts, session.lease
    machines = {
        link.host or "local": link.facts["about"]
        | {"round_trip_ms": round(link.round_trip * 1000, 2), "gpus": hosts.devices.gpus.get(link.host, [])}
        for link in hosts.links.values()
    }
    facts = {
        "hosts": machines,
        "known_boots": known_boots,
        "launches": [_boot(each).model_dump() for each in session.boots[known_boots:]],
        "notes": lease.notes,
        "production": lease.production,
        "twins": session.provenance.twins,
        "upgrade": session.provenance.upgrade,
        "problems": [FindingRecord.of(problem).model_dump() for problem in lease.problems],
    }
    if at_the_end:
        expected, logs = hosts.rig.logs, hosts.processes.logs
        unproven = [name for name in expected.events if name not in expected.samples]
        facts["unmatched_events"] = [name for name in unproven if not any(log.reading.events[name] for log in logs)]
        facts["lost"] = [str(log.path.relative_to(hosts.folder.parents[1])) for log in logs if not log.is_whole()]
    return dict(json.loads(json.dumps(masked(facts, hosts.secrets))))
