"""The course of a bisection: check both ends, and then test the commits that git chooses."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.provision import BuildError
from pytest_rig.provision.trees import publish
from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import RunRecord
from pytest_rig.tools.bisect.git import Mark
from pytest_rig.tools.bisect.steps import Steps
from pytest_rig.tools.bisect.symptoms import Symptom, describe, mark_of, symptoms_in


@dataclass
class Search:
    """One search for the first bad commit between `good` and `bad`."""

    steps: Steps
    good: str
    bad: str
    good_binaries: Path
    """Where the good commit's build is kept while other commits are built."""
    good_is_baseline: bool
    """Whether every step has the good commit's build as its baseline, and not the rig's own."""
    say: Callable[[str], None]
    """Shows a step's result to the user."""
    marks: list[dict[str, str]] = field(default_factory=list, init=False)
    """The steps so far, as bisect.json lists them."""

    def run(self) -> list[str]:
        """Return the commits of which one is the first bad one, newest first. Unless some were skipped, it is one."""
        symptoms = self._check_ends()
        tree = self.steps.tree
        tree.start_bisect(self.good, self.bad)
        while commit := tree.next_commit():
            tree.mark(commit, self._test_commit(commit, symptoms))
        suspects = tree.suspects()
        if not any(step["mark"] == "good" for step in self.marks):
            suspects.append(self.good)  # nothing was seen without the fault, so it may be as old as this, or older
        self._save(suspects)
        return suspects

    def _check_ends(self) -> set[Symptom]:
        """Test the good and the bad commit, and return the symptoms that only the bad one has.

        Raises InputError if there are none. git believes what it is told, and would name an innocent commit.
        """
        good_folder = self.steps.new_folder(self.good)
        bad_folder = self.steps.new_folder(self.bad)
        publish(self._build_end("--good", self.good, good_folder), self.good_binaries)
        if self.good_is_baseline:
            self.steps.pytest_args.insert(0, f"--rig-baseline={self.good_binaries}")
        bad_symptoms = self._check_bad_end(bad_folder)
        return self._check_good_end(good_folder, bad_symptoms)

    def _check_bad_end(self, folder: Path) -> set[Symptom]:
        """Build and test the bad commit, and return its symptoms. Raises InputError if no test fails."""
        record = self.steps.test(self._build_end("--bad", self.bad, folder), folder)
        symptoms = symptoms_in(record)
        if not symptoms:
            undecided = [test for test in record.tests if test.verdict is not Verdict.PASS]
            detail = f" ({describe(undecided[0])})" if undecided else ""
            problem = f"no test fails at --bad {self.bad[:10]}{detail}, so there is nothing to find"
            raise InputError(f"{problem}; see {folder}")
        mark, reason = mark_of(record, symptoms)
        self._note(self.bad, mark, reason, folder)
        return symptoms

    def _check_good_end(self, folder: Path, bad_symptoms: set[Symptom]) -> set[Symptom]:
        """Test the good commit, and return the bad one's symptoms that it lacks. Raises InputError if it has all."""
        record = self.steps.test(self.good_binaries, folder)
        symptoms = bad_symptoms - symptoms_in(record)
        if not symptoms:
            raise InputError(f"--good {self.good[:10]} fails as --bad does; choose an earlier commit; see {folder}")
        mark, reason = mark_of(record, symptoms)
        if mark == "skip" and self.good_is_baseline and _passed_or_inconclusive(record, symptoms):
            # A build cannot be slower than itself, even if a noisy comparison with itself does not prove that.
            mark = "good"
            reason = f"it is the baseline: {reason}"
        self._note(self.good, mark, reason, folder)
        return symptoms

    def _build_end(self, option: str, commit: str, folder: Path) -> Path:
        """Build the commit that was given for `option`. An end cannot be skipped, so a failure is an InputError."""
        try:
            return self.steps.build(commit, folder)
        except BuildError as error:
            raise InputError(f"{option} {commit[:10]} must build: {error}") from None

    def _test_commit(self, commit: str, symptoms: set[Symptom]) -> Mark:
        """Build and test a commit between the ends, and return its mark."""
        folder = self.steps.new_folder(commit)
        try:
            binaries = self.steps.build(commit, folder)
        except BuildError:
            self._note(commit, "skip", f"does not build; see {folder / 'build.log'}", folder)
            return "skip"
        mark, reason = mark_of(self.steps.test(binaries, folder), symptoms)
        self._note(commit, mark, reason, folder)
        return mark

    def _note(self, commit: str, mark: Mark, reason: str, folder: Path) -> None:
        """Save and show a step's result, so that a search that is cut short can be taken up from its last marks."""
        self.marks.append({"commit": commit, "mark": mark, "why": reason, "run": folder.name})
        self._save(None)
        self.say(f"{mark:<5}{self.steps.tree.describe(commit)}\n     {reason}")

    def _save(self, suspects: list[str] | None) -> None:
        """Write bisect.json. `suspects` is None while the search goes on."""
        text = json.dumps({"steps": self.marks, "suspects": suspects}, indent=2)
        write_atomically(self.steps.out / "bisect.json", text + "\n")


def _passed_or_inconclusive(record: RunRecord, symptoms: set[Symptom]) -> bool:
    """Whether each test that the symptoms belong to ran in this record, and passed or was inconclusive."""
    verdicts = {test.id: test.verdict for test in record.tests}
    return all(verdicts.get(symptom.test) in (Verdict.PASS, Verdict.INCONCLUSIVE) for symptom in symptoms)
