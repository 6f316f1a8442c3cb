"""The Allure page of a real run, in a real browser. It is offline, and loads local files only."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pytest_rig import cli
from pytest_rig.report.page import PAGE, find_allure

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><b>bold</b> &amp; **plain**"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def needed(name, found):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}; see .ci/install-browser")
    return found


@pytest.fixture
def tab():
    needed("the Allure CLI", find_allure())
    chromium = needed("Chromium", shutil.which("chromium") or shutil.which("chromium-browser"))
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser:
        expect.set_options(timeout=30_000)
        yield browser.new_context(offline=True, viewport={"width": 1280, "height": 2400}).new_page()


def test_the_page_shows_gates_charts_history_and_hostile_text(tab, project):
    project.rig()
    project.tests(f"""
        from pytest_rig.core.outcomes import Cause
        HOSTILE = {HOSTILE!r}

        @pytest.mark.gate_t
        def test_parity(rig, judge):
            judge(parity(rig))

        @pytest.mark.cell_b
        def test_slow(llama_server, judge):
            judge(multiturn(llama_server), decode_per_slot=at_least(1e9))

        @pytest.mark.cell_d
        def test_never(llama_server):
            pass

        def test_hostile(llama_server, judge):
            result = Result(HOSTILE, notes=[HOSTILE], texts={{"transcript": HOSTILE}})
            result.tables["a table"] = [{{"said": HOSTILE}}]
            result.find(Cause.LEAK, HOSTILE)
            judge(result)
    """)
    run, history = project.run(), project.folder / "history.jsonl"
    earlier = project.folder / "earlier"
    earlier.mkdir()
    passes = [{key: test[key] for key in ("id", "rig")} | {"verdict": "pass"} for test in run.record["tests"]]
    (earlier / "run.json").write_text(json.dumps(run.record | {"started": 1e9, "tests": passes}))
    for folder in (earlier, run.folder):
        assert cli.main(["report", str(folder), f"--history={history}"]) == 0
    assert len(history.read_text().splitlines()) == 2
    assert not re.search("googletagmanager|gtag", (run.folder / PAGE).read_text())

    requests = []
    tab.on("request", lambda request: requests.append(request.url[:80]))
    tab.goto((run.folder / PAGE).as_uri())
    expect(tab.get_by_test_id("report-title")).to_have_text("pytest-rig on t: fail")
    expect(tab.get_by_test_id("tree-section-title")).to_have_text(
        [
            "t · fail · A/A",
            "gate_t: KV types · pass",
            "cell_b: Two slots at once · fail",
            "cell_d: Multiturn · blocked",
            "In no gate · fail",
        ]
    )

    tab.get_by_text("test_slow · fail: bar-missed").click()
    chart = tab.frame_locator("[data-testid=test-result-description-frame]").get_by_alt_text("speed against depth")
    expect(chart).to_be_visible()
    expect(chart).to_have_js_property("naturalWidth", 880)
    expect(tab.get_by_text(re.compile("decode_per_slot is .* t/s; the bar is at least .*: MISSED"))).to_be_visible()
    tab.get_by_test_id("test-result-tab-history").click()
    expect(tab.get_by_test_id("test-result-history-item")).to_have_count(1)

    tab.goto((run.folder / PAGE).as_uri())
    tab.get_by_text("test_hostile · fail (pre-existing): leak").click()
    expect(tab.get_by_test_id("test-result-error-message").first).to_have_text(
        f"fail (pre-existing): leak [server]: {HOSTILE}"
    )
    expect(tab.get_by_test_id("test-result-step-title").get_by_text(HOSTILE, exact=True)).to_be_visible()
    notes = tab.frame_locator("[data-testid=test-result-description-frame]").locator("li")
    expect(notes.filter(has_not_text="pre-existing")).to_have_text(HOSTILE)
    for title, element in (("transcript", "pre"), ("a table", "td")):
        attachment = tab.get_by_test_id("test-result-attachment").filter(has_text=title)
        attachment.get_by_text(title, exact=True).click()
        expect(attachment.locator(element)).to_have_text(HOSTILE)
    assert [frame.locator("img[src=x], b:text('bold')").count() for frame in tab.frames] == [0] * len(tab.frames)
    assert "owned" not in tab.title()

    tab.goto((run.folder / PAGE).as_uri())
    tab.get_by_test_id("nav-tab-categories").click()
    for cause in ("bar-missed", "leak", "blocked"):
        expect(tab.get_by_text(cause, exact=True)).to_be_visible()
    assert [url for url in requests if not url.startswith(("file:", "data:", "blob:"))] == []
