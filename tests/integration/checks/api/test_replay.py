"""Replay against real servers, in each form of request."""

import json
import traceback

import pytest
from support import eventually

from pytest_rig import Cause, RigFault, replay
from pytest_rig.checks.api import replay as replay_module
from pytest_rig.checks.api.structure import TOOLS

ALONE = 'workers = []\nunset = "-ts"\nreplay = "requests.jsonl"\n'
HELLO = [{"role": "user", "content": "Hello"}]
WITH_A_SYSTEM_PROMPT = [
    {"messages": [{"role": "system", "content": "Be brief."}, *HELLO], "max_tokens": 4},
    {"system": "Be brief.", "messages": HELLO, "max_tokens": 4},
    {"instructions": "Be brief.", "input": "Hello", "max_output_tokens": 4},
]
IN_EVERY_FORM = [body | {"stream": stream} for body in WITH_A_SYSTEM_PROMPT for stream in (False, True)]
DROPS_THE_SYSTEM_PROMPT = """
{%- for each in messages if each.role != 'system' %}<|im_start|>{{ each.role }}
{{ each.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def record(sandbox, bodies):
    (sandbox / "requests.jsonl").write_text("\n".join(map(json.dumps, bodies)))


def test_replay_finds_nothing_between_equals(bench, sandbox):
    others = [
        {"url": "/v1/chat/completions", "body": {"messages": HELLO, "max_tokens": 4, "tools": TOOLS, "stream": True}},
        {"prompt": "Go", "max_tokens": 4},
        {"prompt": "Go", "max_tokens": -1, "ignore_eos": True, "temperature": 0},
    ]
    record(sandbox, IN_EVERY_FORM + others)
    b = bench(ALONE)
    run = replay(b.rig)
    assert (run.findings, run["replayed"], run.notes, run["longest_reply"]) == ([], 9, [], 1024)
    assert [boot.stopped for boot in b.session.boots] == [True, True]


def test_a_lost_system_prompt_shows_in_every_form(bench, sandbox):
    record(sandbox, IN_EVERY_FORM)
    (sandbox / "t.jinja").write_text(DROPS_THE_SYSTEM_PROMPT)
    run = replay(bench(ALONE + 'variants.candidate.args = "--chat-template-file t.jinja"').rig)
    assert {finding.cause for finding in run.findings} == {Cause.PARITY_BROKEN}
    assert sum(finding.size for finding in run.findings) == len(IN_EVERY_FORM)


def test_in_a_release_a_template_that_was_asked_for_may_give_other_prompts(bench, sandbox):
    record(sandbox, WITH_A_SYSTEM_PROMPT)
    (sandbox / "t.jinja").write_text(DROPS_THE_SYSTEM_PROMPT)
    settings = 'measure_rounding = true\nvariants.candidate.args = "--chat-template-file t.jinja"'
    assert replay(bench(ALONE + settings).rig).findings == []


def test_a_request_that_only_the_baseline_refuses_is_no_fault(bench, sandbox):
    record(sandbox, [{"prompt": "Go", "max_tokens": 4}, {"messages": HELLO, "max_tokens": 4, "tools": TOOLS}])
    run = replay(bench(ALONE + 'variants.baseline.args = "--no-jinja"').rig)
    assert (run.findings, run.notes) == ([], ["only the candidate answers 1 of 2 requests, on line 2"])


def test_the_log_grows_by_as_much_for_each_further_request(bench, sandbox):
    record(sandbox, [{"prompt": f"{number} " * 20, "max_tokens": 1} for number in range(40)])
    b = bench(ALONE.replace('"requests.jsonl"', '{ file = "requests.jsonl", show = true }'))
    assert replay(b.rig).findings == []
    requests = b.session.boots[-1].logs["server"].text.split("stop processing")
    assert len(requests[35].splitlines()) <= len(requests[10].splitlines()) + 2


def test_an_error_of_our_own_quotes_no_request_either(bench, sandbox, monkeypatch):
    def broken(request):
        raise OverflowError(request.body)

    record(sandbox, [{"prompt": "quok" + "ka"}])
    monkeypatch.setattr(replay_module, "replayed_body", broken)
    with pytest.raises(RigFault, match="harness-error: OverflowError at") as caught:
        replay(bench(ALONE).rig)
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert "quokka" not in "".join(report.format())


def test_it_is_as_private_when_the_baseline_takes_the_candidates_place(bench, sandbox):
    record(sandbox, [{"prompt": "quokka", "max_tokens": 4}])
    b = bench(ALONE + 'args = "-v"')
    b.rig.as_candidate = "baseline"
    assert replay(b.rig).findings == []
    b.serve().complete("wombat", 1)  # a later test's server has its log again

    def logs():
        return "".join(path.read_text() for path in (sandbox / "logs").rglob("*.log"))

    eventually(lambda: "wombat" in logs())
    assert "quokka" not in logs()


def test_it_is_as_private_through_a_router(bench, sandbox):
    record(sandbox, [body | {"user": "quokka"} for body in IN_EVERY_FORM])
    (sandbox / "models.ini").write_text("[chat]\nmodel = builtin:tiny\n")
    b = bench(ALONE + 'args = "-v"\nrouter = { preset = "models.ini" }')
    run = replay(b.rig)
    assert (run.findings, run.notes) == ([], [])
    assert all(boot.launch.router for boot in b.session.boots)
    assert not any("quokka" in path.read_text() for path in (sandbox / "logs").rglob("*.log"))
