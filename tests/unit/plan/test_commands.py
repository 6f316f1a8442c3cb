"""Whatever a rig says, its commands listen and write only in places of ours."""

from pathlib import Path

import pytest
from support import toml

from pytest_rig.agent.secrets import Secrets
from pytest_rig.config.load import parse_config
from pytest_rig.llama import paths
from pytest_rig.llama.flags import Flags
from pytest_rig.plan import commands
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.plan.listening import production_ports
from pytest_rig.plan.outputs import redirected_preset, scratch_name

BINDING = commands.Binding("program", "127.0.0.1", "1111", "/scratch", {})
ENDPOINTS = {"w1": "127.0.0.1:2222"}
ONE_WORKER = 'workers = [{ name = "w1" }]\n'


def launch(changes):
    text = toml(changes if "workers =" in changes else ONE_WORKER + changes)
    return resolve(parse_config(text, Path("/rigs/rigs.toml")).rig("t"), Request())


def server(changes):
    return commands.server_command(launch(changes), BINDING, ENDPOINTS)


@pytest.mark.parametrize(
    "changes",
    [
        'args = "--host 0.0.0.0 --port 8080"',
        'variants.candidate.args = "--port=8080 --host 0.0.0.0,::"',
        'server = { address = "0.0.0.0", port = 8080 }',
        'env = { LLAMA_ARG_HOST = "0.0.0.0", LLAMA_ARG_PORT = 8080, AIP_MODE = "PREDICTION", AIP_HTTP_PORT = 8080 }',
    ],
)
def test_the_server_never_listens_where_production_does(changes):
    command, plan = server(changes), launch(changes).server
    assert command.argv[1:5] == ["--host", "127.0.0.1", "--port", "1111"]
    assert "0.0.0.0" not in str(command)
    assert "8080" not in str(command)
    assert (commands.remote_address(plan), commands.fixed_port(plan)) == (None, None)
    assert production_ports(launch(changes), None) == {8080}


@pytest.mark.parametrize(
    ("keys", "address"),
    [
        ('args = "-H 0.0.0.0 -p 50052"', None),
        ('address = "192.0.2.1", port = 50052, all_interfaces = true', None),
        ('host = "far", address = "192.0.2.1", port = 50052, all_interfaces = true', "192.0.2.1"),
        ('host = "far", address = "192.0.2.1", args = "--host 0.0.0.0 --port 50052"', "192.0.2.1"),
        ('host = "far", args = "-H 192.0.2.1 -p 50052"', "192.0.2.1"),
    ],
)
def test_only_a_worker_on_another_host_leaves_loopback(keys, address):
    (worker,) = launch(f'workers = [{{ name = "w1", {keys} }}]').workers
    assert (commands.remote_address(worker), commands.fixed_port(worker)) == (address, None)
    assert commands.worker_command(worker, BINDING).argv[1:] == ["-H", "127.0.0.1", "-p", "1111", "-t", "1"]


def test_no_host_is_not_taken_for_an_address():
    assert "--no-host" in server('args = "--no-host"\nvariants.candidate.args = "--host 0.0.0.0"').argv


@pytest.mark.parametrize("rpc", ['args = "--rpc localhost:50052"', 'env.LLAMA_ARG_RPC = "127.0.0.1:50052"'])
def test_the_server_is_aimed_at_our_worker_and_not_at_productions(rpc):
    more = 'server.args = "-ot a=RPC0[127.0.0.1:50052],b=RPC0[127.0.0.1:500521]"'
    command = server(f'workers = [{{ name = "w1", port = 50052 }}]\n{rpc}\n{more}')
    flags = Flags.parse(command.argv[1:])
    assert flags.value("--rpc") == "127.0.0.1:2222"
    assert flags.value("-ot") == "a=RPC0[127.0.0.1:2222],b=RPC0[127.0.0.1:500521]"
    assert "LLAMA_ARG_RPC" not in command.env


@pytest.mark.parametrize("flag", [*paths.WRITTEN, *paths.WRITTEN_IN, "-lcd", "--log_file"])
def test_a_flag_that_writes_points_into_the_scratch_folder(flag):
    changes = f'args = "{flag} /production/it"'
    command = server(changes)
    assert Flags.parse(command.argv[1:]).value(flag).startswith("/scratch")
    assert "/production" not in str(command)
    assert flag not in commands.model_flags(launch(changes), ENDPOINTS)


@pytest.mark.parametrize("name", [*paths.VARIABLES_WRITTEN, *paths.VARIABLES_WRITTEN_IN])
def test_so_does_a_variable(name):
    assert server(f'env.{name} = "it"').env[name].startswith("/scratch")


def test_a_variable_that_only_switches_something_is_left_alone():
    assert server('env.GGML_OPENCL_KERNEL_CACHE_DIR = "off"').env["GGML_OPENCL_KERNEL_CACHE_DIR"] == "off"


def test_each_worker_has_a_cache_of_its_own():
    found = launch('worker_args = "-c"\nenv.LLAMA_CACHE = "/production"\nworkers = [{ name = "a" }, { name = "b" }]')
    caches = [commands.worker_command(worker, BINDING).env["LLAMA_CACHE"] for worker in found.workers]
    assert caches == ["/scratch/cache-of-a", "/scratch/cache-of-b"]


def test_a_model_from_a_hub_is_read_from_its_cache_and_not_fetched():
    assert "--offline" in server('args = "-hfd someone/draft"').argv
    assert "--offline" not in server("").argv


def test_a_presets_paths_are_redirected_in_every_spelling():
    lines = ["[a]", "log-file = /p/a.log ; why", "  lcd=/p/cache", "LLAMA_ARG_LOG_FILE = /p/b.log", "model = /p/m.gguf"]
    assert redirected_preset("\n".join([*lines, "slot-save-path = /p"]), "/s").splitlines() == [
        "[a]",
        f"log-file = /s/{scratch_name('/p/a.log')}; why",
        f"  lcd=/s/{scratch_name('/p/cache')}",
        f"LLAMA_ARG_LOG_FILE = /s/{scratch_name('/p/b.log')}",
        "model = /p/m.gguf",
        "slot-save-path = /s",
    ]


def test_files_of_one_name_in_two_folders_stay_apart():
    assert scratch_name("/a/cache") != scratch_name("/b/cache")


@pytest.mark.parametrize("name", ["LLAMA_LOG_FILE", "LLAMA_ARG_SLOT_SAVE_PATH", "LLAMA_MOE_CACHE_TRACE"])
def test_the_writing_variables_of_older_and_newer_builds_are_redirected(name):
    assert server(f'env.{name} = "/production/it"').env[name].startswith("/scratch")


def test_so_is_an_older_builds_log_in_a_preset():
    assert redirected_preset("LLAMA_LOG_FILE = /p/a.log", "/s") == f"LLAMA_LOG_FILE = /s/{scratch_name('/p/a.log')}"


@pytest.mark.parametrize(
    "changes",
    ['args = "--connect --connect-code abc"', 'env = { LLAMA_ARG_CONNECT = 1, LLAMA_ARG_CONNECT_CODE = "abc" }'],
)
def test_productions_tunnel_is_not_opened_and_its_code_is_a_secret(changes):
    assert "connect" not in str(server(changes)).lower()
    process = launch(changes).server
    as_written = commands.Command("server", None, process.flags.argv, process.env)
    assert "abc" not in str(as_written.masked(Secrets()))
