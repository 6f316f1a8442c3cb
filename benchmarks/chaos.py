"""A random fault at a random moment, round after round; the rig must be left as it was found every time.

    python benchmarks/chaos.py --rounds 300 --jobs 4

Each round is a real pytest run over two workers, with a real production server to stop and restore. Besides its
signal, every other round has a slow or hung `stop` or `start`, or a disk that fills and empties (which needs root).
"""

import argparse
import collections
import contextlib
import io
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from images import ENGINE, containers_under, image
from services import Production, running
from support import Project, eventually, is_alive, processes_of, wrapper_bin

from pytest_rig import InputError, provision, read_record
from pytest_rig.agent import locks
from pytest_rig.agent.linux import procfs
from pytest_rig.agent.threads import in_background, wait_until
from pytest_rig.report.digest import alarms

TESTS = """
def test_first(llama_server, judge): judge(multiturn(llama_server, 1, 1))
@pytest.mark.launch(fresh=True)
def test_second(llama_server, judge): judge(prefill(llama_server))
"""
WRONGS = (
    *("orphans", "stuck locks", "missed restores", "unreadable records", "untrue records", "false passes"),
    *("files lost", "bystanders killed"),
)
HANG = "echo $$ >> hung; sleep 600"
DELAYS = {"slow stop": "sleep 4", "hung stop": HANG, "slow start": "sleep 2", "hung start": HANG}
FULL_DISK = "full disk"
TARGETS = {
    "pytest": (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP),
    "pytest's group": (signal.SIGINT, signal.SIGKILL),
    "agent": (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP),
    "guardian": (signal.SIGKILL,),
    "agent and pytest": (signal.SIGKILL,),
    "llama-server": (signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV),
    "ggml-rpc-server": (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM),
}


def victims(target, run, folder):
    """Pids that this round started; negative for a process group."""
    ours = processes_of(folder)
    parents = {pid: stat.parent for pid, argv in ours.items() if "rig_agent" in argv and (stat := procfs.stat(pid))}
    agents = [pid for pid, parent in parents.items() if parent == run.pid]
    return {
        "pytest": [run.pid],
        "pytest's group": [-run.pid],
        "agent": agents,
        "guardian": [pid for pid, parent in parents.items() if parent in agents],
        "agent and pytest": agents and [*agents, run.pid],
    }.get(target, [pid for pid, argv in ours.items() if target in argv and "--help" not in argv][-1:])


def monitors_under(folder):
    """Pids of podman's monitors that were started in this folder. One may outlive all record of its container."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text() == "conmon\n" and (process / "cwd").readlink().is_relative_to(folder):
                found.append(int(process.name))
    return found


@contextlib.contextmanager
def small_disk(folder):
    """Whether it could be mounted."""
    folder.mkdir()
    is_mounted = not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=280m", "tmpfs", folder]).returncode
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


class Chaos:
    def __init__(self, folder, disk, can_fill, contained):
        """The runs, the locks and the journals are on `disk`."""
        (folder / "tmp").mkdir()
        os.environ.update(TMPDIR=str(folder / "tmp"), PYTEST_RIG_STATE_DIR=str(disk / "state"))
        self.folder, self.project, self.production = folder, Project(folder / "project"), Production(folder / "prod")
        self.disk, self.troubles = disk, [*DELAYS, *[FULL_DISK] * 3 * can_fill]
        wrapper_bin(
            self.project.folder / "wrapped", provision.builtin_bin(), '"$REAL" "$@"; exit', '"$REAL" "$@"; exit'
        )
        timeouts = 'link = "5 s", stall = "5 s", stop = "0.5 s", drain = "3 s", restore = "6 s"'
        self.project.rig(f'timeouts = {{ {timeouts} }}\ncontainers.engine = "{ENGINE}"\n{self.production.table()}')
        self.project.tests(TESTS)
        self.production.start()
        self.span, self.image = 0.0, contained and image()

    @contextlib.contextmanager
    def delaying(self, trouble):
        script = self.production.folder / (trouble.split()[1] if trouble in DELAYS else "stop")
        usual = script.read_text().splitlines()
        script.write_text("\n".join([*usual[:2], DELAYS.get(trouble, ""), *usual[2:]]))
        yield
        script.write_text("\n".join(usual))

    def fill_disk(self, after, seconds):
        time.sleep(after)
        subprocess.run(f"cat /dev/zero > {self.disk}/filler", shell=True, capture_output=True)
        time.sleep(seconds)
        (self.disk / "filler").unlink()

    def strike(self, run, rng, span):
        target = rng.choice(list(TARGETS))
        number, dealt = rng.choice(TARGETS[target]), None
        time.sleep(rng.uniform(0, span))
        while run.poll() is None and not (pids := victims(target, run, self.folder)):
            time.sleep(0.02)
        for pid in pids if run.poll() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
                dealt = f"{number.name} to {target}"
        return dealt

    def round(self, rng):
        """The faults that were dealt, and what was wrong afterwards. With no `rng`, a clean run that is timed."""
        trouble = rng.choice(self.troubles) if rng and rng.random() < 0.5 else None
        shutil.rmtree(out := self.disk / "run", ignore_errors=True)
        (out / "logs").mkdir(parents=True)
        (out / "logs/theirs.txt").touch()
        (self.production.folder / "steps").write_text("")
        with self.delaying(trouble):
            build = f"image:{self.image}" if self.image else "wrapped" if rng and rng.random() < 0.3 else "builtin"
            run = self.project.start(f"--rig-out={out}", f"--rig-candidate={build}")
            eventually((out / "run.json").exists)
            start, run.out = time.monotonic(), out
            times = [rng.uniform(0, self.span) for _ in range(2)] if trouble == FULL_DISK else None
            filling = times and in_background(self.fill_disk, *times)
            dealt = rng and self.strike(run, rng, self.span + 6 * (trouble in DELAYS))
            with contextlib.redirect_stdout(io.StringIO()):
                outcome = self.project.finish(run)
            self.span = self.span or time.monotonic() - start
            assert rng or outcome.code == 0, outcome.output
            if filling:
                filling.join()
            wrong = self.inspect(outcome)
        if trouble == "hung start":  # its owner mends it, and does as the banner says
            with contextlib.redirect_stdout(io.StringIO()):
                self.project.cli("recover", "--rig=t")
        return list(filter(None, [dealt, trouble])), wrong + self.inspect_the_rig(), outcome

    def inspect(self, outcome):
        hung = self.production.folder / "hung"
        is_clean = wait_until(lambda: not processes_of(self.folder), 90)
        is_clean &= not (self.image and (containers_under(self.folder) or monitors_under(self.folder)))
        is_clean &= not any(is_alive(int(pid)) for pid in (hung.read_text().split() if hung.exists() else ()))
        hung.unlink(missing_ok=True)
        wrong = ["orphans"] * (not is_clean) + ["files lost"] * (not (outcome.folder / "logs/theirs.txt").exists())
        try:
            record = read_record(outcome.folder)
        except InputError:
            return [*wrong, "unreadable records"]
        said, is_up = record.rigs["t"].production, self.production.is_up()
        is_true = said.get("is_up", is_up) == is_up and (is_up or alarms(record))
        if not is_true or ("stop" in self.production.steps and not said.get("was_up")):
            wrong.append("untrue records")
        if outcome.code == 0 and {record.verdict, *outcome.verdicts.values()} != {"pass"}:
            wrong.append("false passes")
        return wrong

    def inspect_the_rig(self):
        # An exiting process loses its environment, by which it is found, a moment before its locks.
        wait_until(lambda: locks.status("rig-t")["state"] != "held", 1)
        is_restored = self.production.is_up() and len(self.production.pids) == 1
        return ["stuck locks"] * (locks.status("rig-t")["state"] != "free") + ["missed restores"] * (not is_restored)


def play(rounds, seed, contained=False):
    """The faults dealt, and what went wrong. A round that ended before its fault could be dealt is played again."""
    faults, wrongs, rng = collections.Counter(), collections.Counter(), random.Random(seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        small_disk(Path(folder, "disk")) as can_fill,
        running("sleep", "86400") as bystander,
    ):
        game = Chaos(Path(folder), Path(folder, "disk"), can_fill, contained)
        try:
            game.round(None)
            while faults["rounds"] < rounds and not wrongs:
                dealt, wrong, outcome = game.round(rng)
                faults.update(dealt + ["rounds"] * bool(dealt))
                wrongs.update(wrong + ["bystanders killed"] * (bystander.poll() is not None))
                print(f"seed {seed}, round {faults['rounds']}, {dealt}: {', '.join(wrong) or 'clean'}", flush=True)
                if wrong:
                    production = f"production: up {game.production.is_up()}, pids {game.production.pids}"
                    production += (
                        f", steps {game.production.steps}, on record {outcome.record['rigs']['t']['production']}"
                    )
                    print(processes_of(game.folder), production, locks.status("rig-t"), outcome.output, sep="\n")
        finally:
            game.project.close()
            game.production.kill()
    return faults, wrongs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="rigs side by side, with seeds from --seed upwards")
    parser.add_argument(
        "--containers", action="store_true", help="run the server and workers under podman, or $TEST_ENGINE"
    )
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        shares = [len(range(job, args.rounds, args.jobs)) for job in range(args.jobs)]
        results = list(pool.map(play, shares, range(args.seed, args.seed + args.jobs), [args.containers] * args.jobs))
    faults, wrongs = (sum(counts, collections.Counter()) for counts in zip(*results, strict=True))
    rounds = faults.pop("rounds")
    print("\n".join(f"{count:5} x {fault}" for fault, count in sorted(faults.items())))
    print(f"{rounds} rounds: " + ", ".join(f"{wrongs[name]} {name}" for name in WRONGS))
    return bool(wrongs)


if __name__ == "__main__":
    sys.exit(main())
