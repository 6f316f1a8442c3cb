"""Checks the settings that a process would get, without loading a model: its flags, and llama.cpp's config.ini."""

from __future__ import annotations

import dataclasses

from pytest_rig.config.rig import CANDIDATE
from pytest_rig.core.outcomes import Cause, Finding, unfit
from pytest_rig.core.text import LIMIT
from pytest_rig.hosts import Hosts
from pytest_rig.llama.flags import Flag, Flags
from pytest_rig.plan.launch import Launch, ProcessPlan, Request, resolve
from pytest_rig.plan.listening import LISTENING_FLAGS
from pytest_rig.plan.outputs import paths_written_by, redirected_flags
from pytest_rig.runtime.inputs import path_of

_LINES_BEFORE_THE_USAGE = 20
_SYSTEM_CONFIG = "/etc/llama.cpp/config.ini"


def refuse_config_that_writes(hosts: Hosts, process: ProcessPlan) -> None:
    """Raise if a config.ini that the process would read names a file to write. Call it before the build is run at all.

    llama.cpp applies that file before any flag, so even `--help` would empty a log that it names.
    """
    if process.image:  # a container does not see the host's files
        return
    link = hosts.links[process.host]
    files = [_SYSTEM_CONFIG]
    # The user's own file is hidden from our processes, unless the launch sets the variable that leads to it.
    if config_home := process.env.get(link.facts["conventions"]["config_home"]):
        files.append(path_of(hosts, process.host, f"{config_home}/llama.cpp/config.ini"))
    for file, facts in zip(files, link.agent.inspect(paths=files), strict=True):
        if not facts or facts["magic"] is None:  # it is not there, or cannot be read
            continue
        if written := paths_written_by(link.agent.read_text(path=file, limit=LIMIT)):
            problem = f"{file} on {link.name} would have the build under test write to {written[0]}"
            raise unfit(Cause.RIG_UNFIT, problem, process.name, fix="move that setting to production's command line")


def refused_flags(hosts: Hosts, launch: Launch, process: ProcessPlan) -> list[Finding]:
    """A finding for each flag that the process's build does not know, or knows in another form.

    A fork may accept what its help leaves out, so the program itself is asked about each flag that the help does not
    show as it is used.
    """
    abilities = hosts.programs.abilities(process)
    if launch.request.overrides:  # a test's own flags may be wrong on purpose
        return []
    findings = {}
    for flag in _flags_to_check(hosts, launch, process):
        if flag.spelling in findings or abilities.describes(flag):
            continue
        if finding := _ask_about(hosts, process, flag):
            variant = launch.variant if _is_in_plain_launch(launch, process, flag) else None
            findings[flag.spelling] = dataclasses.replace(finding, variant=variant, key=f"flag[{flag.spelling}]")
    return list(findings.values())


def _flags_to_check(hosts: Hosts, launch: Launch, process: ProcessPlan) -> Flags:
    """The process's flags, with the one that its cell sweeps, in a form that is safe to run."""
    flags = process.flags.without(LISTENING_FLAGS)
    if flags.worker:
        return flags
    sweep = launch.rig.cells[launch.cell].sweep if launch.cell else None
    if sweep and sweep.flag and launch.variant == CANDIDATE:
        flags = flags.then(Flags.parse([sweep.flag, sweep.values[0]]))
    # llama.cpp empties a log file as soon as it parses the flag, even with --help.
    return redirected_flags(flags, hosts.programs.binding(process).scratch)


def _ask_about(hosts: Hosts, process: ProcessPlan, flag: Flag) -> Finding | None:
    """Run the program with this flag and `--help`. Returns a finding if it answers with an error about the flag."""
    abilities = hosts.programs.abilities(process)
    binding = hosts.programs.binding(process)
    words = [*flag.words, "--help"]
    if not abilities.knows(flag.spelling):
        problem = f"has no flag {flag.spelling}"
        fix = "remove it, or use a build that has it"
        words.append("--help")  # a flag that the help leaves out may take the first `--help` for its value
    elif "=" in flag.words[0]:
        problem = f"takes no equals sign after {flag.spelling}"
        fix = "put a space in its place"
    elif len(flag.words) > 1:
        problem = f"takes no value after {flag.spelling}"
        fix = "remove the value"
    else:
        problem = f"needs a value after {flag.spelling}, and would take the next flag for it"
        fix = f"give one, as in `{flag.spelling} {abilities.options[flag.spelling].description.split()[0]}`"
        words = ["--help", *flag.words]  # the other way round, `--help` would be the value and the program would start

    output = hosts.programs.ask(process, binding, words).output
    for line in output.splitlines()[:_LINES_BEFORE_THE_USAGE]:
        if line.startswith("error") and any(word in line for word in (flag.spelling, *flag.words)):
            message = f"{hosts.rig.where()}: {binding.program} {problem}"
            return unfit(Cause.BAD_ARGUMENT, message, process.name, [line], fix=fix).finding
    return None


def _is_in_plain_launch(launch: Launch, process: ProcessPlan, flag: Flag) -> bool:
    """Whether the variant has this flag without any cell, so that it cannot run the rig's own launch."""
    plain = resolve(launch.rig, Request(launch.variant))
    for other in plain.owned:
        if other.name == process.name:
            return any(own.spelling == flag.spelling for own in other.flags)
    return False
