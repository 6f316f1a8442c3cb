"""Brings docs/reference/ and rigs.schema.json up to date with the code. `make reference` runs it.

The pages are written by hand, except between a line `<!-- from the code: KIND ARGUMENTS -->` and a line `<!-- end -->`.
KIND names one of the functions in `_KINDS`. A description is the first paragraph of a docstring.
The tests check that a page has every name, also those that it leaves out of a table and explains by hand.
"""

import argparse
import ast
import collections
import functools
import inspect
import itertools
import json
import re
import types
import typing
from pathlib import Path

import pytest

from pytest_rig import api, cli, plugin
from pytest_rig.cli.schema import schema
from pytest_rig.config import fields, gates, units
from pytest_rig.judge.results import MEASURES
from pytest_rig.record import model

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"^(<!-- from the code: (.*?) -->\n).*?^(<!-- end -->)", re.S | re.M)
_COMMON_OPTIONS = ("--rig", "--config", "--baseline", "--candidate", "--variant", "--cell", "--wait", "--json")
_TYPES = {
    units.parse_size: "size",
    units.parse_duration: "duration",
    units.parse_bandwidth: "bandwidth",
    units.parse_limit: "limit",
    fields.split_arguments: "arguments",
    fields._as_texts: "text or list",
    fields._valid_regex: "pattern",
    bool: "boolean",
    int: "integer",
    tuple: "list",
    dict: "table",
}
"""By parser or by Python type, what the manual calls a kind of value."""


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


def _type(annotation, metadata=()):
    """The kind of a value. It is empty for text, and for a key with several forms, which its description gives."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type(arguments[0], arguments[1:])
    if origin in (typing.Union, types.UnionType):
        forms = [each for each in arguments if each is not types.NoneType]
        return _type(forms[0], metadata) if len(forms) == 1 else ""
    for each in (*(getattr(each, "func", None) for each in metadata), origin or annotation):
        if each in _TYPES:
            return f"*{_TYPES[each]}*"
    return "*table*" if isinstance(annotation, type) and issubclass(annotation, fields.Table) else ""


def _default_or_type(field):
    """A key's default, as it would be written in rigs.toml, or else the kind of its value."""
    kind = _type(field.annotation, field.metadata)
    if field.is_required():
        return f"required {kind}".strip()
    value = field.get_default(call_default_factory=True)
    if value in (None, "", (), {}) or isinstance(value, fields.Table):
        return kind
    parsers = [getattr(each, "func", None) for each in field.metadata]
    if units.parse_size in parsers:
        value = f"{value / units.GIB:g} GiB" if value >= units.GIB else f"{value / 1024:g} KiB"
    elif units.parse_duration in parsers:
        value = f"{value / 60:g} min" if value >= 60 else f"{value:g} s"
    return f"`{json.dumps(value)}`"


def _keys(*arguments):
    described = _described_fields(fields.Table, arguments)
    rows = [(f"`{key}`", _default_or_type(field), text) for key, field, text in described]
    return _table(("Key", "Default or type", "Meaning"), rows)


def _record(*arguments, without=""):
    """A row for each key. A class with a prefix is an inner one, and gets a single row that names its keys."""
    outer = [argument for argument in arguments if "." not in argument]
    rows = {key: text for key, _, text in _described_fields(model._Record, outer)}
    for key in filter(None, without.split(",")):
        del rows[key]
    for argument in arguments:
        prefix, _, class_name = argument.rpartition(".")
        if prefix:
            rows[prefix] = f"Each has {_code(getattr(model, class_name).model_fields)}."
    return _table(("Key", "Holds"), [(f"`{key}`", text) for key, text in rows.items()])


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


def _commands(longer):
    """A table of the options that several commands share, and then a section for each command.

    The commands in `longer` get the second paragraph of their help too.
    """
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
        paragraphs = _paragraphs(command.description)[: 2 if name in longer.split(",") else 1]
        sections += [f"### `{name}`", _with_options_as_code(" ".join(paragraphs))]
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


def _test_line(test, module_marks):
    """A test's name, the checks that it calls, and its markers."""
    called = [getattr(node.func, "id", "") for node in ast.walk(test) if isinstance(node, ast.Call)]
    checks = [name for name in dict.fromkeys(called) if name in api.__all__ and _is_a_check(name)]
    marks = [mark for mark in ("smoke", "rehearsed", "shares_boots") if mark in module_marks + _marks(test)]
    line = f"- `{test.name}`"
    if checks:
        line += f": {_code(checks)}"
    if marks:
        line += f" ({', '.join(marks)})"
    return line


def _is_a_check(name):
    return getattr(api, name).__module__.startswith("pytest_rig.checks.")


def _tests():
    """A section for each gate, with the tests that rigtests/ has for it."""
    modules = [_syntax(path) for path in sorted((DOCS.parent / "rigtests").glob("test_*.py"))]
    sections = []
    for gate in gates.STANDARD_GATES:
        (module,) = [module for module in modules if gate in _marks(module)]
        module_marks = [mark for node in module.body if isinstance(node, ast.Assign) for mark in _marks(node)]
        lines = [_test_line(test, module_marks) for test in module.body if isinstance(test, ast.FunctionDef)]
        sections += [f"### `{gate}`", ast.get_docstring(module), "\n".join(lines)]
    return "\n\n".join(sections)


def _summary(thing):
    if not thing.__doc__:
        raise ValueError(f"{thing.__name__} needs a docstring")
    return _paragraphs(thing.__doc__)[0]


def _call(function):
    """A function with the arguments that it must be given."""
    required = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.default is parameter.empty and parameter.name not in ("args", "kwargs"):
            required.append(str(parameter.replace(annotation=parameter.empty)))
    return f"`{function.__name__}({', '.join(required)})`"


def _call_row(function):
    return _call(function), _summary(function)


def _fixtures():
    names = [name for name in plugin.__all__ if not name.startswith("_")]
    return _table(("Fixture", "Gives"), [(f"`{name}`", _summary(getattr(plugin, name))) for name in names])


def _hooks():
    hooks = [function for name, function in vars(plugin.hooks).items() if name.startswith("pytest_")]
    return _table(("Hook", "When it is called"), map(_call_row, hooks))


def _functions(described):
    """A row for each of these functions, and a list of the others, which the page on gates explains."""
    names = described.split(",")
    table = _table(("Function", "What it does"), [_call_row(getattr(api, name)) for name in names])
    others = [_call(getattr(api, name)) for name in api.__all__ if name.islower() and name not in names]
    return f"{table}\n\nThe other checks stand [beside the tests that call them](gates.md#tests): {', '.join(others)}."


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
    "metrics": _metrics,
}


def _filled(block):
    kind, *words = block[2].split()
    arguments = [word for word in words if "=" not in word]
    options = dict(word.split("=") for word in words if "=" in word)
    return f"{block[1]}{_KINDS[kind](*arguments, **options)}\n\n{block[3]}"


def current_files():
    """By path, the text that each file should have."""
    files = {DOCS / "rigs.schema.json": schema()}
    for path in sorted((DOCS / "reference").glob("*.md")):
        files[path] = BLOCK.sub(_filled, path.read_text())
    return files


if __name__ == "__main__":
    for path, text in current_files().items():
        path.write_text(text)
