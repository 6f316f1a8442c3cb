"""The tables that gate_perf, gate_quality and gate_modes read."""

from __future__ import annotations

from pytest_rig.config.fields import Limit, Table


class Perf(Table):
    margin: Limit = 0.05


class Quality(Table):
    text: str | None = None


class Mode(Table):
    description: str = ""
