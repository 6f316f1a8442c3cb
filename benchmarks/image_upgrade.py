"""`import` and `upgrade image:NAME` on a production that is a real container, between two images.

    TEST_ENGINE=docker python benchmarks/image_upgrade.py --new NEWER_BIN

The images are laid out as llama.cpp's server images are, with no worker, no tools and no RPC. The old one holds the
built-in build. Without --new, the new one holds that build with other digests.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from images import ENGINE, containers_under, engine, image, server_only
from linked_production import other_build, write_quick_suite
from support import Project, eventually, free_port

from pytest_rig import provision
from pytest_rig.llama.client import Client


def production_command(name, old_image, model, port):
    options = [f"--name={name}", "--restart=unless-stopped", "--network=host", "-v", f"{model.parent}:/models:ro"]
    options += ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=4096:4096"]
    flags = ["-m", f"/models/{model.name}", "-c", "8192", "-np", "2", "-t", "1", "--host", "127.0.0.1"]
    return [ENGINE, "run", "-d", *options, old_image, *flags, "--port", str(port)]


def upgrade(folder, args):
    """Returns whether the verdict was deploy, with production back and no container of the run left."""
    old_image = image("llama.cpp-server", server_only(folder / "old"))
    new_build = server_only(folder / "new", args.new or other_build(folder / "other"))
    new_image = image(f"llama.cpp-server-{args.new.name if args.new else 'other'}", new_build)
    name, port = f"pytest-rig-benchmark-{os.getpid()}", free_port()
    command = production_command(name, old_image, provision.builtin_model(args.model), port)
    client = Client(f"http://127.0.0.1:{port}")
    project = Project(folder / "project")
    project.env["PYTEST_ADDOPTS"] = "-p rig"
    project.write("start.sh", f"#!/bin/sh\n{shlex.join(command)}\n")
    subprocess.run(command, check=True)
    try:
        eventually(client.is_healthy, 120)
        importing = project.start_cli("import", "start.sh", "--name=mine", stderr=None)
        project.write("rigs.toml", project.finish(importing).output)
        if args.quick:
            write_quick_suite(project)
        began = time.monotonic()
        outcome = project.finish(project.start_cli("upgrade", f"image:{new_image}", "--rig=mine"), timeout=3600)
        is_up, left = client.is_healthy(), containers_under(folder)
        print(f"{ENGINE}: status {outcome.code} after {time.monotonic() - began:.0f} s")
        print(f"production is up: {is_up}; containers left: {len(left)}")
        return outcome.code == 0 and is_up and not left
    finally:
        project.close()
        engine("rm", "--force", name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--new", type=lambda text: Path(text).resolve(), help="the new image's programs, built with RPC"
    )
    parser.add_argument("--model", default="tiny-recall", help="a built-in model")
    parser.add_argument("--quick", action="store_true", help="one small test in place of the whole release")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tmp").mkdir()
        os.environ.update(TMPDIR=str(folder / "tmp"), PYTEST_RIG_STATE_DIR=str(folder / "state"))
        return not upgrade(folder, args)


if __name__ == "__main__":
    sys.exit(main())
