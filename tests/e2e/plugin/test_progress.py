"""The live line on a terminal, as an emulator of one shows it, and the plain lines elsewhere."""

import contextlib
import os
import pty
import re
import sys
import termios
import time

import pyte
import pytest

TESTS = """
    def test_first(llama_server):
        pass

    def test_waits(llama_server):
        llama_server.test.say("waiting for go")
        while not Path("go").exists():
            llama_server.complete("Once", n_predict=8)
            time.sleep(0.1)

    def test_fails(llama_server, judge):
        result = Result("check")
        result.measure("mine", 1, of="\\x1b[2J")
        judge(result, mine=at_most(0))
"""


def test_the_live_line_comes_and_goes_without_touching_pytests_lines(project):
    project.rig()
    project.tests(TESTS)
    project.env |= {"TERM": "xterm", "COLUMNS": "100"}
    screen = pyte.HistoryScreen(100, 6, history=200)  # so low that the line is drawn at the bottom edge
    stream, (ours, theirs) = pyte.ByteStream(screen), pty.openpty()
    termios.tcsetwinsize(theirs, (6, 100))
    argv = [sys.executable, "-m", "pytest", "-p", "rig", "--rig=t"]
    process = project._popen(argv, stdout=theirs, stderr=theirs)
    os.close(theirs)

    seen, end = None, time.monotonic() + 120
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Linux ends a pty with EIO
        while time.monotonic() < end and (data := terminal.read(4096)):
            stream.feed(data)
            if not seen and re.match(r"test_waits: waiting for go \| [\d.]+ t/s \| headroom \d", screen.display[-1]):
                seen = screen.display[-2].rstrip()
                (project.folder / "go").touch()

    assert seen == "rigtests/test_it.py ."
    assert process.wait(60) == 1
    scrolled = ["".join(row[column].data for column in range(100)) for row in screen.history.top]
    final = "\n".join(scrolled + screen.display)
    assert re.search(r"\nrigtests/test_it.py \.\.F +\[100%\] *\n +\n=+ FAILURES", final)
    assert "headroom" not in final
    assert "Traceback" not in final
    assert "bar-missed [server]: mine[\\x1b[2J] is 1; the bar is at most 0" in final.partition("rig verdict")[0]


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n", "1")], ids=["piped", "xdist"])
def test_elsewhere_there_are_a_few_plain_lines(project, options):
    project.rig()
    project.tests(TESTS)
    project.write("go", "")
    start, run = time.monotonic(), project.run(*options)
    lines = re.findall(r"^\[t\] test_\w+.*", run.output, re.M)
    assert 1 <= len(lines) <= 1 + (time.monotonic() - start) // 30
    assert lines[0].startswith("[t] test_first: booting candidate")
    assert not re.search("[\r\x1b]", run.output)
