"""Podman's quadlets: a unit's [Container] section, translated to the options of `podman run`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from pytest_rig.tools.importers import containers
from pytest_rig.tools.importers.statement import Container, Statement
from pytest_rig.tools.importers.systemd_syntax import Setting, Unit, settings_in
from pytest_rig.tools.importers.systemd_unit import LoadedUnit
from pytest_rig.tools.importers.words import open_variable, path_from, split_at_colons

SECTION = "Container"
_OPTION_BY_KEY = {
    "PublishPort": "--publish",
    "Volume": "--volume",
    "Mount": "--mount",
    "EnvironmentFile": "--env-file",
    "ContainerName": "--name",
    "HostName": "--hostname",
    "NetworkAlias": "--network-alias",
    "IP": "--ip",
    "Network": "--network",
    "Pod": "--pod",
    "WorkingDir": "--workdir",
    "Entrypoint": "--entrypoint",
    "Memory": "--memory",
    "ShmSize": "--shm-size",
    "Ulimit": "--ulimit",
    "PidsLimit": "--pids-limit",
    "GroupAdd": "--group-add",
}
_OPTION_BY_LIST_KEY = {"Environment": "--env", "AddCapability": "--cap-add", "AddDevice": "--device"}
"""The keys of which one line may hold several values."""
_OTHER_KNOWN_KEY = re.compile(
    r"Image|Exec|PodmanArgs|Secret|SecurityLabelDisable|ServiceName|AutoUpdate|Health\w+|Label|Log\w+|Pull"
)
"""The keys that are read in their own way, or that do not affect the launch."""
_KEYS_OF_A_POD = ("PublishPort", "Volume", "Network", "NetworkAlias")


def statements(unit: LoadedUnit, place: Statement) -> Iterator[Statement]:
    """Yield the command in a quadlet's container, if it may be llama.cpp's. `place` has the unit's service."""
    image_setting = unit.settings.last("Image", SECTION)
    if not image_setting:
        raise unit.source.refuse(0, "this quadlet has no Image=")
    options = _options(unit)
    container = Container(_image(unit, image_setting), "podman")
    command = unit.settings.last("Exec", SECTION)
    words = _words(unit, [command]) if command else []
    shown = command or image_setting
    place = dataclasses.replace(place, source=shown.source, line=shown.line, folder=unit.source.folder)
    yield from containers.statements_inside(place, container, options, words)


def _words(unit: LoadedUnit, settings: list[Setting]) -> list[str]:
    """Return all the words of some settings, with specifiers and variables filled in."""
    words = []
    for setting in settings:
        words += unit.fill_variables(setting, unit.words_of(setting))
    return words


def _values(unit: LoadedUnit, settings: list[Setting]) -> list[str]:
    """Return the values of some settings, not split into words, with specifiers and variables filled in."""
    values = []
    for setting in settings:
        text = unit.fill_specifiers(setting, setting.value.strip('"'))
        values += unit.fill_variables(setting, [text])
    return values


def _named_file(unit: LoadedUnit, setting: Setting, name: str) -> Unit:
    """Return the settings of the .pod, .image or .build file that a setting names."""
    source = unit.find_file(name)
    if not source:
        raise setting.source.refuse_missing(setting.line, name)
    return Unit(settings_in(source))


def _image(unit: LoadedUnit, setting: Setting) -> str:
    """Return the image's name, which may stand in an .image or a .build file."""
    image = "".join(_values(unit, [setting]))
    if not image.endswith((".image", ".build")):
        return image
    other = _named_file(unit, setting, image)
    return other.value("ImageTag", "Image") or other.value("Image", "Image") or other.value("ImageTag", "Build")


def _options(unit: LoadedUnit) -> containers.Options:
    """Return the options of the `podman run` that the quadlet stands for."""
    settings = unit.settings
    options = {option: _values(unit, settings.all(key, SECTION)) for key, option in _OPTION_BY_KEY.items()}
    for key, option in _OPTION_BY_LIST_KEY.items():
        options[option] = _words(unit, settings.all(key, SECTION))
    # An unknown key is passed on as an unknown option, so that the user is told that it is left out.
    for key in settings.keys(SECTION):
        if key not in _OPTION_BY_KEY and key not in _OPTION_BY_LIST_KEY and not _OTHER_KNOWN_KEY.fullmatch(key):
            options[f"{key}="] = ["?"]

    options["--device"] = [device.removeprefix("-") for device in options["--device"]]  # a - makes it optional
    options["--name"] = options["--name"][-1:] or [f"systemd-{unit.name}"]
    if settings.value("SecurityLabelDisable", SECTION) in ("true", "yes", "1"):
        options["--security-opt"] = ["label=disable"]
    for setting in settings.all("Secret", SECTION):
        _add_secret(options, unit.value_of(setting))
    if pod_setting := settings.last("Pod", SECTION):
        pod = _named_file(unit, pod_setting, pod_setting.value)
        for key in _KEYS_OF_A_POD:
            options[_OPTION_BY_KEY[key]] += _values(unit, pod.all(key, "Pod"))
    options["--volume"] = [_resolve_volume(unit, volume) for volume in options["--volume"]]

    extra_words = _words(unit, settings.all("PodmanArgs", SECTION))
    for option, values in containers.take_options(extra_words).items():
        options.setdefault(option, []).extend(values)
    if extra_words:
        raise settings.all("PodmanArgs", SECTION)[-1].refuse("holds a word that belongs to no option")
    return options


def _add_secret(options: containers.Options, secret: str) -> None:
    """Add a `Secret=NAME[,type=env][,target=T]`, as an open variable or as a named volume."""
    name = secret.partition(",")[0]
    target = "".join(re.findall(r",target=([^,]+)", secret)) or name
    if "type=env" in secret:
        variable = re.sub("[^A-Za-z0-9]", "_", target)
        options["--env"].append(f"{target}={open_variable(variable)}")
    else:
        options["--volume"].append(f"{name}:{path_from('/run/secrets', target)}")


def _resolve_volume(unit: LoadedUnit, volume: str) -> str:
    """Return SOURCE:TARGET with a source NAME.volume replaced by that volume's name, or by the folder that it binds."""
    source, *rest = split_at_colons(volume)
    if not source.endswith(".volume"):
        return volume
    file = unit.find_file(source)
    settings = Unit(settings_in(file) if file else [])
    device = settings.last("Device", "Volume")
    is_bind = "bind" in settings.value("Options", "Volume") or "bind" in settings.value("Type", "Volume")
    if is_bind and device:
        source = unit.value_of(device)
    else:
        source = settings.value("VolumeName", "Volume") or f"systemd-{source.removesuffix('.volume')}"
    return ":".join([source, *rest])
