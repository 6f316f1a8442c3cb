"""`--rig-resume` carries a pass over only if nothing has changed, and otherwise says what has."""

import shutil

import pytest
from faults import altered_model, copied_bin, split_model

from pytest_rig import provision


def why_not_carried(test):
    (note,) = (note for note in test["notes"] if note.startswith("not carried over: "))
    return note


def test_resume_keeps_passes_only_where_nothing_has_changed(project):
    folder = copied_bin(project.folder / "bin")
    for name in ("same", "edited"):
        shutil.copy(provision.builtin_model("tiny"), project.folder / f"{name}.gguf")
    rig = """
        variants.other.bin = "bin"
        [rigs.t.cells]
        same.model = "same.gguf"
        model.model = "edited.gguf"
        args.args = "-c {}"
        bars.bars.reuse.min = {}
    """
    project.rig(rig.format(1024, 0.5))
    project.tests(
        """
        @pytest.mark.launch(cell="same")
        def test_same(llama_server): pass
        @pytest.mark.launch(cell="same")
        def test_failed(llama_server): assert Path("mended").exists()
        @pytest.mark.launch(cell="model")
        def test_model(llama_server): pass
        @pytest.mark.launch(cell="args")
        def test_args(llama_server): pass
        @pytest.mark.launch(cell="bars")
        def test_bars(llama_server, judge): judge(prefill(llama_server))
        @pytest.mark.launch(variant="other")
        def test_binary(llama_server): pass
        def test_no_boot(rig): pass
        """
    )
    first = project.run()
    project.rig(rig.format(2048, 0.6))
    (project.folder / "mended").touch()
    altered_model(project.folder / "edited.gguf", "tiny", "blk.1.attn_q.weight", 1.01)
    (folder / "libggml-rpc.so.9").write_bytes((folder / "libggml-rpc.so").read_bytes() + b"rebuilt")
    (folder / "libggml-rpc.so.0").unlink()  # the old file stays, as after a change of version
    (folder / "libggml-rpc.so.0").symlink_to("libggml-rpc.so.9")

    second = project.run(f"--rig-resume={first.folder}", "-v")
    assert (second.code, second.record["seed"]) == (0, first.record["seed"])
    assert [test["id"] for test in second.record["tests"] if test["carried_from"]] == [
        "rigtests/test_it.py::test_same[rig=t]"
    ]
    assert "CARRIED OVER" in second.output
    reasons = {
        "test_model": "edited.gguf has changed",
        "test_args": "the launch of candidate, cell args",
        "test_bars": "the rig's `cells.bars` has changed",
        "test_binary": "libggml-rpc.so.0 have changed",
        "test_no_boot": "booted no server of ours",
    }
    for name, reason in reasons.items():
        assert reason in why_not_carried(second.test(name))

    third = project.run(f"--rig-resume={second.folder}")
    assert (third.record["rigs"]["t"]["boots"], third.test("test_same")["carried_from"]) == (0, str(first.folder))


RESTS_ON = """
import helper

def test_it(llama_server): assert helper.FINE
"""


@pytest.mark.parametrize(
    "changed", ["m-00002-of-00002.gguf", "chat.jinja", "conftest.py", "rigtests/helper.py", "seed"]
)
@pytest.mark.sampled(2)
def test_resume_carries_no_pass_after_a_change_to_anything_that_it_rested_on(project, changed):
    split_model(project.folder / "m")
    project.write("chat.jinja", "{% for message in messages %}{{ message.content }}{% endfor %}")
    project.write("conftest.py", "")
    project.write("rigtests/helper.py", "FINE = True\n")
    project.rig('model = "m-00001-of-00002.gguf"\nargs = "--jinja --chat-template-file chat.jinja"')
    project.tests(RESTS_ON)
    resume = f"--rig-resume={project.run('--rig-seed=1').folder}"
    assert project.run(resume).test("test_it")["carried_from"]
    if changed != "seed":
        with (project.folder / changed).open("a") as file:
            file.write(" ")
    again = project.run(resume, f"--rig-seed={1 + (changed == 'seed')}").test("test_it")
    assert (again["verdict"], again["carried_from"]) == ("pass", None)
    assert why_not_carried(again).endswith(f"{changed} has changed")
