"""Checks that the build which runs is the one that was meant, with its features at work."""
