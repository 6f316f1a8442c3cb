"""A router's models, and the flags that each of its children is to get."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text
from pytest_rig.llama.flags import Flags
from pytest_rig.tools.importers.preset import programs_in
from pytest_rig.tools.importers.source import Files
from pytest_rig.tools.importers.statement import Program

OF_THE_ROUTER = (
    *("--host", "--port", "--api-key", "--api-key-file", "--ssl-key-file", "--ssl-cert-file", "--log-file"),
    *("--models-dir", "--models-preset", "--models-max", "--models-autoload"),
)
"""It passes its other flags on to every child, where they beat the preset's."""


@dataclass(frozen=True)
class RouterPlan:
    preset: str
    """Its path on this machine; empty if there is none."""
    text: str
    models_dir: str
    models: Mapping[str, Flags]
    """By name, as the preset and the folder give them."""
    served: str
    own: Flags = Flags()  # noqa: RUF009
    """The router's command line."""

    def preset_for(self, endpoints: Mapping[str, str], builtins: Mapping[str, str]) -> str:
        """With `{WORKER}` and built-in models filled in. The model under test gets the workers, if it names none."""
        text = re.sub(r"\{([\w.+-]+)\}", lambda match: endpoints.get(match[1], match[0]), self.text)
        text = re.sub(r"builtin:[^\s;#]+", lambda match: builtins.get(match[0], match[0]), text)
        if not endpoints or "--rpc" in self.models[self.served] or "--rpc" in self.own:
            return text
        line = f"rpc = {','.join(endpoints.values())}\n"
        headers = list(re.finditer(rf"^[ \t]*\[\s*{re.escape(self.served)}\s*\].*\n?", text, re.M))
        if not headers:
            return f"{text}\n[{self.served}]\n{line}"
        return f"{text[: headers[-1].end()].rstrip()}\n{line}{text[headers[-1].end() :]}"


def _in_folder(folder: str) -> dict[str, Flags]:
    """By llama.cpp's rule: each GGUF file, and each folder with a model and perhaps its projector."""
    found = {}
    for entry in sorted(Path(folder).iterdir()) if os.path.isdir(folder) else ():
        files = sorted(entry.glob("*.gguf")) if entry.is_dir() else [entry] * (entry.suffix == ".gguf")
        projectors = [str(file) for file in files if "mmproj" in file.name and entry.is_dir()]
        weights = [str(file) for file in files if str(file) not in projectors]
        if weights:
            words = ["-m", next((each for each in weights if "-00001-of-" in each), weights[-1])]
            found[entry.name.removesuffix(".gguf")] = Flags.parse(
                words + ["--mmproj", *projectors[-1:]] * bool(projectors)
            )
    return found


def _sections(path: str, text: str) -> list[Program]:
    return programs_in(Files([(Path(path), text)]).given[0])


def _on_the_host(rig: RigConfig, text: str) -> str:
    """A preset that was written for a container has that container's paths."""
    for outer, inner in volumes(rig):
        text = text.replace(f" {inner}/", f" {outer}/").replace(f"={inner}/", f"={outer}/")
    return text


def volumes(rig: RigConfig) -> list[tuple[str, str]]:
    """Those that `containers.args` mounts: each one's path on the host, and inside."""
    words = " ".join(expand(rig, "containers.args", word) for word in rig.containers.args)
    found = re.findall(r"(?:^| )(?:-v|--volume)[= ]([^:]+):(/[^: ]*)", words)
    return [(outer.rstrip("/"), inner.rstrip("/")) for outer, inner in found]


def plan_router(rig: RigConfig) -> RouterPlan:
    assert rig.router
    preset = expand_path(rig, "router.preset", rig.router.preset) if rig.router.preset else ""
    folder = rig.router.models_dir and expand_path(rig, "router.models_dir", rig.router.models_dir, rig.server.host)
    served = expand(rig, "served_model", rig.served_model or "")
    listed = _in_folder(folder) if folder and not rig.server.host else {}
    if folder and rig.server.host and served:
        listed = {served: Flags.parse(["-m", posixpath.join(folder, f"{served}.gguf")])}
    try:
        text = _on_the_host(rig, read_text(Path(preset))) if preset else ""
    except InputError as error:
        raise InputError(f"{rig.where('router.preset')}: {error}; it is read on the machine that runs pytest") from None
    # A model of the folder gets the preset's `[*]`, as an empty section does.
    named = {each.title for each in _sections(preset, text)}
    sections = _sections(preset, text + "".join(f"\n[{name}]" for name in listed if name not in named))
    models = listed | {
        str(each.title): listed.get(str(each.title), Flags()).then(Flags.parse(each.words)) for each in sections
    }
    by_alias = {alias.strip(): name for name, flags in models.items() for alias in (flags.value("-a") or "").split(",")}
    served = by_alias.get(served, served) if served and served not in models else served
    if not served and len(models) != 1:
        choices = ", ".join(models) or "the router has none"
        raise InputError(f"{rig.where('served_model')} is missing; name the model under test: {choices}")
    served = served or next(iter(models))
    if served not in models:
        raise InputError(
            f"{rig.where('served_model')}: the router has no {served!r}; {suggest(served, models, 'models')}"
        )
    if not models[served].value("-m"):
        raise InputError(f"{preset}: [{served}] names no file; download it, and give its path as `model`")
    return RouterPlan(preset, text, folder or "", models, served)
