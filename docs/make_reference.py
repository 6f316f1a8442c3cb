"""Brings docs/reference/ and rigs.schema.json up to date with the code. `make reference` runs it.

The pages are written by hand, except between a line `<!-- from the code: KIND ARGUMENTS -->` and a line `<!-- end -->`.
KIND names one of the functions in `_KINDS`. A description is the first paragraph of a docstring.
"""

import argparse
import ast
import collections
import functools
import inspect
import itertools
import json
import re
from pathlib import Path

import pytest

from pytest_rig import api, cli, plugin
from pytest_rig.cli.schema import schema
from pytest_rig.config import gates, units
from pytest_rig.config.fields import Table
from pytest_rig.judge.results import MEASURES
from pytest_rig.record import model

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"^(<!-- from the code: (.*?) -->\n).*?^(<!-- end -->)", re.S | re.M)
_COMMON_OPTIONS = ("--rig", "--config", "--baseline", "--candidate", "--variant", "--cell", "--wait", "--json")


def _table(header, rows):
    lines = []
    for row in rows:
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |")
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines])


def _paragraphs(docstring):
    return [" ".join(paragraph.split()) for paragraph in (docstring or "").split("\n\n")]


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _with_options_as_code(text):
    """A help text, in which Markdown would otherwise run an option's dashes together."""
    return re.sub(r"(`.*?`)|(?<![\w-])(--[a-z][\w=-]*)", lambda found: found[1] or f"`{found[2]}`", text)


@functools.cache
def _syntax(path):
    return ast.parse(Path(path).read_text())


def attribute_descriptions(cls):
    """By name, the description that follows each attribute of this class. Those of its bases are left out."""
    classes = {getattr(node, "name", None): node for node in _syntax(inspect.getfile(cls)).body}
    descriptions = {}
    for node, following in itertools.pairwise(classes[cls.__name__].body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            descriptions[target.id] = _paragraphs(following.value.value)[0]
    return descriptions


def _with_subclasses(cls):
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _described_fields(base, arguments):
    """The key, field and description of each field that these subclasses of `base` declare.

    An argument is a class's name, after a prefix for its keys if they need one: `logs.patterns[].LogPattern`.
    """
    classes = {cls.__name__: cls for cls in _with_subclasses(base) if cls.__module__.startswith("pytest_rig.")}
    for argument in arguments:
        prefix, dot, class_name = argument.rpartition(".")
        cls = classes[class_name]
        descriptions = attribute_descriptions(cls)
        for name in inspect.get_annotations(cls):
            field = cls.model_fields.get(name)
            if field is None or field.exclude:
                continue
            if name in descriptions:
                yield prefix + dot + name, field, descriptions[name]
            elif not classes.keys() & set(re.findall(r"\w+", str(field.annotation))):  # a table has rows of its own
                raise ValueError(f"{class_name}.{name} needs a docstring")


def _default(field):
    """A key's default, as it would be written in rigs.toml."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", (), {}) or isinstance(value, Table):
        return ""
    parsers = [getattr(each, "func", None) for each in field.metadata]
    if units.parse_size in parsers:
        value = f"{value / units.GIB:g} GiB" if value >= units.GIB else f"{value / 1024:g} KiB"
    elif units.parse_duration in parsers:
        value = f"{value / 60:g} min" if value >= 60 else f"{value:g} s"
    return f"`{json.dumps(value)}`"


def _keys(*arguments):
    rows = [(f"`{key}`", _default(field), text) for key, field, text in _described_fields(Table, arguments)]
    if any(default for _, default, _ in rows):
        return _table(("Key", "Default", "Meaning"), rows)
    return _table(("Key", "Meaning"), [(key, text) for key, _, text in rows])


def _record(*arguments):
    rows = [(f"`{key}`", text) for key, _, text in _described_fields(model._Record, arguments)]
    return _table(("Key", "Holds"), rows)


def _option_row(names, value, text):
    if not text:
        raise ValueError(f"{names or value} needs a help text")
    separator = "=" if names and names[0].startswith("--") else " "
    label = "`" + separator.join(filter(None, [*names[:1], value])) + "`"
    if names[1:]:
        label += f" or {_code(names[1:])}"
    return label, _with_options_as_code(text)


def _action_row(action):
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    return _option_row(action.option_strings, "" if action.nargs == 0 else value, action.help)


def _pytest_options():
    parser = pytest.Parser(_ispytest=True)
    plugin.pytest_addoption(parser)
    rows = []
    for option in parser.getgroup("rig").options:
        rows.append(_option_row(option.names(), option.attrs().get("metavar"), option.attrs()["help"]))
    return _table(("Option", "Meaning"), rows)


def _markers():
    rows = [line.split(": ", 1) for line in plugin._MARKERS]
    return _table(("Marker", "Meaning"), [(f"`{marker}`", text) for marker, text in rows])


def _commands():
    """A table of the options that several commands share, and then a section for each command."""
    (commands,) = [action for action in cli._parser([])._actions if isinstance(action, argparse._SubParsersAction)]
    uses = collections.Counter(_action_row(action) for each in commands.choices.values() for action in each._actions)
    common_rows, sections = {}, []
    for name, command in commands.choices.items():
        rows, common = [], []
        for action in command._actions[1:]:  # the first is --help
            row, flag = _action_row(action), next(iter(action.option_strings), None)
            if flag in _COMMON_OPTIONS and uses[row] > 1 and common_rows.setdefault(flag, row) == row:
                common.append(flag)
            else:
                rows.append(row)
        sections += [f"### `{name}`", _with_options_as_code(" ".join(_paragraphs(command.description)[:2]))]
        if rows:
            sections.append(_table(("Argument", "Meaning"), rows))
        if common:
            sections.append(f"Common options: {_code(common)}.")
    return "\n\n".join([_table(("Common option", "Meaning"), common_rows.values()), *sections])


def _verdicts():
    descriptions = attribute_descriptions(api.Verdict)
    return _table(("Verdict", "Meaning"), [(f"`{each}`", descriptions[each.name]) for each in api.Verdict])


def _causes():
    descriptions = attribute_descriptions(api.Cause)
    causes = sorted(api.Cause, key=lambda cause: (cause.verdict is api.Verdict.ERROR, cause))
    rows = [(f"`{cause}`", cause.verdict, descriptions[cause.name]) for cause in causes]
    return _table(("Cause", "Verdict", "What happened, and what to do"), rows)


def _gates():
    words = {gates._always: "yes", gates._never: "no"}
    rows = []
    for name, gate in gates.STANDARD_GATES.items():
        needs = "every gate" if gate.decides else _code(gate.needs)
        rows.append((f"[`{name}`](#{name})", gate.title, needs, words.get(gate.required, "if configured")))
    return _table(("Gate", "Title", "Needs", "Required in a release"), rows)


def _marks(node):
    return re.findall(r"pytest\.mark\.(\w+)", ast.unparse(node))


def _tests():
    """A section for each gate, with the tests that rigtests/ has for it."""
    modules = [_syntax(path) for path in sorted((DOCS.parent / "rigtests").glob("test_*.py"))]
    sections = []
    for gate in gates.STANDARD_GATES:
        (module,) = [module for module in modules if gate in _marks(module)]
        module_marks = [mark for node in module.body if isinstance(node, ast.Assign) for mark in _marks(node)]
        lines = []
        for test in module.body:
            if isinstance(test, ast.FunctionDef):
                marks = [mark for mark in ("smoke", "rehearsed", "shares_boots") if mark in module_marks + _marks(test)]
                lines.append(f"- `{test.name}` ({', '.join(marks)})" if marks else f"- `{test.name}`")
        sections += [f"### `{gate}`", ast.get_docstring(module), "\n".join(lines)]
    return "\n\n".join(sections)


def _summary(thing):
    if not thing.__doc__:
        raise ValueError(f"{thing.__name__} needs a docstring")
    return _paragraphs(thing.__doc__)[0]


def _call_row(function):
    """A function with the arguments that it must be given."""
    required = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.default is parameter.empty and parameter.name not in ("args", "kwargs"):
            required.append(str(parameter.replace(annotation=parameter.empty)))
    return f"`{function.__name__}({', '.join(required)})`", _summary(function)


def _fixtures():
    names = [name for name in plugin.__all__ if not name.startswith("_")]
    return _table(("Fixture", "Gives"), [(f"`{name}`", _summary(getattr(plugin, name))) for name in names])


def _hooks():
    hooks = [function for name, function in vars(plugin.hooks).items() if name.startswith("pytest_")]
    return _table(("Hook", "When it is called"), map(_call_row, hooks))


def _functions():
    functions = [getattr(api, name) for name in api.__all__ if name.islower()]
    return _table(("Function", "What it does"), map(_call_row, functions))


def _classes():
    names = [name for name in api.__all__ if not name.islower()]
    return _table(("Class", "What it is"), [(f"`{name}`", _summary(getattr(api, name))) for name in names])


def _metrics():
    by_unit = collections.defaultdict(list)
    for name, measure in sorted(MEASURES.items()):
        by_unit[measure.unit or "none"].append(name)
    return _table(("Unit", "Metrics"), [(unit, _code(names)) for unit, names in sorted(by_unit.items())])


_KINDS = {
    "keys": _keys,
    "record": _record,
    "pytest-options": _pytest_options,
    "markers": _markers,
    "commands": _commands,
    "verdicts": _verdicts,
    "causes": _causes,
    "gates": _gates,
    "tests": _tests,
    "fixtures": _fixtures,
    "hooks": _hooks,
    "functions": _functions,
    "classes": _classes,
    "metrics": _metrics,
}


def _filled(block):
    kind, *arguments = block[2].split()
    return f"{block[1]}{_KINDS[kind](*arguments)}\n\n{block[3]}"


def current_files():
    """By path, the text that each file should have."""
    files = {DOCS / "rigs.schema.json": schema()}
    for path in sorted((DOCS / "reference").glob("*.md")):
        files[path] = BLOCK.sub(_filled, path.read_text())
    return files


if __name__ == "__main__":
    for path, text in current_files().items():
        path.write_text(text)
