"""The launches of the generated model, and the cases that each gets.

The first ones have the user's own flags and template. Where the user has changed those for the candidate, both builds
get the candidate's, so that only the builds differ. Adapters, a projector and a draft model are replaced by generated
ones. Flags that describe the real model, and the workers, are left out.

The further launches switch on what the user's may lack: a template that reasons, with API keys, adapters and a
projector; a context shift with a draft model; embeddings; and reranking. A finding from one of them says so.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.checks.api.embeddings import reranks
from pytest_rig.checks.api.recital import TEMPLATE_KEYS
from pytest_rig.checks.api.transcripts import CannotTranscribe, Transcript, transcribe
from pytest_rig.checks.diff import speech
from pytest_rig.checks.diff.cases import Case
from pytest_rig.checks.diff.requests import routes, sequences, sets
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch, Request, fingerprint, resolve
from pytest_rig.runtime.rig import Rig

_OF_THE_SERVER = re.compile(
    r"chat|jinja|reasoning|prefill-assistant|--special|--api-|--cors|--alias|--tags|--props|--slots|--metrics|--ui$"
    r"|--ui-config|--path|--predict|--keep|--reverse-prompt|--spm-infill|--escape|--perf|--timeout|--sse-ping"
    r"|--threads-http|--cache-prompt|--context-shift|--pooling|--embedding|--embd-normalize|--rerank|--sampler|--seed"
    r"|--ignore-eos|--temp|--top-|--min-p|--xtc|--typical|--repeat|-penalty|--dry|--adaptive|--dynatemp|--mirostat"
    r"|--logit-bias|--grammar|--json-schema|--backend-sampling|--lora-init"
)
"""Flags that say how the server answers."""
_OF_ITS_SIZE = re.compile(
    r"--parallel|batch-size|--kv-unified$|--flash-attn|--cache-ram|--cache-reuse|--cache-idle|--slot-prompt|--cont-batch"
)
"""Flags that users tune. All other flags describe the real model, and are left out."""
_OF_SPECULATION = re.compile(r"--spec-ngram|--spec-draft-[np]-m|--spec-default|--draft$|--draft-min")
_FOR_THE_REAL_MODEL = re.compile(
    r"^--mmproj$|^--lora|--logit-bias|--spec-draft-model|--spec-type|--spec-draft-[np]-m|--draft$|--draft-min"
    r"|--pooling|--embedding|--embd-normalize|--rerank"
)
"""A rehearsal's stand-in lacks these flags. The generated model here has files and tokens that they can refer to."""
_SHORT_DRAFTS = ("--spec-draft-n-max", "4", "--draft-max", "4")
"""The same flag, as new and as old builds spell it."""
_CONTEXT = 8192
_DEFAULT_SLOTS = 4
_KEY_FLAGS = ("--api-key", "--api-key-file")
_OTHER_SETTINGS = """
    --jinja --props --alias other-name --temp 1.3 --top-k 7 --top-p 0.9 --min-p 0.02 --repeat-penalty 1.2
    --presence-penalty 0.3 --predict 150 --reverse-prompt slept --chat-template-kwargs {"note":"launch"}
"""


@dataclass
class Round:
    """A launch of each build, and the cases that both get."""

    baseline: Launch
    candidate: Launch
    cases: list[Case]
    added: str = ""
    """What it has that the user's launch may lack, for a person to read."""
    is_ordered: bool = False
    """Each case may depend on all those before it."""


@dataclass
class _Files:
    """Where the server's host has the generated files."""

    model: str
    draft: str
    adapters: list[str]
    projector: str


@dataclass
class Planner:
    """Learns the user's template from a server, writes the generated models, and plans their launches."""

    rig: Rig
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._real = {variant: self.rig.plan(variant) for variant in (BASELINE, CANDIDATE)}
        users = {variant: _as_the_user_has_it(launch) for variant, launch in self._real.items()}
        self._settings = {}
        for variant, launch in self._real.items():
            self._settings[variant] = launch.server.settings
            if launch.rehearsal:
                left_out = _matching(users[variant].server.settings, _FOR_THE_REAL_MODEL)
                self._settings[variant] = launch.server.settings.then(left_out)
        self._flags = self._settings[CANDIDATE]
        self._abilities = [self.rig.session.abilities(launch) for launch in self._real.values()]
        changed = changed_flags(users[BASELINE], users[CANDIDATE])
        # A flag that only the candidate knows may be the new name of one of the baseline's. Each then keeps its own.
        new_words = [word for flag in self._flags if flag.name in changed for word in flag.words]
        self._changed = changed if self._known(*new_words) == new_words else []
        has_another_template = changed or self._real[BASELINE].model != self._real[CANDIDATE].model
        teacher = CANDIDATE if has_another_template else BASELINE
        server = self.rig.serve(self.rig.plan(teacher, args=self._known("--no-prefill-assistant")))
        props = server.call("/props")

        self._generates = server.deployment.generates
        self._messages: list[Transcript] = []
        for message in speech.wanted_messages() if self._generates else []:
            try:
                self._messages.append(transcribe(server, message))
            except CannotTranscribe as reason:
                self.notes.append(f"with your template, {message.name} was not tried: {reason}")
        templates = {in_gguf: props[key] for key, in_gguf in TEMPLATE_KEYS.items() if props.get(key)}
        self._own = self._write(self._messages, templates, props.get("bos_token", ""), props.get("eos_token", ""))

    def own_rounds(self) -> list[Round]:
        """The rounds with the user's flags and template."""
        slots = max(self._flags.number("--parallel") or 0, 0) or _DEFAULT_SLOTS
        has_key = any(flag in self._flags for flag in _KEY_FLAGS)
        singles = sets.independent_cases(self._messages, self.rig.config.diff.fields, slots=slots, has_key=has_key)
        if reranks(self._flags):
            singles = routes.without_embeddings(singles)
        if not self._generates:
            return [self.own_round(routes.without_generation(singles))]
        speculation = self._own_speculation()
        has_shift = bool(self._flags.switch("--context-shift"))
        ordered = sets.ordered_cases(slots, self._messages, speculates=bool(speculation), has_shift=has_shift)
        rounds = [
            self.own_round(singles),
            self._round(self._own, ordered, [*self._own_files(), *speculation], sequences.SLOT_CONTEXT, ordered=True),
        ]
        if (self._flags.number("--sleep-idle-seconds") or 0) > 0:
            rounds.append(self.own_round(list(sequences.sleeping()), "--sleep-idle-seconds", "1"))
        return rounds

    def own_round(self, cases: list[Case], *flags: str) -> Round:
        """A round with the user's flags and template, for cases that do not depend on one another."""
        return self._round(self._own, cases, [*self._own_files(), *self._independent(), *flags], _CONTEXT)

    def other_rounds(self) -> list[Round]:
        """The rounds with flags and a template of our own."""
        messages = speech.reference_messages()
        files = self._write(messages, {"tokenizer.chat_template": speech.REFERENCE_TEMPLATE}, "", "<|im_end|>")

        def other(added: str, cases: Iterable[Case], flags: Sequence[str], context: int = _CONTEXT) -> Round:
            is_ordered = context == sequences.SHIFTING_CONTEXT
            found = self._round(files, list(cases), [*flags, "-np", "2"], context, ordered=is_ordered, is_own=False)
            found.added = added
            return found

        chats = sets.with_other_settings(messages)
        settings = [*self._known(*_OTHER_SETTINGS.split()), *self._independent(), "--mmproj", files.projector]
        settings += ["--lora", self._listed("--lora", files.adapters)]
        if not self.rig.config.server.api_key:  # with one, our requests carry it, so the launch keeps the user's keys
            settings += ["--api-key", self._listed("--api-key", routes.OTHER_KEYS)]
        shifting = self._known("--context-shift", "--cache-reuse", "16", "--keep", "4", "-b", "256", "--jinja")
        shifting += self._draft(files)
        embedding = [*self._independent(), "--embedding", "--pooling"]
        return [
            other("a template with reasoning, an API key, adapters, a projector and other defaults", chats, settings),
            other(
                "a context shift, cache reuse and a draft model",
                sets.with_a_shift_and_drafts(),
                shifting,
                sequences.SHIFTING_CONTEXT,
            ),
            other("embeddings", routes.embeddings(2), [*embedding, "mean"]),
            other("reranking", routes.ranks(), [*embedding, "rank"]),
        ]

    def _known(self, *words: str) -> list[str]:
        """Those of these flags that both builds have."""
        flags = [flag for flag in Flags.parse(words) if all(each.knows(flag.spelling) for each in self._abilities)]
        return Flags(tuple(flags)).argv

    def _independent(self) -> list[str]:
        """Flags with which a reply depends neither on chance nor on what is left of earlier requests."""
        return self._known("--seed", "1", "--cache-ram", "0")

    def _listed(self, flag: str, values: Sequence[str]) -> str:
        """The values as one word, or only the first where a build takes no list."""
        takes_a_list = all(each.knows(flag) and "comma" in each.options[flag].description for each in self._abilities)
        return ",".join(values) if takes_a_list else values[0]

    def _draft(self, files: _Files) -> list[str]:
        flags = ["-md", files.draft, *self._known("-devd", "none", "--draft-p-min", "0", *_SHORT_DRAFTS)]
        if all("draft-simple" in each.text for each in self._abilities):
            return [*flags, "--spec-type", "draft-simple"]
        # Only some builds need that flag, and the others refuse it.
        return [] if any("draft-simple" in each.text for each in self._abilities) else flags

    def _own_files(self) -> list[str]:
        """Generated adapters and a projector, where the user's launch has real ones."""
        flags = []
        if scale := re.search(r":-?[\d.]+$", self._flags.value("--lora-scaled") or ""):
            flags += ["--lora-scaled", self._own.adapters[0] + scale[0]]
        elif "--lora" in self._flags or "--lora-scaled" in self._flags:
            flags += ["--lora", self._listed("--lora", self._own.adapters)]
        if "--mmproj" in self._flags:
            flags += ["--mmproj", self._own.projector]
        return flags

    def _own_speculation(self) -> list[str]:
        """The user's speculation. A generated draft model stands in for any kind that needs weights."""
        kind = self._flags.value("--spec-type") or "none"
        settings = self._known(*_matching(self._flags, _OF_SPECULATION).argv)
        needs_weights = not all(each == "none" or each.startswith("ngram") for each in kind.split(","))
        if "-md" in self._flags or needs_weights:
            return [*self._draft(self._own), *settings]
        return settings if kind == "none" else [*self._known("--spec-type", kind), *settings]

    def _flags_of_both(self) -> Flags:
        """The candidate's sizes, its changed flags, and its biases, each moved to a word of the generated model."""
        words = _matching(self._flags, _OF_ITS_SIZE).argv
        for flag in self._flags:
            if flag.name == "--logit-bias":
                words += [flag.name, re.sub(r"^\d+", _as_a_word, flag.value)]
            elif flag.name in self._changed:
                words += flag.words
        return Flags.parse(words)

    def _round(
        self,
        files: _Files,
        cases: list[Case],
        flags: Sequence[str],
        slot_context: int,
        *,
        ordered: bool = False,
        is_own: bool = True,
    ) -> Round:
        shared = Flags.parse(self._known(*self._flags_of_both().argv) if is_own else [])
        shared = shared.then(Flags.parse([*flags, "-t", "1", *self._known("-dev", "none", "--no-mmproj-offload")]))
        slots = shared.number("--parallel") or 0
        has_one_cache = slots <= 0 or shared.switch("--kv-unified")
        shared = shared.then(Flags.parse(["-c", str(slot_context * (1 if has_one_cache else slots)), "-ngl", "0"]))
        # With this, /slots shows the prompt that a request has become. The other rounds see that it does not without.
        env = {"LLAMA_SERVER_SLOTS_DEBUG": "1"} if is_own and not ordered else {}

        sides = []
        for variant, real in self._real.items():
            kept = _matching(self._settings[variant], _OF_THE_SERVER if is_own else re.compile("--api-key"))
            kept = kept.without([*self._changed, "--logit-bias"])
            if "--api-key" in shared:
                kept = kept.without(_KEY_FLAGS)
            dropped = [flag.name for flag in real.server.settings if flag.name not in kept or flag.name in shared]
            variables = [flag.variable for flag in stock_flags().values() if flag.name in dropped and flag.variable]
            unset = [*dropped, *variables, "-lv"]  # a verbose log would take longer than the requests
            args = kept.without([flag.name for flag in real.server.settings]).then(shared).argv
            sides.append(self.rig.plan(variant, model=files.model, workers=[], unset=unset, args=args, env=env))
        return Round(sides[0], sides[1], cases, is_ordered=ordered)

    def _write(self, messages: Sequence[Transcript], templates: dict[str, str], start: str, end: str) -> _Files:
        """Writes a model that recites these messages, with its draft, adapters and projector, on the server's host."""
        from pytest_rig.provision.cued import CuedModel

        model = CuedModel(speech.WORDS, speech.scripts(messages), start, end)
        name = f"cued-{fingerprint([[message.text for message in messages], templates, start, end])}"
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{name}{part}.gguf") for part in ("", "-draft", "-lora0", "-lora1", "-projector")]
            model.write(paths[0], templates)
            model.write(paths[1], templates, seed=1)
            model.write_adapter(paths[2], word=3)
            model.write_adapter(paths[3], word=9)
            model.write_projector(paths[4])
            link = self.rig.session.hosts.links[self._real[BASELINE].server.host]
            main, draft, *adapters, projector = (link.upload(path.name, path.read_bytes()) for path in paths)
        return _Files(main, draft, adapters, projector)


def changed_flags(old: Launch, new: Launch) -> list[str]:
    """The names of the flags by which the user has asked for other replies. Each side keeps its own keys."""
    changes = Differences.between(old, new).changes
    return [name for name in changes if _OF_THE_SERVER.search(name) and name not in _KEY_FLAGS]


def _as_the_user_has_it(launch: Launch) -> Launch:
    return resolve(launch.rig.original, Request(launch.variant)) if launch.rehearsal else launch


def _as_a_word(token: re.Match[str]) -> str:
    return str(speech.FIRST_WORD + int(token[0]) % len(speech.WORDS))


def _matching(flags: Flags, pattern: re.Pattern[str]) -> Flags:
    return Flags(tuple(flag for flag in flags if pattern.search(flag.name)))
