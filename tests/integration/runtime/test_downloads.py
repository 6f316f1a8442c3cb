"""Launches with `-hf`, on a cache that is filled by hand."""

import re
import subprocess

import pytest
from images import ENGINE, HAS_ENGINE, image
from model_caches import fill_hub
from needs import net_fixture  # noqa: F401
from support import ending

from pytest_rig import Cause, provision

ALONE = "workers = []\n"
FILES = [
    *("wren-BF16.gguf", "wren-F16.gguf", "wren-Q8_0.gguf", "mmproj-wren-F16.gguf", "mmproj-wren-Q8_0.gguf"),
    *("Q6_K/wren-Q6_K.gguf", "Q6_K/mmproj-F32.gguf"),
]


def fill(cache, files=("wren-Q8_0.gguf",)):
    sources = {name: provision.builtin_model("tiny-projector" if "mmproj" in name else "tiny") for name in files}
    return fill_hub(cache, "org/wren", sources)


def loaded_by_itself(llama_bin, cache, args):
    """The files that a real server takes from the cache, by its log."""
    argv = [llama_bin / "llama-server", *args.split(), "--offline", "--port", "0", "-t", "1", "-c", "256", "-lv", "4"]
    env = {"LLAMA_CACHE": str(cache)}
    found = set()
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        for line in server.stdout:
            found.update(path.decode() for path in re.findall(rb"/\S+/snapshots/\S+\.gguf", line))
            if b"model loaded" in line:
                server.kill()
    return found


@pytest.mark.parametrize(
    "args",
    [
        "-hf org/wren -hfd org/wren:Q6_K --spec-type draft-simple",
        "-hf org/wren:bf16",
        "-hf org/wren:Q6_K",
        "-hf org/wren -hff wren-F16.gguf --no-mmproj",
    ],
)
def test_a_real_server_picks_the_same_files(bench, sandbox, llama_bin, args):
    fill(sandbox / "cache", FILES)
    launch = bench(f'{ALONE}args = "{args}"\nenv.LLAMA_CACHE = "{sandbox}/cache"').rig.plan()
    ours = {launch.model, launch.server.flags.value("--mmproj"), launch.server.flags.value("-md")} - {None}
    assert ours == loaded_by_itself(llama_bin, sandbox / "cache", args)


def test_a_model_that_is_not_cached_stops_the_run_before_production(production, bench, sandbox):
    rig = bench(f'{ALONE}args = "-hf org/wren:Q2_K"\nenv.LLAMA_CACHE = "{sandbox}/cache"\n{production.table()}')
    found = ending(rig.serve)
    assert (found.cause, rig.session.boots) == (Cause.BAD_MODEL, [])
    assert "-hf org/wren:Q2_K is not in llama.cpp's cache" in found.message
    assert not (sandbox / "cache").exists()


def test_a_router_serves_a_cached_model(bench, sandbox):
    snapshot = fill(sandbox / "cache")
    (sandbox / "models.ini").write_text("[wren]\nhf = org/wren\n")
    server = bench(f'{ALONE}router.preset = "models.ini"\nenv.LLAMA_CACHE = "{sandbox}/cache"').serve()
    assert server.launch.router
    assert server.call("/props")["model_path"] == str(snapshot / "wren-Q8_0.gguf")


@pytest.mark.skipif(not HAS_ENGINE, reason="podman is not installed; see .ci/install-hosts")
def test_a_container_is_given_the_files_behind_the_caches_links(bench, sandbox):
    fill(sandbox / "cache", ["wren-Q8_0.gguf", "mmproj-wren-F16.gguf"])
    contained = f'server.image.candidate = "{image()}"\ncontainers.engine = "{ENGINE}"\n'
    server = bench(f'{ALONE}{contained}args = "-hf org/wren"\nenv.LLAMA_CACHE = "{sandbox}/cache"').serve()
    assert server.call("/props")["modalities"]["vision"]


def test_the_cache_of_another_host_is_the_one_that_counts(net, bench):
    head = net.add("head")
    snapshot = fill(head.home / ".cache/huggingface/hub")
    server = bench(net.rig("head").replace('args = "-ts 1"', 'args = "-hf org/wren"')).serve()
    assert server.call("/props")["model_path"] == str(snapshot / "wren-Q8_0.gguf")
    assert "-hf" not in server.flags
