"""Fetches a source tree that is published inside a Python source distribution.

pip fetches it by name, so the user's index, proxy and certificate settings apply. Its SHA-256 is checked, and its
Python build backend is never run.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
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
    """A pinned source distribution, and the tree that we want from it."""

    name: str
    version: str
    sha256: str
    backend: str
    """The `build-backend` of its pyproject.toml."""
    folder: str
    """Where the wanted tree is, below the archive's top folder."""
    leave_out: tuple[str, ...] = ()
    """The top-level names in that tree that are not unpacked."""

    def unpack(self, target: Path) -> None:
        """Download the archive, check its hash, and unpack the wanted tree as `target`."""
        require_modules(f"downloading {self.name}", "pip")
        with (
            tempfile.TemporaryDirectory(prefix="pytest-rig-") as scratch,
            progress(f"Downloading the source in {self.name} {self.version}"),
        ):
            archive = self._download(Path(scratch))
            self._check_hash(archive)
            self._extract(archive, target)

    def _download(self, scratch: Path) -> Path:
        """Have pip download the archive into the empty folder `scratch`, and return its path."""
        backend_folder = scratch / "backend"
        self._write_metadata_backend(backend_folder)
        search_path = str(backend_folder)
        if os.environ.get("PYTHONPATH"):
            search_path += os.pathsep + os.environ["PYTHONPATH"]
        requirements = scratch / "wanted.txt"
        requirements.write_text(f"{self.name}=={self.version} --hash=sha256:{self.sha256}\n")
        downloads = scratch / "downloads"

        options = ["--no-deps", "--no-binary=:all:", "--no-build-isolation", "--disable-pip-version-check", "--quiet"]
        pip = subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, "-r", requirements, "-d", downloads],
            env={**os.environ, "PYTHONPATH": search_path, "PIP_NO_INPUT": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if pip.returncode != 0:
            last_lines = "".join(f"\n    {line[:300]}" for line in pip.stderr.strip().splitlines()[-6:])
            raise InputError(
                f"pip cannot fetch {self.name}=={self.version} with its pinned hash; "
                f"check the network and the package index in `pip config list`{last_lines}"
            )
        (archive,) = downloads.iterdir()
        return archive

    def _write_metadata_backend(self, folder: Path) -> None:
        """Write _METADATA_BACKEND below `folder`, as a package with the dotted name of the archive's own backend."""
        package = folder
        for name in self.backend.split("."):
            package = package / name
            package.mkdir(parents=True)
            (package / "__init__.py").touch()
        dist_info = f"{self.name.replace('-', '_')}-{self.version}.dist-info"
        (package / "__init__.py").write_text(_METADATA_BACKEND.format(dist_info=dist_info))

    def _check_hash(self, archive: Path) -> None:
        """Raise InputError unless the archive has the pinned hash. pip's own check can be configured away."""
        with archive.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != self.sha256:
            raise InputError(f"{archive.name} has sha256 {digest}, not {self.sha256}; check the package index")

    def _extract(self, archive: Path, target: Path) -> None:
        """Copy the wanted tree's regular files out of the archive. Nothing is written outside `target`."""
        with tarfile.open(archive) as tar:
            for member in tar:
                relative = self._path_in_tree(member)
                if relative is None:
                    continue
                content = tar.extractfile(member)
                assert content is not None, "a regular file has content"
                path = target / relative
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                if member.mode & stat.S_IXUSR:
                    path.chmod(0o755)

    def _path_in_tree(self, member: tarfile.TarInfo) -> PurePosixPath | None:
        """The member's path within the wanted tree. None if it is outside that, is left out, or is no regular file."""
        below_top = PurePosixPath(*PurePosixPath(member.name).parts[1:])
        if not member.isfile() or ".." in below_top.parts or PurePosixPath(self.folder) not in below_top.parents:
            return None
        relative = below_top.relative_to(self.folder)
        return None if relative.parts[0] in self.leave_out else relative
