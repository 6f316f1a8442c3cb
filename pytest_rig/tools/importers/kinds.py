"""Tells what kind of file a text is, and refuses the languages that no reader understands."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_rig.llama.preset import looks_like_preset
from pytest_rig.tools.importers.source import Source

_SCRIPT_SUFFIXES = {".bat": "bat", ".cmd": "bat", ".ps1": "powershell", ".sh": "sh"}
_SYSTEMD_SUFFIXES = (".service", ".container", ".pod", ".volume", ".network", ".image", ".build", ".kube")
_KIND_BY_SUFFIX = {
    ".ini": "preset",
    ".plist": "launchd",
    **_SCRIPT_SUFFIXES,
    **dict.fromkeys(_SYSTEMD_SUFFIXES, "systemd"),
}
_YAML_SUFFIXES = (".yml", ".yaml")

_SIGNS_OF_FORMATS = (
    ("windows-service", r"\A\s*+(?:(?:<\?xml[^>]*>|<!--(?s:.*?)-->)\s*+)*+<(service|Task)\b"),
    ("launchd", r"\A\s*<(\?xml|!|plist)"),
    ("kubernetes", r"^[ \t{]*[\"']?apiVersion[\"']? *:"),
    ("compose", r"^[ \t{]*[\"']?(services|include)[\"']? *:"),
    ("llama-swap", r"\A(?>(?s:.*?)^[ \t]*[\"']?models[\"']? *:)(?s:.*)\bcmd[\"']? *:"),
    ("systemd", r"^[ \t]*(\[(Unit|Service|Container)\][ \t]*$|ExecStart *=)"),
)
"""The first pattern that is found decides."""
_SIGNS_OF_SHELLS = (
    ("powershell", r"\s`[ \t]*$|\$env:|^PS[ >]|^[ \t]*\$\w+[ \t]*=|^[ \t]*(Start-Process|& |param *\()|\A#!.*pwsh"),
    ("sh", r"\A#!|\s\\[ \t]*$|^[ \t]*export "),
    ("bat", r"\^[ \t]*$|^[ \t]*(@echo |rem |::|set \"?\w+=|start [/\"])|%\w\w+%|^[a-z]:\\.*>"),
    ("powershell", r"server\.exe\b.* '"),
    ("bat", r"(^|[\s\"])(\.|[a-z]:)\\|server\.exe\b"),
)
"""The first pattern that is found decides, so weaker signs come later. Case is ignored."""

_WRITE_THE_COMMAND = "write the command that it runs into a script, and import that"


@dataclass(frozen=True)
class _Language:
    """A language that is not read. Taken for a shell script, its lists of flags would give a wrong rig."""

    name: str
    file_name: str
    """A pattern for the whole name of the file."""
    sign: str | None = None
    """A pattern that is found in its texts and in no text that we read."""
    advice: str = _WRITE_THE_COMMAND


_UNREAD_LANGUAGES = (
    _Language(
        "a Nix expression, which only Nix can evaluate",
        r".*\.nix",
        r"\A(\s*+#.*\n)*+\s*+\{[\w\s,.?]*+\}\s*:|^[ \t]*(systemd\.(user\.)?services|services)\.[\w.\"-]+ *=",
        "import the unit that it makes: `systemctl cat llama-cpp | pytest-rig import -`",
    ),
    _Language(
        "a Dockerfile",
        r"(Docker|Container)file(\..*)?|.*\.dockerfile",
        r"\A(?>(?s:.*?)^FROM )(?s:.*)^(RUN|CMD|ENTRYPOINT) ",
        "import the command or the compose file that runs its image",
    ),
    _Language("supervisord's configuration", r"supervisord\.conf", r"^\[program:", "import its `command` as a script"),
    _Language(
        "an Ansible playbook",
        r"playbook.*\.ya?ml",
        r"^- hosts: |^- name: .*\n  hosts: |^[ -]*ansible\.builtin\.\w+:",
        "import the unit or the script that it installs",
    ),
    _Language("a template", r".*\.(j2|jinja2?|tpl|tmpl|erb)", advice="import what it renders"),
    _Language(
        "HCL, as for Terraform or Nomad",
        r".*\.(tf|hcl|nomad)",
        r'^(job|resource|module) "[^"\n]+"( "[^"\n]+")? \{',
    ),
    _Language("a Makefile", r"(GNU)?makefile|.*\.mk", r"^\.PHONY *:|^\w+ *[:?]= ", "import what `make -n` prints"),
    _Language("a justfile", r"\.?justfile|.*\.just", advice="import what `just --dry-run` prints"),
    _Language("Python", r".*\.(pyw?|ipynb)", r"\A#!.*python|^import [\w., ]+$|^from [\w.]+ import "),
    _Language("JavaScript, as for pm2", r".*\.[cm]?[jt]s", r"\A#!.*node|^(module\.exports *=|export default )"),
    _Language("a script for fish", r".*\.fish", r"\A#!.*fish|^[ \t]*set -[gUl]?x[gUl]? +[A-Z_]+ "),
    _Language("a script for csh", r".*\.t?csh", r"\A#!.*\bt?csh|^[ \t]*setenv \w+ "),
    _Language("a script for Nushell", r".*\.nu", r"\A#!.*\bnu$"),
    _Language("an OpenRC or rc.d service", r".*\.initd", r"\A#!.*openrc-run|^\. /etc/rc\.subr"),
    _Language("an Upstart job", r".*\.upstart", r"^start on "),
    _Language("VBScript", r".*\.(vbs|wsf)", r"(?i)CreateObject\(\"WScript\.Shell\"\)"),
    _Language("an export of the Windows registry", r".*\.reg", r"\AWindows Registry Editor"),
    _Language("a desktop entry", r".*\.desktop", r"^\[Desktop Entry\]", "import its `Exec` as a script"),
    _Language("Ruby, as for Homebrew", r".*\.rb", r"\A#!.*ruby|^class \w+ < Formula"),
    _Language("TOML", r".*\.toml"),
    _Language(
        "source code in a language that is not read",
        r".*\.(ahk|c|cpp|cs|cue|dhall|el|go|java|jsonnet|kt|lua|php|pkl|pl|rs|scm|swift)",
        r"\A#!.*\b(perl|lua|php|guile)",
    ),
)


def kind_of(source: Source) -> str:
    """Return the kind of a file, as `--kind` names it. Raises Unreadable for a language that is not read."""
    text = source.text
    suffix = source.path.suffix.lower()
    has_here_document = re.search(r"<<-? *['\"]?\w+['\"]?( .*)?$", text, re.M)
    # Such a script may write a unit or a compose file, so the signs of those mean nothing in it.
    is_script = bool(text.startswith("#!") or has_here_document) and suffix not in _YAML_SUFFIXES

    # Past its first line, a script may hold a here-document in any language.
    first_line = text.partition("\n")[0]
    _refuse_unread_language(source, first_line if is_script or suffix in _SCRIPT_SUFFIXES else text)
    file_format = None if is_script else _first_match(_SIGNS_OF_FORMATS, text, re.M)
    if suffix in _KIND_BY_SUFFIX:
        is_misnamed_unit = file_format == "systemd" and suffix in (".sh", ".ini")
        return "systemd" if is_misnamed_unit else _KIND_BY_SUFFIX[suffix]
    if file_format:
        return file_format
    if not is_script:
        _refuse_other_data(source)
    if looks_like_preset(text):
        return "preset"
    return _first_match(_SIGNS_OF_SHELLS, text, re.I | re.M) or "sh"


def _first_match(signs: tuple[tuple[str, str], ...], text: str, flags: re.RegexFlag) -> str | None:
    for kind, pattern in signs:
        if re.search(pattern, text, flags):
            return kind
    return None


def _refuse_unread_language(source: Source, text: str) -> None:
    """Raise if the file's name, or a sign in `text`, is that of a language that is not read."""
    for language in _UNREAD_LANGUAGES:
        has_its_name = re.fullmatch(language.file_name, source.path.name, re.I)
        if has_its_name or (language.sign and re.search(language.sign, text, re.M)):
            raise source.refuse(0, f"is {language.name}; {language.advice}")


def _refuse_other_data(source: Source) -> None:
    """Raise for YAML and JSON. Call this only for a file that has none of the formats that are read."""
    suffix = source.path.suffix.lower()
    known = "but no compose file, Kubernetes object or llama-swap config"
    if suffix.startswith(".json") or re.match(r'[\s\[]*+\{\s*+"[^"\n]*" *:|\s*+\[\s*+"[^"\n]*",', source.text):
        raise source.refuse(0, f"is JSON, {known}; {_WRITE_THE_COMMAND}")
    if re.search(r"^executable *:", source.text, re.M):
        raise source.refuse(0, f"is WinSW's YAML, of which only the XML form is read; {_WRITE_THE_COMMAND}")
    begins_with_two_keys = re.match(r"( *#.*\n|---\n|\n)*+[ -]*[\w-]+:( .*)?\n[ -]+[\w-]+:\s", source.text)
    if suffix in _YAML_SUFFIXES or begins_with_two_keys:
        raise source.refuse(0, f"is YAML, {known}; {_WRITE_THE_COMMAND}")
