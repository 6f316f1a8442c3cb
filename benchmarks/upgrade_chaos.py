"""A random fault in each download, switch and rollback; production must end up serving, on one build, every time.

    python benchmarks/upgrade_chaos.py --rounds 50 --hosts 1
    python benchmarks/upgrade_chaos.py --rounds 50 --hosts 2

Production is a real server that starts from a link. With two hosts it has an RPC worker in another network namespace,
with a link of its own. A client asks it throughout. Most rounds switch from an earlier run's record, which is what
keeps them cheap. A full disk and a second host need root.
"""

import argparse
import collections
import contextlib
import io
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import network
from fakes.github import GitHub
from linked_production import SplitProduction, other_build, write_quick_suite
from support import Project, processes_of

from pytest_rig import provision
from pytest_rig.agent.linux import procfs
from pytest_rig.agent.threads import in_background, wait_until

WRONGS = ("not serving", "mixed builds", "untested answers", "untrue statuses", "leftovers", "tracebacks")
POWER_CUT = "an agent, its guardian and pytest-rig"
"""Nothing is left that could clean up, so only `recover` can."""
VICTIMS = {
    "pytest-rig": (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL),
    "an agent": (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP),
    "an agent and pytest-rig": (signal.SIGKILL,),
    "a guardian": (signal.SIGKILL,),
    POWER_CUT: (signal.SIGKILL,),
}
TROUBLES = {
    "download": ("cut download", "cut download", "wrong digest", "full disk", None),
    "switch": ("start fails", "full disk", None, None),
    "rollback": ("start fails", "full disk", None, None),
}


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=700m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Chaos:
    def __init__(self, folder, disk, production, github):
        self.folder, self.disk, self.production, self.github = folder, disk, production, github
        self.project = Project(folder / "project")
        self.project.env = {"PYTEST_RIG_RELEASES": github.releases, "PYTEST_ADDOPTS": "-p rig"}
        self.project.write("rigs.toml", production.rig())
        write_quick_suite(self.project)
        self.new = other_build(folder / "new")
        self.tags = 9000
        self.run = None
        """The run that last moved production from the old build to a new one."""
        self.tested = {"old"}
        self.span = 1.0
        """Seconds from the preparation of a switch to the command's end."""

    def cli(self, *args):
        with contextlib.redirect_stdout(io.StringIO()):
            return self.project.cli(*args, "--rig=t")

    def publish(self):
        self.tags += 1
        self.github.publish(f"b{self.tags}", self.new)
        return f"b{self.tags}"

    def warm_up(self):
        """A clean upgrade, and a clean rollback that is timed."""
        outcome = self.cli("upgrade", self.publish(), "--switch")
        assert outcome.code == 0, outcome.output
        self.learn_of_the_last_run()
        process = self.project.start_cli("rollback", "--rig=t")
        assert wait_until(self.production.is_switching, 60, step=0.002)
        began = time.monotonic()
        output, _ = process.communicate()
        assert process.returncode == 0, output
        self.span = time.monotonic() - began

    def learn_of_the_last_run(self):
        """Note the build that has passed its test, and the run that can switch to it again."""
        run = max(self.project.folder.glob("rig-runs/2*"))
        if (run / "run.json").exists() and '"release": "deploy"' in (run / "run.json").read_text():
            self.tested.add(f"b{self.tags}")
            if self.production.linked() != {"old"}:
                self.run = run

    def victims(self, victim, process, rng):
        ours = processes_of(self.folder)
        parents = {pid: stat.parent for pid, argv in ours.items() if "rig_agent" in argv and (stat := procfs.stat(pid))}
        guardians = [pid for pid in parents if parents[pid] in parents and "ssh" not in ours[parents[pid]].split()[0]]
        if victim == "pytest-rig" or not guardians:
            return [process.pid]
        guardian = rng.choice(sorted(guardians))
        agent = parents[guardian]
        return {
            "an agent": [agent],
            "an agent and pytest-rig": [agent, process.pid],
            "a guardian": [guardian],
            POWER_CUT: [guardian, agent, process.pid],
        }[victim]

    def fill_disk(self, seconds, has_ended):
        time.sleep(seconds)
        info = os.statvfs(self.disk)
        with (self.disk / "filler").open("wb") as file, contextlib.suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, info.f_bavail * info.f_frsize)
        has_ended.wait()
        (self.disk / "filler").unlink()

    def round(self, rng):
        """The faults that were dealt, what was wrong afterwards, and all that the commands printed."""
        production = self.production
        phase = "rollback" if production.linked() != {"old"} else rng.choice(["download", "switch", "switch"])
        trouble = rng.choice(TROUBLES[phase])
        downloads = len(self.github.downloads())
        self.github.wrong_digest = trouble == "wrong digest"
        self.github.cut_after = rng.randrange(4 << 20) if trouble == "cut download" else None
        self.github.cuts = rng.choice([1, 2, 1000])
        self.github.delay = 0.003
        if trouble == "start fails":
            production.fail_to_start_once()
        if phase == "download":
            command, span = ["upgrade", self.publish(), "--switch"], 1.5
        else:
            command, span = ["rollback"] if phase == "rollback" else ["upgrade", self.run, "--switch"], self.span

        def has_begun():
            return len(self.github.downloads()) > downloads if phase == "download" else production.is_switching()

        process = self.project.start_cli(*command, "--rig=t")
        wait_until(lambda: has_begun() or process.poll() is not None, 120, step=0.002)
        has_ended = threading.Event()
        filling = trouble == "full disk" and in_background(self.fill_disk, rng.uniform(0, span / 2), has_ended)
        dealt = [f"{phase}: {trouble}"] if trouble else []
        victim = None
        if not trouble or rng.random() < 0.5:
            victim = rng.choice(list(VICTIMS))
            number = rng.choice(VICTIMS[victim])
            time.sleep(rng.uniform(0, span))
            if process.poll() is None:
                for pid in self.victims(victim, process, rng):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
                dealt.append(f"{phase}: {number.name} to {victim}")
        output, _ = process.communicate(timeout=600)

        wrong = [] if wait_until(lambda: not processes_of(self.folder), 120) else ["leftovers"]
        production.forget_failure()
        may_need_help = victim == POWER_CUT or (trouble == "start fails" and victim)  # the failure may hit the restore
        if not may_need_help:
            wrong += [f"{each} (before recover)" for each in self.inspect_processes()]
        has_ended.set()
        if filling:
            filling.join()
        if phase == "download":
            self.learn_of_the_last_run()
        for command in (["recover"], ["prune", "--builds", "--keep=0"])[: 1 + (phase == "download")]:
            outcome = self.cli(*command)
            output += outcome.output
            wrong += ["leftovers"] * bool(outcome.code)
        wrong += self.inspect_processes() + self.inspect_links()
        if process.returncode == 0 and (production.linked() == {"old"}) != (phase == "rollback"):
            wrong.append("untrue statuses")
        if (
            process.returncode == 1
            and "as before" in output
            and (production.linked() == {"old"}) == (phase == "rollback")
        ):
            wrong.append("untrue statuses")
        return dealt, wrong + ["tracebacks"] * ("Traceback" in output), output

    def inspect_processes(self):
        if not self.production.answers():
            return ["not serving"]
        return ["mixed builds"] * (len(self.production.running()) != 1)

    def inspect_links(self):
        production = self.production
        wrong = ["mixed builds"] * (production.linked() != production.running())
        return wrong + ["leftovers"] * bool(production.leftovers())


def play(rounds, seed, hosts):
    faults, wrongs, rng = collections.Counter(), collections.Counter(), random.Random(seed)
    provision.builtin_bin()
    model = provision.builtin_model("tiny")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        disk = stack.enter_context(small_disk(folder / "disk"))
        net = stack.enter_context(network.Network(disk / "net")) if hosts == 2 else None
        production = SplitProduction(folder / "production", disk / "home", model, net)
        stack.callback(production.kill)
        game = Chaos(folder, disk, production, stack.enter_context(GitHub(folder / "github")))
        stack.callback(game.project.close)
        (folder / "tmp").mkdir()
        game.project.env |= {"TMPDIR": str(folder / "tmp"), "PYTEST_RIG_STATE_DIR": str(disk / "state")}
        game.project.env |= {"HOME": str(disk / "home"), "PYTEST_RIG_CACHE": str(disk / "cache")}
        production.start()
        answers = stack.enter_context(production.polled())
        game.warm_up()
        while faults["rounds"] < rounds and not wrongs:
            dealt, wrong, output = game.round(rng)
            if any(POWER_CUT in fault for fault in dealt) and any(len(builds) > 1 for builds in answers):
                # That host's link stays moved until `recover`, and the other host cannot know.
                faults["(a power cut left mixed builds until recover)"] += 1
                answers[:] = [builds for builds in answers if len(builds) == 1]
            wrong += ["mixed builds (answered)"] * any(len(builds) > 1 for builds in answers)
            wrong += ["untested answers"] * any(not builds <= game.tested for builds in answers)
            faults.update(dealt + ["rounds"] * bool(dealt))
            wrongs.update(each.partition(" (")[0] for each in wrong)
            print(f"round {faults['rounds']}, {dealt}: {', '.join(wrong) or 'clean'}", flush=True)
            if wrong:
                print(output, production.running(), production.linked(), production.leftovers(), answers, sep="\n")
    return faults, wrongs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--hosts", type=int, choices=(1, 2), default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    faults, wrongs = play(args.rounds, args.seed, args.hosts)
    rounds = faults.pop("rounds", 0)
    print("\n".join(f"{count:5} x {fault}" for fault, count in sorted(faults.items())))
    print(f"{rounds} rounds: " + ", ".join(f"{wrongs[name]} {name}" for name in WRONGS))
    return bool(wrongs)


if __name__ == "__main__":
    sys.exit(main())
