"""gate_api against faults that are planted in llama.cpp's source. Each must be caught by its check, with its cause.

    python benchmarks/api_faults.py --work DIR [--cmake=-DGGML_CUDA=ON --gpu 0] [--jobs 2] [--only NAME...]

A copy of the pinned tree is edited and built once. The variable FAULT switches one edit on, for the candidate alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tomlkit
from planting import Edit, planted_build

ROOT = Path(__file__).parent.parent
COMMON, TASK, CONTEXT = (f"tools/server/server-{name}.cpp" for name in ("common", "task", "context"))


@dataclass
class Fault:
    name: str
    test: str
    file: str
    place: str
    """A pattern. In `edit`, & is what it matched, and ON is whether this fault is switched on."""
    edit: str
    cause: str = "api-broken"
    args: str = ""


def request(name, test, statement, cause="api-broken", args=""):
    """An edit of each chat request, before the server reads it."""
    return Fault(
        name, test, COMMON, r"json llama_params;(?=[^\n]*\s+auto tools)", f"& if (ON) {{ {statement} }}", cause, args
    )


SPECULATES, SEES = "--spec-type ngram-simple", "--mmproj builtin:tiny-projector"
FAULTS = [
    Fault("wrong-finish", "stream_equals", TASK, r'(?<=std::string finish_reason = )"length"', 'ON ? "stop" : &'),
    Fault("wrong-usage", "stream_equals", TASK, r'"completion_tokens", n_decoded', "& + ON"),
    Fault("stream-drops-text", "stream_equals", TASK, r"auto all_diffs = .*;", "& if (ON) all_diffs.clear();"),
    request("no-stop-strings", "ends_where", 'body.erase("stop");'),
    Fault("no-partial-stop", "ends_where", CONTEXT, r"string_find_partial_stop\(text, word\)", "ON ? text.npos : &"),
    request("no-logprobs", "logprobs_are", 'body.erase("logprobs"); body.erase("top_logprobs");'),
    Fault("split-characters", "characters", CONTEXT, r"(?<=bool incomplete = )validate_utf8", "!ON and &"),
    Fault("bad-request-500", "bad_requests", "tools/server/server.cpp", r"(?<=error = )ERROR_TYPE_INVALID_REQUEST", "ON ? ERROR_TYPE_SERVER : &"),
    Fault("key-not-checked", "api_key", "tools/server/server-http.cpp", r"api_keys\.empty\(\)", "ON || &", args="--api-key planted-key"),
    Fault("wrong-stop-reason", "anthropics", TASK, r'(?<=stop_reason = )"max_tokens"', 'ON ? "end_turn" : &'),
    Fault("wrong-responses-usage", "responses_endpoint", TASK, r'"output_tokens", n_decoded', "& + ON"),
    request("tools-500", "tools_and_their", 'if (body.contains("tools")) throw std::runtime_error("planted");'),
    request("tools-dropped", "tools_and_their", 'body.erase("tools");'),
    request("choice-ignored", "required_call", 'body.erase("tool_choice");'),
    request("schema-dropped", "schemas_and", 'body.erase("response_format");'),
    request("grammar-dropped", "schemas_and", 'body.erase("grammar");'),
    *(request(f"{key}-ignored", "sampling_does", f'body.erase("{key}");') for key in ("seed", "logit_bias")),
    *(request(f"{key}-ignored", "sampling_does", f'body["{key}"] = {off};') for key, off in (("top_k", 40), ("top_p", 1), ("min_p", 0))),
    request("penalty-ignored", "sampling_does", 'body.erase("presence_penalty");'),
    request("own-temperature", "gets_the_settings", 'if (!body.contains("temperature")) body["temperature"] = 1.5;'),
    request("chats-uncached", "agents_session", 'body["cache_prompt"] = false;', "cache-not-reused"),
    Fault("host-cache-corrupt", "more_sessions", TASK, r"const size_t n = llama_state_seq_set_data_ext\(ctx_tgt", "if (ON) memset(data.data() + size - size / 16, 0, size / 16); &", "kv-lost"),
    Fault("slot-never-freed", "hangs_up", CONTEXT, r"case SERVER_TASK_TYPE_CANCEL:", "& if (ON) break;"),
    Fault("batch-mixes-tokens", "concurrency", CONTEXT, r"(?<=batch\.add\(id, )sampled(?=, prompt)", "(ON and !batch.tokens.empty() ? batch.tokens[0].token : &)", "parity-broken"),
    Fault("drafts-unchecked", "speculation", "common/sampling.cpp", r"(?<=const llama_token id = )common_sampler_sample\(gsmpl, ctx, idxs", "ON and i < draft.size() ? draft[i] : &", "parity-broken", SPECULATES),
    Fault("nothing-drafted", "speculation", CONTEXT, r"common_speculative_draft\(spec", "if (!ON) &", "feature-inactive", SPECULATES),
    Fault("images-confused", "images", COMMON, r"id_ai == id_bi", "(ON || &)", "leak", SEES),
    Fault("embeddings-mixed", "embeddings", CONTEXT, r"(?<=llama_get_embeddings_seq\(slot\.ctx_tgt, batch\.tokens\[)i", "ON ? 0 : &", args="--embeddings --pooling last"),
    Fault("arguments-mangled", "parsed_back", TASK, r"auto new_msg = common_chat_parse\([^;]*;", "& if (ON) for (auto @ c : new_msg.tool_calls) std::replace(c.arguments.begin(), c.arguments.end(), '7', '8');"),
    request("reasoning-unparsed", "parsed_back", 'body["reasoning_format"] = "none";', args=f"--chat-template-file {ROOT}/tests/fakes/reasoning.jinja"),
    request("system-dropped", "recorded", 'if (body["messages"].size() > 1) body["messages"][0]["content"] = "";', "parity-broken"),
]  # fmt: skip
RECORDED = {
    "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
    "max_tokens": 8,
}
EDITS = [Edit(each.name, each.file, each.place, each.edit.replace("&", r"\g<0>").replace("@", "&")) for each in FAULTS]


def run(fault, binaries, gpu):
    """What the gate says of the test. With no fault, of all its tests."""
    variants = {"baseline": {"bin": str(binaries)}, "candidate": {"bin": str(binaries), "env": {"FAULT": fault.name}}}
    rig = {"model": "builtin:tiny", "args": f"-c 16384 -np 2 -ngl 99 -t 1 {fault.args}", "floor": "256 MiB"}
    rig |= {"variants": variants, "replay": "requests.jsonl", "server": {"gpu": gpu}, "predict": False}
    rig |= {"env": {"LD_LIBRARY_PATH": "${LD_LIBRARY_PATH:-}"}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rigs.toml").write_text(tomlkit.dumps({"rigs": {"f": rig}}))
        Path(folder, "requests.jsonl").write_text(json.dumps(RECORDED))
        argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "rig", "-p", "no:cacheprovider"]
        argv += ["rigtests/test_gate_api.py", "-k", fault.test, "--rig=f", f"--rig-config={folder}/rigs.toml"]
        env = os.environ | {"PYTEST_RIG_STATE_DIR": f"{folder}/state"}
        subprocess.run([*argv, f"--rig-out={folder}/run"], cwd=ROOT, env=env, capture_output=True)
        return json.loads(Path(folder, "run/run.json").read_text())["tests"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, metavar="DIR", help="for the edited tree and its build")
    parser.add_argument("--cmake", action="append", default=[], metavar="OPTION")
    parser.add_argument("--bin", type=Path, help="binaries that were built from the edited tree")
    parser.add_argument("--gpu", action="append", default=[])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    args = parser.parse_args()
    binaries = args.bin or planted_build(args.work, EDITS, args.cmake)
    chosen = [fault for fault in FAULTS if not args.only or fault.name in args.only]
    sound = [Fault("none", "test_", "", "", "", args=each) for each in {fault.args for fault in chosen}]
    caught = alarms = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        every = [*sound, *chosen]
        for fault, tests in zip(every, pool.map(lambda each: run(each, binaries, args.gpu), every), strict=True):
            bad = [test for test in tests if test["verdict"] not in ("pass", "skipped")]
            if fault in sound:
                is_right = not bad
                alarms += len(bad)
            else:
                endings = [(test["verdict"], test["cause"], test["pre_existing"]) for test in bad]
                is_right = endings == [("fail", fault.cause, False)]
                caught += is_right
            said = [test["message"][: 150 if is_right else 900] for test in bad or tests[:1]]
            print(f"{'right' if is_right else 'WRONG'}: {fault.name} {fault.args}: {said}", flush=True)
    print(f"{caught} of {len(chosen)} caught; {alarms} false alarms with no fault switched on")
    return caught < len(chosen) or bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
