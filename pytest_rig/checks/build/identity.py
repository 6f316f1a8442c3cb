"""Whether the binaries that run are the ones that were meant in every process, and pass their own test programs.

The hashes are of the files that each running process has mapped, so neither a wrapper nor LD_LIBRARY_PATH can hide a
stale one.
"""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_rig.config.bars import at_least
from pytest_rig.config.layers import Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, CONTROL, SERVER
from pytest_rig.config.variables import expand
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.identity import Identity
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama import programs
from pytest_rig.plan.commands import Command, environment, expand_home
from pytest_rig.plan.launch import Launch, ProcessPlan, fingerprint, variants_of
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.builds import SAME_BINARIES
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig

measures(tests_passed=Measure(), ranks_identified=Measure())


@dataclass(frozen=True)
class _ProcessBuild:
    """The build that one process has loaded."""

    plan: ProcessPlan
    identity: Identity
    commit: str | None
    hardware: tuple[str, ...]
    """The host's architecture, and the names of the process's GPUs."""


_Builds = Mapping[str, _ProcessBuild]
"""Of one variant, by process name."""


def build_identity(rig: Rig) -> Result:
    """Checks what each process of each variant has really loaded. Boots the variants that this run has not booted."""
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    result = Result("Identity of the builds")
    by_variant: dict[str, _Builds] = {}
    known_versions: dict[str, str] = {}
    for variant in reversed(variants_of(rig.config)):  # the candidate last, so that it is left running
        boot = rig.session.any_boot(rig.plan(variant), rig.test)
        builds = _builds_of(boot, known_versions)
        by_variant[variant] = builds
        result.findings += _skew(builds)
        result.findings += _not_as_declared(boot.launch, builds)
        if variant == CANDIDATE:
            result.findings += _unmet_requirements(boot, builds)
        result.measure("ranks_identified", len(builds), of=variant)
        for worker in boot.launch.workers:
            if worker.attached:
                result.notes.append(f"{worker.name} is attached, so its build is unknown")
    result.findings += _wrong_relations(by_variant, may_be_same=rig.config.build.same_binaries)
    result.tables["builds"] = list(_table_rows(by_variant))
    rig.test.add(result)
    return result


def _builds_of(boot: Deployment, known_versions: dict[str, str]) -> _Builds:
    """The build of each process that this boot started. `known_versions` is the cache of `_version_of_worker`."""
    builds = {}
    for plan in boot.launch.owned:
        identity = boot.identity(plan.name)
        version = boot.build if plan.name == SERVER else _version_of_worker(boot.hosts, plan, known_versions)
        gpu_names = sorted({gpu["name"] for gpu in boot.hosts.devices.gpus_of(plan.config)})
        # Windows and Linux name an architecture differently, so their files are never compared.
        hardware = (identity.machine, *gpu_names)
        builds[plan.name] = _ProcessBuild(plan, identity, programs.commit_in(version or ""), hardware)
    return builds


def _version_of_worker(hosts: Hosts, worker: ProcessPlan, cache: dict[str, str]) -> str:
    """The `--version` output of the server in the worker's folder, as a worker has none. Empty with no server."""
    key = fingerprint([worker.host, worker.bin, worker.env])
    if key not in cache and hosts.programs.has(worker, programs.SERVER):
        server_program = hosts.programs.binding(worker, programs.SERVER)
        cache[key] = hosts.programs.ask(worker, server_program, ["--version"]).output
    return cache.get(key, "")


def _skew(builds: _Builds) -> Iterator[Finding]:
    """Yields a finding for each process that runs another build than an earlier process of the same launch."""
    blamed = set()
    for earlier, later in itertools.combinations(builds.values(), 2):
        if earlier.plan.name in blamed or later.plan.name in blamed:
            continue
        if finding := _skew_between(earlier, later):
            blamed.add(later.plan.name)
            yield finding


def _skew_between(earlier: _ProcessBuild, later: _ProcessBuild) -> Finding | None:
    """A finding that blames `later` if the two run different builds; else None.

    On like hardware, or from one folder, they must have loaded the same files. Otherwise the same commit is enough.
    """
    name = later.plan.name
    same_folder = (earlier.plan.host, earlier.plan.bin) == (later.plan.host, later.plan.bin)
    if same_folder or earlier.hardware == later.hardware:
        expected = earlier.identity.code
        found = later.identity.code
        files = expected.keys() & found.keys()
        if earlier.plan.name == SERVER:
            files.discard("executable")  # a server and a worker are different programs
        differing = sorted(file for file in files if expected[file] != found[file])
        if differing:
            lines = tuple(f"{file}: {str(expected[file])[:12]} against {str(found[file])[:12]}" for file in differing)
            message = (
                f"{name} runs another build than {earlier.plan.name}; give both one build, and check library paths"
            )
            return Finding(Cause.BUILD_SKEW, message, name, lines)
    if earlier.commit and later.commit and not programs.same_commit(earlier.commit, later.commit):
        message = f"{name} is of commit {later.commit}, {earlier.plan.name} of {earlier.commit}"
        return Finding(Cause.BUILD_SKEW, message, name)
    return None


def _not_as_declared(launch: Launch, builds: _Builds) -> Iterator[Finding]:
    """Yields a finding for each process whose files were replaced, or which is not of the variant's `commit`."""
    variant = launch.rig.variants.get(launch.variant, Variant())
    declared = expand(launch.rig, f"variants.{launch.variant}.commit", variant.commit or "")
    for name, build in builds.items():
        replaced = [path for path, digest in build.identity.files.items() if digest is None]
        if replaced:
            yield Finding(Cause.WRONG_BUILD, f"{replaced[0]} was replaced while {name} was running it", name)
        if not declared:
            continue
        if build.commit is None and name != SERVER:
            continue  # a worker with no server in its folder cannot tell its commit
        if not build.commit or not programs.same_commit(build.commit, declared):
            message = (
                f"{launch.variant} declares commit {declared}, but {name} is of {build.commit or 'an unknown one'}"
            )
            yield Finding(Cause.WRONG_BUILD, message, name)


def _unmet_requirements(boot: Deployment, builds: _Builds) -> Iterator[Finding]:
    """Yields a finding for each process that lacks one of `build.symbols`, of `build.env`, or of its own variables."""
    required = boot.launch.rig.build
    for name, build in builds.items():
        defined = boot.hosts.programs.symbols(build.identity)
        missing = [symbol for symbol in required.symbols if symbol not in defined]
        if missing:
            message = f"nothing that {name} has loaded defines {', '.join(missing)}; is one of its libraries older?"
            loaded = tuple(path for path, digest in build.identity.files.items() if digest)
            yield Finding(Cause.WRONG_BUILD, message, name, loaded)

        ignores_case = boot.hosts.links[build.plan.host].facts["conventions"]["folds_case"]
        for entry in (*required.env, *build.plan.env):  # each is NAME, or NAME=VALUE
            variable, has_value, value = entry.partition("=")
            found = build.identity.env.get(variable.upper() if ignores_case else variable)
            if found is None or (has_value and found != value):
                message = f"{name} runs without {entry}; see its `env`, and any wrapper script"
                yield Finding(Cause.CONFIG_DRIFT, message, name, key=f"variable-missing[{variable}]")


def _wrong_relations(by_variant: Mapping[str, _Builds], *, may_be_same: bool) -> Iterator[Finding]:
    """Yields a finding if the candidate has the baseline's binaries, and if the control lacks the candidate's."""

    def code_of(variant: str) -> dict[str, object]:
        return {name: build.identity.code for name, build in by_variant[variant].items()}

    if BASELINE in by_variant and not may_be_same and code_of(BASELINE) == code_of(CANDIDATE):
        yield Finding(Cause.WRONG_BUILD, SAME_BINARIES, SERVER)
    if CONTROL in by_variant and code_of(CONTROL) != code_of(CANDIDATE):
        message = "the control does not run the candidate's binaries; leave its `bin` out"
        yield Finding(Cause.WRONG_BUILD, message, SERVER)


def _table_rows(by_variant: Mapping[str, _Builds]) -> Iterator[dict[str, object]]:
    """Yields a row for each file that each process of each variant has loaded."""
    for variant, builds in by_variant.items():
        for name, build in builds.items():
            for file, digest in build.identity.code.items():
                yield {"variant": variant, "process": name, "commit": build.commit, "file": file, "sha256": digest}


def own_tests(rig: Rig, name: str) -> Result:
    """Runs one of the rig's `build.commands` under the floor. It must exit with 0, and show that it ran a test."""
    settings = rig.config.build.commands[name]
    launch = rig.plan(CANDIDATE)
    plan = next(plan for plan in launch.owned if plan.name == settings.process)
    with rig.workers_only(launch, loads_model=False):
        command = _command(rig, name, plan)
        rig.test.say(f"running {name}")
        process = rig.session.hosts.programs.run(plan, command, settings.timeout)

    result = Result(f"Command {name}", texts={"output": process.output}, bars={"tests_passed": at_least(1)})
    result.measure("tests_passed", _count_passed(process.output, settings.count or programs.TESTS_PASSED))
    last_lines = tuple(process.output.splitlines()[-4:])
    message = f"{name} does not show that it ran a test"
    result.on_miss["tests_passed"] = Finding(Cause.BAR_MISSED, message, plan.name, last_lines)
    if process.exit_code:
        result.find(Cause.ASSERTION, f"{name} {process.ending}", plan.name, last_lines, key=f"command-failed[{name}]")
    rig.test.add(result)
    return result


def _command(rig: Rig, name: str, plan: ProcessPlan) -> Command:
    """The command of that name, on the host and with the environment of `plan`. `{bin}` is its folder of binaries."""
    settings = rig.config.build.commands[name]
    config_key = f"build.commands.{name}"
    binding = rig.session.hosts.programs.binding(plan)
    argv = []
    for word in settings.run:
        expanded = expand(rig.config, config_key, word).replace("{bin}", posixpath.dirname(binding.program))
        argv.append(expand_home(expanded, binding.home))
    own_env = {variable: expand(rig.config, config_key, value) for variable, value in settings.env.items()}
    return Command(name, plan.host, argv, environment(plan, binding) | own_env)


def _count_passed(output: str, pattern: str) -> int:
    """Adds up the numbers that the pattern captures in the output. Of each match, the first captured group counts."""
    total = 0
    for match in re.finditer(pattern, output):
        captured = [group for group in match.groups() if group]
        if captured and captured[0].isdigit():
            total += int(captured[0])
    return total
