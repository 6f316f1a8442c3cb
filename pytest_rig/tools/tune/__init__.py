"""Searches for a better launch: the largest context, the best split, the fastest flags."""
