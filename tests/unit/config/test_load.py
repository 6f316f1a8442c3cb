"""rigs.toml as people write it: every rule, and the place and fix in every message."""

import textwrap
import tomllib
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from pytest_rig.config.bars import at_least, near
from pytest_rig.config.load import load_config, parse_config
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.units import GIB
from pytest_rig.config.variables import escape, expand, expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.plan.launch import Request, resolve

FILE = Path("/p/rigs.toml")
HEAD = '[rigs.a]\nmodel = "m.gguf"\n'
WRITTEN = """format = 1
[rigs."größe"]
model = "模型/Modèle 1.gguf"
args = '''
  -c 8 \\
  -ot 'blk\\.1=CPU' '''
floor = "1,5 GiB"
timeouts.boot = "90s"
"""


def parse(text):
    return parse_config(textwrap.dedent(text), FILE)


def refusal(text):
    with pytest.raises(InputError) as caught:
        parse(text)
    return str(caught.value).removeprefix(str(FILE))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, encoding, newline):
    (tmp_path / "rigs.toml").write_bytes(WRITTEN.replace("\n", newline).encode(encoding))
    rig = load_config(tmp_path / "rigs.toml").rig("größe")
    assert (rig.model, rig.args) == ("模型/Modèle 1.gguf", ("-c", "8", "-ot", "blk\\.1=CPU"))
    assert (rig.floor, rig.timeouts.boot) == (1.5 * GIB, 90)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"#" * (1024**2 + 1), "larger than 1 MiB"),
        (b"\n# gr\xf6\xdfe", "rigs.toml:2: is not UTF-8 or UTF-16 text; save the file as UTF-8"),
        (b"GGUF\3\0\0\0\1\2", "not a text file"),
        (b"", "no rig is defined"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"a = " + b"1" * 5000, "too long"),
    ],
    ids=["large", "latin-1", "binary", "empty", "deep", "digits"],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, data, message):
    (tmp_path / "rigs.toml").write_bytes(data)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "rigs.toml")


def test_bad_paths_are_refused(tmp_path):
    cases = {tmp_path / "no": "pytest-rig init", tmp_path: "Is a directory", Path("/dev/zero"): "larger than 1 MiB"}
    for path, message in cases.items():
        with pytest.raises(InputError, match=message):
            load_config(path)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ('notify = "D:\\models\\a.gguf"', "single quotes"),
        ('args = "-m C:\\Users\\me"', "single quotes"),
        ('args = "-ot blk\\.1=CPU"', "single quotes"),
        ("floor = \u201c1 GiB\u201d", "curly quotes"),
        ('floor =\u00a0"1 GiB"', "invisible character"),
        ("floor = 1.5 GiB", "in quotes"),
        ("floor = 1,5GiB", "in quotes"),
        ("args = -c 8", "in quotes"),
        ("predict = False", "lower case"),
        ("; predict = no", "starts with #"),
        ('model = "n.gguf"', "set twice"),
        ("[rigs.a]", "set twice"),
        ('args = "-ot a=b', "never closed"),
        ('args = ["-ot", "a=b" "-c"]', "comma"),
        ('server = { gpu = "a=b", }', "no comma at its end"),
        ("server = {\n gpu = 0 }", "on one line"),
        ("```", "Markdown fence"),
        ("floor: 0", "key = value"),
        ("--ctx-size 8", "flags go in `args`"),
        ("floor =", "value is missing"),
    ],
)
def test_bad_toml_gets_its_line_and_a_fix(line, fix):
    message = refusal(f"{HEAD}{line}\n# the end\n")
    assert message.startswith(":3:")
    assert fix in message


def test_a_line_that_may_hold_a_key_is_not_quoted():
    assert "sk-123" not in refusal(HEAD + "server.api_key = sk-123")


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ('flor = "1 GiB"', "flor: unknown key; did you mean 'floor'?"),
        ('FLOOR = "1 GiB"', "FLOOR: unknown key; did you mean 'floor'?"),
        ("timeouts.zzz = 1", "timeouts.zzz: unknown key; the keys here are: boot, stall"),
        ('bin = "b"', "bin: unknown key; it belongs to a variant"),
        ("gpu = 0", "gpu: unknown key; it belongs to the rig's `server`"),
        ('name = "b"', "name: unknown key; a rig is named by its table"),
        ("inherited = []", "inherited: unknown key"),
        ("floor = 512", 'floor: 512 has no unit; write "512 MiB"'),
        ("timeouts.boot = 90", "timeouts.boot: 90 has no unit"),
        ('timeouts.boot = "0s"', "timeouts.boot: must be greater than 0"),
        ('variants.b.bin = "D:\\tools\\new"', "variants.b.bin: a backslash in double quotes"),
        ('args = "-md C:\\new.gguf"', "args: a backslash in double quotes"),
        ('feature.evidence = "\\bon"', "feature.evidence: a backslash in double quotes"),
        ('args = "-c 1 \u2013fa"', "args: \u2013fa starts with a typographic dash"),
        ('args = "-a \'x"', "args: a quote is never closed"),
        ("args = 1", "args: expected a string or a list"),
        ('args = ["-x", true]', "args: a list of arguments holds only"),
        ("env.X = true", "env.X: expected text in quotes"),
        ('env = { "A B" = 1 }', "env.A B: 'A B' cannot be the name of an environment variable"),
        ('env = "A=1"', "env: expected a table"),
        ('predict = "maybe"', "predict: expected true or false"),
        ("sizes.turns = 0", "sizes.turns: must be greater than 0"),
        ('sizes.turns = "3"', "sizes.turns: expected a whole number"),
        ("sizes.lengths = []", "sizes.lengths: may not be empty"),
        ("server.port = 70000", "server.port: must be less than or equal to 65535"),
        ('server.memory = "unifed"', "server.memory: 'unifed' is not allowed; did you mean 'unified'?"),
        ('server.host = "-oX"', "server.host: '-oX' is not an ssh destination"),
        ('server.url = "box:1"', "server.url: this is not an http or https URL"),
        ('server = { url = "http://a", gpu = 0 }', "server: with `url` the process is not ours"),
        ("workers = [{}]", "workers[0].name: is missing"),
        ('workers = { name = "w" }', "workers: expected a list; for a list of tables, write [[rigs.a.workers]]"),
        ('workers = [{ name = "a b" }]', "workers[0].name: 'a b' cannot be a name"),
        ('workers = [{ name = "w", endpoint = "box" }]', "workers[0].endpoint: expected HOST:PORT"),
        ('workers = [{ name = "w", endpoint = "b:1", gpu = 0 }]', "workers[0]: with `endpoint` the process is not"),
        ('workers = [{ name = "w", address = "0.0.0.0" }]', "workers[0]: `address` is where the server finds"),
        ('variants.b.commit = "main"', "variants.b.commit: expected 7 to 40 hexadecimal digits"),
        ('production = { health = "http://a", stop = "x" }', "production: `stop` needs a `start`"),
        ("bars.x = {}", "bars.x: this bar could never be missed"),
        ("bars.x = { min = 2, max = 1 }", "bars.x: no value can meet"),
        ("bars.x = { below = 0.1 }", "bars.x: `below` and `above` are tolerances"),
        ("bars.x = { reference = 9, below = 5 }", 'bars.x: `below` is a share of the reference; write "5%"'),
        ('cells.c.sweep = { flag = "-c" }', "cells.c.sweep: a sweep has either"),
        ('cells.c.sweep = { flag = "c", values = [1] }', "cells.c.sweep.flag: expected a flag"),
        ('feature.evidence = "("', "feature.evidence: not a regular expression"),
        ('feature.evidence = "x*"', "feature.evidence: this pattern matches every line"),
        ('logs.patterns = [{ pattern = "x", cause = "leek" }]', "logs.patterns[0].cause: 'leek' is not allowed; did"),
        ('kv_types = [{ k = "a", v = "b", expect = "F16" }]', "kv_types[0].expect: 'F16' is not allowed; did you"),
        ('extends = "b"', "extends: 'b' does not exist"),
        ('extends = "a"', "extends: goes round in a circle: a -> a"),
        ('cells = { c.extends = "d", d.extends = "c" }', "cells.d.extends: goes round in a circle: c -> d -> c"),
    ],
)
def test_a_bad_value_gets_its_line_its_key_and_a_fix(line, start):
    message = refusal(HEAD + line)
    assert message.startswith(f":3: rigs.a.{start}")
    assert "\n" not in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2\n" + HEAD, ":1: format: this pytest-rig reads format 1, not 2"),
        ('format = "1"', "without quotes"),
        ("[rig.a]", ":1: rig: unknown key; did you mean 'rigs'?"),
        ('[rigs."a b"]', "cannot be a name"),
        ("[rigs.a]", ":1: rigs.a: `model` is missing"),
        (HEAD + 'workers = [{ name = "server" }]', "two processes are called 'server'"),
        (HEAD + 'server.url = "http://a"\nworkers = [{ name = "w" }]', "give each its `endpoint`"),
        (HEAD + 'workers = [{ name = "w1" }]\ncells.c.workers = ["w11"]', "workers; did you mean 'w1'?"),
        (HEAD + 'server.bin.candidat = "b"', "variants; did you mean 'candidate'?"),
        (HEAD + 'feature = { evidence = "x", processes = ["w"] }', "'w' is none of this rig's processes"),
        (HEAD + '[gates.mine]\nneeds = "gate_rr"', "did you mean 'gate_r'?"),
        (HEAD + '[gates.gate_b]\nneeds = "gate_r"', "circle: gate_b -> gate_r -> gate_t -> gate_b"),
        (HEAD + "[gates.my-gate]", ":3: gates.my-gate: this cannot be a marker's name"),
        (HEAD + '[rigs.b]\nextends = "a"\ninherited = 5', ":5: rigs.b.inherited: unknown key"),
        ("".join(f'rigs.r{n}.extends = "r{n + 1}"\n' for n in range(3000)) + "[rigs.r3000]", "too long"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_does_not_fit_together_is_refused(text, message):
    assert message in refusal(text)


def test_each_mistake_is_found_on_its_own_line():
    text = """\
        [rigs."q3.8"]  # floor
        description = '''floor = [
        m'''
        kv_types = [
            { k = "a", v = "b" },  # {
            { k = "a", v = 1 },
        ]
        [[rigs."q3.8".workers]]
        name = "one"
        floor = "1 GiB"
        [[rigs."q3.8".workers]]
        name = "two"
        floor = 1
        [rigs."q3.8".workers.env]
        X = []
    """
    places = [line.removeprefix(str(FILE)).split(": ")[:2] for line in refusal(text).splitlines()]
    keys = {":13": "workers[1].floor", ":15": "workers[1].env.X", ":6": "kv_types[1].v"}
    assert places == [[line, f"rigs.q3.8.{key}"] for line, key in keys.items()]


FAMILY = """
    [rigs.child]
    extends = "parent"
    args = "--ctx-size 2 -ot b=CPU"
    unset = "-fa B"
    env = { C = 3, GONE = "back" }
    timeouts.stall = "7 s"
    workers = [{ name = "only" }]
    bars.speed = { max = 9 }
    variants.candidate.args = "-b 5"
    cells.c.args = "-ub 2"
    cells.c.sweep.depths = [1]
    cells.d = { extends = "c", args = "-np 4", sizes.turns = 2 }

    [rigs.parent]
    model = "m.gguf"
    args = "-c 1 -fa on -ot a=CPU"
    unset = ["GONE"]
    env = { A = 1, B = 2 }
    server.gpu = 0
    timeouts.boot = "9 s"
    sizes.depth = 5
    workers = [{ name = "one" }, { name = "two" }]
    bars = { speed = { min = 1 }, leaks = { max = 0 } }
    variants.candidate = { bin = "b", args = "-t 3" }
    cells.c = { args = "-np 3 -ub 1", sweep = { flag = "-s", values = [1] }, bars.leaks.max = 1 }
"""


def test_extends_merges_flags_one_by_one_and_tables_key_by_key():
    config = parse(FAMILY)
    child = config.rig("child")
    server = resolve(child, Request(cell="d")).server
    assert " ".join(server.flags.argv) == "--ctx-size 2 -ot b=CPU -ot a=CPU -t 3 -b 5 -np 4 -ub 2"
    assert (server.env, server.bin) == ({"A": "1", "C": "3", "GONE": "back"}, "/p/b")
    assert (child.timeouts.boot, child.timeouts.stall, child.server.gpu) == (9, 7, ("0",))
    assert (child.sizes_of("d").depth, child.sizes_of("d").turns) == (5, 2)
    assert " ".join(resolve(config.rig("parent"), Request()).server.flags.argv) == "-c 1 -fa on -ot a=CPU -t 3"
    assert list(config.rigs) == ["child", "parent"]


def test_extends_replaces_lists_bars_and_sweeps_whole():
    child = parse(FAMILY).rig("child")
    assert [worker.name for worker in child.workers] == ["only"]
    assert {name: str(bar) for name, bar in child.bars_of("d").items()} == {"speed": "at most 9", "leaks": "at most 1"}
    assert (child.cells["c"].sweep.flag, child.cells["c"].sweep.depths) == (None, (1,))


def test_a_server_that_changes_between_ours_and_attached_inherits_nothing():
    rigs = parse("""
        rigs.a = { model = "m", server.gpu = 0 }
        rigs.b = { extends = "a", server.url = "http://b" }
        rigs.c = { extends = "b", server.api_key = "k" }
        rigs.d = { extends = "c", server.port = 1 }
    """).rigs
    found = [(rig.server.gpu, rig.server.url) for rig in rigs.values()]
    assert found == [(("0",), None), ((), "http://b"), ((), "http://b"), ((), None)]


def test_gates_of_ones_own_take_their_place_in_the_order():
    gates = parse(HEAD + '[gates.gate_t]\nneeds = ["mine"]\n[gates.mine]\nneeds = "gate_b"').gates
    assert list(gates)[:3] == ["gate_b", "mine", "gate_t"]
    assert gates["gate_t"].title == "KV types"


def test_selecting_rigs_and_replacing_their_binaries():
    config = parse(HEAD + 'server.bin.candidate = "own"\n[rigs.b]\nextends = "a"')
    rigs = config.select("b, a,b", {"candidate": "/x/${y}", "baseline": None})
    assert [(rig.name, resolve(rig, Request()).server.bin) for rig in rigs] == [("b", "/x/${y}"), ("a", "/x/${y}")]
    with pytest.raises(InputError, match="no rig 'c'; choose one of: a, b"):
        config.select("c")


def test_a_bar_holds_between_its_limits_and_never_for_nan():
    bar = near(10, below=0.1, above=0.2)
    assert [bar.holds(value) for value in (8.9, 9, 12, 12.1, float("nan"))] == [False, True, True, False, False]
    assert str(at_least("80%", gating=False)) == "at least 0.8 (recorded only)"


def test_variables_and_paths(monkeypatch):
    rig = parse(HEAD).rig("a")
    for name, value in {"HOME": "/h", "SET": "${EMPTY}", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    assert expand(rig, "k", "${SET} ${EMPTY:-d} ${NO_SUCH:-} $${SET} $SET {w}") == "${EMPTY} d  ${SET} $SET {w}"
    paths = [expand_path(rig, "k", path) for path in ("a/../b", "${NO_SUCH:-~/m}", "/x", "D:\\m")]
    assert paths == ["/p/b", "/h/m", "/x", "D:\\m"]
    assert expand_path(rig, "k", "~/m", "far") == "~/m"
    with pytest.raises(InputError, match=r"rigs\.a\.k: \$\{NO_SUCH\} is not set; export it"):
        expand(rig, "k", "${NO_SUCH}")


@given(st.lists(st.sampled_from(["$", "{", "}", "A", ":-", "${A", " "])).map("".join))
def test_escaped_text_expands_to_itself(text):
    assert expand(parse(HEAD).rig("a"), "k", escape(text)) == text


KEYS = st.sampled_from([*RigConfig.model_fields, "a", "c", "url", "sweep", "matrix", "bin", "min", "evidence"])
VALUES = st.recursive(
    st.sampled_from(["a", "c", "", "1 GiB", "'", 0, -1, 1.5, True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=2), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_tables_load_or_get_a_message_with_a_line(parent, child):
    text = tomlkit.dumps({"rigs": {"a": {"model": "m"} | parent, "b": {"extends": "a"} | child}})
    try:
        outcome = list(parse_config(text, FILE).rigs)
    except InputError as error:
        outcome = str(error).split(":")[1]
    assert outcome == list(tomllib.loads(text)["rigs"]) or 0 < int(outcome) <= text.count("\n")


@given(st.integers(0, len(WRITTEN)), st.integers(0, 3), st.text("\"'[]{}=,.#\\\n a1\u201c", max_size=3))
def test_any_typo_loads_or_gets_a_message(at, cut, typed):
    try:
        outcome = parse_config(WRITTEN[:at] + typed + WRITTEN[at + cut :], FILE).path
    except InputError as error:
        outcome = Path(str(error).partition(":")[0])
    assert outcome == FILE
