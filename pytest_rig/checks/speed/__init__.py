"""Checks of speed: two launches against each other, or one along a flag's values."""
