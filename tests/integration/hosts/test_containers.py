"""Builds that are images, under a real engine. Scripts in front of it give it the habits of other engines."""

import json
import os
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest
from images import ENGINE, HAS_ENGINE, containers_under, image, server_only
from support import ending, eventually, is_alive

from pytest_rig import provision
from pytest_rig.agent.linux import containers, procfs
from pytest_rig.config.load import parse_config
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama import programs

pytestmark = pytest.mark.skipif(not HAS_ENGINE, reason="podman is not installed; see .ci/install-hosts")

ALONE = 'workers = []\nunset = "-ts"\n'


@pytest.fixture
def contained(sandbox):
    yield f'server.image.candidate = "{image()}"\ncontainers.engine = "{ENGINE}"\n'
    eventually(lambda: not containers_under(sandbox))


def test_a_crash_has_its_signal_and_the_floor_kills_a_container(contained, bench):
    made = bench(ALONE + contained)
    server = made.serve()
    os.kill(server.pid, signal.SIGKILL)
    finding = ending(server.complete, "Hello")
    assert (finding.cause, "SIGKILL" in finding.message) == ("server-died", True)

    server = made.rig.serve(made.rig.plan(), fresh=True)
    made.session.hosts.links[None].agent.disarm()
    made.session.hosts.links[None].agent.arm(
        {"host": made.session.hosts.links[None].agent.readings()["host"] - (200 << 20)}
    )
    hog = [bytearray(b"x") * (100 << 20)]
    while is_alive(server.pid) and len(hog) < 40:
        hog.append(bytearray(b"x") * (100 << 20))
    eventually(lambda: not is_alive(server.pid))
    assert ending(server.complete, "Hello").cause == "floor-breached"


def test_a_kill_at_the_containers_memory_limit_is_named(contained, bench):
    made = bench(ALONE + contained + 'args = "-c 131072"\ncontainers.args = "--memory 96m"')
    finding = ending(made.serve)
    assert (finding.cause, finding.process) == ("out-of-memory", "server")
    assert "memory limit" in finding.message


@pytest.mark.parametrize(
    ("rig", "cause", "said"),
    [
        (
            f'server.image.candidate = "localhost/absent:1"\ncontainers.engine = "{ENGINE}"',
            "wrong-build",
            "has no image",
        ),
        (
            'server.image.candidate = "localhost/absent:1"\ncontainers.engine = "nodman"',
            "rig-unfit",
            "is not installed",
        ),
        ('IMAGE\ncontainers.args = "--no-such-option"', "rig-unfit", "unknown flag: --no-such-option"),
        ('IMAGE\ncontainers.args = "--device /dev/absent"', "rig-unfit", "/dev/absent"),
    ],
)
def test_what_is_missing_is_named_before_anything_boots(contained, bench, rig, cause, said):
    made = bench(ALONE + rig.replace("IMAGE", contained))
    finding = ending(made.serve)
    assert (finding.cause, said in finding.message, made.session.boots) == (cause, True, [])


def test_an_engine_that_does_not_answer_has_not_removed_a_container():
    assert not containers.remove_container({"engine": "false", "is_podman": True, "name": "pytest-rig-none"})
    assert containers.remove_container({"engine": ENGINE, "is_podman": "podman" in ENGINE, "name": "pytest-rig-none"})


def test_a_variant_has_one_build_and_a_container_stays_ours(tmp_path):
    with pytest.raises(InputError, match="take --name out"):
        parse_config('[rigs.a]\nmodel = "m"\ncontainers.args = "--name=llama"', tmp_path / "rigs.toml")
    with pytest.raises(InputError, match="takes the place of `bin`"):
        parse_config('[rigs.a]\nmodel = "m"\nvariants.candidate = { bin = "b", image = "i" }', tmp_path / "rigs.toml")


def behind(script, folder):
    """The lines of a rig whose engine is the real one, with this script in front of its `run`."""
    path = folder / "engine"
    others = f'case " $* " in *" run "*) ;; *) exec {ENGINE} "$@";; esac'
    path.write_text(f"#!/bin/bash\n{others}\nENGINE={ENGINE}\n{textwrap.dedent(script)}\n")
    path.chmod(0o755)
    return f'{ALONE}server.image.candidate = "{image()}"\ncontainers.engine = "{path}"\n'


# What Docker's client writes after its own errors, from version 28 on.
DOCKER_28 = """
    $ENGINE "$@"; status=$?
    if ((status >= 125 && status <= 127)); then printf "\\nRun 'docker run --help' for more information\\n" >&2; fi
    exit $status
"""


def test_a_tool_that_the_image_lacks_is_only_missing(contained, bench, sandbox):
    made = bench(behind(DOCKER_28, sandbox))
    server = made.serve()
    launcher = made.session.hosts.programs.launcher(server.launch.server)
    assert launcher.find(["test-backend-ops"]) is None
    assert launcher.find(programs.WORKER) == "/app/ggml-rpc-server"


def test_an_engine_that_fails_at_the_boot_is_not_blamed_on_the_build(contained, bench, sandbox):
    script = """
        case " $* " in *" --port "*)
            echo 'docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]]'
            printf "\\nRun 'docker run --help' for more information\\n"
            exit 125
        esac
        exec $ENGINE "$@"
    """
    finding = ending(bench(behind(script, sandbox)).serve)
    assert (finding.cause, finding.blameless) == ("rig-unfit", True)
    assert "could not select device driver" in finding.message
    assert "NVIDIA Container Toolkit" in finding.fix


# Rootless Docker before 29.5 takes --network=host for the network of its daemon, which is not the host's.
OWN_NETWORK = 'exec $ENGINE "${@/--network=host/--network=none}"'
# A snap finds nothing at a path outside the folders that it shares with the host, or another file.
NO_MODEL = 'exec $ENGINE "${@/source=MODEL/source=/absent/model.gguf}"'
OTHER_MODEL = 'exec $ENGINE "${@/source=MODEL/source=/etc/passwd}"'
OTHER_SCRATCH = 'exec $ENGINE "${@/source=$TMPDIR\\/pytest-rig-*,target/source=$TMPDIR,target}"'
# The processes of an engine in a virtual machine cannot be found by their mark.
ELSEWHERE = 'exec env -u PYTEST_RIG_PROCESS $ENGINE "$@"'


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (OWN_NETWORK, "does not give a container this host's network; rootless Docker"),
        (NO_MODEL, "Docker from a snap"),
        (OTHER_MODEL, "does not show a container this host's MODEL"),
        (OTHER_SCRATCH, "TMPDIR moves our scratch folder"),
        (ELSEWHERE, "cannot be found on this host"),
    ],
    ids=["own network", "no model", "other model", "other scratch", "elsewhere"],
)
@pytest.mark.sampled(2)
def test_a_container_that_is_cut_off_is_found_by_preflight(contained, bench, sandbox, script, said):
    model = str(provision.builtin_model("tiny"))
    made = bench(behind(script.replace("MODEL", model.replace("/", "\\/")), sandbox))
    finding = ending(lambda: made.session.inspect().passed())
    assert finding.cause == "rig-unfit"
    assert said.replace("MODEL", model) in finding.message


def test_variables_arrive_whole_and_compiled_kernels_outlast_a_container(contained, bench, sandbox):
    # A snap may not open a file in /var/tmp, and anyone may read a command line.
    script = """
        case "$*" in *--env-file=$TMPDIR*|*hush*) exit 125;; esac
        exec $ENGINE "$@"
    """
    wanted = {"LINES": "hush\nhush", "RETURN": "hush\r", "LONG": "hush" * 20_000, "PLAIN": ' "hush" #'}
    variables = "".join(f"env.{name} = {json.dumps(value)}\n" for name, value in wanted.items())
    made = bench(behind(script, sandbox) + variables + 'env.CUDA_CACHE_PATH = "/root/.nv"')
    first = made.serve()
    env = procfs.environment(first.pid)
    assert {name: env[name] for name in wanted} == wanted
    Path(f"/proc/{first.pid}/root{env['CUDA_CACHE_PATH']}/kernel").write_text("compiled")
    made.session.release()

    second = bench(ALONE + contained).serve()
    cache = procfs.environment(second.pid)["CUDA_CACHE_PATH"]
    assert Path(f"/proc/{second.pid}/root{cache}/kernel").read_text() == "compiled"


def test_relative_paths_in_a_variable_are_found_in_the_container(contained, bench, sandbox):
    (sandbox / "own.jinja").write_text("own:{% for m in messages %}{{ m.content }}{% endfor %}")
    server = bench(ALONE + contained + 'env.LLAMA_ARG_CHAT_TEMPLATE_FILE = "own.jinja"').serve()
    assert server.apply_template([{"role": "user", "content": "Hi"}]) == "own:Hi"


@pytest.mark.parametrize("kind", ["bin", "image"])
def test_a_server_that_only_lists_rpc_is_found_by_preflight(contained, bench, sandbox, kind):
    folder = server_only(sandbox / "server-only")
    assert "--rpc" in subprocess.run([folder / "llama-server", "--help"], capture_output=True, text=True).stdout
    build = image("server-only", folder) if kind == "image" else folder
    made = bench(f'server.{kind}.candidate = "{build}"\ncontainers.engine = "{ENGINE}"')
    finding = ending(lambda: made.session.inspect().passed())
    assert (finding.cause, finding.key, finding.variant) == ("bad-argument", "flag[--rpc]", "candidate")
    assert "built without RPC" in finding.message


def test_a_server_with_rpc_needs_no_worker_beside_it(bench, sandbox, llama_bin):
    (sandbox / "bin").mkdir()
    (sandbox / "bin/llama-server").symlink_to(llama_bin / "llama-server")
    assert bench(f'server.bin.candidate = "{sandbox}/bin"').serve().complete("Hello", n_predict=2)


@pytest.mark.parametrize(
    "answer", ["No such container: pytest-rig-1", "removal of container pytest-rig-1 is already in progress"]
)
def test_a_container_that_docker_is_still_creating_or_removing_is_waited_for(tmp_path, answer):
    (tmp_path / "docker").write_text(
        f"#!/bin/sh\ncd {tmp_path}\n"
        f"if mkdir asked; then echo 'Error response from daemon: {answer}' >&2; exit 1; fi\n"
        "touch removed; echo pytest-rig-1\n"
    )
    (tmp_path / "docker").chmod(0o755)
    assert containers.remove_container({"engine": str(tmp_path / "docker"), "is_podman": False, "name": "pytest-rig-1"})
    assert (tmp_path / "removed").exists()


def test_a_monitor_that_podman_has_forgotten_goes_with_its_container():
    names = [f"pytest-rig-{os.getpid()}-1", f"pytest-rig-{os.getpid()}-10"]
    ours, other = (
        subprocess.Popen(
            ["conmon", "-c", "read line", "-n", name], executable="sh", stdin=subprocess.PIPE, start_new_session=True
        )
        for name in names
    )
    with ours, other:
        eventually(lambda: procfs.read(f"/proc/{ours.pid}/cmdline") and procfs.read(f"/proc/{other.pid}/cmdline"))
        assert containers.remove_container({"engine": "true", "is_podman": True, "name": names[0]})
        assert (ours.poll(), other.poll()) == (-signal.SIGKILL, None)
