"""Finding and downloading releases, from a stand-in for GitHub."""

import random
import time

import pytest
from fakes.github import GitHub

from pytest_rig.core.outcomes import InputError
from pytest_rig.tools.upgrade import download as downloading
from pytest_rig.tools.upgrade.download import download
from pytest_rig.tools.upgrade.releases import NoArchive, Releases

CONTENT = random.Random(1).randbytes(300_000)
NAME = "llama-b10-bin-ubuntu-x64.tar.gz"


@pytest.fixture
def github(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_RIG_CACHE", str(tmp_path / "cache"))
    for name in ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with GitHub(tmp_path / "github") as server:
        server.add_file("b10", NAME, CONTENT)
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The seconds that were waited, which here take no time."""
    waited = []
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds and waited.append(seconds))
    return waited


def get(github):
    releases = Releases(github.releases)
    return download(releases.github, releases.archives("b10", "ubuntu-x64")[0])


def ranges(github):
    return [seen.headers["Range"] for seen in github.downloads() if "Range" in seen.headers]


def add_numbers(github, numbers, platform="ubuntu-x64"):
    for number in numbers:
        github.add_file(f"b{number}", f"llama-b{number}-bin-{platform}.tar.gz")


@pytest.mark.parametrize("has_api", [True, False])
def test_latest_and_a_version_lead_to_the_release_with_the_archives(github, has_api):
    github.has_api = has_api
    github.publish_version("v1.0.0", "b9")
    github.publish_version("v1.1.0", "b10")
    add_numbers(github, [11])
    releases = Releases(github.releases)
    assert [releases.build_tag(tag) for tag in ("latest", "v1.0.0", "b11")] == ["b10", "b9", "b11"]
    assert get(github).read_bytes() == CONTENT


def test_with_only_prereleases_the_newest_is_latest_and_a_mirror_asks_for_a_tag(github):
    add_numbers(github, [12, 11])
    assert Releases(github.releases).build_tag("latest") == "b12"
    github.has_api = False
    with pytest.raises(InputError, match="name a tag"):
        Releases(github.releases).build_tag("latest")


def test_what_does_not_exist_is_named(github):
    releases = Releases(github.releases)
    with pytest.raises(NoArchive, match="no release b11"):
        releases.archives("b11", "ubuntu-x64")
    with pytest.raises(NoArchive, match=r"no archive for ubuntu-vulkan-x64.*`upgrade.platform` to one of: ubuntu-x64"):
        releases.archives("b10", "ubuntu-vulkan-x64")
    with pytest.raises(InputError, match="not a release's tag"):
        releases.build_tag("../b10")
    github.add_file("v2.0.0", "nightly-tag.txt", b"../../other")
    with pytest.raises(InputError, match="names no release"):
        releases.build_tag("v2.0.0")


@pytest.mark.parametrize("has_api", [True, False])
def test_the_releases_between_two_have_gaps_and_need_the_archive(github, has_api):
    github.has_api, github.most_per_page = has_api, 12
    add_numbers(github, range(11, 91, 2))
    add_numbers(github, [92], "ubuntu-arm64")
    add_numbers(github, [93, 99])
    assert Releases(github.releases).between(83, 99, ["ubuntu-x64"]) == ["b85", "b87", "b89", "b93"]
    if has_api:
        assert len(github.requests) == 2  # of four pages


def test_beyond_the_end_of_githubs_list_every_number_may_be_a_release(github):
    github.most_per_page, github.most_listed = 2, 4
    add_numbers(github, [12, 14, 17, 20, 23])
    assert Releases(github.releases).between(10, 23, ["ubuntu-x64"]) == ["b11", "b12", "b13", "b14", "b17", "b20"]


def test_a_short_rate_limit_is_waited_out_and_a_long_one_is_explained(github, waits):
    github.retry_after = [7]
    assert get(github).exists()
    assert waits == [7]
    github.remaining = 0
    github.requests.clear()
    with pytest.raises(InputError, match=r"rate limit .* try again at \d\d:\d\d, or put a token in GH_ENTERPRISE"):
        get(github)
    assert len(github.requests) == 1  # and no download without its digest


def test_a_token_goes_only_to_the_api_and_is_written_nowhere(github, monkeypatch, tmp_path, capsys):
    github.token = "ghp_private"
    monkeypatch.setenv("GH_TOKEN", "for-github-com")
    with pytest.raises(NoArchive):
        get(github)
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", "ghp_expired")
    with pytest.raises(InputError, match="refuses the token in GH_ENTERPRISE_TOKEN; renew"):
        get(github)
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", "ghp_private")
    assert get(github).read_bytes() == CONTENT
    assert all(seen.path.startswith("/api/") for seen in github.requests if "Authorization" in seen.headers)
    assert "for-github-com" not in str(github.requests)
    written = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert b"ghp_" not in b"".join([*written, capsys.readouterr().err.encode()])


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_cut_download_goes_on_where_it_stopped(github, has_digests, capsys):
    github.has_digests, github.cut_after, github.cuts = has_digests, 70_000, 4
    assert get(github).read_bytes() == CONTENT
    assert ranges(github) == [f"bytes={70_000 * cuts}-" for cuts in (1, 2, 3, 4)]
    assert f"Downloading {NAME}: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["none", "other file", "damaged part"])
def test_a_later_run_takes_up_a_download_unless_the_part_is_of_no_use(github, waits, tmp_path, change):
    github.has_digests = change != "other file"
    github.has_ranges, github.cut_after, github.cuts = False, 100_000, 100
    with pytest.raises(InputError, match="breaks off") as caught:
        get(github)
    assert "signature" not in str(caught.value)
    github.has_ranges, github.cut_after = True, None
    github.requests.clear()
    content = CONTENT[::-1] if change == "other file" else CONTENT
    github.add_file("b10", NAME, content)
    if change == "damaged part":
        next(tmp_path.glob("cache/downloads/*.partial")).write_bytes(bytes(100_000))
    assert get(github).read_bytes() == content
    assert ranges(github) == ["bytes=100000-"]


def test_a_wrong_digest_or_size_leaves_no_file(github, tmp_path, monkeypatch):
    github.wrong_digest = True
    with pytest.raises(InputError, match="published digest"):
        get(github)
    github.has_api = False
    monkeypatch.setattr(downloading, "LARGEST", 1000)
    with pytest.raises(InputError, match="larger than 1,000 bytes"):
        get(github)
    assert not list(tmp_path.glob("cache/downloads/*.partial")) + list(tmp_path.glob("cache/downloads/*.gz"))


def test_a_whole_download_is_used_again_unless_it_was_damaged(github):
    path = get(github)
    get(github)
    assert len(github.downloads()) == 1
    path.write_bytes(CONTENT[::-1])
    assert get(github).read_bytes() == CONTENT
