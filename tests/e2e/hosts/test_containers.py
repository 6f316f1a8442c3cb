"""Whole runs whose build is a container image."""

import json

import pytest
from images import ENGINE, HAS_ENGINE, containers_under, engine, image
from support import eventually, is_alive

pytestmark = pytest.mark.skipif(not HAS_ENGINE, reason="podman is not installed; see .ci/install-hosts")

ALONE = 'workers = []\nunset = "-ts"\n'


@pytest.fixture
def contained(sandbox):
    yield f'server.image.candidate = "{image()}"\ncontainers.engine = "{ENGINE}"\n'
    eventually(lambda: not containers_under(sandbox))


def test_a_server_and_its_workers_run_from_an_image_and_are_proven(project, contained):
    project.shipped_tests()
    project.write("my, template.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}")
    project.rig(f"""
        containers.engine = "{ENGINE}"
        args = ["--chat-template-file", "my, template.jinja"]
        env.A_TOKEN = "hush-hush"
        build = {{ same_binaries = true, symbols = ["ggml_backend_rpc_start_server"], env = ["A_TOKEN"] }}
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
    (inspected,) = json.loads(engine("image", "inspect", image()))
    assert loaded["image"]["digest"] == inspected.get("Digest", inspected["Id"])  # Docker's have none until pushed
    assert any(path.endswith(":/app/libggml-rpc.so.0.25.3") for path in loaded["sha256"])
    assert loaded["image"]["digest"][:19] in (run.folder / "summary.md").read_text()


@pytest.mark.parametrize("victim", ["pytest", "agent", "client"])
@pytest.mark.sampled(2)
def test_no_container_outlives_the_run_and_others_are_left_alone(project, contained, victim):
    theirs = engine("create", "--label=pytest-rig", image()).strip()
    project.rig(ALONE + contained)
    project.tests(f"""
        def test_it(llama_server):
            link = llama_server.deployment.hosts.links[None]
            clients = Path(f"/proc/{{link.facts['pid']}}/task").glob("*/children")
            children = [int(pid) for path in clients for pid in path.read_text().split()]
            (client,) = (pid for pid in children if b"--entrypoint" in Path(f"/proc/{{pid}}/cmdline").read_bytes())
            Path("pid").write_text(str(llama_server.pid))
            os.kill({{"pytest": os.getpid(), "agent": link.facts["pid"], "client": client}}["{victim}"], signal.SIGKILL)
            time.sleep(0.5)
    """)
    try:
        assert project.run().code
        eventually(lambda: not is_alive(int((project.folder / "pid").read_text())))
        eventually(lambda: not containers_under(project.folder.parent))
        assert engine("container", "inspect", theirs)
    finally:
        engine("rm", theirs)
