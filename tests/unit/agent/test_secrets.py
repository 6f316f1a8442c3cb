"""Secrets are masked in the forms in which programs repeat them."""

import base64
import json
import shlex
import urllib.parse

import pytest

from pytest_rig.agent.secrets import Secrets

KEY = "s3c/r+t \"9f'27\\b1é-40d8aa6c51e7"


def knowing(config):
    secrets = Secrets()
    secrets.learn(config)
    return secrets


@pytest.mark.parametrize(
    "form",
    [
        urllib.parse.quote(KEY, safe=""),
        urllib.parse.quote_plus(KEY),
        json.dumps(KEY),
        repr(KEY),
        shlex.quote(KEY),
        base64.b64encode(KEY.encode()).decode(),
        KEY[:20],
        KEY[-20:],
        json.dumps(KEY)[:25],
    ],
)
def test_a_key_that_is_encoded_or_cut_short(form):
    assert knowing({"api_key": KEY}).hide(form).strip("'\"=") == "***"


def test_the_login_of_a_url_as_http_sends_it():
    secrets = knowing({"health": "http://me:p%40ssword@127.0.0.1/health"})
    assert secrets.hide(f"{base64.b64encode(b'me:p@ssword').decode()} p@ssword").replace("=", "") == "*** ***"


def test_a_key_that_only_its_variables_name_gives_away(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "9f27b140d8aa")
    monkeypatch.setenv("HUB_NAME", "the-usual-hub")
    secrets = knowing({"args": "--hub ${HUB_NAME} --login ${HUB_TOKEN}"})
    assert secrets.hide("--hub the-usual-hub --login 9f27b140d8aa") == "--hub the-usual-hub --login ***"


def test_ordinary_text_stays():
    secrets = knowing({"api_key": "llama-server-0b93aa51c7e0d8a715", "SSH_KEY": "/home/somebody/.ssh/id"})
    text = "/home/somebody/bin/llama-server takes no equals sign after --api-key; put a space in its place"
    assert secrets.hide(text) == text
