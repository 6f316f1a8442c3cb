"""The models of a llama.cpp router, and the flags that each of its child servers will get."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text
from pytest_rig.llama import model_cache
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.preset import parse_preset, without_settings
from pytest_rig.plan import downloads

OF_THE_ROUTER = (
    *("--host", "--port", "--api-key", "--api-key-file", "--ssl-key-file", "--ssl-cert-file", "--log-file"),
    *("--models-dir", "--models-preset", "--models-max", "--models-autoload"),
)
"""The flags that a router keeps for itself. It passes all others on to every child, where they beat the preset's."""


@dataclass(frozen=True)
class RouterPlan:
    """What a rig's router will serve."""

    preset: str
    """The preset's path on this machine; empty if there is none."""
    text: str
    """The preset's text, with the host's paths in place of a container's."""
    models_dir: str
    models: Mapping[str, Flags]
    """Each model's flags by its name, as the preset and the models folder give them."""
    served: str
    """The name of the model under test."""
    own: Flags = field(default_factory=Flags)
    """The router's own command line."""

    def preset_for(self, endpoints: Mapping[str, str], builtins: Mapping[str, str]) -> str:
        """Return the preset's text for one boot.

        Each `{WORKER}` becomes that worker's endpoint, and each `builtin:NAME` its path in `builtins`. The model under
        test gets all the workers, unless it or the router has an `rpc` setting already.
        """
        text = re.sub(r"\{([\w.+-]+)\}", lambda match: endpoints.get(match[1], match[0]), self.text)
        text = re.sub(r"builtin:[^\s;#]+", lambda match: builtins.get(match[0], match[0]), text)
        if not endpoints or "--rpc" in self.models[self.served] or "--rpc" in self.own:
            return text
        return _with_setting(text, self.served, f"rpc = {','.join(endpoints.values())}")


def _with_setting(preset_text: str, section: str, setting: str) -> str:
    """Return a preset's text with one more line in a section. The section is added if it is missing."""
    headers = list(re.finditer(rf"^[ \t]*\[\s*{re.escape(section)}\s*\].*\n?", preset_text, re.M))
    if not headers and section == "default":  # the settings before the first header
        return f"{setting}\n{preset_text}"
    if not headers:
        return f"{preset_text}\n[{section}]\n{setting}\n"
    # Of two sections with one name, llama.cpp reads only the last.
    position = headers[-1].end()
    return f"{preset_text[:position].rstrip()}\n{setting}\n{preset_text[position:]}"


def plan_router(rig: RigConfig) -> RouterPlan:
    """Find the models of a rig that has a `router` table, and choose the one under test."""
    assert rig.router
    preset = ""
    if rig.router.preset:
        preset = expand_path(rig, "router.preset", rig.router.preset)
    folder = ""
    if rig.router.models_dir:
        folder = expand_path(rig, "router.models_dir", rig.router.models_dir, rig.server.host)
    wanted = expand(rig, "served_model", rig.served_model or "")

    folder_models = {}
    if folder and not rig.server.host:
        folder_models = _models_in_folder(folder)
    elif folder and wanted:
        # Another host's folder cannot be listed from here, so only the model under test is known.
        folder_models = {wanted: Flags.parse(["-m", posixpath.join(folder, f"{wanted}.gguf")])}

    text = _read_preset(rig, preset) if preset else ""
    models = _merge_models(folder_models, text, preset)
    text = _with_cached_files(rig, text, models)
    models = _merge_models(folder_models, text, preset)
    served = _choose_model(rig, models, wanted)
    if not models[served].value("-m") and not downloads.names_a_download(models[served]):
        raise InputError(f"{preset}: [{served}] names no file; download it, and give its path as `model`")
    return RouterPlan(preset, text, folder, models, served)


def _with_cached_files(rig: RigConfig, preset_text: str, models: Mapping[str, Flags]) -> str:
    """Return a preset's text with the files of llama.cpp's cache in place of `hf-repo` and the like.

    A model that the cache lacks keeps its settings.
    """
    variables = rig.env | rig.server.env
    env = {}
    for name in variables.keys() & model_cache.FOLDER_VARIABLES:
        env[name] = expand(rig, f"env.{name}", variables[name])
    for name, flags in models.items():
        if model_cache.REPOSITORY.fullmatch(name) and not any(
            flag in flags for flag in ("-m", *model_cache.MODEL_FLAGS)
        ):
            flags = flags.then(Flags.parse(["-hf", name]))  # the router lists each cached model under such a name
        if not downloads.names_a_download(flags):
            continue
        cached = downloads.look_up(rig, flags, env)
        replaced = [*model_cache.FLAGS, *(flag.name for flag in cached.flags)]
        settings = {flag.name: flag.value for flag in cached.flags}
        if cached.problem:
            replaced = ["--hf-repo"]
            settings = {flag.name: flag.value for flag in flags.all("-hf")}
        preset_text = without_settings(preset_text, name, replaced)
        for flag_name, value in settings.items():
            # Builds differ in the long name of -md.
            key = "md" if flag_name == "--spec-draft-model" else flag_name.removeprefix("--")
            preset_text = _with_setting(preset_text, name, f"{key} = {value}")
    return preset_text


def volumes(rig: RigConfig) -> list[tuple[str, str]]:
    """Return the volumes that `containers.args` mounts, each as its path on the host and its path in the container."""
    words = " ".join(expand(rig, "containers.args", word) for word in rig.containers.args)
    found = re.findall(r"(?:^| )(?:-v|--volume)[= ]([^:]+):(/[^: ]*)", words)
    return [(outer.rstrip("/"), inner.rstrip("/")) for outer, inner in found]


def _read_preset(rig: RigConfig, path: str) -> str:
    """Return a preset's text. If it was written for a container, the container's paths become the host's."""
    try:
        text = read_text(Path(path))
    except InputError as error:
        raise InputError(f"{rig.where('router.preset')}: {error}; it is read on the machine that runs pytest") from None
    for outer, inner in volumes(rig):
        text = text.replace(f" {inner}/", f" {outer}/").replace(f"={inner}/", f"={outer}/")
    return text


def _models_in_folder(folder: str) -> dict[str, Flags]:
    """Return the models that llama.cpp finds in `--models-dir`: each GGUF file, and each subfolder that holds one."""
    if not os.path.isdir(folder):
        return {}
    models = {}
    for entry in sorted(Path(folder).iterdir()):
        if entry.is_dir():
            words = _words_for_subfolder(entry)
        elif entry.suffix == ".gguf":
            words = ["-m", str(entry)]
        else:
            continue
        if words:
            models[entry.name.removesuffix(".gguf")] = Flags.parse(words)
    return models


def _words_for_subfolder(folder: Path) -> list[str]:
    """Return the arguments that load the model in a folder, with its projector if it has one. Empty if it has none."""
    files = sorted(folder.glob("*.gguf"))
    projectors = [file for file in files if "mmproj" in file.name]
    weights = [file for file in files if file not in projectors]
    if not weights:
        return []
    first_shards = [file for file in weights if "-00001-of-" in file.name]
    words = ["-m", str(first_shards[0] if first_shards else weights[-1])]
    if projectors:
        words += ["--mmproj", str(projectors[-1])]
    return words


def _merge_models(folder_models: dict[str, Flags], preset_text: str, preset_path: str) -> dict[str, Flags]:
    """Return the flags of every model by name. A preset's section overrides the folder's model of the same name."""
    # A model of the folder gets the preset's `[*]`, exactly as an empty section does. So give it one.
    in_preset = {model.name for model in parse_preset(preset_text, preset_path).models}
    empty_sections = "".join(f"\n[{name}]" for name in folder_models if name not in in_preset)

    models = dict(folder_models)
    for model in parse_preset(preset_text + empty_sections, preset_path).models:
        models[model.name] = folder_models.get(model.name, Flags()).then(Flags.parse(model.words))
    return models


def _choose_model(rig: RigConfig, models: Mapping[str, Flags], wanted: str) -> str:
    """Return the name of the model under test. `wanted` is a name or an alias, or empty for the only model."""
    where = rig.where("served_model")
    if not wanted:
        if len(models) != 1:
            choices = ", ".join(models) or "the router has none"
            raise InputError(f"{where} is missing; name the model under test: {choices}")
        return next(iter(models))
    if wanted in models:
        return wanted
    for name in reversed(list(models)):
        aliases = (models[name].value("--alias") or "").split(",")
        if wanted in map(str.strip, aliases):
            return name
    raise InputError(f"{where}: the router has no {wanted!r}; {suggest(wanted, models, 'models')}")
