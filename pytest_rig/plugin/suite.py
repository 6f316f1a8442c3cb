"""The whole suite, of which pytest may have collected only a part: a file, a test, the last failures."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import pytest

from pytest_rig.agent.secrets import encodable
from pytest_rig.record.model import UnreadFile

_USUAL_FOLDER = "rigtests"
_LONGEST_REASON = 200


class Suite:
    """Finds the tests that a run leaves out, so that a gate which ran in part never reads as whole."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._children: dict[pytest.Collector, list[pytest.Item | pytest.Collector]] = {}
        self._unread: dict[str, UnreadFile] = {}

    @property
    def unread(self) -> list[UnreadFile]:
        """The files and folders that could not be collected. Nobody knows which gates their tests belong to."""
        return list(self._unread.values())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Keeps what a collector has found, before other plugins thin it out."""
        report = yield
        if report.result:
            self._children[collector] = list(report.result)
        return report

    def around(self, items: Iterable[pytest.Item]) -> list[pytest.Item]:
        """Every test in the suites of these items. What pytest has not collected is collected here, and never run."""
        folders = {folder.path: folder for folder in map(self._suite_folder, items)}
        found = {item.nodeid: item for folder in folders.values() for item in self._walk(folder)}
        return list(found.values())

    def _suite_folder(self, item: pytest.Item) -> pytest.Collector:
        """The folder above a test that is called rigtests, or else is named on the command line, or else its own."""
        folders = [node for node in item.iter_parents() if isinstance(node, pytest.Directory)]
        for folder in folders:
            if folder.path.name == _USUAL_FOLDER:
                return folder
        named = {Path(os.path.abspath(self._config.invocation_params.dir / each)) for each in self._config.args}
        for folder in folders:
            if folder.path in named and folder.path != self._config.rootpath:
                return folder
        return folders[0] if folders else item.session

    def _walk(self, node: pytest.Item | pytest.Collector) -> Iterator[pytest.Item]:
        if isinstance(node, pytest.Item):
            yield node
            return
        try:
            children = self._children.get(node) or list(node.collect())
        except (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception) as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            self._note(node.path, reason[:_LONGEST_REASON])
            return
        if isinstance(node, pytest.Directory):
            self._note_ignored(node.path, {child.path for child in children})
        for child in children:
            # Below a project's top folder lie its other tests, which we have no reason to import.
            if not (isinstance(child, pytest.Directory) and node.path == self._config.rootpath):
                yield from self._walk(child)

    def _note_ignored(self, folder: Path, collected: set[Path]) -> None:
        """Notes the test files and folders of tests that pytest has passed over, whichever setting told it to."""
        is_top = folder == self._config.rootpath
        for path in sorted(set(folder.iterdir()) - collected):
            test_files = self._test_files(path)
            if is_top and path.is_dir():  # it may hold the project's other tests
                test_files = filter(_looks_like_a_rig_test, test_files)
            if any(test_files):
                self._note(path, "pytest was told to ignore it", on_purpose=True)

    def _test_files(self, path: Path) -> Iterator[Path]:
        """The path if it is a test file, or the test files below it. Hidden folders and environments hold none."""
        if not path.is_dir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in self._config.getini("python_files")):
                yield path
        elif not (path.name.startswith(".") or path.is_symlink() or (path / "pyvenv.cfg").exists()):
            for name in os.listdir(path) if os.access(path, os.R_OK | os.X_OK) else ():
                yield from self._test_files(path / name)

    def _note(self, path: Path, why: str, *, on_purpose: bool = False) -> None:
        name = encodable(os.path.relpath(path, self._config.rootpath))
        self._unread[name] = UnreadFile(path=name, why=encodable(why), on_purpose=on_purpose)


def _looks_like_a_rig_test(file: Path) -> bool:
    try:
        source = file.read_bytes()
    except OSError:
        return False
    return any(sign in source for sign in (b"mark.gate_", b"mark.cell_", b"llama_server"))
