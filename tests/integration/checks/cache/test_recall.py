"""Marker recall passes on the real server, and fails for the right cause."""

import needs
import pytest
from support import ending

from pytest_rig import (
    Cause,
    Verdict,
    answers_at_depth,
    plant,
    recall,
)
from pytest_rig.checks.common.conversation import ChatFormat

CHAT = 'model = "builtin:tiny-recall"\nworkers = []\nunset = "-ts"\nargs = "-np 1 -c 1024 -fa off"\n'


def test_slots_that_share_a_cache_must_fit_in_it_together(bench):
    b = bench('args = "-c 1024 -kvu"')
    assert ending(plant, b.serve(), depth=500).cause is Cause.CONTEXT_OVERFLOW


@pytest.mark.parametrize("model", ["tiny-recall", "smollm2"])
def test_recall_passes_and_then_fails_after_a_real_context_shift(bench, model):
    if model == "smollm2":
        needs.language()
    b = bench(CHAT.replace("tiny-recall", model))
    server = b.serve(args="--context-shift -c 512")
    histories = plant(server, depth=200)
    healthy = recall(server, histories)
    b.judge(healthy, answers_at_depth(server, histories))
    assert len(healthy.probes) == 10

    (chat,) = histories.chats
    server.complete(chat.history + [chat.history[-1]] * (500 - len(chat.history)), 20, ignore_eos=True)
    assert "slot context shift" in server.log
    shifted = recall(server, histories)
    assert shifted["recall[slot 0 early]"] >= 4, "the server prefills again, so the answers alone would pass"
    assert ending(b.judge, shifted).cause is Cause.KV_LOST


def test_a_corrupt_cache_misses_warm_and_hits_cold(bench):
    needs.language()
    b = bench(CHAT.replace("tiny-recall", "smollm2"))
    server = b.serve()
    histories = plant(server, depth=120)
    saved = server.save_state(0)
    path = b.session.hosts.links[None].facts["scratch"] + "/" + saved.name
    data, row = bytearray(saved.read()), 3 * 64 * 2
    for layer in range(30):  # the values of every layer lie at the file's end
        end = len(data) - layer * (12 + row * saved.tokens)
        data[end - row * (saved.tokens - 32) : end - row * 4] = bytes(row * (saved.tokens - 36))
    with open(path, "wb") as file:
        file.write(data)
    server.slot_action(0, "restore", saved.name)
    with pytest.raises(Exception, match=r"kv-lost.*a cold replay scores 5, so the cache is at fault"):
        b.judge(recall(server, histories))


def test_a_model_too_weak_to_recall_is_inconclusive(bench):
    b = bench()
    finding = ending(b.judge, recall(b.serve()))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "too weak" in finding.message
    assert (finding.may_be_the_model, finding.suspects) == (True, Cause.KV_LOST)


def test_probes_get_past_a_reasoning_models_thinking(bench, sandbox):
    template = sandbox / "think.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    b = bench(CHAT)
    server = b.serve(args=["--chat-template-file", str(template)])
    format_ = ChatFormat.of(server)
    assert "<think>" in server.detokenize(format_.to_reply)
    assert "<think>" not in server.detokenize(format_.to_answer)
    b.judge(recall(server, plant(server, depth=120)))
