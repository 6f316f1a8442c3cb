"""Finds the commit that broke a gate."""
