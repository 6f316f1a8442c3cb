"""What the owner is told about an upgrade, from each build's facts."""

import pytest

from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags
from pytest_rig.runtime.changes import BuildFacts, upgrade

HELP = """\
-c,    --ctx-size N                     size of the prompt context (default: {})
--old-flag                              {}
--unused N                              {}
"""


def build(name, rpc="7.0.0", state=3, usage=("4096", "helps", "helps"), args="--old-flag"):
    return BuildFacts(name, [name], Abilities(HELP.format(*usage)), Flags.parse(args.split()), rpc, state)


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ({"rpc": "10.0.2"}, "from 7.0.0 to 10.0.2: the server and every worker must be upgraded together"),
        ({"rpc": "7.1.0"}, "upgrade the server before its workers"),
        ({"state": 4}, "from version 3 to 4: slots saved by the baseline no longer load"),
        ({"state": None}, "is not known"),
        ({"usage": ("0", "helps", "helps")}, "--ctx-size from 4096 to 0"),
        ({"usage": ("4096", "the argument has been removed", "helps")}, "launch that are gone: --old-flag"),
        ({"usage": ("4096", "helps", "the argument has been removed")}, "does not use: --unused"),
    ],
)
def test_each_change_is_told_to_the_owner(new, words):
    (change,) = upgrade(build("a"), build("b", **new))["changes"]
    assert words in change


def test_one_build_is_no_upgrade_and_a_default_that_the_launch_sets_is_no_change():
    assert upgrade(build("a"), build("a", state=4)) == {}
    assert upgrade(build("a"), build("b", usage=("0", "helps", "helps"), args="-c 512"))["changes"] == []


PORT_HELP = """\
--port PORT                             port to listen (default: {})
                                        (env: LLAMA_ARG_PORT)
-fk,   --fork-knob, --no-fork-knob      a fork's own (default: {})
                                        (env: {})
"""


def changes(old_help, new_help, args="", variables=()):
    def facts(name, usage):
        abilities = Abilities(PORT_HELP.format(*usage))
        return BuildFacts(name, [name], abilities, Flags.parse(args.split()), None, 3, frozenset(variables))

    return upgrade(facts("a", old_help), facts("b", new_help))["changes"]


@pytest.mark.parametrize(
    ("args", "variables"),
    [("-fk", []), ("--no-fork-knob", []), ("", ["LLAMA_ARG_KNOB"]), ("", ["LLAMA_ARG_NO_KNOB"])],
)
def test_a_default_is_not_relied_on_where_an_alias_or_a_variable_sets_the_flag(args, variables):
    helps = (8080, "on", "LLAMA_ARG_KNOB"), (8080, "off", "LLAMA_ARG_KNOB")
    assert changes(*helps) == ["defaults that this launch relies on change: --fork-knob from on to off"]
    assert changes(*helps, args, variables) == []


def test_a_variable_that_the_new_build_no_longer_reads_is_told():
    told = changes((8080, "on", "LLAMA_ARG_KNOB"), (8080, "on", "LLAMA_ARG_DIAL"), variables=["LLAMA_ARG_KNOB"])
    assert told == ["variables of the baseline's launch that are gone: LLAMA_ARG_KNOB"]
