"""Checks of memory, traffic and graph building, by counters that a busy machine does not move."""
