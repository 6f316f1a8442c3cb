"""Hooks and fixtures for the tests in rigtests/. pytest-rig itself loads through its entry point."""

collect_ignore = ["rig-runs"]
