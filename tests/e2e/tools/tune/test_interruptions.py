"""`pytest-rig tune` as a process of its own, cut short by a signal or by its budget."""

import subprocess

from support import wrapper_bin

ALONE = 'workers = []\nunset = "-ts -ngl"\nargs = "-np 1 -c 512"\n'


def test_a_crash_is_a_point_and_an_interrupted_search_repeats_no_boot(project, llama_bin, tuned):
    script = f"""
        case " $* " in *" -c 1024 "*) echo big >>{project.folder}/boots; echo 'GGML_ASSERT(n) failed'; exit 1;; esac
        [ -s {project.folder}/pid ] && kill -TERM $(cat {project.folder}/pid) && exec sleep 60
        echo small >>{project.folder}/boots; exec "$REAL" "$@"
    """
    project.rig(f'{ALONE}variants.candidate.bin = "{wrapper_bin(project.folder / "bin", llama_bin, script)}"')
    options = ["--for=context", "--up-to=1k"]
    first = project.start_cli("tune", "--rig=t", *options, stderr=subprocess.PIPE)
    project.write("pid", str(first.pid))
    shown, progress = first.communicate(timeout=120)
    assert (first.returncode, "server-died" in shown, "boot 2: -c 256" in progress) == (130, True, True)
    assert list(project.folder.glob("rig-runs/tune/*/tune.png"))
    earlier = (project.folder / "boots").read_text().count("big")
    project.write("pid", "")
    code, found = tuned(*options)
    assert (code, found["args"], found["binds"]) == (0, ["-c", "768"], "server-died")
    boots = (project.folder / "boots").read_text().split()
    assert (found["boots_resumed"], found["boots"]) == (earlier, len(boots))
    counts = {row["launch"]: row["boots"] for row in found["tried"]}
    best_again = counts.pop("-c 768") - 1  # it is measured again if the readings of its memory look disturbed
    assert (counts, best_again <= 1) == ({"-c 1024": 2, "-c 256": 1, "-c 512": 1}, True)
    assert boots == ["big", "small", "small", "small", "big"] + ["small"] * best_again, "only the end confirms it"
    assert not list(project.folder.glob("rig-runs/tune/*.jsonl"))


def test_the_budget_ends_a_boot_that_hangs(project, llama_bin):
    project.rig(f'{ALONE}variants.candidate.bin = "{wrapper_bin(project.folder / "bin", llama_bin, "exec sleep 600")}"')
    done = project.cli("tune", "--rig=t", "--for=context", "--budget=2s")
    assert (done.code, "the budget is too short" in done.output) == (1, True)
