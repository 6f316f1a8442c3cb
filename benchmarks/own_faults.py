"""The pinned llama.cpp's own faults that the launch matrix meets, each shown with nothing but a server and HTTP.

python benchmarks/own_faults.py

No request shows a further one reliably. On a sliding-window model, a prompt that is prefilled beside other requests can
get other logprobs, by their order of arrival. By its source, `llama_kv_cache::prepare` does not restore the window's
cells that it purges. So a release prefills that prompt alone.
"""

import contextlib
import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import requests

from pytest_rig import provision


@contextlib.contextmanager
def serving(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = [provision.builtin_bin() / "llama-server", "-m", provision.builtin_model(model), "--port", str(port)]
    argv += ["-c", "4096", "-t", "1", *flags]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    if requests.get(f"http://127.0.0.1:{port}/health").ok:
                        break
                time.sleep(0.05)
            yield lambda **body: requests.post(f"http://127.0.0.1:{port}/completion", json=body).json()
        finally:
            server.kill()


def stale_checkpoint():
    """Two boots get the same last two requests, after first requests that share no token with them."""
    answers = {"tiny-hybrid": set(), "tiny-swa": set()}
    for model, earlier in itertools.product(answers, ([324, 107, 116, 107, 101], [121, 274, 119, 274, 80])):
        with serving(model, "-np", "1") as complete:
            for prompt in (earlier, [105, 526], [105, 526]):
                reply = complete(prompt=prompt, n_predict=3, temperature=0)
            answers[model].add(reply["content"])
    return all(len(each) == 2 for each in answers.values()), answers


def lost_conversation():
    """A conversation goes on from its last reply, after another has had its turn. Only an idle slot's cache is kept."""
    mine, cached = [300 + n * 7 % 200 for n in range(400)], []
    for flags in ([], ["--no-cache-idle-slots"]):
        with serving("tiny-swa", "--ctx-checkpoints", "0", *flags) as complete:
            reply = complete(prompt=mine, n_predict=8, temperature=0, return_tokens=True)["tokens"]
            complete(prompt=list(range(320, 420)), n_predict=8)
            cached.append(complete(prompt=[*mine, *reply, 301, 302], n_predict=1)["timings"]["cache_n"])
    return cached[0] == 0 < cached[1], cached


def short_window():
    """A prompt is asked warm; then again after another has pushed it into the host cache, which keeps too few cells."""
    mine, other, tops = [300 + n * 7 % 200 for n in range(400)], list(range(320, 420)), []
    with serving("tiny-swa", "-np", "1", "--swa-full") as complete:
        for prompt in (mine, mine, other, mine):
            reply = complete(prompt=prompt, n_predict=16, temperature=0, n_probs=1)
            tops.append((reply["timings"]["cache_n"], round(reply["completion_probabilities"][0]["logprob"], 3)))
    return tops[1][0] == tops[3][0] and abs(tops[1][1] - tops[3][1]) > 0.01, (tops[1], tops[3])


@dataclass
class Fault:
    name: str
    explains: Callable[[dict, dict], bool]
    """Given a launch of the matrix and a test's record."""
    show: Callable[[], tuple[bool, object]]


FAULTS = [
    Fault(
        "a stale checkpoint",
        lambda launch, test: (
            launch["model"] in ("tiny-hybrid", "tiny-swa")
            and test["cause"] == "leak"
            and launch["checkpoints"] != "--ctx-checkpoints 0"
            and "independent_of_earlier" in test["id"]
        ),
        stale_checkpoint,
    ),
    Fault(
        "a window that comes back short",
        lambda launch, test: (
            (launch["model"], launch["checkpoints"], test["cause"]) == ("tiny-swa", "--swa-full", "kv-lost")
            and "more_sessions" in test["id"]
        ),
        short_window,
    ),
    Fault(
        "a conversation that is prefilled again",
        lambda launch, test: (
            (launch["model"], launch["checkpoints"]) == ("tiny-swa", "--ctx-checkpoints 0")
            and (launch["unified"] == "--kv-unified" or not launch["slots"])
            and launch["cache"] not in ("--cache-ram 0", "--no-cache-idle-slots")
            and test["cause"] == "cache-not-reused"
        ),
        lost_conversation,
    ),
]


def main():
    shown = {fault.name: fault.show() for fault in FAULTS}
    for name, (is_shown, evidence) in shown.items():
        print(f"{name}: {'shown' if is_shown else 'NOT SHOWN'}: {evidence}")
    return not all(is_shown for is_shown, _ in shown.values())


if __name__ == "__main__":
    sys.exit(main())
