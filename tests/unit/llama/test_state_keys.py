"""The first layer's keys are found in a saved slot, whichever header the build writes."""

import struct

import numpy as np
import pytest

from pytest_rig.llama.state_file import first_keys

TOKENS = 50
KEYS = np.random.default_rng(1).normal(size=(TOKENS, 64)).astype(np.float16)


def state(further_fields, keys=KEYS):
    cells = b"".join(struct.pack("<III", position, 1, 0) for position in range(TOKENS))
    header = b"qsgg" + struct.pack(f"<II{TOKENS}I", 3, TOKENS, *range(TOKENS)) + cells + struct.pack("<II", 0, 2)
    tensor = struct.pack("<IQ", 1, 128) + keys.tobytes()
    return header + struct.pack(f"<{len(further_fields)}I", *further_fields) + tensor + tensor


def keys_in(data):
    return first_keys(lambda offset, size: data[offset : offset + size], TOKENS)


@pytest.mark.parametrize("further_fields", [(), (0, 0), (64, 64)], ids=["version 3", "version 4", "rotated"])
def test_the_keys_are_found(further_fields):
    assert np.array_equal(keys_in(state(further_fields)), KEYS)


def test_a_state_without_a_row_for_each_token_has_none():
    assert keys_in(state((), KEYS[:1])) is None
