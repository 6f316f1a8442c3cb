"""What a boot took, from readings of free memory."""

from pytest_rig.tools.tune.room import MemoryMeter


def test_what_other_programs_take_meanwhile_is_not_the_launchs():
    scale = object.__new__(MemoryMeter)
    vars(scale).update(
        floors={"host": 1000}, idle={"host": 9000}, _given_by_drivers=set(), settle=lambda: {"host": 8300}
    )
    readings = {"host": 9000}, {"host": 7000}, {"host": 7800}
    assert scale.taken(*readings, {"host": (500, 0)}) == {"host": 500}
    assert scale.taken(*readings, {"host": (20, 0)}) == {"host": 500}  # a child of the process holds it
    assert scale.taken(*readings, {"host": (500, 4000)}) == {"host": 3500}  # mapped weights beyond the floor
