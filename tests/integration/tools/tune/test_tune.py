"""`pytest-rig tune` on real processes. The cards are stand-ins whose free memory follows the workers' own."""

import itertools
import os
import re
import shutil
import sys
import tomllib

import pytest
from faults import FAKES
from support import Bench, ending, wrapper_bin

from pytest_rig import provision
from pytest_rig.plan.launch import Request
from pytest_rig.tools.tune.advice import command_lines, toml_lines
from pytest_rig.tools.tune.answer import Answer, cautions
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.contest import Contest, check_answers
from pytest_rig.tools.tune.layout import Layout, Split
from pytest_rig.tools.tune.ledger import ANSWERS, FILL, Trial
from pytest_rig.tools.tune.trials import Trials
from pytest_rig.tools.tune.work import Mix, fill

ALONE = 'workers = []\nunset = "-ts -ngl"\nargs = "-np 1 -c 512"\n'


def trials_of(b, folder):
    b.session.take()
    return Trials(b.rig, Request(), folder / "boots.jsonl", headroom=0)


def test_two_workers_of_unequal_room(project, cards, tuned):
    folder = cards.follow_workers(256 + 28, 256 + 15)
    rig = project.rig(f"""
        model = "builtin:tiny?layers=8"
        args = "-np 16 -kvu -ub 64 -fa on -ctk f32 -ctv f32 -c 1024"
        predict = true
        workers = [{{ name = "w1", gpu = "5060" }}, {{ name = "w2", gpu = "3060" }}]
        variants.candidate.bin = "{folder}"
    """)
    before = rig.read_text()
    code, found = tuned("--for=split", "--headroom=4MiB")
    assert (code, found["args"][2:], found["binds"]) == (0, ["-ngl", "9", "-ts", "6,3"], "gpu0")
    assert (found["filled"], found["boots"] <= 5, rig.read_text()) == (True, True, before)
    assert "floor-breached" not in [row["outcome"] for row in found["tried"]]
    card = found["devices"]["gpu0"]
    assert 256 + 4 <= card["least_free_mib"] < 256 + 4 + 2.5  # 256 tokens more take 1.5 MiB
    assert f"-c {found['context']}" in tomllib.loads(found["toml"])["rigs"]["t"]["args"]


def test_whole_layers_go_where_llama_cpp_puts_them(bench, sandbox):
    b = bench('model = "builtin:tiny-moe"')
    layout = Layout(trials_of(b, sandbox))
    for split in (Split((1, 4)), Split((2, 1), cpu_experts=3)):
        server = b.serve(args=[*layout.change_for(split).args, "-lv", "5"])
        homes = dict(re.findall(r"layer +(\d+) assigned to device (\w+)", server.log.text))
        assert tuple(list(homes.values()).count(name) for name in ("RPC0", "RPC1")) == split.counts
        assert layout.split_of(layout.change_for(split)) == split
    assert (layout.layers, layout.longest, layout.grain) == (4, 2 * 262144, 512)
    assert layout.spread(5, [1, 1]) == Split((2, 2), cpu_experts=4)


@pytest.mark.parametrize(
    "changes", ['model = "builtin:tiny-hybrid"\nargs = "-c 512"', 'unset = "-np"\nargs = "-c 512"']
)
def test_a_fill_reaches_the_end_of_every_slot(bench, changes):
    server = bench(changes).serve()
    server.listeners.append(replies := [])
    fill(server)
    held = {reply.slot: reply.prompt_length for reply in replies[: server.slots]}
    assert held == dict.fromkeys(range(server.slots), 512 // server.slots - 32)
    assert server.log.reading.host_cache_mib > 0
    whole = server.complete
    server.complete = lambda prompt, *args, **options: whole(prompt[:40], *args, **options)
    assert ending(fill, server).cause == "kv-lost"


def plant(monkeypatch, speeds):
    """By a word of the flags. The boots that fill and that check the answers stay real, as do those with `-ctk`."""
    real_time, samples = Trials.time, itertools.count()

    def time(self, change, mix, label, repeat=False):
        def run(trial):
            trial.decode_rate = max(speeds.get(word, 1) for word in ("", *change.args)) * (100 + next(samples) % 3)
            trial.takes = trial.least_free = dict.fromkeys(self.memory.floors, 1.0)

        if "-ctk" in change.args:
            return real_time(self, change, mix, label, repeat=repeat)
        return self.once("time", change, run, label, repeat=repeat)

    monkeypatch.setattr(Trials, "time", time)


def test_the_fastest_split_at_a_context(project, tuned, monkeypatch):
    plant(monkeypatch, {"1,4": 2})
    project.rig()
    code, found = tuned("--for=split", "--context=500", "--mix=0:16")
    assert (code, found["args"], found["filled"]) == (0, ["-c", "512", "-ngl", "5", "-ts", "1,4"], True)


def test_a_server_that_recovers_from_too_little_memory_does_not_fit(project, llama_bin, tuned):
    script = """ "$REAL" "$@" 2>&1 | sed -u 's/reserve took/retrying without pipeline parallelism/' """
    project.rig(f'{ALONE}variants.candidate.bin = "{wrapper_bin(project.folder / "bin", llama_bin, script)}"')
    code, found = tuned("--for=context", "--up-to=256")
    assert (code, found["args"], found["launch"], "out-of-memory" in found["summary"]) == (1, [], None, True)


def test_a_faster_value_wins_only_if_its_answers_hold(project, tuned, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda _: 0)  # with some prompts, no first token is shared to compare
    plant(monkeypatch, {"--rope-freq-base": 4, "-ub": 2})
    project.rig(ALONE)
    code, found = tuned("--for=speed", "--try=--rope-freq-base 50|-ub 64|-ctk q9", "--mix=0:16")
    assert (code, found["args"], found["speed"]["verdict"], found["filled"]) == (0, ["-ub", "64"], "faster", True)
    assert found["speed"]["low"] < 2 < found["speed"]["high"]
    outcomes = {(row["launch"], row["work"]): row["outcome"] for row in found["tried"]}
    assert outcomes["--rope-freq-base 50", "answers"] == "parity-broken"
    assert outcomes["-ctk q9", "time"] == "unsupported"


def test_real_boots_are_timed_and_a_slower_value_beats_nothing(project, llama_bin, tuned):
    script = f"""
        case " $* " in *" -ub 64 "*) rate=100;; *) rate=200;; esac
        exec {sys.executable} -S {FAKES}/proxy.py rate=$rate,$rate "$REAL" "$@"
    """
    folder = wrapper_bin(project.folder / "bin", llama_bin, script)
    project.rig(f'{ALONE}variants.candidate.bin = "{folder}"\nperf = {{ pairs = 3, repeats = 1 }}')
    code, found = tuned("--for=speed", "--try=-ub 64", "--mix=0:8")
    assert (code, found["args"], found["boots"], found["toml"]) == (0, [], 6, "")
    assert found["speed"]["ratio"] == pytest.approx(0.5, rel=0.02)
    assert found["summary"].startswith("Nothing beats your launch")


def test_another_cache_type_is_held_to_the_bars_of_quality(bench, sandbox):
    trials = trials_of(bench(f"{ALONE}quality = {{ chunks = 1 }}\nbars.kld.max = 0.01"), sandbox)
    good, bad = (
        trials.once(ANSWERS, Change(("-ctk", kind)), lambda trial: check_answers(trials, Change(), trial))
        for kind in ("f32", "q4_0")
    )
    assert (good.failure, "KL divergence" in good.message, bad.failure) == (None, True, "bar-missed")


def test_boots_of_an_earlier_version_and_a_torn_line_are_not_gone_on_from(bench, sandbox):
    row = '{"kind": "fill", "change": {"args": [], "worker_args": []}, "boots": 1'
    (sandbox / "boots.jsonl").write_text(f'{row}, "build": "other"}}\n{row}}}\n{{"kind": "fi')
    assert trials_of(bench(ALONE), sandbox).all == []


def append_to(path):
    with path.open("ab") as file:
        file.write(b"\0")


@pytest.fixture
def own_files(sandbox, llama_bin):
    """A rig with copies of its model and its build, which a wrapper reaches through a link."""
    shutil.copytree(llama_bin, sandbox / "one", symlinks=True)
    (sandbox / "current").symlink_to("one")
    wrapper_bin(sandbox / "bin", sandbox / "current")
    for name in ("model.gguf", "draft.gguf"):
        shutil.copy(provision.builtin_model("tiny"), sandbox / name)
    return f'{ALONE}model = "{sandbox}/model.gguf"\nvariants.candidate.bin = "{sandbox}/bin"'


def test_a_kept_trial_stands_only_while_its_files_are_unchanged(bench, sandbox, own_files):
    first = bench(own_files)
    trials = trials_of(first, sandbox)
    plain, drafting = Change(("-c", "256")), Change(("-md", str(sandbox / "draft.gguf"), "-ctk", "q9"))
    assert (trials.fill(plain).failure, trials.fill(drafting).failure) == (None, "unsupported")
    first.session.release()

    def kept():
        later = bench(own_files)
        changes = [trial.change for trial in trials_of(later, sandbox).all]
        later.session.release()
        return changes

    append_to(sandbox / "draft.gguf")
    assert kept() == [plain]

    shutil.copytree(sandbox / "one", sandbox / "two", symlinks=True)
    append_to(sandbox / "two" / "libllama.so")
    (sandbox / "current").unlink()
    (sandbox / "current").symlink_to("two")
    assert kept() == []

    (sandbox / "current").unlink()
    (sandbox / "current").symlink_to("one")
    assert kept() == [plain]
    os.truncate(sandbox / "model.gguf", (sandbox / "model.gguf").stat().st_size // 2)
    assert kept() == []


def test_a_model_that_changes_during_the_search_leaves_no_answer(project, sandbox, own_files, tuned, monkeypatch):
    def fill_and_change(server):
        rates = fill(server)
        append_to(sandbox / "model.gguf")
        return rates

    monkeypatch.setattr("pytest_rig.tools.tune.trials.fill", fill_and_change)
    project.rig(own_files)
    code, said = tuned("--for=context", "--up-to=256")
    assert (code, "model.gguf has changed" in said, "survives" in said) == (1, True, False)


@pytest.mark.parametrize(
    ("failure", "fitted_before", "is_repeated"),
    [("stalled", False, True), ("floor-breached", True, True), ("floor-breached", False, False)],
)
def test_a_timed_boot_that_fails_is_repeated_where_that_is_safe(bench, sandbox, failure, fitted_before, is_repeated):
    trials, answer, change = trials_of(bench(ALONE), sandbox), Answer(), Change(("-ub", "64"))

    def boot(trial, work):
        if trial.label == "disturbed" and not trial.is_repeat:
            trial.failure = failure
        else:
            trial.decode_rate, trial.takes = 16, {"host": 1}

    trials._boot = boot
    contest = Contest(trials, answer, Change(), Mix(0, 16), is_of_splits=False)
    if fitted_before:
        contest._sample(change, "first")
    assert contest._sample(change, "disturbed") == (1 if is_repeated else None)
    assert ("not safe to try it again" in str(answer.notes)) != is_repeated


def test_a_ceiling_lowers_the_room_and_managed_memory_has_none(bench, cards, sandbox):
    b = bench("""workers = [
        { name = "w1", gpu = "5060", ceiling = "8 GiB" },
        { name = "w2", gpu = "3060", env = { GGML_CUDA_ENABLE_UNIFIED_MEMORY = 1 } },
    ]""")
    room = trials_of(b, sandbox).memory.room
    assert (room["gpu0"], set(room)) == (8192 - (16384 - 15000), {"gpu0", "host"})


def test_a_prompt_cache_that_can_outgrow_the_room_is_named(bench, sandbox):
    trials = trials_of(bench(ALONE), sandbox)
    trials.memory.room["host"] = 1000
    memory = {"takes": {"host": 900}, "least_free": {"host": 5000}, "host_cache_mib": 50}
    for limit, expected in ((None, True), ("-1", True), ("151", True), ("150", False), ("0", False)):
        trial = Trial(FILL, Change(("--cache-ram", limit) if limit else ()), **memory)
        assert ("add --cache-ram 150" in "".join(cautions(trials, trial))) == expected


@pytest.mark.parametrize(
    ("changes", "cell", "table", "args"),
    [
        ('args = "--api-key hunter22 -md ${D:-x} --ctx-size 9"', None, "rigs.t", "--api-key *** -md ${D:-x} -c 512"),
        ('args = "--api-key ${KEY}"', None, "rigs.t", "--api-key ${KEY} -c 512"),
        ('server.args = "-c 9 -t 2"', None, "rigs.t.server", "-c 512 -t 2"),
        ('variants.candidate.args = "-c 9"', None, "rigs.t.variants.candidate", "-c 512"),
        ("""cells."a.b".args = "-a 'my model'" """, "a.b", 'rigs.t.cells."a.b"', ["-a", "my model", "-c", "512"]),
    ],
)
def test_the_lines_are_for_the_table_that_decides(tmp_path, monkeypatch, changes, cell, table, args):
    monkeypatch.setenv("KEY", "hunter22")
    b = Bench(tmp_path, changes, cell=cell)
    head, line = toml_lines(b.session.hosts, b.rig.plan(), Change(("-c", "512"))).splitlines()
    assert (head, tomllib.loads(line)) == (f"[{table}]", {"args": args})


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ('router = { models_dir = "models" }', ["--for=context"], "a router cannot be tuned"),
        ('workers = []\nserver = { url = "http://127.0.0.1:1" }', ["--for=context"], "the server is attached"),
        ('workers = [{ name = "w", endpoint = "127.0.0.1:1" }]', ["--for=split"], "cannot be measured or guarded"),
        ('args = "-sm tensor"', ["--for=split"], "does not split by layers"),
        (ALONE, ["--for=split"], "nothing to split"),
        ("", ["--for=speed"], "list the values"),
        ("", ["--for=speed", "--try=-np 1|2"], "changes what is served"),
        ('args = "-c 4096 -np 2"', ["--for=speed", "--try=-ub 64", "--mix=2048:8"], "a slot holds 2048"),
        ("", ["--for=speed", "--try=--threads 1"], "is today's"),
        ("", ["--for=context", "--try=-t 2"], "--try goes with --for=speed"),
        ("", ["--for=context", "--headroom=100TiB"], "no room"),
    ],
)
def test_what_cannot_be_tuned_is_refused(project, tuned, changes, options, message):
    project.rig(changes)
    code, said = tuned(*options)
    assert (code, message in said) == (2, True), said


def test_the_commands_are_productions_own(bench):
    b = bench('args = "--host 0.0.0.0 --port 8123 --log-file my.log"\nworkers = [{ name = "w1", port = 50123 }]')
    b.session.inspect()
    worker, server = command_lines(b.session.hosts, b.rig.plan())
    assert "-p 50123" in worker
    for words in ("--host 0.0.0.0", "--port 8123", "--log-file my.log", "--rpc 127.0.0.1:50123"):
        assert words in server
