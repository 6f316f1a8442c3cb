"""launchd's property lists."""

from __future__ import annotations

import os
import plistlib
import re
from collections.abc import Iterator
from xml.parsers.expat import ExpatError

from pydantic import BaseModel, Field, ValidationError

from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Service, Statement


class _Job(BaseModel, coerce_numbers_to_str=True, defer_build=True):
    Program: str = ""
    ProgramArguments: list[str] = Field(default_factory=list)
    EnvironmentVariables: dict[str, str] = Field(default_factory=dict)
    WorkingDirectory: str = "/"
    UserName: str = ""
    RootDirectory: str = ""


def statements(source: Source) -> Iterator[Statement]:
    # The text is decoded already, whatever its declaration says.
    text = re.sub(r"\A(\s*)<\?xml[^>]*>", r"\1", source.text)
    try:
        job = _Job.model_validate(plistlib.loads(text.encode(), fmt=plistlib.FMT_XML))
    except ValidationError as error:
        first = error.errors()[0]
        raise source.refuse(0, f"is no launchd job: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ExpatError, ValueError, IndexError, AttributeError) as error:
        raise source.refuse(0, f"is not a launchd property list: {error}") from None
    if not (words := [job.Program, *job.ProgramArguments[1:]] if job.Program else job.ProgramArguments):
        raise source.refuse(0, "this launchd job has no ProgramArguments")
    if job.RootDirectory:
        raise source.refuse(0, "launchd's RootDirectory moves every path, and is not followed")
    is_daemon = job.UserName or "LaunchDaemons" in source.folder
    control = "sudo -n launchctl {} system" if is_daemon else "launchctl {} gui/$(id -u)"
    service = Service(control.format("bootout"), control.format("bootstrap"), os.path.abspath(source.path))
    yield Statement(
        source, 0, words, job.EnvironmentVariables, job.WorkingDirectory, service=service if source.folder else None
    )
