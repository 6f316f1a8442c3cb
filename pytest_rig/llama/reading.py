"""Reads a server's or a worker's log line by line, in constant memory."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from pytest_rig.config.protocol import Logs
from pytest_rig.core.outcomes import Cause
from pytest_rig.llama.placement import BUFFER_LINE, Placement, Tally, device_of
from pytest_rig.llama.programs import RPC_BANNER
from pytest_rig.llama.signs import EVENTS, HARMLESS, KINDS, QUOTES, Kind

LONGEST_LINE = 4000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SAME_DIGIT = str.maketrans("123456789", "000000000")
_GPU = re.compile(r"(?:CUDA|ROCm|MUSA|Vulkan|SYCL|MTL|Metal|CANN|(?:GPU)?OpenCL|WebGPU)\d*")
_TEMPLATE_TOKENS = 64
"""Unrelated chats share about this much, so to prefill it again is no loss."""

_QUOTES = [re.compile(pattern) for pattern in QUOTES]
_HARMLESS = [re.compile(pattern) for pattern in HARMLESS]
_SHAPES = [(re.compile(each.translate(_SAME_DIGIT)), each, kind) for kind in KINDS.values() for each in kind.patterns]
_OWN_VOICE = re.compile(r"\d\.\d{3}\.\d{3} [DIWE] |\b(?:srv|slot|que|res) +[\w()~]+: |\bmain: |\b(?:INFO|VERB) \[")

Handler = Callable[["Reading", re.Match[str]], None]
_RULES: list[tuple[re.Pattern[str], Handler]] = []


def _on(pattern: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _RULES.append((re.compile(pattern), handler))
        return handler

    return register


@dataclass(frozen=True)
class CacheState:
    """Of the prompt cache in host memory. A limit of 0 is none."""

    prompts: int
    mib: float
    limit_mib: int


@dataclass(frozen=True, slots=True)
class _Shape:
    rules: tuple[tuple[re.Pattern[str], Handler], ...]
    signs: tuple[tuple[str, Kind], ...]
    is_own_voice: bool
    quote_at: int | None = None


@functools.lru_cache(maxsize=1024)
def _what_applies(shape: str) -> _Shape:
    """A long log is a few lines over and over with other numbers, so each shape meets the patterns only once."""
    if starts := [match.start() for pattern in _QUOTES if (match := pattern.search(shape))]:
        head = _what_applies(shape[: min(starts)])
        return _Shape(head.rules, head.signs, head.is_own_voice, min(starts))
    rules = tuple((pattern, handler) for pattern, handler in _RULES if pattern.search(shape))
    signs = tuple((pattern, kind) for zeroed, pattern, kind in _SHAPES if zeroed.search(shape))
    is_harmless = signs and any(pattern.search(shape) for pattern in _HARMLESS)
    return _Shape(rules, () if is_harmless else signs, bool(_OWN_VOICE.search(shape)))


def plain(line: str) -> str:
    line = line[:LONGEST_LINE].rstrip()
    return _COLOUR.sub("", line) if "\x1b" in line else line


@dataclass(frozen=True)
class Sign:
    cause: Cause
    fatal: bool
    lines: tuple[str, ...]
    kind: Kind


@dataclass(frozen=True)
class LoggedDevice:
    name: str
    place: str
    """Its key in the placement."""
    free_mib: int | None = None


class Reading:
    def __init__(self, own: Logs | None = None) -> None:
        self._own_signs = [Kind.of(pattern) for pattern in own.patterns] if own else []
        self._own_events = {name: re.compile(pattern) for name, pattern in (own.events if own else {}).items()}
        self.tail: collections.deque[str] = collections.deque(maxlen=6)
        self.events = dict.fromkeys([*EVENTS, *self._own_events], 0)
        self._signs: dict[Kind, list[str]] = {}
        self._settled: set[Kind] = set()
        """Those of an earlier life of the process, which a restart does not undo."""
        self._doubted: set[Kind] = set()
        """Those that may be further lines of a prompt or a reply. They were, if the server goes on."""
        self._in_quote = False
        self._has_served = False
        self._over_working_set = False
        self._shared_tokens: int | None = None
        self._software: set[str] = set()
        self._last_vulkan = "Vulkan0"
        self._share_kind: str | None = None
        self.is_worker = False
        self.rpc_version: str | None = None
        self.endpoint: str | None = None
        self.build: str | None = None
        """As `/props` gives it, for the forks that have it only in their log."""
        self.had_client = False
        self._crashes: dict[Kind, str] = {}
        self.began_loading = False
        self.lost_first_exchange = False
        self.lost_pipeline = False
        """It ran out of memory and went on without pipeline parallelism: it works, but its speed is another."""
        self.compiled_kv_pairs: set[str] = set()
        self.f16_fallbacks: dict[str, str] = {}
        """The warning, by pair such as "q8_0-q5_1"."""
        self.graphs_reused: int | None = None
        self.graph_reports = 0
        self.requests_served = 0
        self.host_cache: CacheState | None = None
        self.host_cache_mib: float | None = None
        """What the prompt cache in host memory holds, up to its limit."""
        self.host_cache_peak_mib = 0.0
        self.offered: list[str] = []
        """A worker's devices."""
        self.fitted: list[str] = []
        """The lines in which `--fit` says that the launch had to shrink."""
        self._described: dict[str, str] = {}
        self._forget_boot()

    def _forget_boot(self) -> None:
        self.tally = Tally()
        self.devices: dict[str, LoggedDevice] = {}
        self.tensor_split_over: dict[str, LoggedDevice] = {}
        self.settings: dict[str, str] = {}
        """The main model's n_ctx, flash_attn, n_layer, offloaded, type_k and so on."""
        self.is_recurrent = False
        self.draft_caches: set[tuple[str, str]] = set()
        """The K and V types of every context after the first."""
        self.device_of_layer: dict[int, int] = {}
        """Places in `devices`, where the log says."""
        self.graph_splits: dict[str, int] = {}
        """The main model's, in `prefill` and in `decode`."""
        self.speculation_refused: list[str] = []
        """The lines in which the server says that it will not speculate. It may say so without having been asked to."""
        self._has_draft = False
        self._contexts = 0

    @property
    def placement(self) -> Placement:
        return self.tally.placement

    @property
    def uses_gpu(self) -> bool:
        """Weights lie on a GPU of its own host, and on no device that only poses as one."""
        holding = {place for place, buffers in self.placement.items() if buffers.model_mib}
        gpus = set(filter(_GPU.fullmatch, holding | self.tensor_split_over.keys()))
        return bool(gpus or self.tally.unplaced_mib) and not gpus & self._software

    @property
    def crash_line(self) -> str | None:
        return next(iter(self._crashes.values()), None)

    @property
    def signs(self) -> list[Sign]:
        """The most telling first."""
        if not self._signs:  # asked several times a second
            return []
        found = (kind for kind in (*self._own_signs, *KINDS.values()) if kind in self._signs)
        return [
            Sign(kind.cause, kind.fatal and kind not in self._doubted, tuple(self._signs[kind]), kind) for kind in found
        ]

    def lines_for(self, cause: Cause) -> tuple[str, ...]:
        return tuple(line for sign in self.signs if sign.cause is cause for line in sign.lines)

    def feed(self, line: str) -> None:
        if not (line := plain(line)):
            return
        self.tail.append(line)
        for name, pattern in self._own_events.items():
            self.events[name] += bool(pattern.search(line))
        shape = _what_applies(line.translate(_SAME_DIGIT))
        said, in_quote = line[: shape.quote_at], self._in_quote and not shape.is_own_voice
        self._in_quote = in_quote or (shape.quote_at is not None and " - kv " not in line)
        for pattern, handler in shape.rules:
            if match := pattern.search(said):
                handler(self, match)
        if shape.signs or self._own_signs:
            own = [kind for kind in self._own_signs if re.search(kind.pattern, line)]
            kinds = [kind for pattern, kind in shape.signs if re.search(pattern, said)]
            self._note(own + kinds, line, is_doubtful=in_quote and not own)

    def _note(self, kinds: list[Kind], line: str, *, is_doubtful: bool) -> None:
        if not kinds or self._is_excused(kinds[0], line):
            return
        # Whatever made a backend fail to start, the server goes on without it.
        kind = next((each for each in kinds if each.rank < 0 or each.cause is Cause.CPU_FALLBACK), kinds[0])
        if self._over_working_set and kind is KINDS["gpu-fault"] and "failed with status 5" in line:
            kind = KINDS["metal-memory"]  # older builds give no reason
        if is_doubtful and kind not in self._signs:
            self._doubted.add(kind)
        elif not is_doubtful and kind in self._doubted:
            self._forget(lambda each: each is kind)
        if len(lines := self._signs.setdefault(kind, [])) < 3:
            lines.append(line)
        if any(each.crash for each in kinds):
            self._crashes.setdefault(kind, line)

    def _is_excused(self, kind: Kind, line: str) -> bool:
        """By what came before it."""
        if kind is KINDS["prefilled-again"]:
            shared, self._shared_tokens = self._shared_tokens, None
            return shared is not None and shared < _TEMPLATE_TOKENS
        if kind is KINDS["draft-dropped"]:
            return "not supported by this context" in line and not self._has_draft
        before = self.tail[-2] if len(self.tail) > 1 else ""
        is_reason = "ggml_vulkan: " in line and "allocation of size" not in line and not kind.fatal
        return is_reason and before.endswith(("pinned memory", "pinned memory."))

    def _forget(self, is_over: Callable[[Kind], bool]) -> None:
        for kind in [kind for kind in self._signs if is_over(kind)]:
            del self._signs[kind]
            self._crashes.pop(kind, None)
            self._doubted.discard(kind)

    def _recovered_from(self, is_over: Callable[[Kind], bool]) -> None:
        if self._crashes.keys() <= self._doubted:
            self._forget(lambda kind: is_over(kind) and not kind.fatal and kind not in self._settled)

    @_on(r"load_model: loading model '|main: loading model")
    def _boot(self, match: re.Match[str]) -> None:
        if self._has_served:
            self._settled.update(self._signs)
        self._doubted.clear()
        self.began_loading, self._has_served = True, False
        self._forget_boot()

    @_on(r"llama_model_loader: |load_tensors: |llama_context: |llama_kv_cache\w*: |update_slots|\| task -?\d+ \|")
    def _loading(self, match: re.Match[str]) -> None:
        self.began_loading = True

    @_on(r'(?:[:\]] |"msg":")model loaded')
    def _booted(self, match: re.Match[str]) -> None:
        self.began_loading = self._has_served = True
        self._recovered_from(lambda kind: kind.until is not None)
        self._served(match)

    @_on(r"launch_slot_|stop processing: |all slots are idle|\] slot released")
    def _served(self, match: re.Match[str]) -> None:
        self.began_loading = self._has_served = True
        if self._signs:
            self._forget(lambda kind: kind in self._doubted)
            self._recovered_from(lambda kind: kind.until == "served")

    @_on(r"stop processing: |\] slot released")
    def _request_ended(self, match: re.Match[str]) -> None:
        self.requests_served += 1

    @_on(r"loading draft model|creating MTP draft context")
    def _draft(self, match: re.Match[str]) -> None:
        self._has_draft = True

    @_on(KINDS["draft-dropped"].pattern)
    def _no_speculation(self, match: re.Match[str]) -> None:
        self.speculation_refused = [*self.speculation_refused, match.string][:3]

    @_on(r"retrying without pipeline parallelism")
    def _retry(self, match: re.Match[str]) -> None:
        self.lost_pipeline = True
        self._recovered_from(lambda kind: kind.cause is Cause.OUT_OF_MEMORY and kind.until is not None)

    @_on(r"pinned memory")
    def _not_pinned(self, match: re.Match[str]) -> None:
        self._recovered_from(lambda kind: kind is KINDS["driver-memory"])

    @_on(r"greater than the recommended max working set size")
    def _over_budget(self, match: re.Match[str]) -> None:
        self._over_working_set = True

    @_on(r"the tensor API .* disabling")
    def _metal_probed(self, match: re.Match[str]) -> None:
        self._recovered_from(lambda kind: kind is KINDS["metal-not-started"])

    @_on(r"\| n_past = (\d+), (?:slot\.prompt|cache_)")
    @_on(r"hecking checkpoint with .* against (\d+)")
    @_on(r"new prompt, .*tokens = (\d+)")
    def _shared(self, match: re.Match[str]) -> None:
        """At most this much of the prompt was in the cache."""
        self._shared_tokens = int(match[1])

    @_on(r"ggml_vulkan: (\d+) = |\bVulkan(\d+) *: |using device Vulkan(\d+)")
    def _vulkan_device(self, match: re.Match[str]) -> None:
        self._last_vulkan = f"Vulkan{match[1] or match[2] or match[3]}"

    @_on(KINDS["software-gpu"].pattern)
    def _software_device(self, match: re.Match[str]) -> None:
        sycl = re.search(r"SYCL\d+", match[0])
        self._software.add(sycl[0] if sycl else self._last_vulkan)

    @_on(r"(?:(model) buffer|KV cache) size per device")
    def _shares_follow(self, match: re.Match[str]) -> None:
        self._share_kind = match[1] or "kv"

    @_on(r"\bDevice (\d+): +(\d+(?:[.,]\d+)?) MiB$")
    def _share(self, match: re.Match[str]) -> None:
        if self._share_kind:
            self.tally.add_share(int(match[1]), self._share_kind, float(match[2].replace(",", ".")))

    @_on(r"(?<![\w()])" + BUFFER_LINE)
    def _buffer(self, match: re.Match[str]) -> None:
        kind = match["kind"] or ("model" if "load_tensors" in match.string else "output")
        self.is_recurrent |= kind == "RS"
        self.began_loading = True
        if kind != "output":
            self.tally.add(match["buffer"], kind, float(match["size"].replace(",", ".")))

    @_on(r"constructing llama_context|llama_init_from_model: n_ctx +=")
    def _context(self, match: re.Match[str]) -> None:
        self.tally.next_context()
        self._contexts += 1

    @_on(KINDS["fitted"].pattern)
    def _fitted(self, match: re.Match[str]) -> None:
        self.fitted = [*self.fitted, match.string][:3]

    @_on(r"fitting params to free memory took")
    def _dry_runs_over(self, match: re.Match[str]) -> None:
        self._forget_boot()

    @_on(r"using device (\S+) \((.*?)\) .*?- (\d+) MiB free")
    def _device(self, match: re.Match[str]) -> None:
        self.devices.setdefault(match[1], LoggedDevice(match[1], _place(match[1], match[2]), int(match[3])))

    @_on(r"using device (\S+) - (\d+) MiB free")
    def _device_of_ik(self, match: re.Match[str]) -> None:
        """ik_llama.cpp lists its workers first, but counts them last."""
        devices = [*self.devices.values(), LoggedDevice(match[1], device_of(match[1]), int(match[2]))]
        self.devices = {each.name: each for each in sorted(devices, key=lambda each: each.name.startswith("RPC"))}

    @_on(r"Setting default device in layer +(\d+) to (\d+)")
    def _layer(self, match: re.Match[str]) -> None:
        self.device_of_layer.setdefault(int(match[1]), int(match[2]))

    @_on(r'build info .*\bbuild=(\d+) commit="(\w+)"')
    def _build(self, match: re.Match[str]) -> None:
        self.build = f"b{match[1]}-{match[2]}"

    @_on(r": +- (\w+) *: (.*) \(\d+ MiB, \d+ MiB free\)")
    def _device_list(self, match: re.Match[str]) -> None:
        self._described[match[1]] = match[2]

    @_on(r"model_devices: - device \d+: (\S+)(?: \((.*)\))?")
    def _tensor_device(self, match: re.Match[str]) -> None:
        """Under `-dev` this line has only the name."""
        description = match[2] or self._described.get(match[1], match[1])
        self.tensor_split_over[match[1]] = LoggedDevice(match[1], _place(match[1], description))

    @_on(r"(?:llama_context|llama_init_from_model|print_info|print_meta): +(n_ctx|flash_attn|n_layer|n_swa) += (\w+)")
    def _setting(self, match: re.Match[str]) -> None:
        self.settings.setdefault(match[1], match[2])

    @_on(r"offloaded (\d+)/(\d+) layers to GPU")
    def _offload(self, match: re.Match[str]) -> None:
        self.settings = {"offloaded": match[1], "offloadable": match[2]} | self.settings

    @_on(r"(?:llama_kv_cache\w*: |KV self size).*\bK \((\w+)\): .* V \((\w+)\):")
    def _kv_types(self, match: re.Match[str]) -> None:
        self.settings = {"type_k": match[1], "type_v": match[2]} | self.settings
        if self._contexts > 1:
            self.draft_caches.add((match[1], match[2]))

    @_on(r"FA_QUANTS = ([\w,-]+)|FA_ALL_QUANTS = ")
    def _compiled_pairs(self, match: re.Match[str]) -> None:
        self.compiled_kv_pairs |= set((match[1] or "all").split(","))

    @_on(r"no FlashAttention vector kernel compiled for K/V types ([\w-]+)")
    def _f16_fallback(self, match: re.Match[str]) -> None:
        self.f16_fallbacks[match[1]] = match.string

    @_on(r"\bgraph(?: splits|\b.*: nodes = .*, splits) = (\d+)(?:(?: / | \(with bs=\d+\), )(\d+))?")
    def _splits(self, match: re.Match[str]) -> None:
        if self._contexts <= 1:
            self.graph_splits = {"prefill": int(match[1]), "decode": int(match[2] or match[1])}

    @_on(r"graphs reused = +(\d+)")
    def _graphs(self, match: re.Match[str]) -> None:
        self.graphs_reused = int(match[1])
        self.graph_reports += 1

    @_on(r"cache state: (\d+) prompts, (\d+)[.,](\d+) MiB \(limits: (\d+)")
    def _host_cache(self, match: re.Match[str]) -> None:
        state = self.host_cache = CacheState(int(match[1]), float(f"{match[2]}.{match[3]}"), int(match[4]))
        self.host_cache_mib = min(state.mib, state.limit_mib or state.mib)
        self.host_cache_peak_mib = max(self.host_cache_peak_mib, self.host_cache_mib)

    @_on("|".join(f"(?P<{name}>{pattern})" for name, pattern in EVENTS.items()))
    def _event(self, match: re.Match[str]) -> None:
        self.events[str(match.lastgroup)] += 1

    @_on(RPC_BANNER)
    def _banner(self, match: re.Match[str]) -> None:
        self.is_worker, self.rpc_version = True, match[1]
        self.offered = []

    @_on(r"Accepted client connection")
    def _accepted(self, match: re.Match[str]) -> None:
        self.had_client = True

    @_on(r"\bendpoint +: (\S+)")
    def _endpoint(self, match: re.Match[str]) -> None:
        self.endpoint = match[1]

    @_on(r"\s(\w+): (?:.* \(\d+ MiB, \d+ MiB free\)| *\d+ MiB total, +\d+ MiB free)")
    def _offer(self, match: re.Match[str]) -> None:
        if self.is_worker and match[1] not in self.offered:
            self.offered.append(match[1])

    @_on(KINDS["lost-worker"].pattern)
    def _lost_worker(self, match: re.Match[str]) -> None:
        self.lost_first_exchange = not self.began_loading and "connect" not in match[0]

    @_on(r"llama_decode|graph_compute|rpc_buffer_[gs]et_tensor|llama_model_load|server_queue")
    def _deep_in_work(self, match: re.Match[str]) -> None:
        """The backtrace of a log's tail may be all that tells how far the server was."""
        self.lost_first_exchange = False


def _place(name: str, description: str) -> str:
    if match := re.fullmatch(r"RPC\[(.+)\]", name):
        return match[1]
    return description if re.fullmatch(r"RPC\d+", name) else name
