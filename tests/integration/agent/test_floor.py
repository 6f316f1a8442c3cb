"""The floor: real host memory, and cards through a stand-in for NVML."""

import pytest
from faults import ON_A_CARD
from services import free_mib, running
from support import ending, eventually, is_alive

from pytest_rig import Cause, InputError, Verdict, multiturn
from pytest_rig.runtime.ceilings import memory_result


def test_below_the_floor_nothing_boots(bench):
    b = bench('floor = "1000 TiB"')
    finding = ending(b.serve)
    assert (finding.cause, finding.verdict) == (Cause.FLOOR_BREACHED, Verdict.ERROR)
    assert b.session.boots[0].commands == []


def test_host_memory_is_guarded_on_a_gpu_rig_too(bench, cards):
    b = bench('host_floor = "1000 TiB"\nserver.gpu = 0\nworkers = []')
    assert "host has" in ending(b.serve).message


def test_after_a_breach_the_next_launch_boots_once_memory_is_back(bench, cards):
    b = bench(ON_A_CARD)
    server = b.serve()
    cards.set(free_mib=1)
    eventually(lambda: not is_alive(server.pid))
    breach = ending(server.complete, "Go")
    assert (breach.cause, breach.key) == (Cause.FLOOR_BREACHED, "floor[gpu0]")
    assert ending(b.serve).verdict is Verdict.ERROR
    cards.set(free_mib=9000)
    assert b.serve().complete("Go", 2).generated == 2


@pytest.mark.parametrize(("state", "words"), [("lost", "GPU is lost"), ("hangs", "no answer for 5 s")])
def test_a_sensor_that_fails_is_never_safe(bench, cards, state, words):
    b = bench(ON_A_CARD)
    server = b.serve()
    cards.set(state=state)
    eventually(lambda: not is_alive(server.pid))
    finding = ending(server.complete, "Go")
    assert (finding.cause, finding.verdict) == (Cause.FLOOR_UNMEASURABLE, Verdict.ERROR)
    assert words in finding.message
    assert ending(b.serve).cause is Cause.FLOOR_UNMEASURABLE


def test_a_driver_that_hangs_from_the_start_is_refused_by_preflight(bench, cards):
    cards.set(state="hangs")
    finding = ending(bench(ON_A_CARD + 'timeouts.sensor = "0.1 s"').serve)
    assert (finding.cause, "no answer" in finding.message) == (Cause.FLOOR_UNMEASURABLE, True)


def test_slow_readings_do_not_hold_up_the_floor(bench, cards):
    b = bench(ON_A_CARD)
    server = b.serve()
    cards.set(slow=3600)
    b.session.hosts.sample()  # its slow readings now hang for good
    cards.set(free_mib=1)
    eventually(lambda: not is_alive(server.pid))
    assert ending(server.complete, "Go").cause is Cause.FLOOR_BREACHED


def test_a_card_with_no_memory_of_its_own_is_guarded_as_host_memory(bench, cards):
    cards.set(state="unified", milliwatts=30000)
    b = bench(ON_A_CARD)
    b.serve()
    b.session.hosts.sample()
    assert list(b.session.hosts.telemetry.latest) == ["host"]
    assert b.session.hosts.telemetry.latest["host"]["power"] == 30
    assert ending(b.serve, floor="1000 TiB").message.startswith("host has")


def test_a_cell_may_set_a_floor_of_zero_and_says_so(bench, cards):
    cards.set(free_mib=0)
    b = bench(ON_A_CARD + "cells.over.floor = 0\nworkers = [{ name = 'w1' }, { name = 'w2' }]")
    assert ending(b.serve).cause is Cause.FLOOR_BREACHED
    server = b.serve(cell="over")
    assert "gpu0 has a floor of 0: only the host floor and the collapse bar guard it" in server.deployment.notes
    b.session.hosts.sample()
    assert b.session.hosts.telemetry.latest["host"]["floor"] == 256 << 20


def test_a_full_card_is_no_breach_under_managed_memory_and_a_full_host_is(bench, cards):
    cards.set(free_mib=0)
    b = bench(ON_A_CARD + "env.GGML_CUDA_ENABLE_UNIFIED_MEMORY = 1")
    assert "as its memory is managed" in b.serve().deployment.notes[0]
    assert ending(b.serve, host_floor="1000 TiB").message.startswith("host has")
    assert ending(b.serve, unset="GGML_CUDA_ENABLE_UNIFIED_MEMORY").message.startswith("gpu0 has")


def test_what_the_driver_reserves_is_not_counted_as_used(bench, cards):
    cards.set(free_mib=15000, reserved_mib=384)
    b = bench(ON_A_CARD)
    b.serve()
    window = b.session.hosts.telemetry.open()
    b.session.hosts.sample()
    assert window.metrics()["peak_used_mib[gpu0]"].value == 16384 - 384 - 15000


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_a_variable_may_not_move_a_process_off_the_card_that_is_guarded(bench, variable):
    with pytest.raises(InputError, match=f"decides which card is guarded; remove {variable}"):
        bench(ON_A_CARD + f"env.{variable} = 1")


def test_a_launch_predicted_to_breach_is_refused_before_it_loads(bench):
    b = bench(f'predict = true\nfloor = "{free_mib() - 3072} MiB"')
    finding = ending(b.serve, args="-c 4000000")  # about 8 GiB of KV cache
    assert (finding.cause, finding.verdict) == (Cause.FLOOR_BREACHED, Verdict.ERROR)
    assert "predicted to take 7.6" in finding.message
    assert [command.process for command in b.session.boots[0].commands] == ["w1", "w2"]
    assert b.serve().deployment.notes == []


def test_prediction_only_warns_where_it_cannot_know(bench):
    b = bench(f'predict = true\nfloor = "{free_mib() - 3072} MiB"')
    with b.rig.workers_only(b.rig.plan(args="-c 4000000 --kv-stream-stage-mib 64")) as deployment:
        assert "not refused, since llama-fit-params knows nothing of --kv-stream-stage-mib" in deployment.notes[0]


def test_telemetry_is_kept_by_test_and_device_and_held_against_the_ceilings(bench, cards):
    cards.set(utilisation=80, milliwatts=150_000, millijoules=1000, temperature=61, throttle=0, clients=[1])
    b = bench(
        'server = { gpu = "5060", args = "-dev RPC0,RPC1", ceiling = "12 GiB" }\n'
        'workers = [{ name = "w1", ceiling = "1 MiB" }, { name = "w2", ceiling = "8 GiB" }]'
    )
    server, hosts = b.serve(), b.session.hosts
    window = hosts.telemetry.open()
    hosts.sample()
    cards.set(free_mib=2000, millijoules=9000, throttle=0x40, xids=[79], clients=[1, 2])
    eventually(lambda: hosts.links[None].agent.readings()["gpu0"] == 2000 << 20)
    cards.set(free_mib=15000)
    server.complete("Go", 16, ignore_eos=True)
    eventually(lambda: hosts.sample() or "xid_events[gpu0]" in window.metrics() and window.xids)  # noqa: RUF021
    result = memory_result(hosts, window, b.test)
    figures = {"least_free_mib": 2000, "peak_used_mib": 14384, "utilisation": 80, "power": 150, "temperature": 61}
    figures |= {"energy_per_token": 0.5, "xid_events": 1, "foreign_gpu_processes": 1}
    assert {name: result[f"{name}[gpu0]"] for name in figures} == figures
    assert result["throttled_samples[gpu0]"] >= 1
    assert result["rss_mib[w1]"] > 1
    assert {"pinned_mib[server]", "swap_growth_mib[host]"} <= result.metrics.keys()
    assert result.notes == ["gpu0 reported Xid 79"]
    assert sorted((finding.cause, finding.process) for finding in b.judge.rule(result, {})) == [
        (Cause.BAR_MISSED, "server"),
        (Cause.BAR_MISSED, "w1"),
    ]


def test_a_breach_during_a_scenario_ends_all_its_conversations(bench, cards):
    server = bench(ON_A_CARD).serve()

    def breach_after_a_turn(_):
        cards.set(free_mib=5)
        eventually(lambda: not is_alive(server.pid))

    server.test.say = breach_after_a_turn
    assert ending(multiturn, server, turns=5).cause is Cause.FLOOR_BREACHED


def test_a_bystander_survives_a_breach(bench, cards):
    with running("sleep", "60") as bystander:
        server = bench(ON_A_CARD).serve()
        cards.set(free_mib=5)
        eventually(lambda: not is_alive(server.pid))
        assert bystander.poll() is None
