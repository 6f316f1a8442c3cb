"""Builds that are images, under real podman. Docker's engine is absent, so only its command line is checked."""

import os
import signal

import pytest
from images import HAS_PODMAN, containers_under, image, podman
from support import ending, eventually, is_alive

from pytest_rig.agent.linux import containers
from pytest_rig.config.load import parse_config
from pytest_rig.core.outcomes import InputError

pytestmark = pytest.mark.skipif(not HAS_PODMAN, reason="podman is not installed; see .ci/install-hosts")

ALONE = 'workers = []\nunset = "-ts"\n'


@pytest.fixture
def contained(sandbox):
    yield f'server.image.candidate = "{image()}"\n'
    eventually(lambda: not containers_under(sandbox))


def test_a_server_and_its_workers_run_from_an_image_and_are_proven(project, contained):
    project.shipped_tests()
    project.write("my, template.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}")
    project.rig("""
        args = ["--chat-template-file", "my, template.jinja"]
        env.A_TOKEN = "hush-hush"
        build = { same_binaries = true, symbols = ["ggml_backend_rpc_start_server"], env = ["A_TOKEN"] }
    """)
    project.tests("""
        from pytest_rig.agent.linux import procfs

        @pytest.mark.gate_r
        def test_inside(llama_server):
            for process in (llama_server, *llama_server.workers):
                assert os.readlink(f"/proc/{process.pid}/exe").startswith("/app/")
                assert process.deployment.identity(process.name).image
            with pytest.raises(OSError, match="Read-only"):
                open(f"/proc/{llama_server.pid}/root{llama_server.launch.model}", "ab")
            assert not any(b"=hush-" in procfs.read(path) for path in Path("/proc").glob("[0-9]*/cmdline"))
    """)
    run = project.run(
        "-k", "inside or declared_build or holds_its_share or restored", f"--rig-candidate=image:{image()}"
    )
    assert (run.code, set(run.verdicts.values())) == (0, {"pass"})
    loaded = run.record["rigs"]["t"]["launches"][1]["files"]["w2"]
    assert loaded["image"]["digest"] == podman("image", "inspect", "--format", "{{.Digest}}", image()).strip()
    assert any(path.endswith(":/app/libggml-rpc.so.0.25.3") for path in loaded["sha256"])
    assert loaded["image"]["digest"][:19] in (run.folder / "summary.md").read_text()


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
        ('server.image.candidate = "localhost/absent:1"\ncontainers.engine = "podman"', "wrong-build", "has no image"),
        (
            'server.image.candidate = "localhost/absent:1"\ncontainers.engine = "nodman"',
            "rig-unfit",
            "is not installed",
        ),
        ('IMAGE\ncontainers.args = "--no-such-option"', "rig-unfit", "cannot run"),
    ],
)
def test_what_is_missing_is_named_before_anything_boots(contained, bench, rig, cause, said):
    made = bench(ALONE + rig.replace("IMAGE", contained))
    finding = ending(made.serve)
    assert (finding.cause, said in finding.message, made.session.boots) == (cause, True, [])


@pytest.mark.parametrize("victim", ["pytest", "agent", "client"])
@pytest.mark.sampled(2)
def test_no_container_outlives_the_run_and_others_are_left_alone(project, contained, victim):
    theirs = podman("create", "--label=pytest-rig", image()).strip()
    project.rig(ALONE + contained)
    project.tests(f"""
        def test_it(llama_server):
            link = llama_server.deployment.hosts.links[None]
            clients = Path(f"/proc/{{link.facts['pid']}}/task").glob("*/children")
            children = [int(pid) for path in clients for pid in path.read_text().split()]
            (client,) = (pid for pid in children if b"podman" in Path(f"/proc/{{pid}}/cmdline").read_bytes())
            Path("pid").write_text(str(llama_server.pid))
            os.kill({{"pytest": os.getpid(), "agent": link.facts["pid"], "client": client}}["{victim}"], signal.SIGKILL)
            time.sleep(0.5)
    """)
    try:
        assert project.run().code
        eventually(lambda: not is_alive(int((project.folder / "pid").read_text())))
        eventually(lambda: not containers_under(project.folder.parent))
        assert podman("container", "inspect", theirs)
    finally:
        podman("rm", theirs)


@pytest.mark.parametrize(
    ("is_podman", "wanted"),
    [
        (True, ["--device=nvidia.com/gpu=GPU-a", "--device=nvidia.com/gpu=GPU-b"]),
        (False, ["--gpus", '"device=GPU-a,GPU-b"']),
    ],
)
def test_gpus_are_passed_by_uuid(tmp_path, is_podman, wanted):
    facts = {"engine": "e", "is_podman": is_podman, "is_rootless": False, "id": "abc"}
    gpus = [{"vendor": "nvidia", "uuid": f"GPU-{each}"} for each in "ab"]
    spec = {"image": facts, "gpus": gpus, "mounts": {}, "args": []}
    line = containers.run_line(spec, "n", ["/app/x", "-c", "1"], {}, str(tmp_path / "env"))
    assert " ".join(wanted) in " ".join(line)
    assert line[-4:] == ["--entrypoint=/app/x", "abc", "-c", "1"]


def test_an_engine_that_does_not_answer_has_not_removed_a_container():
    assert not containers.remove_container({"engine": "false", "is_podman": True, "name": "pytest-rig-none"})
    assert containers.remove_container({"engine": "podman", "is_podman": True, "name": "pytest-rig-none"})


def test_a_variant_has_one_build_and_a_container_stays_ours(tmp_path):
    with pytest.raises(InputError, match="take --name out"):
        parse_config('[rigs.a]\nmodel = "m"\ncontainers.args = "--name=llama"', tmp_path / "rigs.toml")
    with pytest.raises(InputError, match="takes the place of `bin`"):
        parse_config('[rigs.a]\nmodel = "m"\nvariants.candidate = { bin = "b", image = "i" }', tmp_path / "rigs.toml")
