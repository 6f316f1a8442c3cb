"""Puts a target's build on every host of a rig, in a lasting folder. Production is not touched."""

from __future__ import annotations

import posixpath
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.config.rig import RigConfig
from pytest_rig.plan.launch import fingerprint
from pytest_rig.provision.progress import say
from pytest_rig.tools.upgrade import platforms, source
from pytest_rig.tools.upgrade.download import download
from pytest_rig.tools.upgrade.releases import Asset, NoArchive, Releases
from pytest_rig.tools.upgrade.running import Running
from pytest_rig.tools.upgrade.store import choose_store, connected, install
from pytest_rig.tools.upgrade.targets import Target


def fetch(rig: RigConfig, target: Target, like: str | None = None) -> str:
    """Give each host the target's build for its platform, and return the folder, which is the same text on all.

    `like` is the folder of the build that runs now, where the rig does not tell. A folder that is in place is never
    changed, so production can run from it. A target that is a folder or an image is returned as it is.
    """
    if target.kind in ("folder", "image"):
        return target.name
    releases = Releases.of(rig)
    with connected(rig) as links:
        hosts = [Running.on(rig, link, like) for link in links]
        store = choose_store(rig, links)
        if target.kind == "release":
            return fetch_release(releases, target.name, hosts, store)
        return _fetch_commit(releases.github.git_url, target, hosts, store)


def fetch_release(releases: Releases, tag: str, hosts: Sequence[Running], store: str) -> str:
    """Put a release into each host's store, and return its folder. Raises NoArchive before anything is downloaded."""
    wanted = [(host, _assets_for(releases, tag, host)) for host in hosts]
    chosen = [platforms.archive_platform(assets[0].name) or "" for _, assets in wanted]
    # A file that is published again under its old name gets a folder of its own.
    identity = [releases.address, [(asset.name, asset.sha256) for _, assets in wanted for asset in assets]]
    folder = posixpath.join(store, f"{tag}-{'+'.join(dict.fromkeys(chosen))}-{fingerprint(identity)[:8]}")

    downloaded: dict[Asset, Path] = {}
    for (host, assets), platform in zip(wanted, chosen, strict=True):
        if host.link.agent.has_build(host.link.path(folder)):
            continue
        for asset in assets:
            if asset in downloaded and downloaded[asset].exists():
                downloaded[asset].touch()  # so that the next download does not tidy it away
            else:
                downloaded[asset] = download(releases.github, asset)
                if not asset.sha256:
                    say(f"No digest is published for {asset.name}, so only the archive's own checksum is checked")
        origin = {"label": tag, "tag": tag, "platform": platform, "releases": releases.address}
        install(host.link, folder, {asset.name: downloaded[asset] for asset in assets}, origin)
    return folder


def _assets_for(releases: Releases, tag: str, host: Running) -> list[Asset]:
    """The archive for a host, and that of the CUDA runtime, without which a CUDA build runs on the CPU."""
    archive, runtime = releases.archives(tag, host.platform())
    if runtime:
        return [archive, runtime]
    runtime_names = platforms.runtime_archives(archive.name)
    brings_its_own_runtime = any(re.match(r"(lib)?cudart", name) for name in host.traits.names)
    if runtime_names and brings_its_own_runtime:
        name = runtime_names[-1] if host.is_windows else runtime_names[0]
        raise NoArchive(
            f"release {tag} lacks {name}, the CUDA runtime, which the build on {host.link.name} has with it"
        )
    return [archive]


def _fetch_commit(url: str, target: Target, hosts: Sequence[Running], store: str) -> str:
    """Build a commit here, once for each set of options that the hosts need, and put it into their stores."""
    recipes = [source.recipe_like(host) for host in hosts]
    identity = [target.name, [(recipe.options, recipe.programs) for recipe in recipes]]
    folder = posixpath.join(store, f"{target.name[:9]}-source-{fingerprint(identity)[:8]}")
    with tempfile.TemporaryDirectory(prefix="pytest-rig-") as scratch:
        for host, recipe in zip(hosts, recipes, strict=True):
            if host.link.agent.has_build(host.link.path(folder)):
                continue
            archive = Path(scratch, f"{fingerprint([recipe.options, recipe.programs])}.tar.gz")
            if not archive.exists():
                say(f"Building {target.label} for {host.link.name} with {recipe.basis}")
                source.build_archive(url, target.name, recipe, archive)
            origin = {"label": target.label, "commit": target.name, "cmake_options": recipe.options}
            install(host.link, folder, {f"{target.name[:9]}.tar.gz": archive}, origin)
    return folder
