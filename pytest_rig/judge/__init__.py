"""Bars, A/B statistics and gate verdicts, as pure functions."""
