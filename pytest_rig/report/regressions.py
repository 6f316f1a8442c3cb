"""A run's regressions as they are told to someone else: each once, with its launch, and with nothing of the user's."""

from __future__ import annotations

import itertools
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from pytest_rig.agent.secrets import MASK
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Verdict
from pytest_rig.core.reproduction import API_KEY, Reproduction
from pytest_rig.decision.acceptance import is_a_trade
from pytest_rig.decision.release import is_regression, unexcused
from pytest_rig.llama.programs import commit_in
from pytest_rig.record.contents import REPRODUCE, model_name
from pytest_rig.record.model import BootRecord, FindingRecord, RunRecord, TestRecord
from pytest_rig.report.files import file_inside
from pytest_rig.report.provenance import COMMON_VARIABLES

_ANY_HOME = r"(?:/var)?/home/[^/\s\"'\\]+|/Users/[^/\s\"'\\]+|[A-Za-z]:\\+Users\\+[^\\\s\"']+"
_ROOTS_HOME = r"(?<![\w<#])/root(?![\w.-])"
"""Only where a path begins. A request must keep its `</root>`, and a schema its `#/$defs/root`."""
_ABSOLUTE = re.compile(r"(?<![^=,])(?:~?/|[A-Za-z]:\\)[^,]*")
"""A path in a flag's value: the whole value, what follows `=`, or an item of a list."""
_PREFIX_VARIABLE = "LLAMA_ARG_API_PREFIX"
_NO_PATHS = (
    "--api-prefix",
    _PREFIX_VARIABLE,
    "--chat-template",
    "--grammar",
    "--json-schema",
    "--chat-template-kwargs",
)
_NO_CARD = ("CUDA_VISIBLE_DEVICES", "")
_FIRST_WORKER_PORT = 50052


@dataclass(frozen=True)
class Regression:
    """One fault that the baseline lacks."""

    name: str
    """That of its script, without the suffix."""
    test: TestRecord
    finding: FindingRecord
    boot: BootRecord | None
    """The boot on which it showed."""

    @property
    def reproduction(self) -> Reproduction:
        return self.finding.reproduction or Reproduction((), obstacle="the run has kept no requests for it")

    @property
    def script(self) -> str:
        """The script's path in the run's folder."""
        return f"{REPRODUCE}/{self.name}.sh"


def new_faults(test: TestRecord) -> list[FindingRecord]:
    """The findings that make a test a regression, the worst first."""
    new = unexcused(test)
    faults = [finding for finding in test.findings if finding in new and finding.verdict is Verdict.FAIL]
    return faults or [finding for finding in test.findings if finding.variant == CANDIDATE][:1]


def is_price_of_a_change(record: RunRecord, regression: Regression) -> bool:
    """Whether it is a trade that the user's own change of launch has brought, and so no bug of llama.cpp's."""
    rig = regression.test.rig
    is_same_build = build_name(record, rig, BASELINE) == build_name(record, rig, CANDIDATE)
    return is_same_build and bool(record.rigs[rig].differences) and is_a_trade(regression.finding)


def regressions_of(record: RunRecord) -> list[Regression]:
    """Each fault once, although several tests may have met it, on the stand-in and on the real launch."""
    found: dict[tuple[object, ...], Regression] = {}
    names: set[str] = set()
    for test in filter(is_regression, record.tests):
        for finding in new_faults(test):
            identity = (test.rig, *fault_identity(finding))
            if identity not in found:
                name = _free_name(finding, names)
                names.add(name)
                found[identity] = Regression(name, test, finding, _boot_of(record, test, finding))
    return list(found.values())


def fault_identity(finding: FindingRecord) -> tuple[object, ...]:
    """Equal for two findings of the same fault. Without a size, a key is only a place or a cause."""
    return finding.cause, finding.process, finding.key, finding.message if finding.size is None else None


def _free_name(finding: FindingRecord, taken: set[str]) -> str:
    key = finding.key if finding.key != finding.cause else ""
    words = re.findall(r"[a-z0-9_]+", f"{finding.cause} {key}".lower())
    stem = textwrap.shorten(" ".join(words), 48, placeholder="").replace(" ", "-")
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def _boot_of(record: RunRecord, test: TestRecord, finding: FindingRecord) -> BootRecord | None:
    launches = record.rigs[test.rig].launches if test.rig in record.rigs else []
    numbers = [number for number in test.boots if 0 < number <= len(launches)]
    if finding.reproduction and finding.reproduction.boot in numbers:
        return launches[(finding.reproduction.boot or 0) - 1]
    own = [launches[number - 1] for number in numbers if launches[number - 1].variant != BASELINE]
    return own[-1] if own else None


def build_name(record: RunRecord, rig: str, variant: str) -> str | None:
    """The variant's release and commit, as in "b7800 (f5e6915c2)". None if it never became ready."""
    boots = list(record.rigs[rig].launches)
    for test in record.tests_of(rig):
        boots += test.rested_on
    builds = [boot.build for boot in boots if boot.variant == variant and boot.build]
    if not builds:
        return None
    commit = commit_in(builds[-1])
    release = re.match(r"b[1-9]\d+", builds[-1])  # a build from an archive of the source calls itself b0 or b1
    if commit and release:
        return f"{release[0]} ({commit})"
    return commit or builds[-1]


def without_homes(text: str, record: RunRecord) -> str:
    """The text with `~` in place of every home folder."""
    homes = {str(Path.home())}
    for rig in record.rigs.values():
        for boot in rig.launches:
            for command in boot.commands:
                homes.update(command.get("env", {}).get(name, "") for name in ("HOME", "USERPROFILE"))
    spellings = [re.escape(home.rstrip("/")) + r"(?![\w.-])" for home in homes - {"/root"} if len(home) > 1]
    return re.sub("|".join([*sorted(spellings, key=len, reverse=True), _ANY_HOME, _ROOTS_HOME]), "~", text)


def kept_models(regression: Regression, folder: Path) -> dict[str, str]:
    """The names of the generated models that the run's folder has kept for it, by the path that the boot read."""
    boot = regression.boot
    kept = {}
    for facts in (boot.model, *boot.inputs) if boot else ():
        if facts and file_inside(folder, f"{REPRODUCE}/{model_name(facts)}"):
            kept[str(facts.get("path"))] = model_name(facts)
    return kept


def launch_lines(regression: Regression, folder: Path) -> list[str]:
    """Shell commands that start the workers and the server on one machine, in a folder that holds their files."""
    commands = regression.boot.commands if regression.boot else []
    replacements = kept_models(regression, folder)
    workers = [command for command in commands if command.get("process") != SERVER]
    ports = {}
    for number, worker in enumerate(workers):
        argv = worker.get("argv", [])
        if "-p" in argv[:-1]:
            ports[argv[argv.index("-p") + 1]] = str(_FIRST_WORKER_PORT + number)

    lines = []
    for command in commands:
        env = command.get("env", {})
        argv = list(command.get("argv", []))
        if command.get("process") == SERVER and regression.reproduction.launch:
            program = itertools.takewhile(lambda word: not word.startswith("-"), argv)  # it may be `llama serve`
            argv = [*program, *regression.reproduction.launch]
        scratch = {env["XDG_CONFIG_HOME"]: "."} if "XDG_CONFIG_HOME" in env else {}
        words = []
        for name, value in env.items():
            # Which cards a process may see is the user's business, unless it must see none.
            picks_cards = name.endswith(("_VISIBLE_DEVICES", "_ORDINAL")) and (name, value) != _NO_CARD
            if name not in COMMON_VARIABLES and not picks_cards:
                words.append(f"{name}={_word(name, value, replacements, ports)}")
        for flag, word in zip(["", *argv], argv, strict=False):
            words.append(_word(flag, word, replacements | scratch, ports))
        lines.append(" ".join(words) + ("" if command.get("process") == SERVER else " &"))
    return lines


def _server_settings(regression: Regression) -> dict[str, str]:
    """The value of each of the server's variables and flags."""
    for command in regression.boot.commands if regression.boot else []:
        if command.get("process") == SERVER:
            argv = regression.reproduction.launch or command.get("argv", [])
            return {**command.get("env", {}), **dict(itertools.pairwise(argv))}
    return {}


def model_names(regression: Regression, folder: Path) -> list[str]:
    """The names of the file that the server loaded: that of the copy in the run's folder, if any, and its own."""
    path = _server_settings(regression).get("-m")
    if path is None:
        return []
    copy = kept_models(regression, folder).get(path)
    own = PureWindowsPath(path).name
    return [copy, own] if copy else [own]


def script_command(regression: Regression) -> str:
    """The command that runs the script against the server of `launch_lines`."""
    settings = _server_settings(regression)
    prefix = settings.get("--api-prefix", settings.get(_PREFIX_VARIABLE, ""))
    return shlex.join(["sh", f"{regression.name}.sh", f"http://127.0.0.1:8080{prefix}"])


def _word(flag: str, word: str, replacements: dict[str, str], ports: dict[str, str]) -> str:
    """One word of a command, quoted, and with no folder, address or key of the user's.

    `flag` is the word before it, or the name of the variable that it is the value of.
    """
    if word == MASK and flag == "--api-key":
        return f'"{API_KEY}"'
    if word in replacements:
        return shlex.quote(replacements[word])
    if flag in ("--host", "-H"):
        return "127.0.0.1"
    if flag == "--port":
        return "8080"
    if flag == "-p" and word in ports:
        return ports[word]
    for old, new in ports.items():
        word = re.sub(rf"[\w.-]+:{re.escape(old)}\b", f"127.0.0.1:{new}", word)
    if flag not in _NO_PATHS:
        word = _ABSOLUTE.sub(lambda match: PureWindowsPath(match[0]).name or ".", word)
    return shlex.quote(word)
