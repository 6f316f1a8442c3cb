"""A switch that fails or is cut short at a chosen step, with a real production on one host or on two."""

import contextlib
import os
import signal
import time

import pytest
from linked_production import SplitProduction, other_build
from needs import net_fixture  # noqa: F401
from support import eventually, processes_of

from pytest_rig import provision
from pytest_rig.agent import files, links
from pytest_rig.agent.threads import future_of, wait_until
from pytest_rig.cli import main
from pytest_rig.cli.moving import move_production
from pytest_rig.cli.rig_options import hosts_of
from pytest_rig.config.load import load_config
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.runtime.lease import Lease
from pytest_rig.runtime.preflight import connect, raise_problems
from pytest_rig.tools.upgrade import switching
from pytest_rig.tools.upgrade.preparing import Production
from pytest_rig.tools.upgrade.switching import Outcome, Switching
from pytest_rig.tools.upgrade.trust import Build, Switch


class Site:
    def __init__(self, folder, model, net):
        self.production = SplitProduction(folder / "production", folder / "home", model, net)
        self.file = folder / "rigs.toml"
        self.file.write_text(self.production.rig().replace('link = "4 s"', 'link = "10 s"' if net else 'link = "30 s"'))
        self.rig = load_config(self.file).rig("t")
        for link in self.production.links:
            other_build(link.with_name("new"))
        self.switch = Switch(id="1", at=time.time(), old=self._build("old"), new=self._build("new"))

    def _build(self, name):
        build = Build(name=name)
        places = zip(self.production.links, ("", "one"), ("server", "w"), ("llama", "ggml-rpc"), strict=False)
        for link, host, process, program in places:
            path = str(link.with_name(name) / f"{program}-server")
            build.targets[host] = str(link.with_name(name))
            build.files[process] = {path: files.digest(path)}
        library = str((self.production.links[0].with_name(name) / "libllama.so").resolve())
        build.files["server"][library] = files.digest(library)
        return build

    def move(self):
        return move_production(self.rig, lambda hosts: self.switch, 0)[1]

    def cli(self, *words):
        return main([*words, "--rig=t", f"--config={self.file}"])

    def assert_wholly_on(self, name):
        production = self.production
        assert production.answers()
        assert (production.running(), production.linked(), production.leftovers()) == ({name}, {name}, [])


@pytest.fixture
def site(sandbox, monkeypatch):
    def make(net=None):
        monkeypatch.setenv("PYTEST_RIG_CACHE", str(provision.cache_dir()))
        monkeypatch.setenv("HOME", str(sandbox / "home"))
        made.append(Site(sandbox, provision.builtin_model("tiny"), net))
        made[0].production.start()
        return made[0]

    made = []
    yield make
    wait_until(lambda: not processes_of(sandbox), 60)
    made[0].production.kill()


class Killed(BaseException):
    """Stands for the death of the command: nothing more is asked of any agent."""


def run_until_killed(site, after=lambda hosts: None):
    with hosts_of(site.rig) as hosts:
        raise_problems(connect(hosts))
        lease = Lease(hosts)
        lease.lock()
        with pytest.raises(Killed):
            Switching(lease, site.switch, print).run()
        after(hosts)


def die(*_):
    raise Killed


def test_a_production_that_does_not_start_from_the_link_is_found_out(site):
    site = site()
    start = site.production.folder / "start"
    start.write_text(start.read_text().replace("/current/", "/old/"))
    ending = site.move()
    assert (ending.outcome, ending.alarm) == (Outcome.WENT_BACK, "")
    assert "/old/libllama.so" in ending.problem
    site.assert_wholly_on("old")


def test_a_server_that_dies_as_it_starts_goes_back_long_before_the_time_out(site, monkeypatch):
    site = site()
    monkeypatch.setattr(switching, "_LEAST_PATIENCE", 1)
    (site.production.links[0].with_name("new") / "libggml-base.so.0").unlink()
    site.rig = site.rig.model_copy(update={"timeouts": site.rig.timeouts.model_copy(update={"restore": 36000})})
    assert "did not become healthy" in site.move().problem
    site.assert_wholly_on("old")


@pytest.mark.parametrize("victim", ["the agent too", "the command"])
@pytest.mark.sampled(2)
def test_a_kill_before_the_check_has_passed_goes_back_unaided(site, sandbox, monkeypatch, victim):
    def kill_the_agent(hosts):
        assert site.production.running() == {"new"}
        if victim == "the agent too":
            os.kill(hosts.links[None].facts["pid"], signal.SIGKILL)

    site = site()
    monkeypatch.setattr(switching, "check_production", die)
    run_until_killed(site, kill_the_agent)
    eventually(lambda: not processes_of(sandbox), 60)
    assert (site.production.answers(), site.production.running()) == (True, {"old"})
    assert site.cli("recover") == 0
    site.assert_wholly_on("old")


@pytest.mark.parametrize("victims", [(None,), (None, "one")], ids=["one agent", "both agents"])
@pytest.mark.sampled(2)
def test_a_kill_while_production_starts_on_two_hosts_mixes_no_builds(net, site, sandbox, victims):
    site = site(net)
    start = site.production.folder / "start"
    start.write_text(f"touch {sandbox}/starting; sleep 1\n{start.read_text()}")
    with site.production.polled() as answers, hosts_of(site.rig) as hosts:
        raise_problems(connect(hosts))
        lease = Lease(hosts)
        lease.lock()
        switch = future_of(Switching(lease, site.switch, print).run)
        eventually((sandbox / "starting").exists)
        for host in victims:
            os.kill(hosts.links[host].facts["pid"], signal.SIGKILL)
        switch.result()
        eventually(lambda: site.production.running() == {"old"} and site.production.answers(), 90)
    assert all(len(builds) == 1 for builds in answers)


def test_a_kill_between_two_hosts_keeping_the_switch_is_finished_by_recover(net, site, sandbox, monkeypatch, capsys):
    site = site(net)
    with monkeypatch.context() as patch:
        patch.setattr(Switching, "_keep_on_the_others", die)
        run_until_killed(site)
    eventually(lambda: not processes_of(sandbox), 60)
    assert (site.production.running(), site.production.linked()) == ({"new"}, {"old", "new"})
    assert site.cli("status") == 0
    assert "on one: a switch was cut short" in capsys.readouterr().out
    assert site.cli("recover") == 0
    site.assert_wholly_on("new")
    assert site.cli("rollback") == 0
    site.assert_wholly_on("old")


def test_a_disk_that_is_full_stops_a_switch_before_production_and_not_its_way_back(
    small_disk, site, sandbox, monkeypatch
):
    def fill():
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
            while file.write(b"x" * 4096):
                pass

    def fill_and_fail(hosts, launch, build):
        if build.name == "new":
            fill()
            raise RigFault.of(Cause.REQUEST_FAILED, "planted")

    disk = small_disk("80m")
    (sandbox / "home").symlink_to(disk)
    monkeypatch.setenv("PYTEST_RIG_STATE_DIR", str(disk / "state"))
    site = site()
    monkeypatch.setattr(switching, "check_production", fill_and_fail)
    assert site.move().problem == "planted"
    site.assert_wholly_on("old")

    (disk / "filler").unlink()
    pid = (site.production.folder / "pid").read_text()
    with pytest.raises(RigFault, match="cannot be prepared"):
        move_production(site.rig, lambda hosts: fill() or site.switch, 0)
    assert (site.production.folder / "pid").read_text() == pid
    site.assert_wholly_on("old")


def test_prune_keeps_the_running_build_and_the_one_that_a_rollback_needs(site, capsys):
    site = site()
    link = site.production.links[0]
    store = link.with_name("pytest-rig-builds")
    for name in ("b1", "b2", "b3", "b4"):
        (store / name).mkdir(parents=True)
        (store / name / "pytest-rig-origin.json").write_text('{"files": {}}')
    (store / "theirs").mkdir()
    site.switch.old.targets = {"": str(store / "b1")}
    link.with_name(".current.trusted.json").write_text(site.switch.model_dump_json())
    other_project = link.with_name("other")
    other_project.symlink_to(store / "b2")
    links.register(str(other_project), str(store / "b2"))
    assert site.cli("prune", "--builds", "--keep=0", "--dry-run") == 0
    assert "2 builds would be pruned" in capsys.readouterr().out
    assert site.cli("prune", "--builds", "--keep=0") == 0
    assert sorted(path.name for path in store.glob("[!.]*")) == ["b1", "b2", "theirs"]


def test_with_no_link_the_baseline_is_what_runs_even_if_the_rig_names_another_build(site):
    site = site()
    text = site.file.read_text().replace('link = "~/llama/current", ', "").replace("llama/current", "llama/new")
    site.file.write_text(text)
    with hosts_of(load_config(site.file).rig("t")) as hosts:
        raise_problems(connect(hosts))
        production = Production(hosts)
        assert (production.name, production.folder) == ("old", site.switch.old.targets[""])
        assert not production.runs(site.switch.new.targets[""])
