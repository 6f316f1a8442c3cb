"""Checks that a server neither grows nor slows under mixed traffic."""
