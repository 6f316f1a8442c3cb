import pytest

from pytest_rig.provision.cmake_cache import options_in
from pytest_rig.tools.upgrade import platforms
from pytest_rig.tools.upgrade.github import GitHub, api_address
from pytest_rig.tools.upgrade.platforms import CannotTell, Traits, best_of, platform_of

UPSTREAM = """
macos-arm64 ubuntu-x64 ubuntu-arm64 ubuntu-s390x ubuntu-26.04-s390x ubuntu-zdnn-s390x ubuntu-vulkan-x64
ubuntu-vulkan-arm64 ubuntu-cuda-12.8-x64 ubuntu-cuda-13.5-x64 ubuntu-cuda-13.5-arm64 ubuntu-rocm-10.0-x64
ubuntu-openvino-2026.4.1-x64 ubuntu-sycl-fp32-x64 ubuntu-sycl-fp16-x64 linux-arm64-snapdragon android-arm64 win-cpu-x64
win-cpu-arm64 win-cuda-12.4-x64 win-cuda-13.5-x64 win-vulkan-x64 win-sycl-x64 win-rocm-10.0-x64
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("machine", "names", "dependencies", "expected"),
    [
        ("x86_64", "libggml-base.so.0 libggml-cpu-haswell.so libggml-rpc.so", "", "ubuntu-x64"),
        ("aarch64", "libggml-cpu.so libggml-blas.so", "", "ubuntu-arm64"),
        ("s390x", "libggml-cpu.so", "", "ubuntu-s390x"),
        ("x86_64", "libggml-cuda.so", "libcudart.so.12 libcuda.so.1", "ubuntu-cuda-12.8-x64"),
        ("aarch64", "llama-server", "libcublas.so.13", "ubuntu-cuda-13.5-arm64"),
        ("x86_64", "libggml-vulkan.so", "libvulkan.so", "ubuntu-vulkan-x64"),
        ("x86_64", "libggml-hip.so", "libamdhip64.so", "ubuntu-rocm-10.0-x64"),
        ("x86_64", "libggml-openvino.so", "libOpenCL.so", "ubuntu-openvino-2026.4.1-x64"),
        ("x86_64", "libggml-sycl.so", "", None),  # fp16 or fp32
        ("x86_64", "libggml-cuda.so", "libcudart.so.11", None),
        ("AMD64", "ggml-cpu-x64.dll ggml-base.dll", "", "win-cpu-x64"),
        ("AMD64", "ggml-cuda.dll", "cublas64_12.dll", "win-cuda-12.4-x64"),
    ],
)
def test_the_archive_follows_the_running_build(machine, names, dependencies, expected):
    build = Traits(machine == "AMD64", machine, names.split(), dependencies.split())
    assert best_of(platform_of(build), UPSTREAM) == expected


@pytest.mark.parametrize(
    ("machine", "names", "dependencies", "reason"),
    [
        ("riscv64", "", "", "processor riscv64"),
        ("x86_64", "libggml-cuda.so libggml-vulkan.so", "libcudart.so.12", "cuda and vulkan"),
        ("x86_64", "llama-server", "libcuda.so.1", "which version"),
        ("x86_64", "llama-server", "/ld-musl-", "musl"),
    ],
)
def test_it_says_why_it_cannot_tell(machine, names, dependencies, reason):
    with pytest.raises(CannotTell, match=reason):
        platform_of(Traits(False, machine, names.split(), dependencies.split()))


def test_a_version_may_be_given_in_part_and_old_names_count():
    assert best_of("ubuntu-cuda-13.4-x64", UPSTREAM) is None
    assert best_of(platforms.with_any_minor_version("ubuntu-cuda-13.4-x64"), UPSTREAM) == "ubuntu-cuda-13.5-x64"
    assert best_of(platforms.with_any_minor_version("ubuntu-26.04-s390x"), UPSTREAM) == "ubuntu-26.04-s390x"
    assert best_of("ubuntu-cuda-1-x64", UPSTREAM) is None
    assert best_of("win-cuda-12-x64", ["win-cuda-cu11.7-x64", "win-cuda-cu12.4-x64"]) == "win-cuda-cu12.4-x64"
    assert best_of("win-rocm-x64", ["win-hip-radeon-x64"]) == "win-hip-radeon-x64"


def test_the_runtime_is_not_taken_for_a_build():
    assert platforms.archive_platform("cudart-llama-b1-bin-ubuntu-cuda-12.8-x64.tar.gz") is None
    assert "cudart-llama-bin-win-cuda-12.4-x64.zip" in platforms.runtime_archives("llama-b1-bin-win-cuda-12.4-x64.zip")
    assert platforms.runtime_archives("llama-b1-bin-ubuntu-x64.tar.gz") == []


@pytest.mark.parametrize(
    ("releases", "api", "has_token"),
    [
        ("https://github.com/me/fork/releases", "https://api.github.com/repos/me/fork", True),
        ("https://corp.ghe.com/ml/llama/releases", "https://api.corp.ghe.com/repos/ml/llama", True),
        ("https://git.example/ml/llama/releases", "https://git.example/api/v3/repos/ml/llama", False),
        ("https://github.com.example/a/b/releases", "https://github.com.example/api/v3/repos/a/b", False),
        ("https://files.example/llama", None, False),
    ],
)
def test_addresses_and_tokens_follow_from_the_releases(monkeypatch, releases, api, has_token):
    monkeypatch.setenv("GH_TOKEN", "for-github")
    monkeypatch.delenv("GH_ENTERPRISE_TOKEN", raising=False)
    monkeypatch.delenv("GITHUB_ENTERPRISE_TOKEN", raising=False)
    assert api_address(releases) == api
    assert GitHub(releases).has_token == has_token


def test_no_token_goes_over_plain_http(monkeypatch):
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", "secret")
    assert not GitHub("http://git.example/ml/llama/releases").has_token


def test_a_source_build_takes_settings_but_nothing_of_one_commit_or_of_debugging():
    cache = (
        "//a comment\r\nGGML_CUDA:BOOL=ON\r\nGGML_CUDA_FA_QUANTS:STRING=q8_0-q8_0;f16-f16\n"
        "CMAKE_BUILD_TYPE:STRING=Debug\n"
        "LLAMA_BUILD_NUMBER:UNINITIALIZED=7\nLLAMA_SANITIZE_ADDRESS:BOOL=ON\nGGML_LIB_INSTALL_DIR:PATH=lib\n"
        "CMAKE_CXX_FLAGS:STRING=-O0 -march=znver4\nCMAKE_CUDA_COMPILER:FILEPATH=/opt/nvcc\nGGML_X:INTERNAL=1\n"
    )
    settings = {"GGML_CUDA": "ON", "GGML_CUDA_FA_QUANTS": "q8_0-q8_0;f16-f16", "CMAKE_CXX_FLAGS": "-march=znver4"}
    assert options_in(cache, with_tools=False) == settings
    assert options_in(cache, with_tools=True) == settings | {"CMAKE_CUDA_COMPILER": "/opt/nvcc"}
