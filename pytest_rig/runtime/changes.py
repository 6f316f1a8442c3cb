"""What changes for a rig's owner when the candidate's build takes the place of the baseline's."""

from __future__ import annotations

import contextlib
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import RigFault
from pytest_rig.hosts.link import Link
from pytest_rig.llama import programs
from pytest_rig.llama.abilities import Abilities, Option
from pytest_rig.llama.flags import Flags
from pytest_rig.provision.cmake_cache import options_in
from pytest_rig.runtime import watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.slots import save_state

UNUSED_FLAGS = "flags gone, which this launch does not use"
_LONGEST_CACHE = 1 << 20


@dataclass(frozen=True)
class BuildFacts:
    """What one boot showed of its build, and how the server was started."""

    name: str
    code: list[str]
    """The digests of the server's executable and libraries."""
    abilities: Abilities
    flags: Flags
    """All that the server got: those of the launch, and those that we set ourselves, such as `--port`."""
    rpc_version: str | None
    state_version: int | None
    """The format of its saved slots. None if a slot could not be saved."""
    variables: frozenset[str] = frozenset()
    """The names in the server's environment."""
    of_stand_in: bool = False
    made_from: str | None = None
    """The release's archive or the CMake options, where the build's folder says."""

    @classmethod
    def of(cls, boot: Deployment) -> BuildFacts:
        """Collect the facts from a server that has just booted, whose last slot still holds the first request."""
        state_version = None
        with contextlib.suppress(RigFault):
            state = save_state(boot, boot.slots - 1)
            state_version = state.version()
            state.remove()
        watch.sync(boot)

        server = boot.launch.server
        (command,) = (command for command in boot.commands if command.process == SERVER)
        identity = boot.identity(SERVER)
        folder = posixpath.dirname(identity.executable)
        rpc_versions = [reading.rpc_version for reading in boot.readings.values() if reading.rpc_version]
        return cls(
            name=programs.commit_in(boot.build or "") or f"an unknown commit in {server.bin}",
            code=sorted(map(str, identity.code.values())),
            abilities=boot.hosts.programs.abilities(server),
            # Under a router, the flags of the model's preset are the plan's and not the command's.
            flags=Flags.parse(command.arguments).then(server.flags),
            rpc_version=rpc_versions[0] if rpc_versions else None,
            state_version=state_version,
            variables=frozenset(identity.env),  # a wrapper or an image may have added some
            of_stand_in=boot.launch.rig.is_stand_in,
            made_from=None if identity.image else _made_from(boot.hosts.links[server.host], folder),
        )

    def sets(self, option: Option) -> bool:
        """Return whether the server was given an option, under any of its spellings or through its variable."""
        if any(spelling in self.flags for spelling in option.spellings):
            return True
        return not self.variables.isdisjoint(_variables_of(option))


def _made_from(link: Link, folder: str) -> str | None:
    """Return how the build in a folder was made, in one line for a bug report. None if nothing there says."""
    with contextlib.suppress(RigFault):
        found = link.agent.describe_build(folder, []) or {}
        origin = found.get("origin") or {}
        if origin.get("tag") and origin.get("platform"):
            return f"upstream's archive of {origin['tag']} for {origin['platform']}"
        options = origin.get("cmake_options")
        if not options and found.get("cmake_cache"):
            options = options_in(link.agent.read_text(found["cmake_cache"], _LONGEST_CACHE), with_tools=False)
            options = {name: value for name, value in options.items() if value != "OFF"}  # there are over a hundred
        if options:
            return shlex.join(["cmake", *(f"-D{name}={value}" for name, value in options.items())])
    return None


def upgrade(old: BuildFacts, new: BuildFacts) -> Json:
    """Return the record's `upgrade`: the two commits and a sentence for each change. Empty if they are one build."""
    if old.code == new.code:
        return {}
    changes = [*_rpc_change(old, new), *_state_change(old, new), *_removals(old, new), *_changed_defaults(old, new)]
    facts: Json = {"baseline": old.name, "candidate": new.name, "changes": changes}
    if old.made_from or new.made_from:
        facts["made_from"] = {"baseline": old.made_from, "candidate": new.made_from}
    return facts


def _rpc_change(old: BuildFacts, new: BuildFacts) -> Iterator[str]:
    if not old.rpc_version or not new.rpc_version or old.rpc_version == new.rpc_version:
        return
    change = f"the RPC protocol goes from {old.rpc_version} to {new.rpc_version}"
    if not programs.speak_together(server=new.rpc_version, worker=old.rpc_version):
        yield f"{change}: the server and every worker must be upgraded together"
    elif not programs.speak_together(server=old.rpc_version, worker=new.rpc_version):
        yield f"{change}: upgrade the server before its workers"
    else:
        yield f"{change}: the two still connect, but may number their operations differently, so upgrade all at once"


def _state_change(old: BuildFacts, new: BuildFacts) -> Iterator[str]:
    if not old.state_version or not new.state_version:
        yield "whether saved slots still load is not known: a slot could not be saved"
    elif old.state_version != new.state_version:
        change = f"state files go from version {old.state_version} to {new.state_version}"
        yield f"{change}: slots saved by the baseline no longer load"


def _removals(old: BuildFacts, new: BuildFacts) -> Iterator[str]:
    """Yield sentences on the flags and variables that the old build's help lists and the new one's does not."""
    gone = old.abilities.options.keys() - new.abilities.options.keys()
    if used := [flag.spelling for flag in old.flags if flag.spelling in gone]:
        yield f"flags of the baseline's launch that are gone: {', '.join(used)}"

    gone_variables = _all_variables(old.abilities) - _all_variables(new.abilities)
    if used := sorted(old.variables & gone_variables):
        yield f"variables of the baseline's launch that are gone: {', '.join(used)}"

    unused = set()
    for option in old.abilities.options.values():
        if gone.issuperset(option.spellings) and not old.sets(option):
            unused.add(option.name)
    if unused:
        yield f"{UNUSED_FLAGS}: {', '.join(sorted(unused))}"


def _changed_defaults(old: BuildFacts, new: BuildFacts) -> Iterator[str]:
    """Yield a sentence on the options whose default has changed and that the candidate's launch does not set."""
    changed = set()
    for spelling, before in old.abilities.options.items():
        after = new.abilities.options.get(spelling)
        if after is None or new.sets(after):
            continue
        if before.default and after.default and before.default != after.default:
            changed.add(f"{before.name} from {before.default} to {after.default}")
    if changed:
        yield f"defaults that this launch relies on change: {'; '.join(sorted(changed))}"


def _variables_of(option: Option) -> set[str]:
    """Return the environment variables that set an option, according to the build's help."""
    names = set(re.findall(r"\(env: (\w+)\)", option.description))
    # llama.cpp also reads LLAMA_ARG_NO_X for a switch that has a --no-x, and its help does not list that.
    if any(spelling.startswith("--no-") for spelling in option.spellings):
        names |= {name.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") for name in names}
    return names


def _all_variables(abilities: Abilities) -> set[str]:
    names: set[str] = set()
    for option in abilities.options.values():
        names |= _variables_of(option)
    return names
