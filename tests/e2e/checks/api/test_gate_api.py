"""gate_api as a user runs it. Above all, nothing of a private replay is left in the run's folder or on the screen."""

import json

from faults import encoder_model
from support import wrapper_bin

from pytest_rig.checks.api.structure import TOOLS
from pytest_rig.hosts.log import WITHHELD

ALONE = 'workers = []\nunset = "-ts"\n'
PLANTED = {"prompt": "quokka", "reply": "wombat", "refusal": "numbat", "tool": "dunnart"}
ASKED = {"messages": [{"role": "user", "content": "My private\nquokka"}], "max_tokens": 16}
SECRET_TOOL = {"type": "function", "function": TOOLS[0]["function"] | {"name": "dunnart"}}
RECORDED = [
    ASKED | {"grammar": 'root ::= "wom" "bat"'},
    {"url": "/v1/chat/completions", "body": ASKED | {"tools": [SECRET_TOOL], "stream": True}},
    ASKED | {"response_format": {"type": "numbat"}},
    {"prompt": [987654321], "max_tokens": 4},
    {"prompt": "quokka", "max_tokens": 4},
    {"prompt": "a quokka", "max_tokens": 4},
]
# Says what it was asked once more, long after the last request, as it ends.
LOGS_LATE = """
trap '' TERM
(trap - TERM; exec "$REAL" "$@") &
trap 'kill $!' TERM
wait; wait; echo "at the end: quokka"
"""
# Aborts at the first private request, with words of that request in its last lines.
ABORTS = """
"$REAL" "$@" 2>&1 | while IFS= read -r line; do
  printf '%s\\n' "$line"
  case "$line" in *quokka*) echo "ggml-quokka.cpp:1: GGML_ASSERT(quokka) failed"; kill -ABRT $$;; esac
done
"""


def leaks(run):
    """Where each planted word is found: on the screen, or in the name or the bytes of any file of the run."""
    places = {"screen": run.output.encode()}
    for path in run.folder.rglob("*"):
        name = str(path.relative_to(run.folder))
        places[name] = name.encode() + (path.read_bytes() if path.is_file() else b"")
    return {(kind, place) for kind, word in PLANTED.items() for place, data in places.items() if word.encode() in data}


def replay_with(project, changes, *options, show=False):
    project.write("requests.jsonl", "\n\n".join(map(json.dumps, RECORDED)))
    project.shipped_tests()
    project.rig(f'{ALONE}args = "-v"\n{changes}\nreplay = {{ file = "requests.jsonl", show = {json.dumps(show)} }}')
    return project.run("-k", "recorded_requests", "-rA", "--showlocals", "--full-trace", *options)


def test_replay_names_what_changed_by_line_and_quotes_it_only_when_told_to(project, llama_bin):
    late = wrapper_bin(project.folder / "late", llama_bin, server=LOGS_LATE)
    changes = f'variants.candidate = {{ bin = "{late}", args = "--no-jinja --rope-freq-base 100" }}'
    run = replay_with(project, changes)
    assert "the status changed for 1 of 6 requests, on line 3" in run.test("recorded")["message"]
    assert "the text changed" in run.test("recorded")["message"]
    assert leaks(run) == set()
    endings = [log.read_text().splitlines()[-1] for log in run.folder.rglob("server.log")]
    assert {line.partition("] ")[2] for line in endings} == {WITHHELD}, "so no token id is there either"

    shown = replay_with(project, changes, show=True)
    assert {kind for kind, _ in leaks(shown)} == set(PLANTED)
    assert ("prompt", "summary.md") in leaks(shown)
    assert any("at the end: quokka" in log.read_text() for log in shown.folder.rglob("server.log"))


def test_a_crash_in_a_private_replay_names_the_line_and_quotes_nothing(project, llama_bin):
    aborts = wrapper_bin(project.folder / "aborts", llama_bin, server=ABORTS)
    run = replay_with(project, f'variants.candidate.bin = "{aborts}"')
    assert run.ending("recorded") == ("fail", "server-died", "server")
    assert "the candidate failed at the request on line" in " ".join(run.test("recorded")["notes"])
    assert leaks(run) == set()


def test_a_bad_line_stops_the_run_and_is_not_quoted(project):
    project.shipped_tests()
    project.rig(ALONE + 'replay = "requests.jsonl"')
    project.write("requests.jsonl", json.dumps(ASKED) + "\n{quokka")
    run = project.run("-k", "recorded_requests", "--showlocals")
    assert (run.code, "requests.jsonl:2: is not JSON" in run.output) == (4, True)
    assert leaks(run) == set()


def test_smoke_passes_for_a_model_that_only_ranks(project):
    project.shipped_tests()
    model = encoder_model(project.folder / "bert.gguf")
    project.rig(f'{ALONE}model = "{model}"\nargs = "--rerank -c 1024"\nbuild.same_binaries = true\nsizes.depth = 64')
    run = project.run("-m", "smoke")
    assert (run.code, set(run.verdicts.values())) == (0, {"pass", "skipped"})
