"""What counts as a difference between two replies, and how differences become findings."""

import json
import time

import pytest

from pytest_rig.checks.diff.cases import Outcome, Request, Response, Validity, View, Work, case
from pytest_rig.checks.diff.causes import Compared
from pytest_rig.checks.diff.differences import Kind, differences
from pytest_rig.checks.diff.findings import OWN_FAULTS, result_of
from pytest_rig.checks.diff.requests import apis, sets
from pytest_rig.checks.diff.sample import compare_samples
from pytest_rig.core.outcomes import Cause, Finding

ASK = Request("/completion", {"prompt": "Hi"})
CASE = case("top_k", "", ASK)
DEATH = Outcome((), Finding(Cause.SERVER_DIED, "server was ended by SIGABRT", "server", key="assert"))


def reply(body, status=200, **headers):
    data = json.dumps(body).encode()
    return Outcome((Response(b"{}", status, {"content-type": "application/json"} | headers, data, 0.1),))


def stream(*events):
    text = "".join(f"data: {each if each == '[DONE]' else json.dumps(each)}\n\n" for each in events)
    return Outcome((Response(b"{}", 200, {"content-type": "text/event-stream"}, text.encode(), 0.1),))


def chunk(finish=None, id="chatcmpl-" + "a" * 32, **delta):
    return {"id": id, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def timings(computed, cached, rate=None):
    found = {"prompt_n": computed, "cache_n": cached, "prompt_ms": 2.5, "predicted_n": 10, "predicted_ms": 20.0}
    return {"timings": found | {"predicted_per_second": rate or 500.0, "predicted_per_token_ms": 2.0}}


def kinds(old, new, again=None, of=CASE):
    return [each.kind for each in differences(of, old, new, again)]


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ({"a": 1}, {}, [Kind.LOST]),
        ({}, {"a": 1}, [Kind.NEW]),
        ({"a": 1}, {"a": "1"}, [Kind.TYPE]),
        ({"a": 1}, {"a": 1.0}, [Kind.TYPE]),
        ({"a": 1}, {"a": True}, [Kind.TYPE]),
        ({"a": [1]}, {"a": [1, 2]}, [Kind.VALUE]),
        ({"content": "a"}, {"content": "b"}, [Kind.OUTPUT]),
        ({"top_probs": [{"prob": 1.0}, {"prob": 0.0}]}, {"top_probs": [{"prob": 1.0}]}, []),
        ({"top_probs": [{"prob": 1.0}, {"prob": 1e-30}]}, {"top_probs": [{"prob": 1.0}]}, [Kind.OUTPUT]),
        ({"logprob": -1.0}, {"logprob": -1.000001}, []),
        ({"logprob": -1.0}, {"logprob": -1.01}, [Kind.VALUE]),
        ({"embedding": [1.0, 0.0]}, {"embedding": [0.999, 0.002]}, []),
        ({"embedding": [1.0, 0.0]}, {"embedding": [2.0, 0.0]}, [Kind.VALUE]),
        ({"error": {"message": "No"}}, {"error": {"message": "Nope"}}, [Kind.WORDING]),
        ({"error": {"message": "No"}}, {"error": {"message": ""}}, [Kind.VALUE]),
        ({"id": "chatcmpl-" + "a" * 32}, {"id": "chatcmpl-" + "b" * 32}, []),
        ({"id": "chatcmpl-" + "a" * 32}, {"id": ""}, [Kind.VALUE]),
        ({"created": int(time.time())}, {"created": int(time.time()) + 9}, []),
        ({"created": int(time.time())}, {"created": int(time.time() * 1000)}, [Kind.VALUE]),
        ({"system_fingerprint": "b1"}, {"system_fingerprint": "b2"}, []),
        ({"generation_settings": {"grammar": "a"}}, {"generation_settings": {"grammar": "b"}}, [Kind.INTERNAL]),
        ([{"id": 0}], [{"id": 0, "prompt": "private"}], [Kind.VALUE]),
        (timings(5, 0), timings(1, 4), []),
        (timings(5, 0), timings(5, 4), [Kind.VALUE]),
        (timings(5, 0), timings(5, 0, rate=0.5), [Kind.VALUE]),
    ],
)
def test_a_field_differs(old, new, wanted):
    assert kinds(reply(old), reply(new)) == wanted


@pytest.mark.parametrize(
    ("old", "new", "is_invalid", "wanted"),
    [
        (200, 400, False, Kind.STATUS),
        (400, 500, True, Kind.STATUS),
        (400, 200, True, Kind.STATUS),
        (401, 200, False, Kind.STATUS),
        (400, 200, False, Kind.ACCEPTED),
        (404, 200, False, Kind.ACCEPTED),
        (500, 400, True, Kind.FIXED),
        (200, 400, True, Kind.REFUSED),
    ],
)
def test_a_status_differs(old, new, is_invalid, wanted):
    validity = Validity.INVALID if is_invalid else Validity.VALID
    assert kinds(reply({}, old), reply({}, new), of=case("top_k", "", ASK, validity=validity)) == [wanted]


def test_a_header_is_lost():
    assert kinds(reply({}, **{"access-control-allow-origin": "*"}), reply({}, date="now")) == [Kind.LOST]


def test_work_counts_in_a_sequence():
    counted, exact = (case("the cache", "", ASK, work=work) for work in (Work.NO_MORE, Work.EXACT))
    warm, cold = reply(timings(1, 4)), reply(timings(5, 0))
    assert kinds(warm, cold, of=counted) == [Kind.MORE_WORK]
    assert kinds(cold, warm, of=counted) == [Kind.LESS_WORK]
    assert kinds(cold, warm, of=exact) == [Kind.VALUE]


def test_a_stream_is_read_as_a_client_reads_it():
    words = [chunk(content=word) for word in "abcd"]
    old = stream(chunk(role="assistant"), *words, chunk("stop"), "[DONE]")

    def against(*events):
        return set(kinds(old, stream(chunk(role="assistant"), *events)))

    assert against(chunk(content="ab"), *words[2:], chunk("stop"), "[DONE]") == set()
    assert against(chunk(content="abcd"), chunk("stop"), "[DONE]") == {Kind.VALUE}
    assert against(*words[1:], chunk("stop"), "[DONE]") == {Kind.OUTPUT}
    assert Kind.ORDER in against(*words, chunk("stop"))
    assert Kind.ORDER in against(*words[:3], chunk("stop"), words[3], "[DONE]")
    assert Kind.ORDER in against(*words, None, chunk("stop"), "[DONE]")
    assert against(*words, chunk("stop", id="chatcmpl-" + "b" * 32), "[DONE]") == {Kind.VALUE}


def test_the_usage_of_several_choices_may_come_in_any_order():
    first, second = ({"choices": [{"index": index, "finish_reason": "stop"}]} for index in (0, 1))
    usage = {"choices": [], "usage": {"total_tokens": 3}}
    assert kinds(stream(first, usage, second, usage), stream(second, usage, first, usage)) == []


def test_the_slot_behind_a_refused_request_is_not_compared():
    each = case("a refusal", "", ASK, apis.LAST_SLOT)
    slots = (reply([{"id": 0, "id_task": 1, "prompt": prompt}]).responses for prompt in "ab")
    old, new = (Outcome(reply({}, 400).responses + slot) for slot in slots)
    assert kinds(old, new, of=each) == []


def test_noise_is_compared_by_shape_alone():
    old, again = reply({"load": 1, "a": 1}), reply({"load": 2, "a": 1})
    assert kinds(old, reply({"load": 3, "a": 1}), again) == []
    assert kinds(old, reply({"load": "3", "a": 1}), again) == [Kind.TYPE]
    assert kinds(old, reply({"load": 3, "a": 2}), again) == [Kind.VALUE]


def compared(each, old, new):
    return Compared(each, old, new, differences(each, old, new))


def keys(*all_compared):
    return {finding.key: finding.size for finding in result_of("", all_compared).findings}


def test_one_cause_is_one_finding():
    same, other = reply({"content": "a"}), reply({"content": "b"})
    healthy = [compared(case(f"field{number}", "", ASK), same, same) for number in range(9)]
    ignored = [compared(case(topic, "", ASK, traits=("top_k",)), same, other) for topic in ("top_k", "min_p", "stop")]
    unrelated = compared(case("seed", "", ASK), same, reply({"content": "c"}))
    assert keys(*healthy, *ignored, unrelated) == {"diff/effect[top_k]": 3, "diff/effect[seed]": 1}

    trimmed = [compared(case(word, "", ASK), reply({"content": f" {word}"}), reply({"content": word})) for word in "xy"]
    assert keys(*healthy, *trimmed) == {"diff/effect[x]": 2}

    with_usage, without = reply({"usage": {"total": 1}}), reply({"usage": {}})
    lost = [compared(each.case, with_usage, without) for each in healthy]
    assert keys(*lost, unrelated) == {"diff/lost[usage.total]": 9, "diff/effect[seed]": 1}


def test_a_finding_has_the_smallest_request_and_both_replies():
    long = case("top_k", "twice", ASK, ASK)
    twice = [Outcome(each.responses * 2) for each in (reply({"content": "a"}), reply({"content": "b"}))]
    short = compared(CASE, reply({"content": "a"}), reply({"content": "b"}))
    (finding,) = result_of("", [compared(long, *twice), short]).findings
    assert finding.cause is Cause.API_CHANGED
    assert finding.message == 'top_k, on /completion: content was "a", and is now "b" (2 cases)'
    assert [request.body for request in finding.reproduction.requests] == ['{"prompt": "Hi"}']
    assert (finding.reproduction.good.body, finding.reproduction.bad.body) == ('{"content": "a"}', '{"content": "b"}')
    assert [(each.field, each.value) for each in finding.reproduction.expectations] == [("content", "a")]


def test_the_script_for_another_prompt_looks_at_whichever_slot_has_one():
    each = case("system", "", ASK, apis.LAST_SLOT)
    slots = (reply([{"id": 0}, {"id": 1, "id_task": 1, "prompt": prompt}]).responses for prompt in "ab")
    old, new = (Outcome(reply({}).responses + slot) for slot in slots)
    (finding,) = result_of("", [compared(each, old, new)]).findings
    assert [(each.field, each.value) for each in finding.reproduction.expectations] == [("*.prompt", "a")]


def test_a_death_blocks_unless_the_baseline_dies_too():
    alive = compared(CASE, reply({}), reply({}))
    (finding,) = result_of("", [compared(CASE, reply({}), DEATH)]).findings
    assert (finding.cause, finding.key) == (Cause.SERVER_DIED, "diff/dies[top_k]")

    both = result_of("", [alive, compared(CASE, DEATH, DEATH)])
    assert not both.findings
    assert (
        """/completion -H 'Content-Type: application/json' --data-binary '{"prompt": "Hi"}'""" in both.texts[OWN_FAULTS]
    )
    assert result_of("", [alive, compared(CASE, DEATH, reply({}))]).changes == ["now answered rightly: top_k"]


def test_builds_that_refuse_everything_do_not_pass():
    (finding,) = result_of("", [compared(CASE, reply({}, 401), reply({}, 401))]).findings
    assert (finding.cause, finding.key) == (None, "diff/mostly-refused")


def test_a_launch_without_a_seed_leaves_no_text_to_chance():
    cases = sets.ordered_cases(2, [], speculates=True) + sets.with_a_shift_and_drafts()
    steps = [step for each in cases for step in each.steps if step.path in apis.GENERATING]
    unseeded = [step for step in steps if "seed" not in step.body and step.body.get("temperature") != 0]
    assert {step.view for step in unseeded} == {View.NOVELTY}


@pytest.mark.parametrize(("setting", "blocks"), [("n_ctx", False), ("dry_penalty_last_n", False), ("top_k", True)])
def test_the_sample_passes_over_the_settings_that_follow_the_size_of_the_context(setting, blocks):
    old, new = ([(CASE, reply({"generation_settings": {setting: value}}))] for value in (1024, 2048))
    assert bool(compare_samples([old, old], [new], has_other_flags=False).findings) == blocks


@pytest.mark.parametrize(
    ("path", "new", "blocks"),
    [
        ("/apply-template", reply({"a": 2}), False),
        ("/apply-template", reply({}, 500), False),
        ("/completion", reply({}, 500), True),
        ("/tokenize", reply({"a": 2}), True),
    ],
)
def test_the_sample_blocks_no_reply_that_a_changed_flag_has_asked_for(path, new, blocks):
    each = case(path, "", Request(path, {}))
    old = [(each, reply({"a": 1}))]
    assert bool(compare_samples([old, old], [[(each, new)]], has_other_flags=True).findings) == blocks
