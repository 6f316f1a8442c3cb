"""Sends the same requests to two builds, and reports how their replies differ.

The cases are in `requests/`. They cover every route; every field with ordinary values, its bounds, zero, empty, null
and a wrong type, and then pairs of fields; each shape of prompt and message on all three chat APIs; reasoning and tool
calls in the template's own syntax; schemas and grammars; headers, keys and CORS; and sequences, such as a further turn,
a saved slot, a full context and a client that leaves. A part of the rig's `replay` file and a fork's own `diff.fields`
are sent too.

Audio, speech and a router's routes are seen only to refuse. SSE pings and kept-alive connections are not exercised.
"""
