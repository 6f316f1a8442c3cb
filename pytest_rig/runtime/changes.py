"""What changes for a rig's owner when the candidate's build takes the place of the baseline's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import RigFault
from pytest_rig.llama import programs
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags
from pytest_rig.runtime import watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.slots import save_state


@dataclass(frozen=True)
class BuildFacts:
    """As one boot showed it."""

    name: str
    code: list[str]
    abilities: Abilities
    flags: Flags
    rpc_version: str | None
    state_version: int | None

    @classmethod
    def of(cls, boot: Deployment) -> BuildFacts:
        """The last slot must still hold the first request."""
        state_version = None
        with contextlib.suppress(RigFault):
            state = save_state(boot, boot.slots - 1)
            state_version = state.version()
            state.remove()
        watch.sync(boot)
        server = boot.launch.server
        versions = (reading.rpc_version for reading in boot.readings.values())
        return cls(
            programs.commit_in(boot.build or "") or f"an unknown commit in {server.bin}",
            sorted(map(str, boot.identity(SERVER).code.values())),
            boot.hosts.programs.abilities(server),
            server.settings,
            next(filter(None, versions), None),
            state_version,
        )


def upgrade(old: BuildFacts, new: BuildFacts) -> Json:
    """For the record. Empty if the two are one build."""
    if old.code == new.code:
        return {}
    return {"baseline": old.name, "candidate": new.name, "changes": [*_formats(old, new), *_flags(old, new)]}


def _formats(old: BuildFacts, new: BuildFacts) -> Iterator[str]:
    if old.rpc_version and new.rpc_version and old.rpc_version != new.rpc_version:
        step = f"the RPC protocol goes from {old.rpc_version} to {new.rpc_version}"
        if not programs.speak_together(new.rpc_version, old.rpc_version):
            yield f"{step}: the server and every worker must be upgraded together"
        elif not programs.speak_together(old.rpc_version, new.rpc_version):
            yield f"{step}: upgrade the server before its workers"
        else:
            yield f"{step}: the two still connect, but may number their operations differently, so upgrade all at once"
    if not (old.state_version and new.state_version):
        yield "whether saved slots still load is not known: a slot could not be saved"
    elif old.state_version != new.state_version:
        step = f"state files go from version {old.state_version} to {new.state_version}"
        yield f"{step}: slots saved by the baseline no longer load"


def _flags(old: BuildFacts, new: BuildFacts) -> Iterator[str]:
    before, after = old.abilities.options, new.abilities.options
    gone = [spelling for spelling in before if spelling not in after]
    if used := [flag.spelling for flag in old.flags if flag.spelling in gone]:
        yield f"flags of the baseline's launch that are gone: {', '.join(used)}"
    lost = [each.name for each in before.values() if set(each.spellings) <= set(gone) and each.name not in old.flags]
    if lost:
        yield f"flags gone, which this launch does not use: {', '.join(sorted(set(lost)))}"
    changed = {
        f"{option.name} from {option.default} to {now.default}"
        for spelling, option in before.items()
        if (now := after.get(spelling)) and option.default and now.default and option.default != now.default
        if spelling not in new.flags
    }
    if changed:
        yield f"defaults that this launch relies on change: {'; '.join(sorted(changed))}"
