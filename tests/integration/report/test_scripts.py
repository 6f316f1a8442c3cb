"""reproduce/*.sh, run by a real shell against a real server."""

import json
import os
import signal
import subprocess

import pytest
from sample_runs import BOOT, HOSTILE, Reports, entry, rendered

from pytest_rig.core.reproduction import (
    API_KEY,
    BODY,
    CONTENT_TYPE,
    DESCRIPTORS,
    STATUS,
    Answer,
    Expectation,
    Reproduction,
    Request,
    Rule,
)
from pytest_rig.record.contents import files_of_run
from pytest_rig.report import note_first_bad

KEY = "sk-the-servers-key"
RIG = f'workers = []\nunset = "-ts"\nargs = "-t 1 -np 2 -c 8192 --api-key {KEY}"'
AWKWARD = '$(touch hacked) `touch hacked` \' " \\ \\\\n \\" %s \t\n {[,:]} café \x1b[2J \u202e'


def write(folder, reproduction, message="it is wrong", boot=BOOT):
    folder.mkdir(exist_ok=True)
    finding = {"verdict": "fail", "cause": "api-broken", "key": message, "message": message, "lines": [message]}
    test = entry("test_a", "fail", findings=[finding | {"reproduction": reproduction}], boots=[1])
    Reports(folder, test, facts={"launches": [boot]})
    (script,) = folder.glob("reproduce/*.sh")
    return script


def run(script, url, **env):
    env = {"PATH": "/usr/bin:/bin", "LLAMA_API_KEY": KEY} | env
    return subprocess.run([script, url], env=env, cwd=script.parent, capture_output=True, text=True, timeout=120)


def test_every_rule_holds_and_fails_as_it_should(bench, tmp_path):
    server = bench(RIG).serve()
    ask = {"prompt": "Once", "n_predict": 6, "temperature": 0, "ignore_eos": True, "cache_prompt": False, "n_probs": 1}
    reply = server.call("/completion", ask)
    logprobs = tuple(step["logprob"] for step in reply["completion_probabilities"])
    rendering = {"messages": [{"role": "user", "content": AWKWARD}]}
    requests = (
        Request.of("/completion", ask),
        Request.of("/completion", ask | {"stream": True}),
        Request.of("/apply-template", json.dumps(rendering, ensure_ascii=False).encode()),
        Request.of("/completion", ask, with_key=False),
        Request.of("/tokenize", b'{"content": "\xff\x00"}', with_key=False, headers=(("x-api-key", API_KEY),)),
    )
    shifted = tuple(value + 0.5 for value in logprobs)
    cases = [  # the request, the field, the rule, a value for which it holds, and one for which it does not
        (3, STATUS, Rule.EQUALS, 401, 200),
        (4, STATUS, Rule.AT_LEAST, 402, 600),
        (0, "stop", Rule.EQUALS, True, "true"),
        (0, "timings.predicted_n", Rule.AT_MOST, 6, 5.5),
        (0, "completion_probabilities.*", Rule.COUNT, len(logprobs), 0),
        (0, "completion_probabilities.*.logprob", Rule.NEAR, logprobs, shifted),
        (0, "timings", Rule.TYPE, "object", "array"),
        (1, "*.content", Rule.NEVER_TYPE, "null", "string"),
        (1, "*.content", Rule.TEXT, reply["content"], reply["content"][1:]),
        (1, "content|*.content", Rule.SAME_AS, 0, 2),
        (1, "content|*.content", Rule.DIFFERS_FROM, 2, 0),
        (1, CONTENT_TYPE, Rule.CONTAINS, "event-stream", "json"),
        (2, "prompt", Rule.CONTAINS, AWKWARD, AWKWARD + "!"),
        (2, BODY, Rule.LACKS, '"prompts"', '{"prompt":'),
    ]
    holding = [Expectation(field, rule, good, 0.1, request) for request, field, rule, good, _ in cases]
    failing = [Expectation(field, rule, bad, 0.1, request) for request, field, rule, _, bad in cases]
    for rule, good, bad in ((Rule.PRESENT, "stop", "x"), (Rule.ABSENT, "x", "stop"), (Rule.NOT_EMPTY, "content", "x")):
        holding.append(Expectation(good, rule, request=0))
        failing.append(Expectation(bad, rule, request=0))
    assert {each.rule for each in failing} == set(Rule)

    script = write(tmp_path / "good", Reproduction(requests, tuple(holding)), AWKWARD)
    done = run(script, server.url)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert not list(tmp_path.rglob("hacked"))
    assert run(script, server.url, LLAMA_API_KEY="").returncode == 2
    for number, expectation in enumerate(failing):
        done = run(write(tmp_path / f"bad{number}", Reproduction(requests, (expectation,))), server.url)
        assert (done.returncode, "THE FAULT SHOWS" in done.stdout) == (1, True), expectation


def test_another_model_is_no_verdict_either_way(bench, tmp_path):
    server = bench(RIG).serve()
    loaded = os.path.basename(server.call("/props")["model_path"])
    ask = (Request.of("/completion", {"prompt": "Once", "n_predict": 1}),)
    for number, (wanted, verdict) in enumerate([(None, 0), (200, 0), (400, 1)]):
        shown = Reproduction(ask, (Expectation(STATUS, Rule.EQUALS, wanted),) if wanted else ())
        for name, status in ((loaded, verdict), ("it's $(another).gguf", 2)):
            boot = BOOT | {"commands": [{"process": "server", "argv": ["llama-server", "-m", f"/models/{name}"]}]}
            done = run(write(tmp_path / f"{number}-{status}", shown, boot=boot), server.url)
            assert done.returncode == status, done
        assert f"the server has {loaded}, and this script is for {name}" in done.stderr


def test_a_hang_is_a_fault_and_a_missing_server_or_an_obstacle_is_no_verdict(bench, tmp_path):
    made = bench('workers = [{ name = "w1" }]\nargs = "-t 1 -np 2 -c 8192 -ngl 99"\nunset = "-ts"')
    server = made.serve()
    ask = {"prompt": "Once", "n_predict": 4000, "ignore_eos": True, "stream": True}
    short = Request.of("/completion", {"prompt": "Once", "n_predict": 2}, with_previous=True)
    script = write(tmp_path / "a", Reproduction((Request.of("/completion", ask, hangs_up=True), short)))
    assert run(script, server.url).returncode == 0
    level = Reproduction((short,), (Expectation(DESCRIPTORS, Rule.AT_MOST, 0.5),), rounds=9)
    assert run(write(tmp_path / "b", level), server.url).returncode == 0
    assert run(write(tmp_path / "c", Reproduction((short,), obstacle="it is in the log")), server.url).returncode == 2

    os.kill(server.workers[0].pid, signal.SIGSTOP)
    hung = run(write(tmp_path / "d", Reproduction((short,))), server.url, TIMEOUT="2")
    os.kill(server.workers[0].pid, signal.SIGCONT)
    assert (hung.returncode, "no whole reply" in hung.stdout) == (1, True)

    url = server.url
    made.session.stop_live()
    assert run(script, url).returncode == 2
    assert run(write(tmp_path / "e", Reproduction(())), url).returncode == 1  # the fault is that it does not start


@pytest.mark.parametrize("home", ["/home/ada", "/Users/ada", "/srv/users/ada"])
def test_nothing_of_the_users_is_in_the_report_and_text_stays_text(tmp_path, home):
    argv = [f"{home}/bin/llama-server", "-m", f"{home}/m.gguf", "--api-key", "***", f"--lora={home}/a.gguf"]
    boot = BOOT | {"commands": [{"process": "server", "argv": argv, "env": {"HOME": home, "A": f"{home}/a"}}]}
    text = f"{HOSTILE}\n```\n{home}/notes"
    shown = Reproduction((Request("POST", "/x", text),), good=Answer(200, text), bad=Answer(500, text))
    script = write(tmp_path, shown, text.replace(home, "") + f" in {home}/x", boot)
    assert note_first_bad(tmp_path, "t", "b7812", "b7809") == []

    report = (tmp_path / "bug-report.md").read_text()
    for written in (report, script.read_text(), script.name):
        assert "ada" not in written
        assert "\x1b" not in written
    assert 'llama-server -m m.gguf --api-key "$LLAMA_API_KEY" --lora=a.gguf' in report
    assert "b7812, found by bisection. b7809 is good." in report
    kinds, _ = rendered(report)
    assert not {"html_inline", "html_block", "link_open", "image", "strong_open"} & set(kinds)
    assert subprocess.run(["sh", "-n", script]).returncode == 0
    assert {script, tmp_path / "bug-report.md"} <= set(files_of_run(tmp_path, ["t"]))


@pytest.mark.parametrize(("flags", "env"), [(["--api-prefix", "/a/b"], {}), ([], {"LLAMA_ARG_API_PREFIX": "/a/b"})])
def test_the_script_is_given_the_launchs_prefix(tmp_path, flags, env):
    boot = BOOT | {"commands": [{"process": "server", "argv": ["llama-server", *flags], "env": env}]}
    script = write(tmp_path, Reproduction((Request("GET", "/props"),)), boot=boot)
    for written in (script.read_text(), (tmp_path / "bug-report.md").read_text()):
        assert f"sh {script.name} http://127.0.0.1:8080/a/b" in written
        assert written.count("/a/b") == 2  # the other is in the launch


@pytest.mark.parametrize(("cause", "is_reported"), [("slower", False), ("server-died", True)])
def test_the_price_of_the_users_own_flags_is_no_bug_of_upstreams(tmp_path, cause, is_reported):
    finding = {"verdict": "fail", "cause": cause, "key": "k", "message": "worse"}
    facts = {"launches": [BOOT, BOOT | {"variant": "baseline"}], "differences": ["no -ctk -> -ctk q4_0"]}
    Reports(tmp_path, entry("test_a", "fail", findings=[finding], boots=[1]), facts=facts)
    assert (tmp_path / "bug-report.md").exists() == is_reported


@pytest.mark.parametrize("boots", [1, 2])
def test_a_log_is_quoted_only_if_it_is_known_to_be_the_findings(tmp_path, boots):
    logs = []
    for number in range(1, boots + 1):
        path = tmp_path / f"logs/t/boot-{number:03}/server.log"
        path.parent.mkdir(parents=True)
        path.write_text("GGML_ASSERT(something) failed\n")
        logs.append({"title": "server", "kind": "log", "path": str(path.relative_to(tmp_path))})
    finding = {"verdict": "fail", "cause": "api-broken", "key": "k", "message": "it is wrong"}
    Reports(tmp_path, entry("test_a", "fail", findings=[finding], attachments=logs), facts={"launches": [BOOT]})
    assert ("GGML_ASSERT" in (tmp_path / "bug-report.md").read_text()) == (boots == 1)


def test_hiding_roots_home_does_not_change_a_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    request = Request.of("/completion", {"prompt": "<root></root>", "json_schema": {"$ref": "#/$defs/root"}})
    text = write(tmp_path, Reproduction((request,)), "cannot read /root/m.gguf").read_text()
    assert request.body in text
    assert "cannot read ~/m.gguf" in text


def test_the_report_names_the_backend_and_no_part_of_the_key(tmp_path):
    boot = BOOT | {"files": {"server": {"host": None, "sha256": {"/opt/libggml-openvino.so": "0" * 64}}}}
    write(tmp_path, Reproduction(()), "srv init: api_keys: ****wxyz", boot)
    report = (tmp_path / "bug-report.md").read_text()
    assert "## GGML backends\n\nOpenVINO" in report
    assert "api_keys: ****\n" in report.partition("## Relevant log output")[2]
    assert "wxyz" not in report.partition("## Relevant log output")[2]
