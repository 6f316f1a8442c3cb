"""The XML files of Windows services: WinSW's configuration, and a task exported from the Task Scheduler."""

from __future__ import annotations

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.windows_launchers import as_service, fill_environment
from pytest_rig.tools.importers.words import SCRIPT_FOLDER, split_as_windows


def statements(source: Source) -> Iterator[Statement]:
    """Yield the command of a WinSW service, or those of a scheduled task."""
    if "<!ENTITY" in source.text:
        raise source.refuse(0, "declares XML entities, which are not read; write out their values")
    # The text is decoded already, whatever encoding its declaration names.
    text = re.sub(r"\A\s*<\?xml[^>]*>", "", source.text)
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise source.refuse(error.position[0], "is not valid XML") from None
    if root.tag == "service":
        yield from _winsw_service(source, root)
    for action in root.iterfind("{*}Actions/{*}Exec"):
        yield from _task_action(source, action)


def _text_of(element: ElementTree.Element, child: str) -> str:
    """Return the stripped text of a child in any namespace; empty if there is no such child."""
    return element.findtext(f"{{*}}{child}", "").strip()


def _winsw_service(source: Source, service: ElementTree.Element) -> Iterator[Statement]:
    known = {"BASE": SCRIPT_FOLDER}  # WinSW sets it to its own folder, which is also that of this file
    env: dict[str, str] = {}
    for variable in service.iterfind("env"):
        value = fill_environment(variable.get("value", ""), known | env)
        source.count_reread(0, value)
        env[variable.get("name", "")] = value
    known |= env

    # If there are arguments for the start alone, they replace the general ones.
    arguments: list[str] = []
    for tag in ("startargument", "argument"):
        listed = [(element.text or "").strip() for element in service.iterfind(tag)]
        arguments = arguments or listed or split_as_windows(_text_of(service, f"{tag}s"))
    program = _text_of(service, "executable").strip('"')
    if program:
        words = [fill_environment(word, known) for word in (program, *arguments)]
        folder = fill_environment(_text_of(service, "workingdirectory"), known)
        yield as_service(Statement(source, title=_text_of(service, "id") or None), words, folder, env)


def _task_action(source: Source, action: ElementTree.Element) -> Iterator[Statement]:
    program = _text_of(action, "Command").strip('"')
    arguments = _text_of(action, "Arguments")
    folder = fill_environment(_text_of(action, "WorkingDirectory"), {})
    if program:
        command = as_service(Statement(source), [program, *split_as_windows(arguments)], folder)
        command.windows_line = f"{program} {arguments}"
        yield command
