"""gate_api's round trip of tool calls and reasoning, over a folder of chat templates.

    python benchmarks/chat_templates.py ~/llama.cpp/models/templates [--bin DIR] [--only NAME...]

A template is decided if a tool call was recited and judged, whether the build then parsed it back or not.
`-v --only NAME` prints one template's whole case.

With these of upstream's templates, 0c1e57098 does not parse back the calls that the template itself renders. A real
model is steered by the same grammar, and may still get a call through. None of these models was tried.

- CohereForAI-c4ai-command-r-plus-tool_use: a tool with an array gets a 400, as a macro fails in the build's Jinja.
- MiniMax-M1 loses the second of two calls, and MiniMax-M2 gives a 500. The grammar wants a comma between them.
- meetkai-functionary-medium-v3.2: two calls get a 500. The grammar lacks the >>> between them.
- Mistral-Small-3.2-24B-Instruct-2506: a call is cut off before its arguments. The grammar wants [ARGS] twice.
- upstage-Solar-Open-100B: a call comes out as another. The grammar wants every call's id to be call00001.
- LFM2.5-8B-A1B: a string with a newline and a backslash gets a 500. The template does not escape them.
- LFM2.5-VL, which is newer than the build: a request with tools gets a 400, as the grammar does not load.
- llm-jp-llm-jp-4.1-8b-thinking, likewise: a call is lost, or gets a 500. The grammar allows no space after
  <|constrain|>. Later builds have a parser for this template.
"""

import argparse
import collections
import tempfile
from pathlib import Path

import tomlkit

from pytest_rig import NotApplicable, RigFault, open_rig, recited_messages
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.rig import Rig


def outcome(held, path, verbose):
    """One template's result ("pass", "fail", "skipped" or "no tools"), and the lines to print under it."""
    rig = Rig(held.session, TestContext(path.stem, 0, held.test.folder / path.stem, 0), path.stem)
    try:
        if "tool" not in path.read_text():
            return "no tools", []
        if not rig.serve(rig.plan()).call("/props")["chat_template_caps"]["supports_tool_calls"]:
            return "no tools", []
        result = recited_messages(rig)
    except NotApplicable as reason:
        return "skipped", [str(reason)]
    except RigFault as fault:
        return "skipped", [f"the server does not take it: {fault}"]
    details = [str(finding) if verbose else finding.message for finding in result.findings] + result.notes
    if verbose and result.findings:
        details += [f"{name}: {text!r}" for name, text in result.texts.items()]
    if any(finding.cause for finding in result.findings):
        return "fail", details
    was_a_call_recited = any("call" in name for name in result.texts)
    if was_a_call_recited and not result.findings:
        return "pass", details
    return "skipped", details


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bin", default="builtin")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each failure's request, reply and curl line")
    args = parser.parse_args()
    paths = [path for path in sorted(args.folder.resolve().glob("*.jinja")) if not args.only or path.stem in args.only]
    rig = {"model": "builtin:tiny", "args": "-c 8192 -ngl 0 -t 1", "predict": False, "floor": "256 MiB"}
    rig |= {"variants": {"candidate": {"bin": args.bin}}}
    rig |= {"cells": {path.stem: {"args": ["--chat-template-file", str(path)]} for path in paths}}
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rigs.toml").write_text(tomlkit.dumps({"rigs": {"templates": rig}}))
        with open_rig("templates", Path(folder, "rigs.toml")) as held:
            for path in paths:
                kind, details = outcome(held, path, args.verbose)
                counts[kind] += 1
                print(f"{kind}: {path.stem}", *details, sep="\n    ", flush=True)
    print(dict(counts))
    return counts["pass"] + counts["fail"] < 0.9 * (counts.total() - counts["no tools"])


if __name__ == "__main__":
    raise SystemExit(main())
