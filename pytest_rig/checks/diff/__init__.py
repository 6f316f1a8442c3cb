"""Sends the same requests to two builds, and reports how their replies differ."""
