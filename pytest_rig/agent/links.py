"""The symbolic link that production starts from, and the hidden files beside it that say what it should lead to.

    .NAME.trusted.json   which build is trusted, and which one came before it
    .NAME.pending.json   the same, as it will be if the switch that is under way is kept
    .NAME.undone.json    the pending file of a switch that this host has undone
    .NAME.forward        a link to the new build, ready to take the link's place
    .NAME.back           a link to the old build, likewise

`prepare` writes all that a switch needs. Every later step is one rename, so it cannot be half done, and a full disk
cannot stop it.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
from pathlib import Path

from . import system
from .builds import ORIGIN, make_public_folder
from .wire import Json, Refusal

_OWN_FOLDER = "~/.local/share/pytest-rig"
_USERS = ".links"
"""In a store of fetched builds: a folder with a link to each link that has been aimed at one of them."""


def _beside(link: str, suffix: str) -> str:
    folder, name = os.path.split(link)
    return os.path.join(folder, f".{name}.{suffix}")


def _read(path: str) -> Json | None:
    try:
        with open(path, encoding="utf-8") as file:
            content: Json = json.load(file)
    except FileNotFoundError:
        return None
    except ValueError:
        raise Refusal("rig-unfit", f"{path} is damaged; remove it") from None
    return content


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _rename(source: str, destination: str) -> None:
    """Rename a file so that it survives a power cut."""
    os.replace(source, destination)
    system.sync_folder(os.path.dirname(destination))


def _can_be_moved(link: str) -> bool:
    return os.access(os.path.dirname(link), os.W_OK | os.X_OK)


def describe(link: str) -> Json:
    """Return where a link leads as `target` (None if it is no link), `can_be_moved`, and the files beside it."""
    return {
        "target": os.path.realpath(link) if os.path.islink(link) else None,
        "can_be_moved": _can_be_moved(link),
        "trusted": _read(_beside(link, "trusted.json")),
        "undone": _read(_beside(link, "undone.json")),
    }


def target_for(link: str, below: str, folder: str) -> str:
    """Return what the link must lead to, so that LINK/`below` is this folder of programs.

    An archive has its programs at the top, while production may start LINK/build/bin/llama-server. A folder is then
    made that holds nothing but a link at that place.
    """
    folder = os.path.realpath(folder)
    if not below:
        return folder
    if folder.endswith(f"/{below}"):
        return folder.removesuffix(f"/{below}")
    parent = _beside(link, "layouts") if _can_be_moved(link) else os.path.expanduser(f"{_OWN_FOLDER}/layouts")
    digest = hashlib.sha256(os.fsencode(f"{folder}\0{below}")).hexdigest()[:8]
    target = os.path.join(parent, f"{os.path.basename(folder)}-{digest}")
    place = os.path.join(target, below)
    make_public_folder(Path(place).parent)
    with contextlib.suppress(FileExistsError):
        os.symlink(folder, place)
    return os.path.realpath(target)


def prepare(link: str, target: str, trusted: Json) -> None:
    """Write the files of a switch to `target`. `trusted` is what the trusted file will say once it is kept."""
    _remove_spare_links(link)
    os.symlink(os.readlink(link), _beside(link, "back"))
    os.symlink(target, _beside(link, "forward"))
    with open(_beside(link, "pending.json"), "w", encoding="utf-8") as file:
        json.dump(trusted, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    system.sync_folder(os.path.dirname(link))


def is_pending(link: str) -> bool:
    """Tell whether a switch was prepared, and is neither kept nor undone."""
    return os.path.exists(_beside(link, "pending.json"))


def move(link: str) -> None:
    """Make the link lead to the new build."""
    _rename(_beside(link, "forward"), link)


def keep(link: str) -> None:
    """Make the new build the trusted one."""
    _rename(_beside(link, "pending.json"), _beside(link, "trusted.json"))
    _remove_spare_links(link)
    forget_undone(link)


def undo(link: str, *, may_have_moved: bool) -> None:
    """Make the link lead to the old build again. It is safe to repeat, and does nothing to a switch that was kept."""
    if is_pending(link) and may_have_moved:
        with contextlib.suppress(FileNotFoundError):  # an earlier try got this far
            _rename(_beside(link, "back"), link)
        _rename(_beside(link, "pending.json"), _beside(link, "undone.json"))
    _remove(_beside(link, "pending.json"))
    _remove_spare_links(link)


def forget_undone(link: str) -> None:
    """Remove the trace of an undone switch, once all hosts are known to agree."""
    _remove(_beside(link, "undone.json"))


def _remove_spare_links(link: str) -> None:
    _remove(_beside(link, "forward"))
    _remove(_beside(link, "back"))


def register(link: str, folder: str) -> None:
    """Note in the store of a fetched build that this link may lead into it. Several projects may share a store."""
    if os.path.exists(os.path.join(folder, ORIGIN)):
        users = os.path.join(os.path.dirname(os.path.realpath(folder)), _USERS)
        os.makedirs(users, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(link, os.path.join(users, hashlib.sha256(os.fsencode(link)).hexdigest()[:16]))


def paths_in_use(store: str, known_links: list[str]) -> list[str]:
    """Return real paths in the builds that these links and the store's own lead to, now or after a rollback."""
    registered = [os.readlink(path) for path in glob.glob(os.path.join(glob.escape(store), _USERS, "*"))]
    targets = []
    for link in {*known_links, *registered}:
        targets.append(link)
        for name in ("trusted.json", "pending.json", "undone.json"):
            switch = _read(_beside(link, name))
            if switch:
                targets += [*switch["old"]["targets"].values(), *switch["new"]["targets"].values()]
    paths = []
    for target in targets:
        paths.append(os.path.realpath(target))
        if os.path.dirname(paths[-1]).endswith("layouts"):  # it holds only a link to the build: see `target_for`
            for folder, names, _ in os.walk(target):
                paths += [os.path.realpath(os.path.join(folder, name)) for name in names]
    return paths
