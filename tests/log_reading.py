"""Helpers for tests that read logs."""

from pytest_rig.llama.reading import Reading


def read(text):
    reading = Reading()
    for line in text.splitlines():
        reading.feed(line)
    return reading
