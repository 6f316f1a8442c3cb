"""Checks that two launches give the same answers and save the same state."""
