"""A withheld log still shows what kind of trouble a process has, and none of its words."""

import pytest

from pytest_rig.agent.secrets import Secrets
from pytest_rig.config.protocol import Logs
from pytest_rig.core.outcomes import Cause
from pytest_rig.hosts.log import WITHHELD, Log


@pytest.mark.parametrize("prefix", ["", "[40001] "], ids=["plain", "router"])
def test_nothing_that_comes_later_can_be_read(tmp_path, prefix):
    log = Log(tmp_path / "server.log", Logs(), Secrets(), 0)
    if prefix:
        log.served = "m"
        log.add("srv  load: spawning server instance with name=m on port 40001\n", 0)
    log.add(f"{prefix}main: model loaded\n{prefix}half a li", 0)
    log.withhold()
    for line in (
        "ne, quokka",
        "no FlashAttention vector kernel compiled for K/V types quokka-quokka",
        "ggml-quokka.cpp:12: GGML_ASSERT(quokka) failed",
    ):
        log.add(f"{line}\n{prefix}", 1)
    log.add("quokka, with no line end", 2)
    assert "quokka" not in log.text
    log.end(3)

    reading = log.reading
    assert [sign.cause for sign in reading.signs if sign.kind.crash] == [Cause.SERVER_DIED]
    assert reading.crash_line == WITHHELD
    assert "quokka" not in f"{log.path.read_text()} {vars(reading)} {reading.signs}"
    assert "model loaded" in log
