"""The routes and request fields that a llama.cpp source tree declares, held against what gate_diff sends."""

import re

from pytest_rig.checks.diff import speech
from pytest_rig.checks.diff.findings import fields_in, routes_in
from pytest_rig.checks.diff.requests.sets import independent_cases, ordered_cases

VERBS = {"get": "GET", "post": "POST", "del": "DELETE", "ws": "GET"}
BODY = r"(?:body|data|request|request_data|response_body|inp_body)"


def source_of(tree, *names):
    text = "".join((tree / "tools/server" / f"{name}.cpp").read_text() for name in names)
    text = re.sub(r"(?ms)^#if 0$.*?^#endif", "", text)
    return re.sub(r"(?m)^\s*//.*$", "", text)


def declared_routes(tree):
    found = re.findall(r'ctx_http\.(get|post|del|ws) *\("([^"]+)"', source_of(tree, "server"))
    return {f"{VERBS[verb]} {path}" for verb, path in found}


def declared_fields(tree):
    """Those of the schema, and those that the routes read from a body themselves."""
    fields = re.findall(r'(?:new field_\w+|add_alias)\("([\w.]+)"', source_of(tree, "server-schema"))
    routes = source_of(tree, "server-common", "server-chat", "server-context", "server-stream")
    return {*fields, *re.findall(rf'(?:json_value\({BODY}, *|\b{BODY}\.(?:contains|count|at|value)\()"(\w+)"', routes)}


def never_sent(tree):
    messages = speech.reference_messages()
    cases = independent_cases(messages, {}) + ordered_cases(2, messages, speculates=False)
    return sorted((declared_routes(tree) - routes_in(cases)) | (declared_fields(tree) - fields_in(cases)))
