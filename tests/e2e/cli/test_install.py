"""Installed as a user would install it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import REPOSITORY


def run(*argv, cwd):
    done = subprocess.run(list(map(str, argv)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("origin", "tests", "count"), [("wheel", "test_", 5), ("git", "override", 1)])
@pytest.mark.sampled(2)
def test_init_and_gate_r(sandbox, origin, tests, count):
    source, venv, home = sandbox / "source", sandbox / "venv", sandbox / "home"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, source / name)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # the wheel is built from the sdist
        (package,) = (source / "dist").glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for words in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "all")):
            run("git", *words, cwd=source)
        package = f"git+file://{source}"

    # The dependencies are borrowed from this environment, to spare a download; the package itself is not.
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=sandbox)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin/python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package, cwd=sandbox)
    shutil.rmtree(source)
    home.mkdir()
    assert str(venv) in run(python, "-c", "import pytest_rig; print(pytest_rig.__file__)", cwd=home)
    run(venv / "bin/pytest-rig", "init", "--ci", cwd=home)
    output = run(python, "-m", "pytest", "rigtests", "-m", "gate_r", "-k", tests, "--rig=local", cwd=home)
    assert f"{count} passed" in output
    assert len(list(home.glob("rig-runs/*/run.json"))) == 1
