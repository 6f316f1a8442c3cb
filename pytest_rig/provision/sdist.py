"""Fetches a source tree that is published inside a Python source distribution."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import require_modules
from pytest_rig.provision.progress import progress

# pip knows the user's indexes, credentials, proxies and certificates, so it does the download. But it keeps a source
# distribution only after asking the build backend for its metadata. This answers in the backend's place, from the
# archive's own PKG-INFO, so that no build tool is installed and none of the archive's code runs.
_METADATA_BACKEND = """\
import os, shutil

def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    name = {dist_info!r}
    os.mkdir(os.path.join(metadata_directory, name))
    shutil.copy("PKG-INFO", os.path.join(metadata_directory, name, "METADATA"))
    return name
"""


@dataclass(frozen=True)
class Sdist:
    name: str
    version: str
    sha256: str
    backend: str
    """The `build-backend` of its pyproject.toml."""
    folder: str
    """Where the wanted tree is, below the archive's top folder."""
    leave_out: tuple[str, ...] = ()
    """Top-level names in that tree."""

    def unpack(self, target: Path) -> None:
        require_modules(f"downloading {self.name}", "pip")
        with (
            tempfile.TemporaryDirectory(prefix="pytest-rig-") as scratch,
            progress(f"Downloading the source in {self.name} {self.version}"),
        ):
            self._extract(self._download(Path(scratch)), target)

    def _download(self, scratch: Path) -> Path:
        module = scratch.joinpath("backend", *self.backend.split("."))
        module.mkdir(parents=True)
        for package in module.relative_to(scratch).parents[:-2]:
            (scratch / package / "__init__.py").touch()
        dist_info = f"{self.name.replace('-', '_')}-{self.version}.dist-info"
        (module / "__init__.py").write_text(_METADATA_BACKEND.format(dist_info=dist_info))
        (scratch / "wanted.txt").write_text(f"{self.name}=={self.version} --hash=sha256:{self.sha256}\n")

        options = ["--no-deps", "--no-binary=:all:", "--no-build-isolation", "--disable-pip-version-check", "--quiet"]
        search_path = os.pathsep.join(filter(None, [str(scratch / "backend"), os.environ.get("PYTHONPATH")]))
        pip = subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, "-r", scratch / "wanted.txt", "-d", scratch / "got"],
            env={**os.environ, "PYTHONPATH": search_path, "PIP_NO_INPUT": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if pip.returncode != 0:
            said = "".join(f"\n    {line[:300]}" for line in pip.stderr.strip().splitlines()[-6:])
            raise InputError(
                f"pip cannot fetch {self.name}=={self.version} with its pinned hash; "
                f"check the network and the package index in `pip config list`{said}"
            )
        (archive,) = (scratch / "got").iterdir()
        with archive.open("rb") as file:  # pip's own check can be configured away
            if (digest := hashlib.file_digest(file, "sha256").hexdigest()) != self.sha256:
                raise InputError(f"{archive.name} has sha256 {digest}, not {self.sha256}; check the package index")
        return archive

    def _extract(self, archive: Path, target: Path) -> None:
        """Only regular files come out, and only below `target`."""
        with tarfile.open(archive) as tar:
            for member in tar:
                inner = PurePosixPath(*PurePosixPath(member.name).parts[1:])
                if not member.isfile() or ".." in inner.parts or PurePosixPath(self.folder) not in inner.parents:
                    continue
                relative = inner.relative_to(self.folder)
                if relative.parts[0] not in self.leave_out and (content := tar.extractfile(member)):
                    path = target / relative
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file)
                    if member.mode & 0o100:
                        path.chmod(0o755)
