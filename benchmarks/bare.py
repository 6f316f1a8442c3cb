"""The least that a script could do to make a taped run's boots and requests. It checks nothing and keeps nothing.

    python benchmarks/bare.py TAPE [TIMINGS]

Requests that overlapped on the tape overlap here. TIMINGS gets the server's `timings` of every completion,
with its `url` and when it `began` and `ended`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests


def is_ready(step):
    argv = step["argv"]
    port = int(argv[argv.index("--port" if step["name"] == "server" else "-p") + 1])
    try:
        if step["name"] == "server":
            return requests.get(f"http://127.0.0.1:{port}/health").ok
        socket.create_connection(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def wait_for(booting):
    while booting:
        step, process = booting.pop(0)
        while not is_ready(step):
            if process.poll() is not None:
                sys.exit(f"{step['name']} did not boot")
            time.sleep(0.01)


def send(step):
    began = time.monotonic()
    response = requests.request("GET" if step["body"] is None else "POST", step["url"], json=step["body"], stream=True)
    response.raise_for_status()
    if not step["url"].endswith("/completion"):
        return response.content and None
    lines = response.iter_lines(chunk_size=None, delimiter=b"\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    return events[-1]["timings"] | {"url": step["url"], "began": began, "ended": time.monotonic()}


def stop(running):
    while running:
        running[-1].terminate()
        running.pop().wait()


def play(steps, pool, running):
    booting, under_way, answers = [], [], []
    for step in steps:
        for _, answer in (each for each in under_way if each[0] <= step["began"]):
            answer.result()
        under_way = [each for each in under_way if each[0] > step["began"]]
        if step["kind"] == "request":
            wait_for(booting)
            answers.append(pool.submit(send, step))
            under_way.append((step["ended"], answers[-1]))
        elif step["kind"] == "start":
            wait_for(booting if step["name"] == "server" else [])
            with open(f"{step['scratch']}/{step['name']}.log", "wb") as log:
                running.append(subprocess.Popen(step["argv"], env=step["env"], stdout=log, stderr=log))
            booting.append((step, running[-1]))
        else:
            stop(running)
    return [timings for answer in answers if (timings := answer.result())]


def main():
    steps, running = json.loads(Path(sys.argv[1]).read_text()), []
    os.mkdir(scratch := steps[0]["scratch"])
    try:
        with ThreadPoolExecutor(16) as pool:
            timings = play(steps, pool, running)
    finally:
        stop(running)
        shutil.rmtree(scratch)
    for path in sys.argv[2:]:
        Path(path).write_text(json.dumps(timings))


if __name__ == "__main__":
    main()
