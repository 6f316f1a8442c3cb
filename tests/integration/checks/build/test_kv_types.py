"""The passing and the undecided sides of gate T, which the fault matrix does not show."""

from support import ending, wrapper_bin

from pytest_rig import (
    Cause,
    Verdict,
    attention_modes,
    provision,
)


def test_a_missing_warning_is_not_direct(bench):
    b = bench('kv_types = [{ k = "q8_0", v = "q8_0" }]')
    result = attention_modes(b.rig, b.config.kv_types[0])
    assert result.modes == {"w1": "unknown", "w2": "unknown"}
    assert ending(b.judge, result).verdict is Verdict.INCONCLUSIVE


def test_a_forks_capability_line_is_evidence_for_its_own_pair_only(bench, sandbox, llama_bin):
    wrapper_bin(sandbox / "bin", llama_bin, worker='echo "attention q8_0/q4_0: DIRECT"; exec "$REAL" "$@"')
    b = bench(
        """
        variants.candidate.bin = "bin"
        logs.direct_attention = "attention {k}/{v}: DIRECT"
        kv_types = [
            { k = "q8_0", v = "q4_0" },
            { k = "q8_0", v = "q8_0" },
            { k = "q4_0", v = "q4_0", expect = "unsupported" },
        ]
        """
    )
    direct, other, boots = (attention_modes(b.rig, pair) for pair in b.config.kv_types)
    b.judge(direct)
    assert set(other.modes.values()) == {"unknown"}
    assert ending(b.judge, boots).cause is Cause.CONFIG_DRIFT


def test_the_drafts_pair_needs_a_draft(bench):
    b = bench('kv_types = [{ k = "q8_0", v = "q4_0", draft = true, expect = "unknown" }]')
    assert "is there a draft model?" in ending(b.judge, attention_modes(b.rig, b.config.kv_types[0])).message
    b.session.release()
    draft = f"args = '-md {provision.builtin_model('tiny')} --spec-type draft-simple'\n"
    b = bench(draft + 'kv_types = [{ k = "q8_0", v = "q4_0", draft = true, expect = "unknown" }]')
    b.judge(attention_modes(b.rig, b.config.kv_types[0]))
