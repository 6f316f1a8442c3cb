"""Checks of a router, which starts one server for each model."""
