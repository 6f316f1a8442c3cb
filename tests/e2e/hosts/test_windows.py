"""A Windows host: Wine behind a real sshd, with cmd.exe as the login shell.

The tests with real llama.cpp programs run once `python benchmarks/windows_build.py` has built them.
"""

import shutil
import signal
import sys

import pytest
import wine
from needs import net_fixture, require  # noqa: F401
from support import REPOSITORY, ending, eventually

from pytest_rig import provision
from pytest_rig.core.outcomes import Cause
from pytest_rig.llama.client import Client
from pytest_rig.plan.commands import Command
from pytest_rig.runtime.diagnosis import diagnose

PROGRAM = wine.seen(REPOSITORY / "tests/fakes/program.py")
FOLDER = "llama \u00e9\u4e16"
BIN, MODEL = f"F:\\{FOLDER}\\bin", f"F:\\{FOLDER}\\my model.gguf"


@pytest.fixture
def pc(net):
    require(wine.lack())
    return wine.Host(net, "pc")


@pytest.fixture(scope="session")
def windows_bin():
    if not (folder := provision.cache_dir() / f"llama.cpp-{provision.PINNED_COMMIT}-windows").exists():
        pytest.skip("needs the Windows build; run benchmarks/windows_build.py")
    return folder


@pytest.fixture
def llama_pc(windows_bin, pc):
    shutil.copytree(windows_bin, pc.drive / FOLDER / "bin")
    shutil.copy(provision.builtin_model("tiny-recall"), pc.drive / FOLDER / "my model.gguf")
    return pc


def rig(net, server="", workers="", link="30 s"):
    return f"""
        ssh_args = ["-F", "{net.ssh_config}"]
        args = "-ts 1"
        timeouts = {{ link = "{link}", drain = "10 s", restore = "60 s", stop = "10 s" }}
        server = {{ {server} }}
        workers = [{workers}]
    """


ON_PC = f"host = 'pc', bin = {{ baseline = '{BIN}', candidate = '{BIN}' }}"


def windows_head(net, **options):
    return rig(net, ON_PC, "{ name = 'w' }", **options) + f"model = '{MODEL}'\n"


def windows_worker(net, **options):
    return rig(net, "", f"{{ name = 'w', {ON_PC} }}", **options) + "model = 'builtin:tiny-recall'\n"


def test_python_is_found_and_a_missing_dll_a_crash_and_a_breach_are_named(net, pc, bench, sandbox):
    (folder := pc.drive / FOLDER / "bin").mkdir(parents=True)
    shutil.copy(wine.TEMPLATE / "python/python.exe", folder / "llama-server.exe")
    session = bench(rig(net, f"{ON_PC}, env.Path = 'F:\\'") + f"model = '{MODEL}'").session
    finding, hosts = ending(session.take), session.hosts
    assert finding.cause is Cause.WRONG_BUILD
    assert "0xC0000135 (a DLL was not found: python311.dll" in finding.message
    assert "if it needs PATH" in str(finding)

    link = hosts.connect("pc")
    assert link.facts["about"]["system"].startswith("Windows")
    dll = wine.PYTHON.replace("python.exe", "python311.dll")
    assert link.agent.symbols([dll], ["Py_Initialize", "Py_Initial", "CreateFileW"]) == ["Py_Initialize"]

    def start(*words):
        command = Command("server", "pc", [wine.PYTHON, "-S", PROGRAM, *words], link.facts["env"])
        return hosts.processes.start(command, sandbox / f"{words[0]}.log")

    eventually((crashing := start("crash")).exited.is_set)
    finding = diagnose(crashing, [], {})
    assert (finding.cause, finding.crashed) == (Cause.SERVER_DIED, True)
    assert finding.message == "server exited with status 0xC0000005 (an access violation)"

    link.agent.watch(hosts.devices.watch_list("pc"))
    link.agent.arm({"host@pc": 256 << 20})
    victim = start("listen", "9000")
    pc.set_free_memory(100)
    eventually(victim.exited.is_set)
    assert (hosts.alarm.finding.cause, "host@pc" in hosts.alarm.finding.message) == (Cause.FLOOR_BREACHED, True)


def test_a_python_whose_path_has_spaces_and_one_that_is_not_there(net, pc, bench):
    assert bench(rig(net, ON_PC) + f"python.pc = '{wine.PYTHON}'").session.hosts.connect("pc").agent.clock()
    finding = ending(bench(rig(net, ON_PC) + "python = 'snake'").session.hosts.connect, "pc")
    assert finding.message.startswith("pc: it has no snake; install Python")


@pytest.mark.parametrize("layout", [windows_head, windows_worker])
def test_smoke_and_an_a_b_pass(net, llama_pc, project, layout):
    project.rig(
        layout(net)
        + "predict = true\nbuild = { same_binaries = true, symbols = ['ggml_backend_rpc_init'] }\n"
        + "perf = { budget = '10 min', margin = 0.25 }\nquality.chunks = 1\n"
    )
    project.shipped_tests()
    gates = "smoke or gate_b or gate_r or gate_g or gate_cost or gate_quality or gate_perf"
    run = project.finish(project.start("rigtests", "-m", gates), timeout=1800)
    verdicts = run.record["rigs"]["t"]["gates"]
    assert (run.code, {verdicts[f"gate_{name}"] for name in ("b", "r", "g", "cost", "perf")}) == (0, {"pass"})
    eventually(lambda: not llama_pc.programs)


def test_a_worker_with_another_dll_is_skew(net, llama_pc, project):
    other = shutil.copytree(llama_pc.drive / FOLDER / "bin", llama_pc.drive / "other")
    with (other / "ggml-rpc.dll").open("ab") as file:
        file.write(b"\0")
    worker = "{ name = 'w', host = 'pc', bin = { baseline = 'F:/other', candidate = 'F:/other' } }"
    project.rig(rig(net, ON_PC, worker) + f"model = '{MODEL}'\nbuild.same_binaries = true")
    project.shipped_tests()
    run = project.run("rigtests", "-m", "gate_b")
    assert ("build-skew", "w") in [(test["cause"], test["process"]) for test in run.record["tests"]]
    assert "ggml-rpc.dll" in run.output


@pytest.mark.parametrize("victim", ["pytest", "link", "agent", "login", "memory"])
def test_whatever_is_killed_nothing_is_left_and_production_is_back(net, llama_pc, project, victim):
    start = f'start "" /b "{BIN}\\llama-server.exe" -m "{MODEL}" -t 1 -c 512 --host 0.0.0.0 --port 8080 --alias served'
    table = f"host = 'pc', health = 'http://127.0.0.1:8080/health', start = '{start}'"
    project.rig(windows_head(net) + f"production = {{ {table}, stop = 'taskkill /f /im llama-server.exe' }}")
    project.tests("""
        def test_it(llama_server):
            Path("serving").touch()
            while True:
                llama_server.complete("Hello", 4)
    """)
    llama_pc.start(start)
    eventually(is_up := Client(f"http://{llama_pc.address}:8080").is_healthy, 60)
    process = project.start("rigtests")
    eventually(lambda: (project.folder / "serving").exists() or process.poll() is not None, 180)
    assert not is_up()
    {
        "pytest": process.kill,
        "link": llama_pc.cut_link,
        "agent": lambda: llama_pc.signal("-c import sys;", signal.SIGKILL),
        "login": lambda: llama_pc.signal("windows_login.py", signal.SIGKILL),
        "memory": lambda: llama_pc.set_free_memory(100),
    }[victim]()
    run = project.finish(process)
    eventually(lambda: is_up() and len(llama_pc.programs) == 1, 120)
    assert "--alias served" in llama_pc.programs[0]
    assert not list(llama_pc.state.glob("*.journal"))
    if victim == "memory":
        assert (run.ending("test_it")[1], "host@pc" in run.test("test_it")["message"]) == ("floor-breached", True)


FILES = {
    "start.bat": f'@echo off\r\ncd /d "{BIN}"\r\nllama-server.exe -m "{MODEL}" ^\r\n'
                 '  -t 1 -c 4096 -ot "blk\\.(0|1)\\.ffn_up=CPU"\r\n',
    "start.ps1": f"$env:LLAMA_ARG_CTX_SIZE = '4096'\r\n& '{BIN}\\llama-server.exe' `\r\n  -m '{MODEL}' -t 1\r\n",
    "router.bat": f'"{BIN}\\llama-server.exe" --models-preset F:\\models.ini\r\n',
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_an_imported_file_runs_once_it_is_given_a_host(net, llama_pc, project, name):
    (project.folder / name).write_bytes(FILES[name].encode())
    (project.folder / "models.ini").write_bytes(f"[chat]\r\nmodel = {MODEL}\r\nc = 4096\r\nt = 1\r\n".encode())
    files = [name, *["models.ini"] * (name == "router.bat")]
    imported = project.finish(project.start_cli("import", *files, "--name=t", stderr=sys.stderr)).output
    given = f'[rigs.t]\nssh_args = ["-F", "{net.ssh_config}"]\nserver.host = "pc"\n'
    project.write("rigs.toml", imported.replace("[rigs.t]\n", given))
    project.shipped_tests()
    run = project.finish(project.start("rigtests", "-m", "smoke"), timeout=600)
    assert (run.code, run.record["rigs"]["t"]["gates"]["gate_r"]) == (0, "pass")
