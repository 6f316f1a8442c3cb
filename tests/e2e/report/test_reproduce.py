"""A release that finds a regression leaves a script that shows it, although the test knows nothing of scripts."""

import subprocess

from support import REPOSITORY

KEY = "sk-nobody-may-see-this"
RIG = f"""
workers = []
unset = "-ts"
args = "-t 1 -np 2 -c 8192 --api-key {KEY}"
variants.candidate.args = "--no-cache-prompt"
"""
TEST = """
@pytest.mark.gate_scenarios
def test_the_cache_is_used(llama_server):
    ask = {"prompt": "Once upon a time there was a lighthouse", "n_predict": 2, "temperature": 0}
    llama_server.call("/completion", ask)
    assert llama_server.call("/completion", ask)["timings"]["cache_n"] > 0, "cache_n is 0"
"""


def test_a_users_own_test_gets_a_script_that_tells_the_builds_apart(project, bench):
    project.rig(RIG)
    project.tests(TEST)
    project.write("rigtests/test_gate_release.py", (REPOSITORY / "rigtests/test_gate_release.py").read_text())
    run = project.run("rigtests", "--rig-gate=gate_release")
    screen = run.output[run.output.rindex("rig t: DO NOT DEPLOY") :]
    assert len(screen.splitlines()) <= 24
    (script,) = run.folder.glob("reproduce/*.sh")
    assert screen.splitlines()[-1].endswith(f"{script.name} URL")

    (model,) = run.folder.glob("reproduce/*.gguf")
    report = (run.folder / "bug-report.md").read_text()
    for text in (report, script.read_text()):
        assert f"-m {model.name}" in text
        assert KEY not in text
    for part in ("0c1e57098", "system_info:", "POST /completion", "The good build's reply", "slot release"):
        assert part in " ".join(report.split())

    made = bench(RIG)
    for variant, status in (("baseline", 0), ("candidate", 1)):
        url = made.serve(variant).url
        env = {"PATH": "/usr/bin:/bin", "LLAMA_API_KEY": KEY}
        assert subprocess.run([script, url], env=env).returncode == status
