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
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.slots import SavedState, erase_slot, save_state

if TYPE_CHECKING:
    from openai import OpenAI

Messages = Sequence[Mapping[str, Any]]


class _ProcessView:
    """What a test can see of any one process of a deployment."""

    def __init__(self, name: str, deployment: Deployment) -> None:
        self.name = name
        self.deployment = deployment

    @property
    def attached(self) -> bool:
        """Whether someone else started the process. Such a one may be production."""
        return self.name not in self.deployment.processes

    def require_ownership(self) -> None:
        """Skips the test if the process is attached."""
        if self.attached:
            raise NotApplicable(f"needs ownership of {self.name}, which is attached")

    @property
    def pid(self) -> int:
        """The process id on its own host. Behind a wrapper script, it is that of the real process."""
        self.require_ownership()
        return self.deployment.processes[self.name].pid

    @property
    def log(self) -> Log:
        self.require_ownership()
        return self.deployment.logs[self.name]


class Worker(_ProcessView):
    """An RPC worker of the live launch."""

    @property
    def endpoint(self) -> str:
        return self.deployment.endpoints[self.name]

    def __repr__(self) -> str:
        return f"<worker {self.name} at {self.endpoint}>"


class Server(_ProcessView):
    """The llama-server of the live launch.

    Requests are greedy unless they say otherwise. Extra keywords go into the request as they are.
    """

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

    @property
    def allowance(self) -> Allowance:
        """The work that the running check may ask of this boot. A check that has a choice sizes its requests by it."""
        return self.test.allowance

    @functools.cached_property
    def openai(self) -> OpenAI:
        """The official client, with the launch's key. A stall or a death ends its requests as it does any other."""
        from openai import OpenAI

        from pytest_rig.runtime.clients import client_options

        return OpenAI(**client_options(self.deployment, self.test, "/v1"))

    def make_private(self) -> None:
        """From now on, nothing that the server or its workers log or answer is written down or quoted in a finding.

        That lasts until they stop, so the caller should stop them when it is done.
        """
        self.deployment.client.is_private = True
        for log in self.deployment.logs.values():
            log.withhold()

    def require_text(self) -> None:
        """Skips the test if the model generates no text."""
        if not self.deployment.generates:
            raise NotApplicable("the model only embeds or reranks")

    @property
    def workers(self) -> list[Worker]:
        return [Worker(name, self.deployment) for name in self.deployment.endpoints]

    @property
    def flags(self) -> Flags:
        """The flags as the process got them, with the workers' endpoints. Under a router, the model's too."""
        self.require_ownership()
        command = next(command for command in self.deployment.commands if command.process == SERVER)
        own = Flags.parse(command.arguments)
        if self.launch.router:
            return model_flags(self.launch, self.deployment.endpoints).then(own)
        return own

    @property
    def placement(self) -> Placement:
        """The buffers on each device, as the log gives them."""
        return self.log.reading.placement

    @property
    def abilities(self) -> Abilities:
        """What the build can do."""
        self.require_ownership()
        return self.deployment.hosts.programs.abilities(self.launch.server)

    @property
    def caching(self) -> Caching:
        """What the prompt cache can be expected to do. Of an attached server, what most servers can."""
        if self.attached:
            return Caching()
        return Caching.of(self.launch.server.settings, self.log.reading, self.abilities)

    @property
    def sizes(self) -> Sizes:
        return self.launch.sizes

    @property
    def slots(self) -> int:
        return self.deployment.slots

    @property
    def slot_context(self) -> int:
        """The most tokens that one slot holds."""
        return self.deployment.slot_context

    @property
    def context(self) -> int:
        """The most tokens that all slots hold together. That is less than their sum where they share one cache."""
        total = self.slots * self.slot_context
        logged = None if self.attached else self.log.reading.settings.get("n_ctx")
        return min(total, int(logged)) if logged else total

    def complete(self, prompt: str | Sequence[int], n_predict: int = 64, **options: Any) -> Reply:
        """Continues a text, or a list of token ids, through /completion."""
        self.require_text()
        body = {"prompt": prompt if isinstance(prompt, str) else list(prompt), "n_predict": n_predict, **GREEDY}
        if self._asks_for_cache:
            body["cache_prompt"] = True
        if options.get("temperature"):
            del body["top_k"]
        reply = watch.supervise(self.deployment, lambda: self.deployment.client.stream(body | options))
        reply.forced = bool(options.get("ignore_eos")) and not options.get("temperature")
        self.test.tokens += reply.generated
        self.deployment.depth = max(self.deployment.depth, reply.prompt_length + reply.generated)
        for listener in self.listeners:
            listener.append(reply)
        return reply

    def chat(self, messages: Messages, n_predict: int = 256, **options: Any) -> Reply:
        """Renders the messages with the chat template, and continues them.

        The reply's text is the model's own, with reasoning and tool calls unparsed. `openai` gives them parsed.
        """
        template = options.pop("chat_template_kwargs", None)
        tools = {key: options.pop(key) for key in ("tools", "parallel_tool_calls") if key in options}
        for name in ("response_format", "tool_choice"):
            if name in options:
                raise InputError(f"chat({name}=...) would have no effect; use .openai.chat.completions.create")
        prompt = self.apply_template(messages, template, **tools)
        if tools.get("tools") and prompt == self.apply_template(messages, template):
            raise NotApplicable("the chat template leaves tools out")
        return self.complete(prompt, options.pop("max_tokens", n_predict), **options)

    def apply_template(self, messages: Messages, options: Mapping[str, Any] | None = None, **more: Any) -> str:
        """The prompt that the chat template renders. `options` are its variables; `more` goes into the request."""
        self.require_text()
        body = {"messages": messages, **more}
        if options:
            body["chat_template_kwargs"] = options
        return str(self.call("/apply-template", body)["prompt"])

    def tokenize(self, text: str, *, first: bool = False) -> list[int]:
        """The text's token ids. With `first`, it opens a prompt, and gets the model's start token if there is one."""
        return list(self.call("/tokenize", {"content": text, "add_special": first})["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self.call("/detokenize", {"tokens": list(tokens)})["content"])

    def call(self, path: str, body: object = None, *, stream: bool = False) -> Any:
        """Any JSON endpoint: a GET, or a POST of `body`. A stream, asked for here or in it, is a list of events."""
        sent = {**body, "stream": True} if stream and isinstance(body, Mapping) else body
        return watch.supervise(self.deployment, lambda: self.deployment.client.call(path, sent))

    def counters(self) -> dict[str, float]:
        """The samples of /metrics, by name."""
        return watch.supervise(self.deployment, self.deployment.client.counters)

    def slot_action(self, slot: int, action: str, file: str | None = None) -> Any:
        """Has the server "save", "restore" or "erase" a slot, and returns its reply."""
        self.require_ownership()
        return self.call(f"/slots/{slot}?action={action}", {"filename": file} if file else {})

    def erase(self, slot: int) -> None:
        """Empties a slot. The prompt cache in host memory stays."""
        self.require_ownership()
        erase_slot(self.deployment, slot)

    def save_state(self, slot: int) -> SavedState:
        """Saves a slot to a file on the server's host, which is removed when the run ends."""
        self.require_ownership()
        return save_state(self.deployment, slot)
