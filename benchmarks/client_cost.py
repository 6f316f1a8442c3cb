"""CPU time and peak memory of the harness against llama-benchy's, for 2 streams x 10 requests x 256 tokens.

    python benchmarks/client_cost.py [--benchy PROGRAM] [--runs N]

Ours is all of pytest, the agent and its guardian, with the boot, the floor, the logs and the reports. llama-benchy is
only a client, of a server that is started for it. Install it anywhere: pip install llama-benchy
"""

import argparse
import contextlib
import functools
import http.server
import shutil
import sys
import threading
from pydoc_data.topics import topics

from measuring import TINY_RIG, cost_of, median, meets, project, scratch

from pytest_rig.config.load import parse_config
from pytest_rig.provision import smollm2
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.session import RigSession

TEST = """
import random
from concurrent.futures import ThreadPoolExecutor
from pytest_rig.checks.common.prose import sentence

def test_it(llama_server):
    def stream(seed):
        rng = random.Random(seed)
        prompts = (" ".join(sentence(rng) for _ in range(4)) for _ in range(10))
        return sum(llama_server.complete(prompt, 256, ignore_eos=True).generated for prompt in prompts)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(stream, range(2))) == [2560, 2560]
"""


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def book_url(folder, size):
    """llama-benchy takes its prompts from a whole book. In place of its novel, it gets Python's manual."""
    (folder / "book.txt").write_text("".join(topics.values())[:size])
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/book.txt"
        server.shutdown()


def benchy_cost(program, folder, book, tokenizer):
    session = RigSession(parse_config(TINY_RIG, folder / "rigs.toml").rig("bench"), folder / "logs")
    try:
        rig = Rig(session, TestContext("benchy", 0, folder / "logs", 0))
        server = rig.serve(rig.plan())
        argv = [program, f"--base-url={server.url}/v1", "--model=tiny", f"--tokenizer={tokenizer}"]
        argv += ["--pp=64", "--tg=256", "--exact-tg", "--concurrency=2", "--runs=10", f"--book-url={book}"]
        argv += ["--no-warmup", "--skip-coherence", "--no-adapt-prompt", "--exit-on-first-fail"]
        cost = cost_of(argv, folder, {"HOME": str(folder), "HF_HUB_OFFLINE": "1"})
        if (tokens := server.counters()["tokens_predicted_total"]) < 2 * 10 * 256:
            sys.exit(f"llama-benchy got only {tokens} tokens")
        return cost
    finally:
        session.release()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--benchy", default=shutil.which("llama-benchy"), metavar="PROGRAM")
    parser.add_argument("--book", type=int, metavar="CHARACTERS", help="cut its book short")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if not args.benchy:
        parser.error("llama-benchy is not on PATH; name it with --benchy")
    with scratch() as folder, book_url(folder, args.book) as book:
        ours, theirs = project(folder, TINY_RIG, TEST), (args.benchy, folder, book, smollm2.download())
        runs = [(cost_of(ours, folder), benchy_cost(*theirs)) for _ in range(args.runs + 1)]
    harness, benchy = map(median, zip(*runs[1:], strict=True))  # the first filled the caches
    print(f"pytest-rig:   {harness}\nllama-benchy: {benchy}")
    return not all([meets("CPU time", harness.cpu / benchy.cpu, 1), meets("memory", harness.mib / benchy.mib, 1)])


if __name__ == "__main__":
    sys.exit(main())
