"""Reports of inputs that are too many or too large for a unit test."""

from hypothesis import given
from hypothesis import strategies as st
from sample_runs import Reports, attached, entry, make_run, rendered

from pytest_rig.record.model import Attachment, BarRecord, Step
from pytest_rig.report import (
    digest,
    markdown,
    markdown_text,
)
from pytest_rig.report.files import excerpt


def test_a_long_run_still_fits_a_comment(tmp_path):
    bars = [BarRecord(metric=f"m{n}", value=1, bar="at least 0", gating=True, holds=True) for n in range(10)]
    tests = [
        entry(f"test_{n}", "fail", message=f"{n} {'x' * 5000}", notes=[f"{n}"], steps=[Step(title="s", bars=bars)])
        for n in range(400)
    ]
    text = markdown.summary(make_run(tmp_path, *tests), tmp_path)
    assert len(text) <= markdown.LONGEST
    assert "400 fail" in text
    assert "Details are left out" in text


MARKUP = st.lists(
    st.sampled_from([*"\\`*_[]()<>|&~@$#!:;.-+= \na1", "&lt;", "```", "www.", "://"]) | st.text(max_size=2)
)


@given(MARKUP.map("".join))
def test_markdown_shows_any_text_as_it_is(text):
    line = " ".join(digest.printable(text).split())
    for source in (f"- a {markdown_text.escaped(text)}", markdown_text.table(["a"], [[markdown_text.escaped(text)]])):
        kinds, shown = rendered(source)
        assert {kind for kind in kinds if not kind.endswith("_open")} <= {"text", "code_inline", "inline"}
        assert shown.removeprefix("a").strip() == line
    assert rendered(markdown_text.fenced(text)) == (["fence"], digest.printable(text) + "\n")


def test_a_test_gets_its_own_slice_of_a_log_and_never_a_huge_one(tmp_path):
    with (tmp_path / "server.log").open("wb") as log:
        log.write(b"before\nduring\nafter\n")
        log.seek(1 << 30)
        log.write(b"the last words\n")
    slices = [Attachment(title="short", path="server.log", kind="log", start=7, end=14)]
    slices += [Attachment(title="long", path="server.log", kind="log", start=14)]
    (result,) = Reports(tmp_path, entry("test_a", attachments=slices)).allure
    assert attached(tmp_path, result, "short") == "during\n"
    long = attached(tmp_path, result, "long")
    assert (long[:6], long[-15:]) == ("after\n", "the last words\n")
    assert "bytes left out; all of it is in server.log" in long
    assert len(long) < 3 << 20
    assert excerpt(tmp_path / "server.log", 2 << 30, None, 100, "") == ""
