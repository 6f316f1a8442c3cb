"""Telling a file's kind, and refusing the languages that are not read. Each text is made up, and only ever read."""

from pathlib import Path

import pytest

from pytest_rig.tools.importers import Files, Unreadable
from pytest_rig.tools.importers.kinds import kind_of

LAUNCH = "llama-server -m /m.gguf"
NIX = '{ pkgs, ... }:\n{\n  services.llama-cpp = {\n    extraFlags = [\n      "-m" "/m.gguf"\n    ];\n  };\n}'


def kind(name, text):
    return kind_of(Files([(Path(name), text)]).given[0])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("chat.nix", NIX, "Nix can evaluate; import the unit that it makes: `systemctl cat"),
        ("pasted", NIX, "Nix"),
        ("pasted", f'systemd.services.chat = {{\n  serviceConfig = {{\n    ExecStart = "{LAUNCH}";\n  }};\n}};', "Nix"),
        ("pasted", f"- hosts: all\n  tasks:\n    - copy:\n        content: |\n          ExecStart={LAUNCH}", "Ansible"),
        ("chat.service.j2", f"[Service]\nExecStart={LAUNCH}", "a template"),
        ("pasted", 'job "chat" {\n  args = [\n    "-m", "/m.gguf"\n  ]\n}', "Nomad"),
        ("Makefile", "serve:\n\tllama-server -m $(MODEL)", "make -n"),
        ("pasted", "MODEL := /m.gguf\nserve:\n\tllama-server -m $(MODEL)", "make -n"),
        ("pasted", f"import os\nos.system('{LAUNCH}')", "Python"),
        ("serve", f"#!/usr/bin/env fish\nset N 8\n{LAUNCH} -c $N", "fish"),
        ("serve.sh", f"#!/bin/tcsh\nsetenv GGML_X 1\n{LAUNCH}", "csh"),
        ("ecosystem.config.js", "module.exports = {}", "pm2"),
        ("chat", "#!/sbin/openrc-run\ncommand=llama-server", "OpenRC"),
        ("hidden.vbs", "", "VBScript"),
        ("chat.ini", f"[program:chat]\ncommand={LAUNCH}", "supervisord"),
        ("pasted", '{\n  "args": ["-m", "/m.gguf"]\n}', "JSON"),
        ("chat.toml", '[chat]\nmodel = "/m.gguf"', "TOML"),
        ("chat.yml", "id: chat\nexecutable: llama-server.exe", "WinSW"),
    ],
)
def test_a_language_that_is_not_read_is_refused_by_name(name, text, message):
    with pytest.raises(Unreadable, match=message):
        kind(name, text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("serve", f"#!/bin/sh\npython3 - <<END\nimport os\nEND\n{LAUNCH}", "sh"),
        ("pasted", f'[ "$1" ] || exit\n{LAUNCH}', "sh"),
        ("pasted", f"set -x\nset -e\n{LAUNCH}", "sh"),
        ("serve", f"#!/usr/bin/env pwsh\n{LAUNCH}", "powershell"),
        ("pasted", f'start "chat" {LAUNCH}', "bat"),
        ("compose.json", '{\n"services": {}}', "compose"),
        ("pasted", "apiVersion: v1\nspec:\n  hosts: [a.example]", "kubernetes"),
        (
            "pasted",
            f"# /etc/systemd/system/llama-cpp.service\n[Service]\nExecStart=/nix/store/x/bin/{LAUNCH}",
            "systemd",
        ),
    ],
)
def test_what_only_resembles_such_a_language_is_read(name, text, expected):
    assert kind(name, text) == expected
