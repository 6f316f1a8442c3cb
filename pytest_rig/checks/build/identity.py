"""Gate B: the binaries that run are the ones that were meant, on every rank."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_rig.checks.parity.answers import variant_of
from pytest_rig.config.bars import at_least
from pytest_rig.config.rig import BASELINE, CANDIDATE, CONTROL, SERVER
from pytest_rig.config.variables import expand
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.identity import Identity
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama import programs
from pytest_rig.plan.commands import Command, at_home, environment
from pytest_rig.plan.launch import Launch, ProcessPlan, fingerprint, variants_of
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.builds import SAME_BINARIES
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig

measures(tests_passed=Measure(), ranks_identified=Measure())


@dataclass(frozen=True)
class _Rank:
    plan: ProcessPlan
    identity: Identity
    commit: str | None
    hardware: tuple[str, ...]


def _version_beside(hosts: Hosts, worker: ProcessPlan, known: dict[str, str]) -> str:
    """A worker has no --version; the server in its folder has."""
    key = fingerprint([worker.host, worker.bin, worker.env])
    if key not in known and hosts.programs.launcher(worker).find(programs.SERVER):
        known[key] = hosts.programs.ask(worker, hosts.programs.binding(worker, programs.SERVER), ["--version"]).output
    return known.get(key, "")


def _ranks(boot: Deployment, versions: dict[str, str]) -> dict[str, _Rank]:
    hosts, ranks = boot.hosts, {}
    for plan in boot.launch.owned:
        identity = boot.identity(plan.name)
        version = (boot.build or "") if plan.name == SERVER else _version_beside(hosts, plan, versions)
        # Windows and Linux spell a machine differently, so their files are never held against each other.
        hardware = (identity.machine, *sorted({gpu["name"] for gpu in hosts.devices.gpus_of(plan.config)}))
        ranks[plan.name] = _Rank(plan, identity, programs.commit_in(version), hardware)
    return ranks


def _skew(ranks: Mapping[str, _Rank]) -> Iterator[Finding]:
    """Like hardware, or one folder, must give the same files; everything else, the same commit."""
    blamed = set()
    for (one_name, one), (name, other) in itertools.combinations(ranks.items(), 2):
        ours, theirs = one.identity.code, other.identity.code
        shared = ours.keys() & theirs.keys() - ({"executable"} if one_name == SERVER else set())
        alike = one.hardware == other.hardware or (one.plan.host, one.plan.bin) == (other.plan.host, other.plan.bin)
        unlike = sorted(file for file in shared if alike and ours[file] != theirs[file])
        if name in blamed or one_name in blamed:
            continue
        if unlike:
            lines = tuple(f"{file}: {str(ours[file])[:12]} against {str(theirs[file])[:12]}" for file in unlike)
            message = f"{name} runs another build than {one_name}; give both one build, and check library paths"
            yield Finding(Cause.BUILD_SKEW, message, name, lines)
            blamed.add(name)
        elif one.commit and other.commit and not programs.same_commit(one.commit, other.commit):
            yield Finding(Cause.BUILD_SKEW, f"{name} is of commit {other.commit}, {one_name} of {one.commit}", name)
            blamed.add(name)


def _as_declared(launch: Launch, ranks: Mapping[str, _Rank]) -> Iterator[Finding]:
    declared = expand(launch.rig, f"variants.{launch.variant}.commit", variant_of(launch).commit or "")
    for name, rank in ranks.items():
        if gone := [path for path, digest in rank.identity.files.items() if digest is None]:
            yield Finding(Cause.WRONG_BUILD, f"{gone[0]} was replaced while {name} was running it", name)
        is_other = not programs.same_commit(rank.commit, declared) if rank.commit else name == SERVER
        if declared and is_other:
            message = f"{launch.variant} declares commit {declared}, but {name} is of {rank.commit or 'an unknown one'}"
            yield Finding(Cause.WRONG_BUILD, message, name)


def _requirements(boot: Deployment, ranks: Mapping[str, _Rank]) -> Iterator[Finding]:
    build = boot.launch.rig.build
    for name, rank in ranks.items():
        paths = [path for path, digest in rank.identity.files.items() if digest]
        present = boot.hosts.programs.symbols(rank.identity)
        if absent := [symbol for symbol in build.symbols if symbol not in present]:
            message = f"nothing that {name} has loaded defines {', '.join(absent)}; is one of its libraries older?"
            yield Finding(Cause.WRONG_BUILD, message, name, tuple(paths))
        for variable, equals, value in (entry.partition("=") for entry in (*build.env, *rank.plan.env)):
            folds_case = boot.hosts.links[rank.plan.host].facts["conventions"]["folds_case"]
            found = rank.identity.env.get(variable.upper() if folds_case else variable)
            if found is None or (equals and found != value):
                message = f"{name} runs without {variable}{equals}{value}; see its `env`, and any wrapper script"
                yield Finding(Cause.CONFIG_DRIFT, message, name)


def _relations(rig: Rig, builds: Mapping[str, Mapping[str, _Rank]]) -> Iterator[Finding]:
    code = {variant: {name: rank.identity.code for name, rank in ranks.items()} for variant, ranks in builds.items()}
    if BASELINE in code and not rig.config.build.same_binaries:
        same = [name for name in code[CANDIDATE] if code[CANDIDATE][name] == code[BASELINE][name]]
        if len(same) == len(code[CANDIDATE]):
            yield Finding(Cause.WRONG_BUILD, SAME_BINARIES, SERVER)
    if code.get(CONTROL, code[CANDIDATE]) != code[CANDIDATE]:
        yield Finding(
            Cause.WRONG_BUILD, "the control does not run the candidate's binaries; leave its `bin` out", SERVER
        )


def build_identity(rig: Rig) -> Result:
    """What each process of each variant has really loaded. Boots those that this run has not booted yet."""
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    result, builds, versions = Result("Identity of the builds"), {}, dict[str, str]()
    for variant in reversed(variants_of(rig.config)):  # the candidate last, so that it is left running
        boot = rig.session.any_boot(rig.plan(variant), rig.test)
        ranks = builds[variant] = _ranks(boot, versions)
        result.findings += [*_skew(ranks), *_as_declared(boot.launch, ranks)]
        result.findings += _requirements(boot, ranks) if variant == CANDIDATE else ()
        result.measure("ranks_identified", len(ranks), of=variant)
        result.notes += [f"{w.name} is attached, so its build is unknown" for w in boot.launch.workers if w.attached]
    result.findings += _relations(rig, builds)
    result.tables["builds"] = [
        {"variant": variant, "process": name, "commit": rank.commit, "file": file, "sha256": digest}
        for variant, ranks in builds.items()
        for name, rank in ranks.items()
        for file, digest in rank.identity.code.items()
    ]
    rig.test.add(result)
    return result


def own_tests(rig: Rig, name: str) -> Result:
    """Runs one of the rig's `build.commands` under the floor. Success with no test run is no pass."""
    spec, launch, hosts = rig.config.build.commands[name], rig.plan(CANDIDATE), rig.session.hosts
    key, plan = f"build.commands.{name}", next(plan for plan in launch.owned if plan.name == spec.process)
    with rig.workers_only(launch, loads_model=False):
        binding = hosts.programs.binding(plan)
        words = (
            expand(rig.config, key, word).replace("{bin}", posixpath.dirname(binding.program)) for word in spec.run
        )
        env = environment(plan, binding) | {n: expand(rig.config, key, value) for n, value in spec.env.items()}
        command = Command(name, plan.host, [at_home(word, binding.home) for word in words], env)
        rig.test.say(f"running {name}")
        process = hosts.programs.run(plan, command, spec.timeout)

    result = Result(f"Command {name}", texts={"output": process.output}, bars={"tests_passed": at_least(1)})
    counts = (
        next(filter(None, m.groups()), "") for m in re.finditer(spec.count or programs.TESTS_PASSED, process.output)
    )
    result.measure("tests_passed", sum(int(count) for count in counts if count.isdigit()))
    lines = tuple(process.output.splitlines()[-4:])
    result.on_miss["tests_passed"] = Finding(
        Cause.BAR_MISSED, f"{name} does not show that it ran a test", plan.name, lines
    )
    if process.exit_code:
        result.find(Cause.ASSERTION, f"{name} {process.ending}", plan.name, lines)
    rig.test.add(result)
    return result
