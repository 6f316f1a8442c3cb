"""gate_quality, through the real llama-perplexity over RPC."""

import shlex
import shutil

import needs
import pytest
from needs import net_fixture  # noqa: F401

from pytest_rig import Cause, InputError, NotApplicable, RigFault, Verdict, quality
from pytest_rig.checks.quality import reference_logits
from pytest_rig.runtime.allowance import Allowance

SMALL = "quality = { context = 64, chunks = 4 }\n"


@pytest.fixture(autouse=True)
def bases(tmp_path, monkeypatch):
    monkeypatch.setattr(reference_logits, "cache_dir", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "quality"


def was_cached(result):
    return any("came from the cache" in note for note in result.notes)


def tool_bin(folder, real, script):
    """The real programs, with a script in front of llama-perplexity."""
    folder.mkdir(exist_ok=True)
    for name in ("llama-server", "ggml-rpc-server"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(real / name)
    head = f'#!/bin/sh\nREAL={shlex.quote(str(real / "llama-perplexity"))}\n[ "$1" = --help ] && exec "$REAL" "$@"\n'
    (folder / "llama-perplexity").write_text(f"{head}{script}\n")
    (folder / "llama-perplexity").chmod(0o755)
    return folder


def test_the_real_model_passes_against_itself_and_fails_with_q4_0_kv(bench):
    needs.language()
    b = bench(SMALL + 'model = "builtin:smollm2"\nvariants.q4 = { bin = "builtin", args = "-ctk q4_0 -ctv q4_0" }')
    same = quality(b.rig)
    b.judge(same)
    assert (same["kld"] < 1e-4, same["same_top"], same["scored_tokens"]) == (True, 1, 124)
    assert same["perplexity"] == pytest.approx(same["reference_perplexity"], rel=1e-3)

    coarse = quality(b.rig, candidate="q4")
    with pytest.raises(RigFault, match="kld is") as fault:
        b.judge(coarse)
    assert (fault.value.finding.cause, fault.value.finding.verdict) == (Cause.BAR_MISSED, Verdict.FAIL)
    assert (was_cached(same), was_cached(coarse)) == (False, True)
    assert all(text.count("] model buffer size") == 2 for text in coarse.texts.values())  # both workers took part


def test_the_base_is_cached_by_content(bench, tmp_path, llama_bin, bases, monkeypatch):
    monkeypatch.setattr(reference_logits, "KEPT", 2)
    text, words = tmp_path / "it's a text.txt", "The ferry left the harbour at dawn. " * 60
    text.write_text(words)
    folder = tool_bin(tmp_path / "bin", llama_bin, 'exec "$REAL" "$@"')
    settings = f'quality = {{ context = 64, chunks = 4, text = "{text.name}" }}\n'
    rig = bench(settings + f'workers = []\nunset = "-ts"\nvariants.baseline.bin = "{folder}"').rig
    assert not was_cached(quality(rig))
    text.write_text(words)
    assert was_cached(quality(rig))

    (base,) = bases.glob("*.kld")
    base.write_bytes(base.read_bytes()[:-100])
    assert not was_cached(quality(rig))
    text.write_text(f"Then {words}")
    assert not was_cached(quality(rig))
    tool_bin(folder, llama_bin, 'exec "$REAL" "$@" # rebuilt')
    assert not was_cached(quality(rig))
    assert sorted(path.suffix for path in bases.iterdir()) == [".json", ".json", ".kld", ".kld"]


def test_a_rebuilt_library_or_another_flag_gets_a_new_base(bench, tmp_path, llama_bin):
    library = tmp_path / "lib" / "libggml-rpc.so.0"
    library.parent.mkdir()
    shutil.copy(llama_bin / library.name, library)
    rig = bench(SMALL + f'workers = []\nunset = "-ts"\nenv.LD_LIBRARY_PATH = "{library.parent}"').rig
    quality(rig)
    assert not was_cached(quality(rig, rig.plan("baseline", args="-ctk q8_0")))
    with library.open("ab") as file:
        file.write(b"\0")
    assert not was_cached(quality(rig))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("context = 4096", r"the text has \d+ tokens, and this `context` needs 8192"),
        ("context = 64, chunks = 1", "31 tokens were scored, and a comparison needs 100"),
        ("text = 'absent.txt'", r"quality\.text: .*absent\.txt"),
    ],
)
def test_too_little_text_is_an_error_and_leaves_no_base(bench, bases, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        quality(bench(f"quality = {{ {settings} }}").rig)
    assert not list(bases.glob("*"))


@pytest.mark.parametrize(
    ("variant", "script", "cause", "verdict"),
    [
        ("candidate", "exit 0", Cause.NOT_MEASURED, Verdict.ERROR),
        ("candidate", "kill -SEGV $$", Cause.SERVER_DIED, Verdict.FAIL),
        ("baseline", "kill -SEGV $$", Cause.SERVER_DIED, Verdict.ERROR),
        ("candidate", 'exec "$REAL" "$@" -ts 1,0', Cause.WORKER_UNUSED, Verdict.FAIL),
        ("candidate", 'exec "$REAL" "$@" --kl-divergence-base /dev/null', Cause.NOT_MEASURED, Verdict.ERROR),
        ("candidate", "kill -STOP $$", Cause.STALLED, Verdict.FAIL),
    ],
)
def test_a_tool_that_measured_nothing_or_something_else_never_passes(
    bench, tmp_path, llama_bin, variant, script, cause, verdict
):
    b = bench(SMALL + f'variants.{variant}.bin = "{tool_bin(tmp_path / "bin", llama_bin, script)}"')
    with pytest.raises(RigFault) as fault:
        b.judge(quality(b.rig))
    assert (fault.value.finding.cause, fault.value.finding.verdict) == (cause, verdict)


def test_a_run_whose_last_lines_were_lost_is_made_again(bench, tmp_path, llama_bin):
    script = '[ -e tried ] && exec "$REAL" "$@"; touch tried; "$REAL" "$@" 2>&1 | sed "/Mean  *KLD/,\\$d"'
    b = bench(SMALL + f'variants.candidate.bin = "{tool_bin(tmp_path / "bin", llama_bin, script)}"')
    assert quality(b.rig)["same_top"] == 1
    assert (b.session.hosts.folder / "boot-002" / "llama-perplexity-2.log").exists()


def test_a_feature_that_the_tool_does_not_take_is_inconclusive(bench):
    b = bench(SMALL + 'variants.candidate.args = "--cache-ram 0"')
    with pytest.raises(RigFault, match="differ in --cache-ram") as fault:
        b.judge(quality(b.rig))
    assert fault.value.finding.verdict is Verdict.INCONCLUSIVE


def test_the_base_stays_on_the_server_s_host(bench, net, bases):
    head, _ = net.add("head"), net.add("one")
    b = bench(net.rig("head", "one") + SMALL)
    b.judge(quality(b.rig))
    assert was_cached(quality(b.rig))
    assert len(list(head.home.glob(".cache/pytest-rig/quality/*.kld"))) == 1
    assert not bases.exists()


def test_where_time_is_short_the_tool_runs_only_for_a_change_of_precision(bench):
    b = bench('workers = []\nunset = "-ts"\nvariants.q8 = { bin = "builtin", args = "-ctk q8_0" }')
    b.test.allowance = Allowance(seconds=1, prefill_rate=600, decode_rate=25)
    with pytest.raises(NotApplicable, match="would load the model twice more"):
        quality(b.rig)
    assert b.session.boots == []
    assert quality(b.rig, candidate="q8")["kld"] > 0
