"""What an upgrade has done to production, and what the user is to do next, as rows of the last screen."""

from __future__ import annotations

import contextlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from pytest_rig.config.layers import IMAGE_PREFIX
from pytest_rig.config.load import load_config, nearest_config
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, InputError
from pytest_rig.plan.listening import production_port
from pytest_rig.record.model import RunRecord
from pytest_rig.report.digest import duration
from pytest_rig.tools.upgrade.sides import link_on, production_launch
from pytest_rig.tools.upgrade.switching import Ending, Outcome, can_restart
from pytest_rig.tools.upgrade.trust import Plan, Switch

Row = tuple[str, str]
"""A label, which is empty on a further row, and a text."""

_LACK_OF_ROOM = (Cause.FLOOR_BREACHED, Cause.OUT_OF_MEMORY)
_NEW_CONTAINER = "then remove its container, and create it anew from that file; a restart changes nothing"


@dataclass(frozen=True)
class Steps:
    rig: RigConfig

    def command(self, name: str, *words: str) -> str:
        """A `pytest-rig` command for this rig, which works from the current folder."""
        options = [f"--rig={self.rig.name}"]
        if os.path.abspath(nearest_config()) != str(self.rig.file):
            options.append(f"--config={self.rig.file}")
        targets = [word for word in words if not word.startswith("--")]
        flags = [word for word in words if word.startswith("--")]
        return shlex.join(["pytest-rig", name, *targets, *options, *flags])

    def switch_command(self, run: Path) -> str:
        inside = run.is_relative_to(Path.cwd()) and run != Path.cwd()
        return self.command("upgrade", os.path.relpath(run) if inside else str(run), "--switch")

    def after_deploy(self, plan: Plan, run: Path) -> list[Row]:
        """How to put into production what has passed, where that was not done for the user."""
        if plan.is_pull_request:
            note = "that was against the merge base. To test this build against production, and move to it:"
            return [("next", note), ("", self.command("upgrade", str(plan.new_folder), "--switch"))]
        rows: list[Row] = []
        if plan.args is not None:
            rows.append(("", f"add {plan.args} to production's launch, and to `args` in rigs.toml"))
        if plan.model is not None:
            rows.append(("", f"give production {plan.model} as its model, and name it in `model` in rigs.toml"))
        if plan.can_switch:
            rows.append(("", self.switch_command(run)))
            rows.append(("by hand", f"{'; '.join(self._link_commands(plan))}; {self._restart()}"))
        else:
            rows += self._new_build_by_hand(plan)
            is_image = (plan.new_folder or plan.old_folder or "").startswith(IMAGE_PREFIX)
            rows.append(("", _NEW_CONTAINER if is_image else self._restart()))
        return [("next", rows[0][1]), *rows[1:]]

    def _new_build_by_hand(self, plan: Plan) -> list[Row]:
        folder = plan.new_folder
        if folder is None:
            return []
        if folder.startswith(IMAGE_PREFIX):
            image = folder.removeprefix(IMAGE_PREFIX)
            return [("", f"name the image {image} in the file that starts production, and in `image` in rigs.toml")]
        if plan.new.targets:
            why = [("", f"{plan.by_hand}, so run:")] if plan.by_hand else []
            return [*why, *(("", command) for command in self._link_commands(plan))]
        rows = [("", f"start production from {folder}, and name that folder in `bin` in rigs.toml")]
        if plan.by_hand:
            return [("", f"the link cannot be used: {plan.by_hand}"), *rows]
        return [*rows, ("", "(--switch does this if production starts from a symbolic link, named in `upgrade.link`)")]

    def _link_commands(self, plan: Plan) -> list[str]:
        commands = []
        for host, target in plan.new.targets.items():
            link = str(link_on(self.rig, host or None))
            # On another host, its own shell must expand the ~.
            quoted_link = f"~/{shlex.quote(link[2:])}" if link.startswith("~/") else shlex.quote(link)
            command = f"ln -sfn {shlex.quote(target)} {quoted_link}"
            if plan.needs_root:
                command = f"sudo {command}"
            commands.append(self._on(host or None, command))
        return commands

    def _on(self, host: str | None, command: str) -> str:
        return shlex.join(["ssh", *self.rig.ssh_args, host, command]) if host else command

    def _restart(self) -> str:
        production = self.rig.production
        if not production or not production.stop:
            return "then restart the server"
        return f"then restart it: {self._on(production.host, f'{production.stop}; {production.start}')}"

    def after_switch(self, switch: Switch, ending: Ending) -> list[Row]:
        """What became of a switch or a rollback."""
        old, new = switch.old.name, switch.new.name
        label = "rollback" if switch.is_rollback else "switched"
        undo = [] if switch.is_rollback else [("to undo", self.command("rollback"))]
        if ending.outcome is Outcome.WENT_BACK:
            rows = [("went back", f"production could not be moved to {new}: {ending.problem}")]
            following = f"production is on {old}, as before. Fix that, and run:"
            retry = self.command("rollback") if switch.is_rollback else self.switch_command(Path(switch.new.run))
            next_rows = [("next", following), ("", retry)]
        elif ending.outcome is Outcome.SWITCHED:
            rows = [
                (label, f"production runs {new}, and answers; the restart took {duration(max(1, ending.seconds))}"),
                *undo,
            ]
            next_rows = [("next", "nothing: it is done")]
        elif can_restart(self.rig):
            rows = [(label, f"the link leads to {new}; production was down, and is left down"), *undo]
            next_rows = [("next", "start production when you want it")]
        else:
            rows = [(label, f"the link leads to {new}; a server that is running stays on {old}"), *undo]
            next_rows = [("next", "restart the server; pytest-rig can do that once the rig has `stop` and `start`")]
        if ending.outcome is not Outcome.WENT_BACK and (others := self._rigs_on_the_same_link()):
            rows.append(("note", f"on the same link, and not tested with {new}: {', '.join(others)}"))
        if ending.alarm:
            return [*rows, ("ALARM", ending.alarm), ("next", self.command("recover"))]
        return [*rows, *next_rows]

    def _rigs_on_the_same_link(self) -> list[str]:
        """The other rigs of the file whose next start will run the build that this one's link leads to."""
        with contextlib.suppress(InputError):  # the file has been edited since
            others = [rig for rig in load_config(self.rig.file).rigs.values() if rig.name != self.rig.name]
            return [rig.name for rig in others if rig.upgrade.link == self.rig.upgrade.link]
        return []

    def if_there_was_no_room(self, record: RunRecord) -> list[Row]:
        """The lines to add to rigs.toml, if the test did not fit beside a server that the rig cannot stop."""
        causes = {finding.cause for test in record.tests_of(self.rig.name) for finding in test.findings}
        if can_restart(self.rig) or causes.isdisjoint(_LACK_OF_ROOM):
            return []
        rows = [("next", "the test did not fit beside your server. Stop that first, or add to rigs.toml:")]
        if self.rig.production:
            lines = [f"# under [rigs.{self._table_name}.production]"]
        else:
            port = production_port(production_launch(self.rig).server) or 8080
            lines = [f"[rigs.{self._table_name}.production]", f'health = "http://127.0.0.1:{port}/health"']
            if self.rig.server.host:
                lines.append(f'host = "{self.rig.server.host}"')
        lines += ['stop = "COMMAND THAT STOPS IT"', 'start = "COMMAND THAT STARTS IT"']
        return [*rows, *(("", line) for line in lines)]

    @property
    def _table_name(self) -> str:
        return tomlkit.key(self.rig.name).as_string()
