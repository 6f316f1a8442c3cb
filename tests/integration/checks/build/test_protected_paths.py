"""The diff against the protected paths, in a real checkout."""

import pytest
from faults import edited_source
from support import ending

from pytest_rig import (
    Cause,
    InputError,
    protected_paths,
)


@pytest.mark.parametrize(
    ("binaries", "base", "paths", "cause"),
    [
        ("bin", "HEAD", "src/*", None),
        ("bin", "HEAD", "src/typo*", Cause.NOT_MEASURED),
        ("builtin", "HEAD", "src/*", Cause.WRONG_BUILD),
        ("bin", "no-such-ref", "src/*", InputError),
    ],
)
def test_the_diff_must_be_that_of_the_binaries_and_the_paths_must_exist(bench, sandbox, binaries, base, paths, cause):
    edited_source(sandbox)
    b = bench(
        f'variants.candidate = {{ bin = "{binaries}", source = "source" }}\n'
        f'state = {{ base = "{base}", protected_paths = "{paths}" }}'
        "\nbuild.same_binaries = true"
    )
    if cause is InputError:
        with pytest.raises(InputError, match="merge-base failed"):
            protected_paths(b.serve())
        return
    assert [finding.cause for finding in b.judge.rule(protected_paths(b.serve()), {})] == [cause] * bool(cause)
    (sandbox / "source/src/new.cpp").touch()
    assert protected_paths(b.serve())["protected_files_touched"] == (paths == "src/*")


def test_an_empty_diff_shows_nothing(bench, sandbox):
    edited_source(sandbox)
    b = bench(
        'variants.candidate = { bin = "bin", source = "source" }\nstate = { base = "HEAD", protected_paths = "src" }'
    )
    assert ending(b.judge, protected_paths(b.serve())).cause is Cause.NOT_MEASURED
