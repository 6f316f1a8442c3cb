"""Whether reproduce/*.sh shows a planted regression on the bad build, and not on the good one.

    python benchmarks/reproduce.py --work DIR [--bin DIR] [--only NAME...] [--keep DIR]

For each regression of regressions.toml that is listed here, only the test that catches it is run. Then each build is
started as the script's own header says, and the script is run with nothing on its PATH but curl and standard tools.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomlkit
from planting import planted_build
from regressions import ROOT, WITH_A_FAULT, edit_of, regressions, rig_of

TESTS = {
    "load-aborts": "test_every_worker_holds_its_share",
    "one-slot-becomes-four": "test_every_worker_holds_its_share",
    "worker-dies-on-longer-prompts": "test_a_cold_prompt_is_prefilled",
    "two-prompts-in-a-batch-abort": "test_concurrency_changes_no_answer",
    "hang-up-crashes": "test_a_client_that_hangs_up",
    "image-without-projector-crashes": "test_bad_requests_are_refused",
    "three-workers-deadlock": "test_a_client_that_hangs_up",
    "drafts-only-once": "test_speculation_changes_no_answer",
    "checkpoints-unused": "test_a_cold_prompt_is_prefilled",
    "another-conversation-restored": "test_an_answer_is_independent",
    "wrong-past-4096-tokens": "test_output_equals_the_baselines_at_every_length",
    "arguments-as-an-object": "test_tool_calls_and_reasoning",
    "name-in-every-chunk": "test_tool_calls_and_reasoning",
    "repeat-penalty-ignored": "test_a_chat_gets_the_settings or test_sampling_does",
    "second-image-dropped": "test_images_reach_the_model",
    "server-leaks": "test_nothing_grows_or_decays",
    "descriptors-leak": "test_nothing_grows_or_decays",
    "decode-slower": "test_no_slower_than_the_baseline",
}
"""The test that catches each regression, as an expression for pytest's -k."""
TOOLS = "sh curl awk cat cp find grep mktemp ps rm sleep sort tail tr wc"
STALL = "10s"
"""It shortens the wait for a hang."""


def find_fault(folder, binaries, fault):
    """Runs the test, and returns the scripts that it has left."""
    folder.mkdir(parents=True)
    rig = rig_of(binaries, fault, WITH_A_FAULT) | {"timeouts": {"stall": STALL}}
    (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": {"r": rig}}))
    argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "rig", "-p", "no:cacheprovider"]
    argv += ["rigtests", "-k", TESTS[fault.name], "--rig=r", f"--rig-config={folder}/rigs.toml"]
    argv += ["--rig-gate=gate_release"]
    env = os.environ | {"PYTEST_RIG_STATE_DIR": f"{folder}/state"}
    with (folder / "pytest.log").open("w") as log:
        subprocess.run([*argv, f"--rig-out={folder}/run"], cwd=ROOT, env=env, stdout=log, stderr=log)
    return sorted(folder.glob("run/reproduce/*.sh"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def await_line(process, log, words):
    while process.poll() is None and not re.search(words, log.read_text(errors="replace")):
        time.sleep(0.05)


@contextlib.contextmanager
def started(script, binaries, is_bad, logs):
    """Runs the commands in the script's header, on free ports, and yields the server's URL and each command's pid."""
    header = script.read_text().partition("# Start a fresh server:\n")[2].partition("# Then run")[0]
    ports = {port: free_port() for port in {"8080", *re.findall(r"\b5005\d\b", header)}}
    pids = []
    with contextlib.ExitStack() as stack:
        for number, line in enumerate(re.findall(r"^#     (.*?)(?: &)?$", header, re.M)):
            words = shlex.split(re.sub(r"\b(8080|5005\d)\b", lambda match: ports[match[0]], line))
            words = [word for word in words if is_bad or not word.startswith("FAULT=")]
            log = logs / f"{'bad' if is_bad else 'good'}-{number}.log"
            env = {"PATH": str(binaries), "GGML_NO_BACKTRACE": "1"}
            env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen(
                [shutil.which("env"), *words], cwd=script.parent, env=env, stdout=output, stderr=output
            )
            pids.append(process.pid)
            stack.callback(process.wait)
            stack.callback(process.kill)
            if "--port" in words:
                await_line(process, log, "all slots are idle|model loaded")
            time.sleep(0.5)  # a worker logs nothing until it has a client
        yield f"http://127.0.0.1:{ports['8080']}", pids


def plain_tools(folder):
    """Makes a folder with curl and the standard tools, to be a script's whole PATH."""
    folder.mkdir()
    for name in TOOLS.split():
        (folder / name).symlink_to(shutil.which(name))
    return folder


def try_script(script, binaries, is_bad, tools):
    """The script's exit status and last line."""
    with started(script, binaries, is_bad, script.parents[2]) as (url, pids):
        env = {"PATH": str(tools)}
        if worker := re.search(r"on the machine of the worker(\d+)", script.read_text()):
            env["LLAMA_PID"] = str(pids[int(worker[1]) - 1])
        done = subprocess.run([tools / "sh", script, url], env=env, capture_output=True, text=True, errors="replace")
    return done.returncode, (done.stdout + done.stderr).strip().rpartition("\n")[2][:200]


def shows(scratch, binaries, fault, tools):
    """Whether every script of the regression tells the two builds apart."""
    scripts = find_fault(scratch / fault.name, binaries, fault)
    if not scripts:
        print(f"MISSED: {fault.name}: its test found nothing; see {scratch / fault.name}/pytest.log", flush=True)
    all_right = bool(scripts)
    for script in scripts:
        bad, bad_line = try_script(script, binaries, True, tools)
        good, good_line = try_script(script, binaries, False, tools)
        is_right = (bad, good) == (1, 0)
        all_right &= is_right
        print(f"{'shown' if is_right else 'NOT SHOWN'}: {fault.name} ({fault.area}): {script.name}")
        print(f"    bad build, status {bad}: {bad_line}\n    good build, status {good}: {good_line}", flush=True)
    return all_right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, metavar="DIR", help="for the edited tree and its build")
    parser.add_argument("--bin", type=Path, metavar="DIR", help="binaries that were built from the edited tree")
    parser.add_argument("--only", nargs="+", choices=list(TESTS), metavar="NAME")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the runs' folders")
    args = parser.parse_args()
    if not (args.work or args.bin):
        parser.error("give --work or --bin")
    every = regressions()
    chosen = [each for each in every if each.name in (args.only or TESTS)]
    if args.keep and (taken := [each.name for each in chosen if (args.keep / each.name).exists()]):
        parser.error(f"{args.keep} already holds a run of {taken[0]}")
    edits = [edit_of(each.name, **edit) for each in every for edit in each.edits]
    binaries = (args.bin or planted_build(args.work, edits)).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        tools = plain_tools(Path(scratch, "tools"))
        results = [shows(Path(args.keep or scratch).resolve(), binaries, fault, tools) for fault in chosen]
    print(f"{sum(results)} of {len(results)} regressions are shown on the bad build and not on the good one")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
