"""CPU time and peak memory of the harness against llama-benchy's, for 2 streams x 10 requests x 256 tokens.

    python benchmarks/client_cost.py [--benchy PROGRAM] [--runs N]

Ours is all of pytest, the agent and its guardian, with the boot, the floor, the logs and the reports. llama-benchy is
only a client, of a server that is started for it. Install it anywhere: pip install llama-benchy
"""

import argparse
import contextlib
import functools
import http.server
import random
import shutil
import sys
import threading

from measuring import TINY_RIG, cost_of, median, meets, project, scratch

from pytest_rig.config.load import parse_config
from pytest_rig.deploy.rig import Rig
from pytest_rig.deploy.session import RigSession
from pytest_rig.deploy.trial import Trial
from pytest_rig.provision import smollm2
from pytest_rig.scenarios.prose import sentence

TEST = """
from pytest_rig import multiturn

def test_it(llama_server, judge):
    judge(multiturn(llama_server, conversations=2, turns=10, new_tokens=64, generated=256))
"""
BOOK = 580_000
"""Characters in the book that llama-benchy downloads by default. It gets ours, from loopback."""


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def book_url(folder, size):
    rng = random.Random(0)
    (folder / "book.txt").write_text(" ".join(sentence(rng) for _ in range(size // 40))[:size])
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/book.txt"
        server.shutdown()


def benchy_cost(program, folder, book):
    session = RigSession(parse_config(TINY_RIG, folder / "rigs.toml").rig("bench"), folder / "logs")
    try:
        rig = Rig(session, Trial("benchy", 0, folder / "logs", 0))
        server = rig.serve(rig.plan())
        argv = [program, f"--base-url={server.url}/v1", "--model=tiny", f"--tokenizer={smollm2.download()}"]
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
    parser.add_argument("--book", type=int, default=BOOK, metavar="CHARACTERS")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if not args.benchy:
        parser.error("llama-benchy is not on PATH; name it with --benchy")
    with scratch() as folder, book_url(folder, args.book) as book:
        ours = project(folder, TINY_RIG, TEST)
        runs = [(cost_of(ours, folder), benchy_cost(args.benchy, folder, book)) for _ in range(args.runs + 1)]
    harness, benchy = map(median, zip(*runs[1:], strict=True))  # the first filled the caches
    print(f"pytest-rig:   {harness}\nllama-benchy: {benchy}")
    return not all([meets("CPU time", harness.cpu / benchy.cpu, 0.6), meets("memory", harness.mib / benchy.mib, 1)])


if __name__ == "__main__":
    sys.exit(main())
