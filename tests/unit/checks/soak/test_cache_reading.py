"""The size of the host cache, as the soak reads it from the log."""

from pytest_rig.llama.reading import Reading


def test_a_cache_is_excused_only_up_to_its_limit():
    reading = Reading()
    for size, excused in (("12.500", 12.5), ("900,250", 64)):
        reading.feed(f"srv update:  - cache state: 3 prompts, {size} MiB (limits: 64.000 MiB, 8192 tokens, 9000 est)")
        assert reading.host_cache_mib == excused
