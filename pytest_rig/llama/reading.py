"""Reads a server's or a worker's log line by line, in constant memory, and collects the facts that it states."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from pytest_rig.config.protocol import Logs
from pytest_rig.core.outcomes import Cause
from pytest_rig.llama.log_lines import plain, shape_of
from pytest_rig.llama.placement import BUFFER_LINE, Placement, Tally, device_of
from pytest_rig.llama.programs import RPC_BANNER
from pytest_rig.llama.signs import EVENTS, KINDS, Kind, Sign
from pytest_rig.llama.troubles import Troubles

__all__ = ["CacheState", "LoggedDevice", "Reading", "Sign"]

_GPU = re.compile(r"(?:CUDA|ROCm|MUSA|Vulkan|SYCL|MTL|Metal|CANN|(?:GPU)?OpenCL|WebGPU)\d*")

_Handler = Callable[["Reading", re.Match[str]], None]
_Rule = tuple[re.Pattern[str], _Handler]
_RULES: list[_Rule] = []


def _on(pattern: str) -> Callable[[_Handler], _Handler]:
    """Have a method of Reading called for each line that matches. The pattern must also match with every digit as 0."""

    def register(handler: _Handler) -> _Handler:
        _RULES.append((re.compile(pattern), handler))
        return handler

    return register


@functools.lru_cache(maxsize=1024)
def _rules_for(shape: str) -> tuple[_Rule, ...]:
    """Return the rules that can match a line of this shape, in the order of their methods."""
    return tuple((pattern, handler) for pattern, handler in _RULES if pattern.search(shape))


@dataclass(frozen=True)
class CacheState:
    """The state of the prompt cache in host memory. A limit of 0 means that there is none."""

    prompts: int
    mib: float
    limit_mib: int


@dataclass(frozen=True)
class LoggedDevice:
    """A device that the server says it uses."""

    name: str
    place: str
    """Its key in the placement: a worker's endpoint, or else the name."""
    free_mib: int | None = None


class Reading:
    """What one process's log has shown so far. Give it each line with `feed`."""

    def __init__(self, own: Logs | None = None) -> None:
        """`own` is the rig's `logs` table, with the patterns of a fork."""
        own = own or Logs()
        self._troubles = Troubles([Kind.of(pattern) for pattern in own.patterns])
        self._own_events = {name: re.compile(pattern) for name, pattern in own.events.items()}
        self._is_in_quote = False
        self._has_served = False
        self._link_failed = False
        self._software_gpus: set[str] = set()
        self._last_vulkan_device = "Vulkan0"
        self._kind_of_shares: str | None = None
        self._device_descriptions: dict[str, str] = {}

        self.tail: collections.deque[str] = collections.deque(maxlen=6)
        self.events = dict.fromkeys([*EVENTS, *self._own_events], 0)
        """How many lines each counted event has had."""
        self.build: str | None = None
        """As `/props` gives it, for the forks that have it only in their log."""
        self.began_loading = False
        self.requests_served = 0
        self.lost_first_exchange = False
        """The server lost a worker before it began to load, which is how an old worker refuses a new server."""
        self.lost_pipeline = False
        """It ran out of memory and went on without pipeline parallelism: it works, but at another speed."""
        self.fitted: list[str] = []
        """The first lines in which `--fit` says that the launch had to shrink."""
        self.compiled_kv_pairs: set[str] = set()
        """The K and V types for which flash attention was compiled, such as "q8_0-q8_0", or "all"."""
        self.f16_fallbacks: dict[str, str] = {}
        """The warning that K and V are converted to F16, by pair such as "q8_0-q5_1"."""
        self.graphs_reused: int | None = None
        self.graph_reports = 0
        """How many lines have given `graphs_reused`."""
        self.host_cache: CacheState | None = None
        self.host_cache_mib: float | None = None
        """What the prompt cache in host memory holds, up to its limit."""
        self.host_cache_peak_mib = 0.0

        self.is_worker = False
        self.rpc_version: str | None = None
        self.endpoint: str | None = None
        self.had_client = False
        self.offered: list[str] = []
        """The devices that a worker offers."""
        self._reset_model_facts()

    def _reset_model_facts(self) -> None:
        """Forget what an earlier load of the model has shown, be it a dry run's or that of a restarted server."""
        self.tally = Tally()
        self.devices: dict[str, LoggedDevice] = {}
        self.tensor_split_over: dict[str, LoggedDevice] = {}
        self.settings: dict[str, str] = {}
        """The main model's n_ctx, flash_attn, n_layer, offloaded, type_k and so on."""
        self.is_recurrent = False
        self.draft_caches: set[tuple[str, str]] = set()
        """The K and V types of every context after the first."""
        self.device_of_layer: dict[int, int] = {}
        """For each layer, its device's position in `devices`, where the log says."""
        self.graph_splits: dict[str, int] = {}
        """The main model's, in `prefill` and in `decode`."""
        self.speculation_refused: list[str] = []
        """The first lines in which the server says that it will not speculate. It may say so unasked."""
        self._contexts = 0

    @property
    def placement(self) -> Placement:
        """Where the model's weights, KV cache and compute buffers lie."""
        return self.tally.placement

    @property
    def uses_gpu(self) -> bool:
        """Whether weights lie on a GPU of the process's own host, and on no device that only poses as one."""
        with_weights = {place for place, buffers in self.placement.items() if buffers.model_mib}
        gpus = set(filter(_GPU.fullmatch, with_weights | self.tensor_split_over.keys()))
        return bool(gpus or self.tally.unplaced_mib) and gpus.isdisjoint(self._software_gpus)

    @property
    def signs(self) -> list[Sign]:
        """The signs of trouble from which the process has not recovered, the most telling first."""
        return self._troubles.signs

    @property
    def crash_line(self) -> str | None:
        """The first line which shows that the process did not choose to end."""
        return self._troubles.crash_line

    def lines_for(self, cause: Cause) -> tuple[str, ...]:
        """Return the lines of all signs that have this cause."""
        lines: list[str] = []
        for sign in self.signs:
            if sign.cause is cause:
                lines += sign.lines
        return tuple(lines)

    def feed(self, line: str) -> None:
        """Read the log's next line."""
        line = plain(line)
        if not line:
            return
        previous_line = self.tail[-1] if self.tail else ""
        self.tail.append(line)
        for name, pattern in self._own_events.items():
            if pattern.search(line):
                self.events[name] += 1

        # A prompt or a reply may go on until the logger begins a new line. A model's metadata takes only one.
        shape = shape_of(line)
        may_be_quoted = self._is_in_quote and not shape.has_logger_prefix
        self._is_in_quote = may_be_quoted or (shape.quote_at is not None and " - kv " not in line)

        for pattern, handler in _rules_for(shape.head):
            if match := pattern.search(line[: shape.quote_at]):
                handler(self, match)
        if shape.candidates or self._troubles.own_kinds:
            self._troubles.note(line, shape.kinds_in(line), previous_line=previous_line, may_be_quoted=may_be_quoted)

    # How far the server is

    @_on(r"load_model: loading model '|main: loading model")
    def _load_begins(self, match: re.Match[str]) -> None:
        self._troubles.began_loading(is_restart=self._has_served)
        self.began_loading = True
        self._has_served = False
        self._reset_model_facts()

    @_on(r"llama_model_loader: |load_tensors: |llama_context: |llama_kv_cache\w*: |update_slots|\| task -?\d+ \|")
    def _load_has_begun(self, match: re.Match[str]) -> None:
        self.began_loading = True

    @_on(r'(?:[:\]] |"msg":")model loaded')
    def _model_loaded(self, match: re.Match[str]) -> None:
        self._troubles.recovered_from(lambda kind: kind.until is not None)
        self._is_serving(match)

    @_on(r"launch_slot_|stop processing: |all slots are idle|\] slot released")
    def _is_serving(self, match: re.Match[str]) -> None:
        self.began_loading = True
        self._has_served = True
        self._troubles.served()

    @_on(r"stop processing: |\] slot released")
    def _request_ended(self, match: re.Match[str]) -> None:
        self.requests_served += 1

    # Lines that change what other lines mean

    @_on(r"llama_model_loader: loaded meta data")
    def _model_file_opened(self, match: re.Match[str]) -> None:
        """Where a download fails, the server falls back on its cache."""
        self._troubles.recovered_from(lambda kind: kind in (KINDS["not-fetched"], KINDS["cannot-fetch"]))

    @_on(r"retrying without pipeline parallelism")
    def _pipeline_given_up(self, match: re.Match[str]) -> None:
        self.lost_pipeline = True
        self._troubles.recovered_from(lambda kind: kind.cause is Cause.OUT_OF_MEMORY and kind.until is not None)

    @_on(r"pinned memory")
    def _pinned_memory_refused(self, match: re.Match[str]) -> None:
        """The driver's complaint before this line was about pinned memory, without which the server goes on."""
        self._troubles.recovered_from(lambda kind: kind is KINDS["driver-memory"])

    @_on(r"greater than the recommended max working set size")
    def _over_metal_budget(self, match: re.Match[str]) -> None:
        self._troubles.is_over_metal_budget = True

    @_on(r"the tensor API .* disabling")
    def _metal_probe_failed(self, match: re.Match[str]) -> None:
        """The kernel that failed to compile before this line was only a probe."""
        self._troubles.recovered_from(lambda kind: kind is KINDS["metal-not-started"])

    @_on(r"\| n_past = (\d+), (?:slot\.prompt|cache_)")
    @_on(r"hecking checkpoint with .* against (\d+)")
    @_on(r"new prompt, .*tokens = (\d+)")
    def _cached_tokens(self, match: re.Match[str]) -> None:
        self._troubles.cached_tokens = int(match[1])

    @_on(r"loading draft model|creating MTP draft context")
    def _draft_begins(self, match: re.Match[str]) -> None:
        self._troubles.has_draft = True

    # Devices

    @_on(r"ggml_vulkan: (\d+) = |\bVulkan(\d+) *: |using device Vulkan(\d+)")
    def _vulkan_device(self, match: re.Match[str]) -> None:
        self._last_vulkan_device = f"Vulkan{match[1] or match[2] or match[3]}"

    @_on(KINDS["software-gpu"].pattern)
    def _software_device(self, match: re.Match[str]) -> None:
        sycl = re.search(r"SYCL\d+", match[0])
        self._software_gpus.add(sycl[0] if sycl else self._last_vulkan_device)

    @_on(r"using device (\S+) \((.*?)\) .*?- (\d+) MiB free")
    def _device(self, match: re.Match[str]) -> None:
        name, description, free_mib = match.groups()
        self.devices.setdefault(name, LoggedDevice(name, _place(name, description), int(free_mib)))

    @_on(r"using device (\S+) - (\d+) MiB free")
    def _device_of_ik(self, match: re.Match[str]) -> None:
        """ik_llama.cpp lists its workers first, but counts them last."""
        name, free_mib = match.groups()
        devices = [*self.devices.values(), LoggedDevice(name, device_of(name), int(free_mib))]
        devices.sort(key=lambda device: device.name.startswith("RPC"))
        self.devices = {device.name: device for device in devices}

    @_on(r": +- (\w+) *: (.*) \(\d+ MiB, \d+ MiB free\)")
    def _device_description(self, match: re.Match[str]) -> None:
        self._device_descriptions[match[1]] = match[2]

    @_on(r"model_devices: - device \d+: (\S+)(?: \((.*)\))?")
    def _device_of_tensor_split(self, match: re.Match[str]) -> None:
        name, description = match.groups()
        description = description or self._device_descriptions.get(name, name)  # under `-dev` it has only the name
        self.tensor_split_over[name] = LoggedDevice(name, _place(name, description))

    @_on(r"Setting default device in layer +(\d+) to (\d+)")
    def _device_of_a_layer(self, match: re.Match[str]) -> None:
        self.device_of_layer.setdefault(int(match[1]), int(match[2]))

    # Buffers

    @_on(r"(?:(model) buffer|KV cache) size per device")
    def _shares_follow(self, match: re.Match[str]) -> None:
        """ik_llama.cpp lists each device's share of a split buffer after this heading."""
        self._kind_of_shares = match[1] or "kv"

    @_on(r"\bDevice (\d+): +(\d+(?:[.,]\d+)?) MiB$")
    def _share(self, match: re.Match[str]) -> None:
        if self._kind_of_shares:
            self.tally.add_share(int(match[1]), self._kind_of_shares, _number(match[2]))

    @_on(r"(?<![\w()])" + BUFFER_LINE)
    def _buffer(self, match: re.Match[str]) -> None:
        self.began_loading = True
        kind = match["kind"]
        if kind is None:  # old builds and forks leave the word out
            kind = "model" if "load_tensors" in match.string else "output"
        if kind == "RS":
            self.is_recurrent = True
        if kind != "output":
            self.tally.add(match["buffer"], kind, _number(match["size"]))

    @_on(r"constructing llama_context|llama_init_from_model: n_ctx +=")
    def _context_begins(self, match: re.Match[str]) -> None:
        self.tally.next_context()
        self._contexts += 1

    @_on(r"fitting params to free memory took")
    def _dry_runs_ended(self, match: re.Match[str]) -> None:
        self._reset_model_facts()

    # Settings. The first value of each is the main model's, and later ones are a draft's.

    @_on(KINDS["fitted"].pattern)
    def _shrunk_to_fit(self, match: re.Match[str]) -> None:
        self.fitted = [*self.fitted, match.string][:3]

    @_on(KINDS["draft-dropped"].pattern)
    def _no_speculation(self, match: re.Match[str]) -> None:
        self.speculation_refused = [*self.speculation_refused, match.string][:3]

    @_on(r'build info .*\bbuild=(\d+) commit="(\w+)"')
    def _build_info(self, match: re.Match[str]) -> None:
        self.build = f"b{match[1]}-{match[2]}"

    @_on(r"(?:llama_context|llama_init_from_model|print_info|print_meta): +(n_ctx|flash_attn|n_layer|n_swa) += (\w+)")
    def _setting(self, match: re.Match[str]) -> None:
        self.settings.setdefault(match[1], match[2])

    @_on(r"offloaded (\d+)/(\d+) layers to GPU")
    def _offload(self, match: re.Match[str]) -> None:
        self.settings.setdefault("offloaded", match[1])
        self.settings.setdefault("offloadable", match[2])

    @_on(r"(?:llama_kv_cache\w*: |KV self size).*\bK \((\w+)\): .* V \((\w+)\):")
    def _kv_types(self, match: re.Match[str]) -> None:
        self.settings.setdefault("type_k", match[1])
        self.settings.setdefault("type_v", match[2])
        if self._contexts > 1:
            self.draft_caches.add((match[1], match[2]))

    @_on(r"FA_QUANTS = ([\w,-]+)|FA_ALL_QUANTS = ")
    def _compiled_pairs(self, match: re.Match[str]) -> None:
        self.compiled_kv_pairs.update((match[1] or "all").split(","))

    @_on(r"no FlashAttention vector kernel compiled for K/V types ([\w-]+)")
    def _f16_fallback(self, match: re.Match[str]) -> None:
        self.f16_fallbacks[match[1]] = match.string

    @_on(r"\bgraph(?: splits|\b.*: nodes = .*, splits) = (\d+)(?:(?: / | \(with bs=\d+\), )(\d+))?")
    def _splits(self, match: re.Match[str]) -> None:
        if self._contexts <= 1:
            self.graph_splits = {"prefill": int(match[1]), "decode": int(match[2] or match[1])}

    # Counters

    @_on(r"graphs reused = +(\d+)")
    def _graph_reuse(self, match: re.Match[str]) -> None:
        self.graphs_reused = int(match[1])
        self.graph_reports += 1

    @_on(r"cache state: (\d+) prompts, (\d+[.,]\d+) MiB \(limits: (\d+)")
    def _host_cache_state(self, match: re.Match[str]) -> None:
        state = CacheState(int(match[1]), _number(match[2]), int(match[3]))
        self.host_cache = state
        self.host_cache_mib = min(state.mib, state.limit_mib) if state.limit_mib else state.mib
        self.host_cache_peak_mib = max(self.host_cache_peak_mib, self.host_cache_mib)

    @_on("|".join(f"(?P<{name}>{pattern})" for name, pattern in EVENTS.items()))
    def _event(self, match: re.Match[str]) -> None:
        self.events[str(match.lastgroup)] += 1

    # RPC

    @_on(RPC_BANNER)
    def _worker_banner(self, match: re.Match[str]) -> None:
        self.is_worker = True
        self.rpc_version = match[1]
        self.offered = []

    @_on(r"Accepted client connection")
    def _client_accepted(self, match: re.Match[str]) -> None:
        self.had_client = True

    @_on(r"\bendpoint +: (\S+)")
    def _worker_endpoint(self, match: re.Match[str]) -> None:
        self.endpoint = match[1]

    @_on(r"\s(\w+): (?:.* \(\d+ MiB, \d+ MiB free\)| *\d+ MiB total, +\d+ MiB free)")
    def _device_offered(self, match: re.Match[str]) -> None:
        if self.is_worker and match[1] not in self.offered:
            self.offered.append(match[1])

    @_on(KINDS["rdma"].pattern)
    def _rdma_failed(self, match: re.Match[str]) -> None:
        self._link_failed = True

    @_on(KINDS["lost-worker"].pattern)
    def _worker_lost(self, match: re.Match[str]) -> None:
        was_reached = "connect" not in match[0] and not self._link_failed
        self.lost_first_exchange = was_reached and not self.began_loading

    @_on(r"llama_decode|graph_compute|rpc_buffer_[gs]et_tensor|llama_model_load|server_queue")
    def _past_first_exchange(self, match: re.Match[str]) -> None:
        """In the tail of a log, the backtrace may be all that tells how far the server was."""
        self.lost_first_exchange = False


def _number(text: str) -> float:
    """Return a logged number, which has a decimal comma in some locales."""
    return float(text.replace(",", "."))


def _place(name: str, description: str) -> str:
    """Return a device's key in the placement. Old builds put a worker's endpoint in its name, and new ones after it."""
    if match := re.fullmatch(r"RPC\[(.+)\]", name):
        return match[1]
    return description if re.fullmatch(r"RPC\d+", name) else name
