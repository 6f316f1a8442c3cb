"""gate_cost on `local`: equal builds, planted faults of each kind, and its prediction against a link with real delay.

    python benchmarks/cost_faults.py [--same 50] [--each 20] [--link]

Faults that no flag provokes are planted in the pinned tree's RPC library, which alone is compiled again. --link needs
root and what .ci/install-hosts installs.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from statistics import median

import tomlkit
from measuring import REPOSITORY, scratch
from planting import SWITCH

from pytest_rig import cost, open_rig, provision
from pytest_rig.provision.pinned import pinned_source

sys.path.insert(0, str(REPOSITORY / "tests"))

from network import Network
from support import toml

EDITS = {
    r"//TODO: call the remote backend and cache the results": (
        'if (FAULT("asks")) { size_t free, total; ggml_backend_rpc_device_get_memory(dev, &free, &total); }'
    ),
    r"bool reuse = ": r'\g<0>!FAULT("resends") && ',
    r"stored_graphs\.resize\(backends\.size\(\)\);": (
        r'\g<0> if (FAULT("hoards")) { static void * volatile kept; kept = memset(malloc(48 << 20), 1, 48 << 20); }'
    ),
}
FAULTS = {
    "a round trip for each op": ({"env": {"FAULT": "asks"}}, "round_trips[worker"),
    "the graph sent for each token": ({"env": {"FAULT": "resends"}}, "bytes_sent[worker"),
    "48 MiB kept by a worker": ({"env": {"FAULT": "hoards"}}, "peak_rss_mib[worker"),
    "no graph reused": ({"env": {"LLAMA_GRAPH_REUSE_DISABLE": "1"}}, "graphs_built"),
    "a tensor on the CPU": ({"args": "-ot blk.0.ffn_up=CPU"}, "graph_splits"),
    "a larger cache and batch": ({"args": "-ctk f32 -ub 1024"}, "kv_mib[worker"),
}


def planted_bin(folder):
    binaries, ggml = shutil.copytree(provision.builtin_bin(), folder / "bin", symlinks=True), pinned_source() / "ggml"
    text = (ggml / "src/ggml-rpc/ggml-rpc.cpp").read_text()
    for place, edit in EDITS.items():
        text, count = re.subn(place, edit, text)
        assert count == 1, place
    (folder / "rpc.cpp").write_text(SWITCH + text)
    argv = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-DGGML_BACKEND_BUILD", "-DGGML_SHARED"]
    argv += [f"-I{ggml / each}" for each in ("include", "src", "src/ggml-rpc")]
    argv += [folder / "rpc.cpp", ggml / "src/ggml-rpc/transport.cpp", f"-L{binaries}", "-lggml-base"]
    subprocess.run([*argv, "-Wl,-rpath,$ORIGIN", "-o", (binaries / "libggml-rpc.so").resolve()], check=True)
    return str(binaries)


def on_loopback(folder, binaries, same, each):
    rig = tomlkit.parse((REPOSITORY / "rigs.toml").read_text()).unwrap()["rigs"]["local"]
    rig["variants"] |= {f"fault{n}": {"bin": binaries} | change for n, (change, _) in enumerate(FAULTS.values())}
    (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": {"local": rig}}))
    trials = [("equal builds", "candidate", None, same)]
    trials += [(name, f"fault{n}", counter, each) for n, (name, (_, counter)) in enumerate(FAULTS.items())]
    wrong = 0
    for name, variant, counter, runs in (trial for trial in trials if trial[3]):
        right, times = 0, []
        with open_rig("local", folder / "rigs.toml") as held:
            for _ in range(runs):
                start = time.monotonic()
                findings = cost(held, held.plan("baseline", "quick"), held.plan(variant, "quick")).findings
                times.append(time.monotonic() - start)
                named = [each for each in findings if each.cause == "costlier" and each.key.startswith(counter or "")]
                right += (is_right := bool(named) if counter else not findings)
                if not is_right:
                    print(*findings, sep="\n")
        wrong += runs - right
        said = named[0].message if named else ""
        print(f"| {name} | {right} of {runs} | {median(times):.1f} s | {max(times):.1f} s | {said} |", flush=True)
    return wrong


def over_a_link(folder, binaries):
    """The loss is predicted from the counts, and measured as the median of five requests a side."""
    wrong = 0
    with Network(folder / "net") as net:
        net.add("far").delay(2)
        variants = "".join(
            f'variants.{name} = {{ bin = "{binaries}", env.FAULT = "{name}" }}\n' for name in ("asks", "resends")
        )
        (folder / "rigs.toml").write_text(
            toml(net.rig(None, "far") + variants + "sizes = { prompt = 512, generated = 32 }")
        )
        with open_rig("t", folder / "rigs.toml") as rig:
            rates = {}
            for variant in ("baseline", "asks", "resends"):
                server = rig.serve(rig.plan(variant))
                # Each prefill follows a decode, as in real traffic, and so builds its graph anew.
                replies = [server.complete([100] * 512, 32, cache_prompt=False, ignore_eos=True) for _ in range(6)]
                for phase in ("prefill", "decode"):
                    rates[variant, phase] = [getattr(reply, f"{phase}_rate") for reply in replies[1:]]
            for variant, phase in (("asks", "prefill"), ("resends", "decode")):
                result = cost(rig, "baseline", variant)
                predicted = result[f"predicted_loss[{phase}]"]
                measured = 1 - median(rates[variant, phase]) / median(rates["baseline", phase])
                wrong += abs(predicted - measured) > measured / 3
                old, new = (median(rates[name, phase]) for name in ("baseline", variant))
                print(
                    f"{variant}: {phase} lost {measured:.0%}, from {old:.0f} to {new:.0f} tokens a second",
                    *result.findings,
                    sep="\n",
                )
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--same", type=int, default=50)
    parser.add_argument("--each", type=int, default=20)
    parser.add_argument("--link", action="store_true")
    args = parser.parse_args()
    with scratch() as folder:
        binaries = planted_bin(folder)
        wrong = on_loopback(folder, binaries, args.same, args.each)
        return bool(wrong + (over_a_link(folder, binaries) if args.link else 0))


if __name__ == "__main__":
    sys.exit(main())
