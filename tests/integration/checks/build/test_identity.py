"""The identity of real builds, and a build's own test programs."""

from faults import copied_bin
from support import ending

from pytest_rig import (
    Cause,
    build_identity,
    own_tests,
    provision,
)
from pytest_rig.agent.system import defined_symbols


def test_builds_are_identified_by_what_their_processes_loaded(bench, sandbox):
    copied_bin(sandbox / "bin", ("libggml-rpc", lambda data: data + b"\0"))
    b = bench(
        f"""
        variants.candidate = {{ bin = "bin", commit = "{provision.PINNED_COMMIT[:7]}" }}
        build.symbols = ["ggml_backend_rpc_start_server"]
        """
    )
    result = build_identity(b.rig)
    b.judge(result)
    digests = {(row["variant"], row["sha256"]) for row in result.tables["builds"] if row["file"] == "libggml-rpc"}
    assert len(digests) == len({digest for _, digest in digests}) == 2


def test_a_variant_that_has_run_is_identified_without_another_boot(bench, sandbox):
    copied_bin(sandbox / "bin", ("libggml-rpc", lambda data: data + b"\0"))
    b = bench('workers = [{ name = "w1" }, { name = "w2", bin.baseline = "bin" }]')
    b.serve("baseline")
    b.serve("candidate")
    finding = ending(b.judge, build_identity(b.rig))
    assert (finding.cause, finding.process) == (Cause.BUILD_SKEW, "w2")
    assert [boot.launch.variant for boot in b.session.boots] == ["baseline", "candidate"]


def test_a_stale_library_on_the_library_path_is_skew(bench, sandbox):
    stale = copied_bin(sandbox / "stale", ("libggml-base", lambda data: data + b"\0"))
    b = bench(
        f"build.same_binaries = true\nworkers = [{{ name = 'w1' }}, {{ name = 'w2', env.LD_LIBRARY_PATH = '{stale}' }}]"
    )
    finding = ending(b.judge, build_identity(b.rig))
    assert (finding.cause, finding.process) == (Cause.BUILD_SKEW, "w2")
    assert finding.lines[0].startswith("libggml-base")


def test_using_a_symbol_is_not_defining_it(llama_bin):
    names = ["ggml_init", "ggml_backend_rpc_reg", "ggml_backend_rpc"]
    assert defined_symbols(str(llama_bin / "libggml-rpc.so"), names) == ["ggml_backend_rpc_reg"]


def test_a_command_runs_with_its_own_environment_and_its_tests_are_counted(bench, llama_bin):
    b = bench(
        """
        [rigs.t.build.commands.ops]
        run = ["sh", "-c", "test -x {bin}/llama-server && echo $N/$N tests passed; echo 0/0 tests passed"]
        env.N = 12
        """
    )
    result = own_tests(b.rig, "ops")
    b.judge(result)
    assert result["tests_passed"] == 12
