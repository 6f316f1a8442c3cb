"""gate_diff on real servers. Most tests send only a few of its cases."""

import json
import sys
from pathlib import Path

import pytest
from declared import declared_fields, declared_routes, never_sent
from faults import encoder_model
from support import wrapper_bin

from pytest_rig import Cause, reply_differences, sampled_differences
from pytest_rig.checks.diff.findings import OWN_FAULTS
from pytest_rig.checks.diff.launches import Planner
from pytest_rig.checks.diff.requests import apis, fields, sequences, sets, table
from pytest_rig.provision.models import builtin_model
from pytest_rig.provision.pinned import pinned_source
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.rehearsal import find_stand_in
from pytest_rig.runtime.rig import Rig

PLAIN = 'args = "-np 2 -c 4096 -t 1 --jinja"\nworkers = []\n'


@pytest.fixture
def against(bench, sandbox, llama_bin):
    """A rig whose candidate is started by this line of shell, behind our back."""

    def make(line, more=""):
        folder = wrapper_bin(sandbox / "wrapped", llama_bin, line)
        return bench(f'{PLAIN}{more}\nvariants.candidate.bin = "{folder}"')

    return make


@pytest.fixture
def only(monkeypatch):
    """Leaves one round, with the cases that try these topics."""

    def choose(*topics):
        def own_rounds(planner):
            cases = sets.independent_cases([], planner.rig.config.diff.fields)
            return [planner.own_round([each for each in cases if each.traits[0] in topics])]

        monkeypatch.setattr(Planner, "own_rounds", own_rounds)
        monkeypatch.setattr(Planner, "other_rounds", lambda planner: [])

    return choose


def test_every_route_and_field_of_the_pinned_tree_is_sent():
    tree = pinned_source()
    assert len(declared_routes(tree)) > 40
    assert len(declared_fields(tree)) > 100
    assert never_sent(tree) == []


def test_every_sampler_has_an_effect(bench):
    rig = bench(PLAIN).rig
    server = rig.serve(Planner(rig).own_round([]).candidate)

    def effect(body):
        reply = server.call(apis.COMPLETION, body | {"response_fields": ["content", "completion_probabilities"]})
        return json.dumps(reply)

    samplers = [field for field in table.FIELDS if field.is_sampled and field.routes[0] == apis.COMPLETION]
    without_effect = []
    for field in samplers:
        body = next(fields.ordinary_values([field])).steps[0].body
        if effect(body) == effect({name: value for name, value in body.items() if name != field.name}):
            without_effect.append(field.name)
    assert len(samplers) > 25
    assert set(without_effect) <= {"backend_sampling"}  # it is meant to change nothing


@pytest.mark.parametrize(
    "topics", [("top_p", "n_probs", "a long reply", "input_extra", "stop"), None], ids=["some", "all"]
)
@pytest.mark.sampled(2)
def test_other_rounding_is_no_difference(against, only, topics):
    if topics:
        only(*topics)
    result = reply_differences(against('exec "$REAL" "$@" -fa off -ub 128').rig)
    assert result.findings == []
    assert set(result.changes) <= {"errors in other words: input"}  # that error names the size of a batch
    assert result["requests_compared"] > 50
    if not topics:
        assert result["routes_covered"] == len(table.ROUTES)


def test_changes_are_found_and_named(against, only):
    only("control tokens", "CORS", "min_p", "seed", "/health")
    result = reply_differences(against('exec "$REAL" "$@" --cors-methods GET --reverse-prompt fter').rig)
    found = {finding.key: finding for finding in result.findings}
    assert found.keys() == {
        "diff/effect[control tokens]",
        "diff/value[headers.access-control-allow-methods]",
        "diff/value[settings.stop]",
    }
    stopped = found["diff/effect[control tokens]"]
    assert stopped.cause is Cause.API_CHANGED
    assert "beforeafter" in stopped.reproduction.good.body
    assert "beforeafter" not in stopped.reproduction.bad.body


def test_flags_that_the_user_has_changed_are_no_difference(bench, only):
    only("control tokens", "a system message")
    rig = bench(f'{PLAIN}variants.candidate.args = "--reverse-prompt fter --chat-template zephyr"').rig
    assert reply_differences(rig).findings == []
    sample = sampled_differences(rig)
    assert sample.findings == []
    assert any(change.startswith("other replies, as the launch has changed") for change in sample.changes)


def planner_of(made, *, is_rehearsal):
    """The planner of a bench's rig, or of its stand-in."""
    if not is_rehearsal:
        return Planner(made.rig)
    return Planner(Rig(made.session, made.test, None, find_stand_in(made.session, made.test)))


@pytest.mark.parametrize("is_rehearsal", [False, True])
def test_the_launchs_logit_bias_is_tried_on_a_word_of_the_generated_model(bench, is_rehearsal):
    planner = planner_of(bench(PLAIN.replace("--jinja", "--jinja --logit-bias 9600+100")), is_rehearsal=is_rehearsal)
    server = planner.rig.serve(planner.own_round([]).candidate)
    assert server.call(apis.COMPLETION, apis.body_for(apis.COMPLETION, apis.BABBLE, 3))["content"] == " ba ba ba"


def test_a_rehearsal_replaces_the_launchs_own_files_with_generated_ones(bench):
    real = builtin_model("tiny-moe")  # the rehearsal never loads it
    flags = f"--mmproj {real} --lora {real} -md {real} --embeddings --pooling last"
    made = bench(PLAIN.replace("--jinja", f"--jinja {flags}"))
    singles, ordered = planner_of(made, is_rehearsal=True).own_rounds()
    for launch in (ordered.baseline, ordered.candidate):
        assert all("cued-" in launch.server.flags.value(flag) for flag in ("--mmproj", "--lora", "-md"))
        assert str(real) not in launch.server.flags.argv
    assert singles.candidate.server.flags.value("--pooling") == "last"
    assert "--embeddings" in singles.candidate.server.flags


def test_a_model_that_only_embeds_is_sent_no_chat(bench, sandbox):
    model = encoder_model(sandbox / "bert.gguf")
    rig = bench(f'model = "{model}"\nworkers = []\nargs = "-c 512 -t 1 --embeddings --pooling mean"').rig
    (only_round,) = Planner(rig).own_rounds()
    paths = {step.path for each in only_round.cases for step in each.steps}
    assert {"/v1/embeddings", "/tokenize", "/props"} <= paths
    assert not paths & {*apis.GENERATING, "/apply-template"}


def test_a_difference_that_does_not_show_again_does_not_block(against, only, sandbox):
    only("control tokens")
    once = f'[ -e {sandbox}/seen ] && exec "$REAL" "$@"; touch {sandbox}/seen; exec "$REAL" "$@" --reverse-prompt fter'
    assert reply_differences(against(once).rig).findings == []
    assert (sandbox / "seen").exists()


def test_the_two_builds_never_share_a_saved_slot(bench, monkeypatch):
    cases = list(sequences.saved_slots(2))[:4]
    monkeypatch.setattr(Planner, "own_rounds", lambda planner: [planner.own_round(cases)])
    monkeypatch.setattr(Planner, "other_rounds", lambda planner: [])
    made = bench(PLAIN)
    assert reply_differences(made.rig).findings == []
    scratch = Path(made.session.hosts.links[None].facts["scratch"])
    assert len(list(scratch.glob("*saved-slot.state"))) == 2


# It passes every request on, except one that has the word: at that it ends the server, or keeps the client waiting.
TRAP = """
import os, socket, subprocess, sys, threading, time
word, action, *argv = sys.argv[1:]
place = argv.index("--port") + 1
front = socket.create_server(("127.0.0.1", int(argv[place])))
with socket.create_server(("127.0.0.1", 0)) as probe:
    argv[place] = str(probe.getsockname()[1])
server = subprocess.Popen(argv)

def copy(source, target):
    try:
        while data := source.recv(65536):
            if word.encode() in data:
                if action == "hang":
                    return
                server.kill()
                os.abort()
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        pass

while True:
    client = front.accept()[0]
    try:
        back = socket.create_connection(("127.0.0.1", int(argv[place])))
    except OSError:
        client.close()
        continue
    for ends in ((client, back), (back, client)):
        threading.Thread(target=copy, args=ends, daemon=True).start()
"""


@pytest.mark.parametrize(("action", "cause"), [("die", Cause.SERVER_DIED), ("hang", Cause.STALLED)])
def test_a_request_that_ends_the_candidate_is_named_and_the_rest_goes_on(against, only, sandbox, action, cause):
    (sandbox / "trap.py").write_text(TRAP)
    only("fork_field", "CORS")
    line = f'exec {sys.executable} {sandbox}/trap.py fatal-value {action} "$REAL" "$@" --cors-methods GET'
    settings = 'timeouts.stall = "3 s"' * (action == "hang") + '\ndiff.fields.fork_field = ["fine", "fatal-value"]'
    made = against(line, settings)
    result = reply_differences(made.rig)
    assert {finding.key: finding.cause for finding in result.findings} == {
        "diff/dies[fork_field]": cause,
        "diff/value[headers.access-control-allow-methods]": Cause.API_CHANGED,
    }
    assert "fatal-value" in result.findings[0].reproduction.requests[0].body
    assert not made.test.faults


def test_a_request_that_ends_both_builds_is_upstreams_own(bench, monkeypatch):
    cases = [*sequences.known_faults(), *fields.defaults()][:3]
    monkeypatch.setattr(Planner, "own_rounds", lambda planner: [planner.own_round(cases)])
    monkeypatch.setattr(Planner, "other_rounds", lambda planner: [])
    made = bench(PLAIN)
    result = reply_differences(made.rig)
    assert (result.findings, made.test.faults) == ([], [])
    assert result["upstream_faults"] == 1
    assert result["requests_compared"] == 4
    assert '"samplers": "top_k;temperature"' in result.texts[OWN_FAULTS]


def test_recorded_requests_join_in_and_stay_private(against, only, sandbox):
    request = {"messages": [{"role": "user", "content": "My secret is quokka."}], "max_tokens": 500}
    (sandbox / "requests.jsonl").write_text(json.dumps(request))
    only("/health")
    result = reply_differences(against('exec "$REAL" "$@" --chat-template zephyr', 'replay = "requests.jsonl"').rig)
    (finding,) = result.findings
    assert finding.message.startswith("line 1 of requests.jsonl")
    assert "quokka" not in repr(result) + repr(result.texts)
    assert not any(b"quokka" in file.read_bytes() for file in (sandbox / "logs").rglob("*") if file.is_file())


def test_the_sample_ignores_rounding_and_fits_its_allowance(against):
    made = against('exec "$REAL" "$@" -fa off -ub 128')
    whole = sampled_differences(made.rig)
    assert (whole.findings, whole.changes) == ([], [])
    made.test.allowance = Allowance(seconds=1e-6)
    assert 50 < sampled_differences(made.rig)["requests_compared"] < whole["requests_compared"]


def test_the_sample_finds_more_work(against):
    result = sampled_differences(against('exec "$REAL" "$@" --no-cache-prompt').rig)
    assert [(finding.cause, finding.key) for finding in result.findings] == [
        (Cause.CACHE_NOT_REUSED, "diff/more-work[prompt tokens computed]")
    ]
