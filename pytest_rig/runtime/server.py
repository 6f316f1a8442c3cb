"""A test's view of the live launch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytest_rig.config.layers import Sizes
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import InputError, NotApplicable
from pytest_rig.hosts.log import Log
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.caching import Caching
from pytest_rig.llama.client import GREEDY
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.placement import Placement
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.commands import model_flags
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime import watch
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.slots import SavedState, erase_slot, save_state

if TYPE_CHECKING:
    from openai import OpenAI

Messages = Sequence[Mapping[str, Any]]


class _View:
    def __init__(self, name: str, deployment: Deployment) -> None:
        self.name, self.deployment = name, deployment

    @property
    def attached(self) -> bool:
        return self.name not in self.deployment.processes

    def require_ownership(self) -> None:
        if self.attached:
            raise NotApplicable(f"needs ownership of {self.name}, which is attached")

    @property
    def pid(self) -> int:
        """On its own host. Behind a wrapper script, that of the real process."""
        self.require_ownership()
        return self.deployment.processes[self.name].pid

    @property
    def log(self) -> Log:
        self.require_ownership()
        return self.deployment.logs[self.name]


class Worker(_View):
    @property
    def endpoint(self) -> str:
        return self.deployment.endpoints[self.name]

    def __repr__(self) -> str:
        return f"<worker {self.name} at {self.endpoint}>"


class Server(_View):
    """Requests are greedy unless they say otherwise. Extra keywords go into the request as they are."""

    def __init__(self, deployment: Deployment, launch: Launch, test: TestContext, issued: set[str]) -> None:
        super().__init__(SERVER, deployment)
        self.launch = launch
        self.test = test
        self.issued = issued
        """Every marker that this run has planted on this rig."""
        self.listeners: list[list[Reply]] = []
        """Each of these lists is given every reply."""
        self._asks_for_cache = launch.is_uncached_by_design
        if self._asks_for_cache:
            self.test.notes.append("the launch says --no-cache-prompt, so requests that need the cache ask for it")

    def __repr__(self) -> str:
        return f"<llama-server ({self.launch})>"

    @property
    def url(self) -> str:
        return self.deployment.client.url

    @functools.cached_property
    def openai(self) -> OpenAI:
        """The official client, with the launch's key. A stall or a death ends its requests as it does any other."""
        from openai import OpenAI

        from pytest_rig.runtime.clients import client_options

        return OpenAI(**client_options(self.deployment, self.test, "/v1"))

    def require_text(self) -> None:
        if not self.deployment.generates:
            raise NotApplicable("the model only embeds or reranks")

    @property
    def workers(self) -> list[Worker]:
        return [Worker(name, self.deployment) for name in self.deployment.endpoints]

    @property
    def flags(self) -> Flags:
        """As the process got them, with the workers' endpoints filled in."""
        self.require_ownership()
        own = Flags.parse(next(each for each in self.deployment.commands if each.process == SERVER).argv[1:])
        return model_flags(self.launch, self.deployment.endpoints).then(own) if self.launch.router else own

    @property
    def placement(self) -> Placement:
        return self.log.reading.placement

    @property
    def abilities(self) -> Abilities:
        """What the build can do."""
        self.require_ownership()
        return self.deployment.hosts.programs.abilities(self.launch.server)

    @property
    def caching(self) -> Caching:
        """An attached server is held to what most can do."""
        return Caching() if self.attached else Caching.of(self.launch.server.settings, self.log.reading, self.abilities)

    @property
    def sizes(self) -> Sizes:
        return self.launch.sizes

    @property
    def slots(self) -> int:
        return self.deployment.slots

    @property
    def slot_context(self) -> int:
        return self.deployment.slot_context

    @property
    def context(self) -> int:
        """Of all slots together, which is less than their sum where they share one cache."""
        pool = None if self.attached else self.log.reading.settings.get("n_ctx")
        return min(self.slots * self.slot_context, int(pool or 1 << 62))

    def complete(self, prompt: str | Sequence[int], n_predict: int = 64, **options: Any) -> Reply:
        self.require_text()
        body = {"prompt": prompt if isinstance(prompt, str) else list(prompt), "n_predict": n_predict, **GREEDY}
        if self._asks_for_cache:
            body["cache_prompt"] = True
        if options.get("temperature"):
            del body["top_k"]
        reply = watch.supervise(self.deployment, lambda: self.deployment.client.stream(body | options))
        reply.forced = bool(options.get("ignore_eos")) and not options.get("temperature")
        self.test.tokens += reply.generated
        for listener in self.listeners:
            listener.append(reply)
        return reply

    def chat(self, messages: Messages, n_predict: int = 256, **options: Any) -> Reply:
        """The text is the model's own, with reasoning and tool calls unparsed. `openai` gives them parsed."""
        template = options.pop("chat_template_kwargs", None)
        tools = {key: options.pop(key) for key in ("tools", "parallel_tool_calls") if key in options}
        if unheeded := options.keys() & {"tool_choice", "response_format"}:
            raise InputError(f"chat({min(unheeded)}=...) would have no effect; use .openai.chat.completions.create")
        prompt = self.apply_template(messages, template, **tools)
        if tools.get("tools") and prompt == self.apply_template(messages, template):
            raise NotApplicable("the chat template leaves tools out")
        return self.complete(prompt, options.pop("max_tokens", n_predict), **options)

    def apply_template(self, messages: Messages, options: Mapping[str, Any] | None = None, **more: Any) -> str:
        body = {"messages": messages, **more} | ({"chat_template_kwargs": options} if options else {})
        return str(self.call("/apply-template", body)["prompt"])

    def tokenize(self, text: str, *, first: bool = False) -> list[int]:
        """`first`: the text opens a prompt, and gets the model's start token if it has one."""
        return list(self.call("/tokenize", {"content": text, "add_special": first})["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self.call("/detokenize", {"tokens": list(tokens)})["content"])

    def call(self, path: str, body: object = None, *, stream: bool = False) -> Any:
        """Any JSON endpoint: a GET, or a POST of `body`. A stream, asked for here or in it, is a list of events."""
        sent = {**body, "stream": True} if stream and isinstance(body, Mapping) else body
        return watch.supervise(self.deployment, lambda: self.deployment.client.call(path, sent))

    def counters(self) -> dict[str, float]:
        return watch.supervise(self.deployment, self.deployment.client.counters)

    def slot_action(self, slot: int, action: str, file: str | None = None) -> Any:
        """save, restore or erase."""
        self.require_ownership()
        return self.call(f"/slots/{slot}?action={action}", {"filename": file} if file else {})

    def erase(self, slot: int) -> None:
        self.require_ownership()
        erase_slot(self.deployment, slot)

    def save_state(self, slot: int) -> SavedState:
        self.require_ownership()
        return save_state(self.deployment, slot)
