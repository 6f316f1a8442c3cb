"""systemd's services and podman's quadlets, with their drop-ins."""

from __future__ import annotations

import dataclasses
import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from pytest_rig.tools.importers import containers
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Container, Service, Statement
from pytest_rig.tools.importers.unit import Setting, Unit, environment_in, settings_in
from pytest_rig.tools.importers.words import NAME, colon_parts, live, under

_HOME = live("HOME")
_FOLDERS = {
    "h": ("/root", _HOME),
    "t": ("/run", live("XDG_RUNTIME_DIR")),
    "S": ("/var/lib", f"{_HOME}/.local/state"),
    "C": ("/var/cache", f"{_HOME}/.cache"),
    "E": ("/etc", f"{_HOME}/.config"),
    "D": ("/usr/share", f"{_HOME}/.local/share"),
    "L": ("/var/log", f"{_HOME}/.local/state/log"),
    "T": ("/tmp", "/tmp"),
    "V": ("/var/tmp", "/var/tmp"),
    "u": ("root", live("USER")),
    "U": ("0", live("UID")),
    "G": ("0", live("GID")),
    "H": (live("HOSTNAME"),) * 2,
}
"""By specifier: in a unit of the system, and in a user's."""
_MOVES_PATHS = ("RootDirectory", "RootImage", "BindPaths", "BindReadOnlyPaths")
_LIMITS = re.compile(r"CPU[A-Z]\w+|Allowed\w+|NUMA\w+|Memory(Max|High|SwapMax|Limit)|Nice|LimitMEMLOCK|DeviceAllow")
_LISTS = {"Environment": "--env", "AddCapability": "--cap-add", "AddDevice": "--device"}
_OPTIONS = {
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
_READ = re.compile(
    r"Image|Exec|PodmanArgs|Secret|SecurityLabelDisable|ServiceName|AutoUpdate|Health\w+|Label|Log\w+|Pull"
)
_NAMED_BY_OTHERS = (".pod", ".volume", ".network", ".image", ".build")


def statements(sources: Sequence[Source]) -> Iterator[Statement]:
    drop_ins = [source for source in sources if source.path.suffix == ".conf"]
    units = [source for source in sources if source not in drop_ins and source.path.suffix not in _NAMED_BY_OTHERS]
    for source in sources:
        source.is_used |= source.path.suffix in _NAMED_BY_OTHERS
    for source in drop_ins if not units else []:
        own = source.folder.endswith(".d") and source.files.at(source.folder.removesuffix(".d"))
        units += [own] if own and own not in units else []
    if drop_ins and not units:
        units, drop_ins = drop_ins[:1], drop_ins[1:]
        units[0].note(0, "if this is a drop-in, give its unit too: that may set more")
    loose = [source for source in drop_ins if not re.search(r"\.(service|container)\.d$", source.folder)]
    if loose and units[1:]:
        raise loose[0].refuse(0, "which unit this drop-in belongs to is not known; put it in a folder NAME.service.d")
    for source in units:
        yield from _Job(source, drop_ins, loose).statements()


class _Job:
    def __init__(self, source: Source, drop_ins: list[Source], loose: list[Source]) -> None:
        self.source = source
        shown = re.search(r"^# (/\S+\.(?:service|container))[ \t]*$", source.text, re.M)  # by `systemctl cat`
        is_named = source.path.suffix in (".service", ".container")
        self.path = (
            os.path.abspath(source.path) if is_named else shown[1] if shown else source.folder.removesuffix(".d")
        )
        self.name, suffix = os.path.splitext(os.path.basename(self.path))
        self.name *= suffix in (".service", ".container")
        added = self._drop_ins(suffix, drop_ins, loose)
        self.unit = unit = Unit(setting for each in (source, *added) for setting in settings_in(each))
        if self.name.endswith("@"):
            self.name += unit.value("DefaultInstance", "Install")
        if re.search(r"/systemd/users?/|/\.config/", self.path):
            self.is_users = True
        elif re.match(r"/(etc|usr|lib|run)/.*systemd/", self.path) or unit.value("User"):
            self.is_users = False
        else:
            self.is_users = "%h" in source.text or "default.target" in unit.value("WantedBy", "Install")

    def _drop_ins(self, suffix: str, given: list[Source], loose: list[Source]) -> list[Source]:
        """Of two with one name, that of the more particular folder counts."""
        prefix = self.name.partition("@")[0]
        stems = [prefix[: dash.end()] for dash in re.finditer("-", prefix)] + [f"{prefix}@", self.name]
        folders = [f"{suffix[1:]}.d", *(f"{stem}{suffix}.d" for stem in stems)] if self.name else []
        homes = dict.fromkeys([self.source.folder, re.sub(r"^(/usr)?/(lib|share)/", "/etc/", self.source.folder)])
        found: list[Source | None] = []
        for home, folder in itertools.product(filter(None, homes), folders):
            found += map(self.source.files.at, glob.glob(f"{glob.escape(f'{home}/{folder}')}/*.conf"))
        found += [source for source in given if source in loose or os.path.basename(source.folder) in folders]
        by_name = {source.path.name: source for source in found if source and source is not self.source}
        for source in by_name.values():
            source.is_used = True
        return [by_name[name] for name in sorted(by_name)]

    def _filled(self, setting: Setting, text: str) -> str:
        prefix, at, instance = self.name.partition("@")
        if at and not instance:
            instance = live("INSTANCE")
        plain = re.sub(r"\\x([2-7][0-9a-f])", lambda code: chr(int(code[1], 16)), instance.replace("-", "/"))
        known = {"%": "%"} | {letter: pair[self.is_users] for letter, pair in _FOLDERS.items()}
        if self.name:
            full = prefix + at + instance
            known |= {"i": instance, "I": plain, "p": prefix, "N": full, "n": f"{full}.service"}
            known |= {"j": prefix.rpartition("-")[2], "Y": os.path.dirname(self.path)}

        def value(found: re.Match[str]) -> str:
            if found[1] not in known:
                raise setting.refuse(f"has systemd's specifier {found[0]}, whose value is not known; write it out")
            if found[1] in "hu" and not self.is_users:
                setting.source.note(setting.line, f"in a unit of the system {found[0]} is root's, whatever User= says")
            return known[found[1]]

        return re.sub(r"%([A-Za-z%])", value, text)

    def _words(self, setting: Setting) -> list[str]:
        return [self._filled(setting, word) for word in setting.words]

    def _values(self, key: str, section: str = "Service") -> list[str]:
        return [self._filled(setting, setting.value) for setting in self.unit.all(key, section)]

    def _environment(self) -> dict[str, str]:
        """A file beats Environment=, wherever either stands."""
        env: dict[str, str] = {}
        for setting in self.unit.all("Environment"):
            entries = [word.partition("=") for word in self._words(setting)]
            env |= {name: value for name, equals, value in entries if equals}
            if not all(equals for _, equals, _ in entries):
                setting.source.note(setting.line, "as in systemd, a word with no = is left out; are quotes missing?")
        for setting, path in zip(self.unit.all("EnvironmentFile"), self._values("EnvironmentFile"), strict=True):
            pattern = os.path.expanduser(path.removeprefix("-").replace(_HOME, "~"))
            for each in (sorted(glob.glob(pattern)) if "*" in pattern else []) or [pattern]:
                if source := self.source.files.find(under(self.source.folder, each)):
                    env |= environment_in(source)
                elif path.startswith("-"):
                    setting.source.note(setting.line, f"{each} is not here; if the service has it, give that file too")
                    for other in self.unit.all("ExecStart"):
                        other.source.missing.append(each)
                else:
                    raise setting.source.lacks(setting.line, f"the EnvironmentFile {each}")
        unset = [word for setting in self.unit.all("UnsetEnvironment") for word in setting.words]
        return {name: value for name, value in env.items() if name not in unset and f"{name}={value}" not in unset}

    def _expanded(self, setting: Setting, words: list[str], env: dict[str, str]) -> list[str]:
        """$NAME is split into words, and only where it is a word of its own."""
        user = self.unit.value("User")
        env = ({"HOME": f"~{user}", "USER": user} if user else {}) | env

        def value(found: re.Match[str]) -> str:
            if found[1] and not re.fullmatch(NAME, found[1]):
                raise setting.refuse("has a ${...} with an operator, which systemd does not know")
            return setting.source.reread(setting.line, env.get(found[1], live(found[1]))) if found[1] else "$"

        expanded, is_shells = [], any(re.fullmatch(r"(.*/)?\w*sh", word) for word in words[:2])
        for word in words:
            if not re.fullmatch(rf"\${NAME}", word):
                expanded.append(re.sub(rf"\$\$|\$\{{({NAME if is_shells else '[^}]+'})\}}", value, word))
                continue
            try:
                expanded += shlex.split(setting.source.reread(setting.line, env.get(word[1:], live(word[1:]))))
            except ValueError:
                raise setting.refuse(f"uses {word}, in which a quote is never closed") from None
        return expanded

    def statements(self) -> Iterator[Statement]:
        unit, env = self.unit, self._environment()
        for setting in unit.all("Yaml", "Kube"):
            raise setting.refuse(f"of this quadlet names {setting.value}; import that file")
        for key in unit.keys("Service"):
            setting = unit.all(key)[-1]
            if key in _MOVES_PATHS:
                raise setting.refuse("moves the service's paths, and is not followed")
            if _LIMITS.fullmatch(key):
                setting.source.note(setting.line, f"{key}= is left out: a rig's processes are not run by systemd")
        control = "systemctl --user" if self.is_users else "sudo -n systemctl"
        name = unit.value("ServiceName", "Container") or self.name
        service = Service(f"{control} stop", f"{control} start", f"{name}.service")
        folder = "".join(self._values("WorkingDirectory")[-1:]).removeprefix("-").replace(_HOME, "~")
        folder = f"~{unit.value('User')}" if folder == "~" else folder or ("~" if self.is_users else "/")
        place = Statement(self.source, 0, [], env, folder, service=service if name[-1:] not in ("", "@") else None)
        if not place.service:
            place.note("no `production` is proposed, since the file's name does not tell the service's")
        if unit.keys("Container"):
            yield from self._quadlet(place)
            return
        starts = unit.all("ExecStart")
        if starts[1:] and unit.value("Type") != "oneshot":
            raise starts[1].refuse("comes twice, which systemd refuses; an empty ExecStart= clears the first")
        for setting in [*unit.all("ExecStartPre"), *starts]:
            for is_gap, group in itertools.groupby(self._words(setting), lambda word: word == ";"):
                program, *words = group
                prefixes = program[: len(program) - len(program.lstrip("@-:+!"))]
                words = [program[len(prefixes) :], *words["@" in prefixes :]]
                words = words if ":" in prefixes else self._expanded(setting, words, env)
                if words and not is_gap:
                    yield dataclasses.replace(place, source=setting.source, line=setting.line, words=words)

    def _other(self, setting: Setting, name: str) -> Unit:
        """The .pod, .image or .build file that a quadlet names."""
        if not (source := self.source.files.find(under(self.source.folder, name))):
            raise setting.source.lacks(setting.line, name)
        return Unit(settings_in(source))

    def _quadlet(self, place: Statement) -> Iterator[Statement]:
        unit, own = self.unit, "Container"
        if not (images := unit.all("Image", own)):
            raise self.source.refuse(0, "this quadlet has no Image=")

        def words_of(settings: list[Setting]) -> list[str]:
            return [word for each in settings for word in self._expanded(each, self._words(each), place.env)]

        def values_of(settings: list[Setting]) -> list[str]:
            texts = [(each, self._filled(each, each.value.strip('"'))) for each in settings]
            return [word for each, text in texts for word in self._expanded(each, [text], place.env)]

        options = {option: values_of(unit.all(key, own)) for key, option in _OPTIONS.items()}
        options |= {option: words_of(unit.all(key, own)) for key, option in _LISTS.items()}
        options |= {f"{k}=": ["?"] for k in unit.keys(own) if k not in _OPTIONS | _LISTS and not _READ.fullmatch(k)}
        options["--device"] = [device.removeprefix("-") for device in options["--device"]]
        options["--name"] = options["--name"][-1:] or [f"systemd-{self.name}"]
        options["--security-opt"] = ["label=disable"] * (
            unit.value("SecurityLabelDisable", own) in ("true", "yes", "1")
        )
        for secret in self._values("Secret", own):
            name, target = secret.partition(",")[0], "".join(re.findall(r",target=([^,]+)", secret))
            if "type=env" in secret:
                options["--env"].append(f"{target or name}={live(re.sub('[^A-Za-z0-9]', '_', target or name))}")
            else:
                options["--volume"].append(f"{name}:{under('/run/secrets', target or name)}")
        for setting in unit.all("Pod", own)[-1:]:
            pod = self._other(setting, setting.value)
            for key in ("PublishPort", "Volume", "Network", "NetworkAlias"):
                options[_OPTIONS[key]] += values_of(pod.all(key, "Pod"))
        options["--volume"] = list(map(self._volume, options["--volume"]))
        extra = words_of(unit.all("PodmanArgs", own))
        for option, values in containers.take_options(extra).items():
            options.setdefault(option, []).extend(values)
        if extra:
            raise unit.all("PodmanArgs", own)[-1].refuse("holds a word that belongs to no option")
        image = "".join(values_of(images[-1:]))
        if image.endswith((".image", ".build")):
            other = self._other(images[-1], image)
            image = (
                other.value("ImageTag", "Image") or other.value("Image", "Image") or other.value("ImageTag", "Build")
            )
        at = (unit.all("Exec", own) or images)[-1]
        place = dataclasses.replace(place, source=at.source, line=at.line, folder=self.source.folder)
        yield from containers.inside(place, Container(image, "podman"), options, words_of(unit.all("Exec", own)[-1:]))

    def _volume(self, volume: str) -> str:
        name, *rest = colon_parts(volume)
        if name.endswith(".volume"):
            source = self.source.files.find(under(self.source.folder, name))
            unit = Unit(settings_in(source) if source else [])
            name = unit.value("VolumeName", "Volume") or f"systemd-{name.removesuffix('.volume')}"
            if "bind" in unit.value("Options", "Volume") + unit.value("Type", "Volume"):
                name = "".join(self._filled(each, each.value) for each in unit.all("Device", "Volume")[-1:]) or name
        return ":".join([name, *rest])
