"""The property lists of launchd, which starts services on macOS."""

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
    """The keys of a job that affect its launch."""

    Program: str = ""
    ProgramArguments: list[str] = Field(default_factory=list)
    EnvironmentVariables: dict[str, str] = Field(default_factory=dict)
    WorkingDirectory: str = "/"
    UserName: str = ""
    RootDirectory: str = ""


def statements(source: Source) -> Iterator[Statement]:
    """Yield the one command of a job."""
    job = _read_job(source)
    words = job.ProgramArguments
    if job.Program:
        words = [job.Program, *words[1:]]  # the first of ProgramArguments is then only the process's name
    if not words:
        raise source.refuse(0, "this launchd job has no ProgramArguments")
    if job.RootDirectory:
        raise source.refuse(0, "launchd's RootDirectory moves every path, and is not followed")
    yield Statement(
        source, words=words, env=job.EnvironmentVariables, folder=job.WorkingDirectory, service=_controls(source, job)
    )


def _read_job(source: Source) -> _Job:
    # The text is decoded already, whatever encoding its declaration names.
    text = re.sub(r"\A(\s*)<\?xml[^>]*>", r"\1", source.text)
    try:
        return _Job.model_validate(plistlib.loads(text.encode(), fmt=plistlib.FMT_XML))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise source.refuse(0, f"is no launchd job: {key}: {first['msg']}") from None
    except (ExpatError, ValueError, IndexError, AttributeError) as error:
        raise source.refuse(0, f"is not a launchd property list: {error}") from None


def _controls(source: Source, job: _Job) -> Service | None:
    """Return how the job is stopped and started. None for stdin, since launchctl needs the file's path."""
    if not source.folder:
        return None
    path = os.path.abspath(source.path)
    is_daemon = job.UserName or "LaunchDaemons" in source.folder
    if is_daemon:
        return Service("sudo -n launchctl bootout system", "sudo -n launchctl bootstrap system", path)
    return Service("launchctl bootout gui/$(id -u)", "launchctl bootstrap gui/$(id -u)", path)
