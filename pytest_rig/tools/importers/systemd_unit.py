"""A systemd unit with its drop-ins, and the specifiers and variables in its values."""

from __future__ import annotations

import glob
import os
import re
import shlex

from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.systemd_syntax import Setting, Unit, environment_in, settings_in
from pytest_rig.tools.importers.words import NAME, open_variable, path_from

HOME = open_variable("HOME")
_UNIT_SUFFIXES = (".service", ".container")
_COMMON_SPECIFIERS = {"%": "%", "T": "/tmp", "V": "/var/tmp", "H": open_variable("HOSTNAME")}
_SYSTEM_SPECIFIERS = {
    "h": "/root",
    "t": "/run",
    "S": "/var/lib",
    "C": "/var/cache",
    "E": "/etc",
    "D": "/usr/share",
    "L": "/var/log",
    "u": "root",
    "U": "0",
    "G": "0",
}
_USER_SPECIFIERS = {
    "h": HOME,
    "t": open_variable("XDG_RUNTIME_DIR"),
    "S": f"{HOME}/.local/state",
    "C": f"{HOME}/.cache",
    "E": f"{HOME}/.config",
    "D": f"{HOME}/.local/share",
    "L": f"{HOME}/.local/state/log",
    "u": open_variable("USER"),
    "U": open_variable("UID"),
    "G": open_variable("GID"),
}


class LoadedUnit:
    """A unit as systemd sees it.

    `given_drop_ins` are all the drop-ins that the user gave. Of those, `loose_drop_ins` are in no unit's folder, and
    are taken to belong to this unit.
    """

    def __init__(self, source: Source, given_drop_ins: list[Source], loose_drop_ins: list[Source]) -> None:
        self.source = source
        self._path = _installed_path(source)
        stem, suffix = os.path.splitext(os.path.basename(self._path))
        self.name = stem if suffix in _UNIT_SUFFIXES else ""
        """Without its suffix. It is empty if it is not known, and ends with @ for a template without an instance."""

        settings = list(settings_in(source))
        for drop_in in self._drop_ins(suffix, given_drop_ins, loose_drop_ins):
            drop_in.is_included = True
            settings += settings_in(drop_in)
        self.settings = Unit(settings)
        if self.name.endswith("@"):
            self.name += self.settings.value("DefaultInstance", "Install")
        self.is_user_unit = self._looks_like_user_unit()
        self.env = self._environment()

    def _drop_ins(self, suffix: str, given: list[Source], loose: list[Source]) -> list[Source]:
        """Return the unit's drop-ins, from the disk and from those given, in the order in which they apply."""
        folder_names = self._drop_in_folder_names(suffix)
        # Drop-ins for a packaged unit are in the matching folder under /etc.
        parents = [self.source.folder, re.sub(r"^(/usr)?/(lib|share)/", "/etc/", self.source.folder)]
        candidates: list[Source | None] = []
        for parent in dict.fromkeys(parents) if self.source.folder else ():
            for folder_name in folder_names:
                paths = glob.glob(glob.escape(f"{parent}/{folder_name}") + "/*.conf")
                candidates += map(self.source.files.at_path, paths)
        candidates += [source for source in given if source in loose or os.path.basename(source.folder) in folder_names]

        # Of two with one name the later counts, which is that of the more specific folder.
        by_name = {source.path.name: source for source in candidates if source and source is not self.source}
        return [by_name[name] for name in sorted(by_name)]

    def _drop_in_folder_names(self, suffix: str) -> list[str]:
        """Return the names of the unit's drop-in folders, the most specific last. Empty if its name is not known.

        For a-b@x.service they are service.d, a-.service.d, a-b@.service.d and a-b@x.service.d.
        """
        if not self.name:
            return []
        prefix = self.name.partition("@")[0]
        stems = [prefix[: dash.end()] for dash in re.finditer("-", prefix)]
        if "@" in self.name:  # only an instance has a template
            stems.append(f"{prefix}@")
        stems.append(self.name)
        return [f"{suffix[1:]}.d"] + [f"{stem}{suffix}.d" for stem in stems]

    def _looks_like_user_unit(self) -> bool:
        """Return whether `systemctl --user` runs the unit: by its path, or else by what such units tend to hold."""
        if re.search(r"/systemd/users?/|/\.config/", self._path):
            return True
        if re.match(r"/(etc|usr|lib|run)/.*systemd/", self._path) or self.settings.value("User"):
            return False
        return "%h" in self.source.text or "default.target" in self.settings.value("WantedBy", "Install")

    def _specifiers(self) -> dict[str, str]:
        """Return the value of each specifier that is known, by its letter."""
        specifiers = _COMMON_SPECIFIERS | (_USER_SPECIFIERS if self.is_user_unit else _SYSTEM_SPECIFIERS)
        if not self.name:
            return specifiers
        prefix, at_sign, instance = self.name.partition("@")
        if at_sign and not instance:
            instance = open_variable("INSTANCE")
        unescaped = re.sub(r"\\x([2-7][0-9a-f])", lambda code: chr(int(code[1], 16)), instance.replace("-", "/"))
        full_name = prefix + at_sign + instance
        return specifiers | {
            "i": instance,
            "I": unescaped,
            "p": prefix,
            "j": prefix.rpartition("-")[2],
            "N": full_name,
            "n": f"{full_name}.service",
            "Y": os.path.dirname(self._path),
        }

    def fill_specifiers(self, setting: Setting, text: str) -> str:
        """Return a text from a setting with each specifier, such as %h, filled in."""

        def value_of(specifier: re.Match[str]) -> str:
            known = self._specifiers()
            letter = specifier[1]
            if letter not in known:
                raise setting.refuse(f"has systemd's specifier %{letter}, whose value is not known; write it out")
            if letter in "hu" and not self.is_user_unit:
                setting.note(f"in a unit of the system %{letter} is root's, whatever User= says")
            return known[letter]

        return re.sub(r"%([A-Za-z%])", value_of, text)

    def value_of(self, setting: Setting) -> str:
        """Return a setting's value with its specifiers filled in."""
        return self.fill_specifiers(setting, setting.value)

    def words_of(self, setting: Setting) -> list[str]:
        """Return a setting's words with their specifiers filled in."""
        return [self.fill_specifiers(setting, word) for word in setting.words]

    def find_file(self, path: str) -> Source | None:
        """Return a file that the unit names. A relative path starts at the unit's folder."""
        return self.source.files.find(path_from(self.source.folder, path))

    def _environment(self) -> dict[str, str]:
        """Return the service's environment. An EnvironmentFile= beats Environment=, whichever comes first."""
        env = {}
        for setting in self.settings.all("Environment"):
            for word in self.words_of(setting):
                name, equals, value = word.partition("=")
                if equals:
                    env[name] = value
                else:
                    setting.note("as in systemd, a word with no = is left out; are quotes missing?")
        for setting in self.settings.all("EnvironmentFile"):
            env |= self._read_environment_files(setting)

        unset = []
        for setting in self.settings.all("UnsetEnvironment"):
            unset += setting.words
        return {name: value for name, value in env.items() if name not in unset and f"{name}={value}" not in unset}

    def _read_environment_files(self, setting: Setting) -> dict[str, str]:
        """Return the variables of one EnvironmentFile=. Its path may be a glob, and is optional after a -."""
        value = self.value_of(setting)
        pattern = os.path.expanduser(value.removeprefix("-").replace(HOME, "~"))
        matches = sorted(glob.glob(pattern)) if "*" in pattern else []
        env: dict[str, str] = {}
        for path in matches or [pattern]:
            if source := self.find_file(path):
                env |= environment_in(source)
            elif value.startswith("-"):
                setting.note(f"{path} is not here; if the service has it, give that file too")
                for start in self.settings.all("ExecStart"):
                    start.source.missing_includes.append(path)
            else:
                raise setting.source.refuse_missing(setting.line, f"the EnvironmentFile {path}")
        return env

    def fill_variables(self, setting: Setting, words: list[str]) -> list[str]:
        """Return the words of a command with its variables filled in.

        ${NAME} is filled in anywhere. $NAME is filled in only where it is a whole word, and is then split into words.
        """
        user = self.settings.value("User")
        env = {"HOME": f"~{user}", "USER": user} if user else {}
        env |= self.env

        def lookup(name: str) -> str:
            value = env.get(name, open_variable(name))
            setting.source.count_reread(setting.line, value)
            return value

        def value_of(use: re.Match[str]) -> str:
            if use[0] == "$$":
                return "$"
            if re.fullmatch(NAME, use["inside"]):
                return lookup(use["inside"])
            raise setting.refuse("has a ${...} with an operator, which systemd does not know")

        # In a text that is handed to a shell, a ${...} with an operator is left for that shell.
        runs_a_shell = any(re.fullmatch(r"(.*/)?\w*sh", word) for word in words[:2])
        inside = NAME if runs_a_shell else "[^}]+"
        filled = []
        for word in words:
            if re.fullmatch(rf"\${NAME}", word):
                try:
                    filled += shlex.split(lookup(word[1:]))
                except ValueError:
                    raise setting.refuse(f"uses {word}, in which a quote is never closed") from None
            else:
                filled.append(re.sub(rf"\$\$|\$\{{(?P<inside>{inside})\}}", value_of, word))
        return filled


def _installed_path(source: Source) -> str:
    """Return the path at which a unit is installed, as far as its file tells."""
    if source.path.suffix in _UNIT_SUFFIXES:
        return os.path.abspath(source.path)
    printed_by_systemctl_cat = re.search(r"^# (/\S+\.(?:service|container))[ \t]*$", source.text, re.M)
    if printed_by_systemctl_cat:
        return printed_by_systemctl_cat[1]
    return source.folder.removesuffix(".d")  # it may be a drop-in in NAME.service.d
