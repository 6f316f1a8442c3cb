"""Which build has got a differing reply wrong. Each pair is tried both ways: as a fix, and as a regression."""

import json

import pytest

from pytest_rig.checks.diff.blame import with_blame
from pytest_rig.checks.diff.cases import Effect, Outcome, Request, Response, Trial, Validity, case
from pytest_rig.checks.diff.causes import Compared
from pytest_rig.checks.diff.differences import differences
from pytest_rig.checks.diff.findings import result_of
from pytest_rig.checks.diff.requests import fields, table
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, assistant, user
from pytest_rig.checks.diff.rules import Rule
from pytest_rig.core.outcomes import Cause

PLAIN = Request(COMPLETION, {"prompt": "Hi"})
SCHEMA = {"type": "json_schema", "schema": {"type": "object", "required": ["name"]}}
BROKEN_OFF = Outcome((Response(b"{}", 200, {"content-type": "text/event-stream"}, b'data: {"error": 1}\n\n'),))


def reply(body, status=200):
    return Outcome((Response(b"{}", status, {"content-type": "application/json"}, json.dumps(body).encode(), 0.1),))


def text(content):
    return reply({"content": content})


def texts(*contents):
    return reply([{"content": content} for content in contents])


def chat(*contents, tokens=3):
    choices = [
        {"index": index, "message": {"content": content}, "finish_reason": "stop"}
        for index, content in enumerate(contents)
    ]
    return reply({"choices": choices, "usage": {"completion_tokens": tokens}, "timings": {"predicted_n": 3}})


def streamed(content, finish="stop", usages=0):
    events = [{"choices": [{"index": 0, "delta": {"content": content}, "finish_reason": finish}]}]
    events += [{"choices": [], "usage": {"completion_tokens": 3}}, {"choices": []}] * usages
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    return Outcome((Response(b"{}", 200, {"content-type": "text/event-stream"}, body, 0.1),))


def tried(name, value, effect=Effect.SOME, **options):
    return case(name, "", Request(COMPLETION, PLAIN.body | {name: value}), trial=Trial(name, effect, PLAIN), **options)


def judged(*rows, backwards=False):
    """Each row is a case, the baseline's outcome and the candidate's. A plain request is answered alike by both."""
    compared = []
    for each, old, new in (*rows, (case("a plain reply", "", PLAIN), text("a b c"), text("a b c"))):
        if backwards:
            old, new = new, old
        compared.append(Compared(each, old, new, differences(each, old, new)))
    return result_of("", with_blame(compared))


def causes(result):
    return {finding.key: finding.cause for finding in result.findings}


def test_a_field_that_only_one_build_honours_explains_all_cases_that_use_it():
    elsewhere = case("n_keep", "", Request(COMPLETION, {"prompt": "Other", "limit": 2}))
    rows = (tried("limit", 1), text("a b c"), text("a")), (elsewhere, text("x y z"), text("x y"))
    assert (judged(*rows).findings, judged(*rows).changes) == ([], ["no longer ignored: limit"])

    (finding,) = judged(*rows, backwards=True).findings
    assert (finding.cause, finding.key, finding.size) == (Cause.API_BROKEN, "diff/effect[limit]", 2)
    assert finding.message.startswith("limit no longer has an effect")


@pytest.mark.parametrize(
    ("value", "new"), [(None, text("")), (False, text("")), (2, reply({}, 400)), (2, text("")), (2, BROKEN_OFF)]
)
def test_a_newly_honoured_field_excuses_no_lost_reply_and_no_effect_where_it_is_not_wanted(value, new):
    other = case("other", "", Request(COMPLETION, {"prompt": "Other", "limit": value}))
    assert len(judged((tried("limit", 1), text("a b c"), text("a")), (other, text("x"), new)).findings) == 1


def test_a_new_value_of_a_field_excuses_no_other_value():
    rows = (tried("form", "new"), text("a b c"), text("{}")), (tried("form", "known"), text("[]"), text("[1]"))
    (finding,) = judged(*rows).findings
    assert (finding.cause, finding.size) == (Cause.API_CHANGED, 1)
    assert "[1]" in finding.message


def test_an_effect_that_is_unknown_is_never_excused():
    row = tried("mode", "auto", Effect.UNKNOWN), text("a b c"), text("c")
    assert causes(judged(row)) == {"diff/effect[mode]": Cause.API_CHANGED}


def test_a_value_that_should_do_nothing():
    row = tried("stop", [""], Effect.NONE), text(""), text("a b c")
    assert (judged(row).findings, judged(row).changes) == ([], ["now answered rightly: stop"])
    assert causes(judged(row, backwards=True)) == {"diff/effect[stop]": Cause.API_BROKEN}


def test_a_setting_that_comes_to_repeat_the_request():
    each = case("samplers", "", Request(COMPLETION, {"samplers": ["a", "b"]}))
    row = each, *(reply({"generation_settings": {"samplers": names}}) for names in (["a"], ["a", "b"]))
    assert not judged(row).findings
    assert causes(judged(row, backwards=True)) == {"diff/value[settings.samplers]": Cause.API_CHANGED}


def test_fields_that_differ_only_as_their_control_does_are_not_named():
    control = case("a plain reply", "", PLAIN), text("a"), text("b")
    rows = [(tried(name, 1), text("a"), text("b")) for name in ("one", "two")]
    (finding,) = judged(control, *rows).findings
    assert (finding.key, finding.size) == ("diff/effect[a plain reply]", 3)


def test_a_new_check_of_many_fields_values_is_one_finding():
    rows = []
    for name in ("one", "two"):
        request = Request(COMPLETION, PLAIN.body | {name: -2})
        each = case(name, "", request, trial=Trial(name, Effect.UNKNOWN, PLAIN, is_extreme=True))
        rows.append((each, text("a b c"), reply({"error": f"{name} is too small"}, 400)))
    healthy = [(case(f"other{number}", "", PLAIN), text("a b c"), text("a b c")) for number in range(3)]
    (finding,) = judged(*rows, *healthy).findings
    assert finding.lines[-1] == "also with: two"


def asked(path=CHAT, **body):
    return case("topic", "", Request(path, {"messages": [user("Hi"), assistant("Yes"), user("Hi")], **body}))


@pytest.mark.parametrize(
    ("rule", "each", "wrong", "right"),
    [
        (Rule.WHOLE_PROMPT, asked("/apply-template"), reply({"prompt": "Hi Yes"}), reply({"prompt": "Hi Yes Hi"})),
        (Rule.IN_ORDER, asked(COMPLETION, prompt=["#story#", "#code#"]), texts("def f", "The"), texts("The", "def f")),
        (Rule.FITS_SCHEMA, asked(response_format=SCHEMA), chat("{}"), chat('{"name": 1}')),
        (Rule.WHOLE_USAGE, asked(n=2), chat("a", "a"), chat("a", "a", tokens=6)),
        (Rule.READABLE, asked(user="x"), chat(["a"]), chat("a")),
        (Rule.SAME_STREAMED, asked(stream=True), streamed("a a"), streamed("a")),
        (Rule.FINISHED, asked(stream=True), streamed("a", finish=None), streamed("a")),
        (Rule.ONE_USAGE, asked(stream=True), streamed("a", usages=2), streamed("a", usages=1)),
    ],
    ids=lambda value: value.name if isinstance(value, Rule) else "",
)
def test_a_rule_tells_a_fix_from_a_fault(rule, each, wrong, right):
    rows = (each, wrong, right), (asked(), chat("a"), chat("a"))
    assert (judged(*rows).findings, judged(*rows).changes[0]) == ([], "now answered rightly: topic")

    (finding,) = judged(*rows, backwards=True).findings
    assert finding.cause is Cause.API_BROKEN
    assert finding.message.startswith(rule.value)


def test_the_script_for_a_wrong_stream_compares_it_with_the_unstreamed_reply():
    (finding,) = judged((asked(stream=True), streamed("a"), streamed("b")), (asked(), chat("a"), chat("a"))).findings
    assert [json.loads(request.body)["stream"] for request in finding.reproduction.requests] == [False, True]
    assert {(each.rule, each.value) for each in finding.reproduction.expectations} == {("same-as", 0)}


def test_a_fixed_usage_excuses_no_other_text():
    row = asked(n=2), chat("a", "a"), chat("a", "b", tokens=6)
    assert causes(judged(row)) == {"diff/effect[topic]": Cause.API_CHANGED}


@pytest.mark.parametrize(
    ("each", "old", "new"),
    [
        (asked(n=2), chat("a", "a"), chat("a", "a", tokens=0)),
        (asked(n=2), chat("a", "a"), reply(json.loads(chat("a", "a").responses[0].body) | {"usage": None})),
        (asked(response_format=SCHEMA, stream=True), streamed("{}"), streamed("garbage", finish="length")),
        (asked(json_schema={"pattern": r"^\p{L}$"}), chat('"a"'), chat('"b"')),
    ],
)
def test_a_rule_that_cannot_be_checked_is_not_kept(each, old, new):
    assert judged((each, old, new)).findings


def test_a_rule_holds_for_every_request_of_a_case():
    each = case("topic", "", Request("/tokenize", {}), *asked(n=2).steps)
    old, new = (Outcome(reply({}).responses + chat("a", "a", tokens=tokens).responses) for tokens in (3, 6))
    assert not judged((each, old, new)).findings


@pytest.mark.parametrize(
    ("request_", "old", "new", "blocks"),
    [
        (Request("/props", {}), 501, 200, True),
        (Request("/no-such-route"), 404, 500, True),
        (Request("/tts", {}), 404, 500, False),
        (Request("/infill", {}), 501, 200, False),
    ],
)
def test_a_route_that_was_not_served(request_, old, new, blocks):
    assert bool(judged((case("topic", "", request_), reply({}, old), reply({}, new))).findings) == blocks


@pytest.mark.parametrize(
    ("fields", "old", "new", "blocks"),
    [
        ({"tools": [{}]}, " Hi there\n", "Hi there", False),
        ({"tools": [{}]}, "Hi there", "Hithere", True),
        ({}, " Hi", "Hi", True),
        ({"response_format": SCHEMA}, '{"name" :"A b" }', '{"name": "A b"}', False),
        ({"response_format": SCHEMA}, '{"name": "A b"}', '{"name": "Ab"}', True),
        ({"tool_choice": {"type": "tool"}}, '<call>{"name": "set', '<call>{ "name" :"se', False),
        ({"tool_choice": "required"}, '<call>{"name": "set', "", True),
    ],
)
def test_white_space_means_nothing_only_in_forced_json_and_around_calls(fields, old, new, blocks):
    assert bool(judged((asked(**fields), chat(old), chat(new, tokens=4))).findings) == blocks


def test_a_rule_that_both_builds_break_blames_neither():
    row = asked(response_format=SCHEMA), chat("{}"), chat("[]")
    assert causes(judged(row)) == {"diff/effect[topic]": Cause.API_CHANGED}


@pytest.mark.parametrize(
    ("validity", "old", "new", "cause"),
    [
        (Validity.VALID, 200, 500, Cause.API_BROKEN),
        (Validity.VALID, 401, 200, Cause.KEY_NOT_CHECKED),
        (Validity.VALID, 200, 400, Cause.API_CHANGED),
        (Validity.DOUBTFUL, 200, 400, Cause.API_CHANGED),
        (Validity.INVALID, 400, 200, Cause.API_CHANGED),
        (Validity.INVALID, 200, 400, None),
        (Validity.INVALID, 404, 500, None),
    ],
)
def test_another_status(validity, old, new, cause):
    row = case("topic", "", Request(CHAT, {}), validity=validity), reply({}, old), reply({}, new)
    assert causes(judged(row)).get("diff/status[topic]") is cause


def test_what_an_invalid_request_is_answered_with_means_nothing():
    assert not judged((tried("grammar", 7, validity=Validity.INVALID), text("a"), text("b"))).findings


def test_each_tried_field_has_its_control_among_the_cases():
    cases = list(fields.with_controls(fields.one_at_a_time(table.FIELDS)))
    sent = {each.steps[0].identity for each in cases}
    trials = [each.trial for each in cases if each.trial]
    assert len(trials) > 800
    assert all(trial.control.identity in sent and trial.field not in trial.control.body for trial in trials)


def test_the_values_of_no_or_unknown_effect_are_in_the_table():
    for listed in (table.WITHOUT_EFFECT, table.OF_UNKNOWN_EFFECT):
        for name, values in listed.items():
            known = [value for field in table.FIELDS if field.name == name for value in field.values]
            assert all(value in known for value in values), name
    assert set(table.UNSEEN) <= {field.name for field in table.FIELDS}
