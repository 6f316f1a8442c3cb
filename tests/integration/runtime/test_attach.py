"""A server given by `url` and a worker given by `endpoint` are used, and never signalled."""

from services import foreign_server, foreign_worker, running, server_argv
from support import ending, eventually, free_port

from pytest_rig import Cause, composition
from pytest_rig.llama.client import Client

KEY = "sk-attached-0123456789"


def test_an_attached_server_is_used_and_left_as_it_is(project, sandbox):
    with foreign_server("--api-key", KEY, "-np", "2", "--metrics", "--slot-save-path", sandbox) as server:
        client, prompt = Client(server.url, KEY), list(range(300, 400))
        client.stream({"prompt": prompt, "n_predict": 1, "id_slot": 1})
        project.write("rigs.toml", f'[rigs.t]\nserver = {{ url = "{server.url}", api_key = "${{KEY}}" }}')
        project.env["KEY"] = KEY
        project.tests(
            """
            def test_answers(llama_server): assert llama_server.complete("Go", 3, id_slot=0).generated == 3
            def test_again(llama_server): assert len(llama_server.chat([{"role": "user", "content": "Hi"}], 3, id_slot=0).tokens) == 3
            def test_log(llama_server): llama_server.log
            def test_relaunch(rig):
                with rig.launch(): pass
            @pytest.mark.launch(args="-c 512")
            def test_other_flags(llama_server): pass
            """  # noqa: E501
        )
        run = project.run()
        assert server.poll() is None
        assert client.stream({"prompt": prompt, "n_predict": 1, "id_slot": 1}).cached == 99, "no slot was erased"
    assert sorted(run.verdicts.values()) == ["pass", "pass", "skipped", "skipped", "skipped"]
    assert all("needs ownership" in test["message"] for test in run.record["tests"] if test["verdict"] == "skipped")
    assert not [path for path in run.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_wrong_key_and_a_missing_server_are_the_rigs_fault(bench):
    with foreign_server("--api-key", KEY) as server:
        b = bench(f'workers = []\nserver = {{ url = "{server.url}", api_key = "wrong-key" }}')
        assert "api_key" in ending(b.serve).message
        b.session.release()
    finding = ending(bench(f'workers = []\nserver = {{ url = "{server.url}" }}').serve)
    assert (finding.verdict, "start that server first" in finding.message) == ("error", True)


def test_an_attached_worker_takes_part_and_lives_on(bench):
    with foreign_worker() as worker:
        b = bench(f"predict = true\nworkers = [{{ name = 'w1' }}, {{ name = 'mac', endpoint = '{worker.endpoint}' }}]")
        for _ in range(2):
            with b.rig.launch() as server:
                result = composition(server)
                b.judge(result)
                assert result["model_mib[mac]"] > 0
        b.session.release()
        assert worker.poll() is None


def test_a_busy_attached_worker_is_not_spoken_to(bench):
    with foreign_worker() as worker:
        port = free_port()
        with running(*server_argv(port, "--rpc", worker.endpoint, "-ngl", "99")):
            eventually(Client(f"http://127.0.0.1:{port}").is_healthy)
            b = bench(f"timeouts.stall = '1 s'\nworkers = [{{ name = 'mac', endpoint = '{worker.endpoint}' }}]")
            finding = ending(b.serve)
            b.session.release()
        assert (finding.cause, finding.process) == (Cause.RIG_BUSY, "mac")
        b = bench(f"workers = [{{ name = 'mac', endpoint = '{worker.endpoint}' }}]")
        assert b.serve().complete("Go", 2).generated == 2, "it survived its first client's leaving"
        worker.kill()
        worker.wait()
        finding = ending(b.rig.serve, b.rig.plan(), fresh=True)
    assert (finding.process, finding.verdict) == ("mac", "error")
