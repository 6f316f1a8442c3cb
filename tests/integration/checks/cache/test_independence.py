"""The search for answers that depend on earlier requests, on the real server."""

from support import ending

from pytest_rig import (
    Cause,
    at_least,
    independence,
)


def test_the_search_finds_the_stale_checkpoint_and_nothing_without_it(bench):
    b = bench('model = "builtin:tiny-hybrid"\nworkers = []\nunset = "-ts"')
    run = independence(b.serve(), sequences=30)
    finding = ending(b.judge, run)
    assert (finding.cause, finding.key) == (Cause.LEAK, "leak-into-a-cached-prompt")
    assert run["sequences"] == 30, "a leak that the baseline shares must not hide the rest"
    assert f"in {finding.size} of 30 sequences" in finding.message
    assert sum(line.count(",") for line in finding.lines) < 50, "shrunk to a few dozen tokens at most"
    clean = independence(b.serve(args="--ctx-checkpoints 0"), sequences=30)
    b.judge(clean, compared_answers=at_least(60))


def test_the_servers_prompt_cache_does_not_hide_answers_from_the_search(bench):
    b = bench('workers = []\nunset = "-ts"')
    server, replies = b.serve(), []
    server.listeners.append(replies)
    run = independence(server, sequences=20)
    b.judge(run, compared_answers=at_least(2 * 20))
    assert any(reply.cached for reply in replies), "the cache was in use"
