"""Works out which requests show a finding, from what its test sent to each build. It is all pure.

A test that fails is run again on the baseline with the same seed, so most of its requests have a reply from both.
"""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from pytest_rig.core.outcomes import Cause
from pytest_rig.core.reproduction import DESCRIPTORS, MEMORY, STATUS, Expectation, Reproduction, Request, Rule
from pytest_rig.llama.exchange import Exchange
from pytest_rig.llama.traffic import Entry
from pytest_rig.record import telling_apart
from pytest_rig.record.model import FindingRecord
from pytest_rig.record.telling_apart import Difference, Weight, fields_of, is_repeatable

ENDS_THE_SERVER = (Cause.SERVER_DIED, Cause.WORKER_DIED, Cause.STALLED, Cause.OUT_OF_MEMORY)
_SHOWS_ELSEWHERE = {
    Cause.COSTLIER: "it shows in the memory or the RPC traffic that the requests take",
    Cause.FLOOR_BREACHED: "it shows in the free memory of the machine or the card",
    Cause.CPU_FALLBACK: "it shows in the server's log",
    Cause.WORKER_UNUSED: "it shows in the server's log",
    Cause.NO_OVERLAP: "it shows in when the tokens of simultaneous replies arrive",
}
_TELLING_FIELDS = {
    Cause.CACHE_NOT_REUSED: ("cache_n", "cached_tokens", "prompt_n"),
    Cause.CONFIG_DRIFT: ("total_slots", "n_ctx"),
    Cause.FEATURE_INACTIVE: ("draft_n", "draft_n_accepted"),
    Cause.PARITY_BROKEN: ("content", "logprob"),
    Cause.KV_LOST: ("content",),
    Cause.LEAK: ("content",),
    Cause.DEGENERATE_OUTPUT: ("content",),
}
"""The fields of a reply in which each kind of fault shows first."""
_CHANGES_NOTHING = re.compile(r"/(tokenize|detokenize|apply-template|props|health|metrics|models|slots)(\?.*)?$")
_END_OF_A_STREAM = re.compile(rb'"stop":\s*true|\[DONE\]|message_stop|response\.completed|"error"')
_LARGEST = 1 << 20
"""The most characters of requests that a reproduction holds. The earliest ones are left out."""
_LONG_PREFACE = 50_000
"""Characters. A request that uses no cache is sent on its own, if those before it are longer than this."""
_MOST_PAIRS = 300
_TIMED_REQUESTS = 5
_REQUESTS_FOR_GROWTH = 240


@dataclass(frozen=True)
class Boot:
    """What one boot was sent."""

    number: int
    kind: str
    """Equal for a boot of the candidate and the baseline's boot of the same launch."""
    history: Sequence[Entry]
    """All its requests, those of earlier tests too."""
    entries: Sequence[Entry]
    """Those of this test."""
    has_failed: bool = False
    has_private_requests: bool = False


@dataclass(frozen=True)
class _Pair:
    """A request that both builds were sent."""

    boot: Boot
    good_boot: Boot
    good: Entry
    bad: Entry


def reproduce(finding: FindingRecord, bad: Sequence[Boot], good: Sequence[Boot]) -> Reproduction:
    """The requests that show the finding. `bad` are the boots of the build that has it, and there is at least one."""
    boot = next((each for each in bad if each.has_failed), bad[-1])
    if any(each.has_private_requests for each in bad):
        return Reproduction((), boot=boot.number, obstacle="it showed with private requests, which are not kept")
    if finding.cause in ENDS_THE_SERVER or (boot.has_failed and not any(entry.status for entry in boot.history)):
        return _up_to_the_end(boot)

    found = None
    if finding.cause == Cause.SLOWER:
        found = _slower(finding, bad, good)
    elif finding.cause == Cause.MEMORY_GROWTH:
        found = _growth(finding, boot)
    elif finding.cause not in _SHOWS_ELSEWHERE:
        found = _different_reply(finding, _pairs(bad, good)) or _refusal(finding, boot)
    if found:
        return found

    obstacle = "no reply of the baseline's differs in a way that a script can check"
    if not good:
        obstacle = "no good build was sent the same requests, so there is no reply to compare with"
    for cause, where in _SHOWS_ELSEWHERE.items():
        if finding.cause == cause:
            obstacle = where
    return Reproduction(_requests(_last_that_fit(_that_matter(boot.entries))), boot=boot.number, obstacle=obstacle)


def with_expectations(given: Reproduction) -> Reproduction:
    """A check's own reproduction. If it has both replies and no expectation, their clearest difference is added."""
    if given.expectations or given.good is None or given.bad is None or given.bad.status is None:
        return given
    found = telling_apart.differences(given.good, given.bad)
    if not found:
        return dataclasses.replace(given, obstacle="the two replies differ in no way that a script can check")
    return dataclasses.replace(given, expectations=(found[0].expectation,))


def with_replies(given: Reproduction, bad: Sequence[Boot], good: Sequence[Boot]) -> Reproduction:
    """A check's own reproduction. If it has no replies, those that both builds gave to its last prompt are added."""
    prompt = _prompt_of(given.requests[-1]) if given.requests else None
    if given.good or given.bad or prompt is None:
        return given
    answers = []
    for boots in (good, bad):
        entries = (entry for boot in boots for entry in boot.entries if _prompt_of(entry.request) == prompt)
        answers.append(next((entry.answer for entry in entries), None))
    return dataclasses.replace(given, good=answers[0], bad=answers[1])


def _prompt_of(request: Request) -> object:
    """The prompt of a request to /completion, with the grammar that forces its reply. None for any other request."""
    try:
        body = json.loads(request.body)
        return body["prompt"], body.get("grammar")
    except (ValueError, RecursionError, KeyError, TypeError):
        return None


def _hangs_up(entry: Entry) -> bool:
    if entry.ended is None or entry.was_read or entry.broke_off:
        return False
    return "event-stream" in entry.content_type and not _END_OF_A_STREAM.search(entry.reply[-20_000:])


def _is_whole(entry: Entry) -> bool:
    return entry.ended is not None and not (entry.broke_off or entry.is_cut or _hangs_up(entry))


def _that_matter(entries: Sequence[Entry]) -> list[Entry]:
    """Those that can leave something behind in the server."""
    return [entry for entry in entries if not _CHANGES_NOTHING.search(entry.request.path)]


def _last_that_fit(entries: Sequence[Entry]) -> list[Entry]:
    kept: list[Entry] = []
    size = 0
    for entry in reversed(entries):
        size += len(entry.request.body) + 200
        if kept and size > _LARGEST:
            break
        kept.append(entry)
    return kept[::-1]


def _requests(entries: Sequence[Entry]) -> tuple[Request, ...]:
    """The entries' requests. Those that were under way at the same moment are marked to be sent together."""
    requests = []
    first_end = -math.inf
    for entry in entries:
        is_together = entry.sent < first_end
        end = entry.ended or math.inf
        first_end = min(first_end, end) if is_together else end
        requests.append(dataclasses.replace(entry.request, with_previous=is_together, hangs_up=_hangs_up(entry)))
    return tuple(requests)


def _up_to_the_end(boot: Boot) -> Reproduction:
    """For a crash or a hang: the last requests on their own, and then all that led up to them.

    It has no request if the server never came up.
    """
    if not any(entry.status == 200 for entry in boot.history):
        return Reproduction((), boot=boot.number)
    history = list(boot.history)
    unanswered = [entry for entry in history if entry.ended is None or entry.broke_off]
    # The first polls of /health, before the server listened, went unanswered too.
    last_sent = max((entry.sent for entry in history if entry.status == 200 and _is_whole(entry)), default=0)
    fatal = [entry for entry in unanswered if (entry.ended or math.inf) >= last_sent and entry.request.body]
    led_up = [entry for entry in _that_matter(history) if entry not in unanswered]
    in_order = _last_that_fit(sorted({*led_up, *fatal}, key=lambda entry: entry.sent))

    requests = _requests(in_order)
    if fatal and len(fatal) < len(in_order):
        requests = _requests(fatal) + requests
    if led_up:  # a server may die only after it has answered, and a dead worker shows at the next request
        requests += (led_up[0].request,)
    bad = fatal[0].answer if fatal else None
    return Reproduction(requests, bad=bad, boot=boot.number)


def _pairs(bad: Sequence[Boot], good: Sequence[Boot]) -> list[_Pair]:
    """The requests to which both builds gave a whole reply, in the candidate's order."""
    waiting: dict[tuple[str, Request], collections.deque[tuple[Boot, Entry]]]
    waiting = collections.defaultdict(collections.deque)
    for boot in good:
        for entry in boot.entries:
            waiting[boot.kind, entry.request].append((boot, entry))
    pairs = []
    for boot in bad:
        for entry in boot.entries:
            twins = waiting[boot.kind, entry.request]
            if twins and entry.request.path != "/health":  # its replies during a boot depend on the moment
                pairs.append(_Pair(boot, *twins.popleft(), entry))
    return [pair for pair in pairs if _is_whole(pair.good) and _is_whole(pair.bad)]


def _is_quoted(finding: FindingRecord, entry: Entry) -> bool:
    """Whether the finding's lines show this request."""
    request = entry.request
    line, _ = Exchange("", request.path, request.body.encode(request.encoding)).lines()
    return line in finding.lines


def _had_company(pair: _Pair) -> bool:
    """Whether another request was being answered meanwhile, which changes how a reply is rounded."""
    own = pair.bad
    for other in _that_matter(pair.boot.entries):
        if other is not own and other.sent < (own.ended or math.inf) and own.sent < (other.ended or math.inf):
            return True
    return False


def _all_differences(pairs: Sequence[_Pair]) -> Iterator[tuple[_Pair, Difference, _Pair | None]]:
    """Each difference with its pair, and with the earlier pair that it refers to, if any."""
    steady = []
    for pair in pairs:
        is_steady = is_repeatable(pair.bad.request) and not _had_company(pair)
        if is_steady:
            steady.append(pair)
        for difference in telling_apart.differences(pair.good.answer, pair.bad.answer, with_values=is_steady):
            yield pair, difference, None

    good = [fields_of(pair.good.answer) for pair in steady]
    bad = [fields_of(pair.bad.answer) for pair in steady]
    texts = [[telling_apart.generated_text(fields) for fields in side] for side in (good, bad)]
    for later, rule, earlier in telling_apart.relations(*texts):
        if steady[later].good_boot is steady[earlier].good_boot:
            replies = (good[earlier], good[later], bad[earlier], bad[later])
            paths = dict.fromkeys(path for fields in replies for path in telling_apart.text_fields(fields))
            yield steady[later], Difference(Expectation("|".join(paths), rule), Weight.RELATION), steady[earlier]


def _different_reply(finding: FindingRecord, pairs: Sequence[_Pair]) -> Reproduction | None:
    """The test's requests up to the reply whose difference best fits the finding.

    Two builds differ in harmless ways too, so a difference counts for more if the finding names its field or quotes
    its request.
    """
    quoted = [pair for pair in pairs if _is_quoted(finding, pair.bad)]
    if quoted:  # what came later cannot have caused the finding, unless it only looked at the outcome
        end = pairs.index(quoted[-1]) + 1
        while end < len(pairs) and _CHANGES_NOTHING.search(pairs[end].bad.request.path):
            end += 1
        pairs = pairs[:end]
    words = set(re.findall(r"[a-z_]+", f"{finding.key} {finding.message}".lower()))
    words |= {word.removesuffix("s") for word in words}
    telling = next((names for cause, names in _TELLING_FIELDS.items() if cause == finding.cause), ())

    def misfit(found: tuple[_Pair, Difference, _Pair | None]) -> int:
        pair, difference, _ = found
        name = difference.expectation.field.rpartition(".")[2]
        score = int(difference.weight)
        if name in telling or (name in words and "_" in name):
            score -= 5
        elif name in words:  # which may be an ordinary word there
            score -= 2
        if pair in quoted:
            score -= 2
        elif _CHANGES_NOTHING.search(pair.bad.request.path) or "?action=" in pair.bad.request.path:
            score += 3
        return score

    best = min(_all_differences(pairs[-_MOST_PAIRS:]), key=misfit, default=None)
    if best is None or misfit(best) > Weight.TEXT:  # such a difference may come from what earlier tests left behind
        return None
    return _leading_up_to(*best)


def _leading_up_to(pair: _Pair, difference: Difference, earlier: _Pair | None) -> Reproduction | None:
    """All that the good build was sent until it gave this reply, so that a fresh one gives the same reply again."""
    target = pair.good
    needed = [earlier.good, target] if earlier else [target]
    before = [entry for entry in _that_matter(pair.good_boot.history) if entry.sent <= (target.ended or 0)]
    is_cold = all(re.search(r'"cache_prompt": ?false', entry.request.body) for entry in needed)
    if is_cold and sum(len(entry.request.body) for entry in before) > _LONG_PREFACE:
        before = []
    entries = sorted({*before, *needed}, key=lambda entry: entry.sent)
    entries = _last_that_fit([entry for entry in entries if not entry.broke_off])
    if not set(needed) <= set(entries):
        return None
    expectation = dataclasses.replace(difference.expectation, request=entries.index(target))
    if earlier:
        expectation = dataclasses.replace(expectation, value=entries.index(earlier.good))
    return Reproduction(_requests(entries), (expectation,), target.answer, pair.bad.answer, boot=pair.boot.number)


def _refusal(finding: FindingRecord, boot: Boot) -> Reproduction | None:
    """For a request that should have succeeded, which needs no reply of a good build to compare with."""
    if finding.cause != Cause.REQUEST_FAILED:
        return None
    for index, entry in reversed(list(enumerate(boot.entries))):
        if entry.answer.status != 200 or "*.error" in fields_of(entry.answer):
            requests = _requests(_last_that_fit([*_that_matter(boot.entries[:index]), entry]))
            expectations = (Expectation(STATUS, Rule.EQUALS, 200), Expectation("*.error", Rule.ABSENT))
            return Reproduction(requests, expectations, bad=entry.answer, boot=boot.number)
    return None


@dataclass(frozen=True)
class _Timed:
    boot: Boot
    entry: Entry
    field: str
    rate: float


def _timed_by_size(boots: Sequence[Boot], phase: str) -> dict[tuple[int, int], list[_Timed]]:
    """The requests with a rate for `phase` (prompt or predicted), by their tokens in that phase and their depth."""
    by_size = collections.defaultdict(list)
    for boot in boots:
        for entry, request in zip(boot.entries, _requests(boot.entries), strict=True):
            # The timings are at the end, and a long stream is slow to parse.
            found = re.findall(rb'"timings":(\{[^{}]*\})', entry.reply[-4000:])
            if not found or request.with_previous or not _is_whole(entry):
                continue
            timings = json.loads(found[-1])
            tokens, rate = timings.get(f"{phase}_n", 0), timings.get(f"{phase}_per_second")
            depth = timings.get("prompt_n", 0) + timings.get("cache_n", 0)
            if tokens >= 8 and rate:
                field = ("*." if "event-stream" in entry.content_type else "") + f"timings.{phase}_per_second"
                by_size[tokens, depth.bit_length()].append(_Timed(boot, entry, field, rate))
    return by_size


def _slower(finding: FindingRecord, bad: Sequence[Boot], good: Sequence[Boot]) -> Reproduction | None:
    """The kind of request that lost most time, sent several times, with a limit between the two builds' rates."""
    phase = "prompt" if re.search(r"prefill|ttft|first token", finding.key) else "predicted"
    old, new = _timed_by_size(good, phase), _timed_by_size(bad, phase)

    def rate(timed: Sequence[_Timed]) -> float:
        return median(each.rate for each in timed)

    def seconds_lost(size: tuple[int, int]) -> float:
        return len(new[size]) * size[0] * (1 / rate(new[size]) - 1 / rate(old[size]))

    worst = max(sorted(old.keys() & new.keys()), key=seconds_lost, default=None)
    if worst is None or seconds_lost(worst) <= 0:
        return None
    timed = new[worst]
    last = timed[-1]
    limit = math.sqrt(rate(old[worst]) * rate(timed))
    request = last.entry.request
    if phase == "prompt":
        request = dataclasses.replace(request, body=json.dumps(json.loads(request.body) | {"cache_prompt": False}))
    rounds = 1
    if len(timed) >= 8 and rate(timed[: len(timed) // 4]) > limit:  # the server slows down as it ages
        rounds = math.ceil(len(_that_matter(last.boot.history)) / _TIMED_REQUESTS)
    expectation = Expectation(last.field, Rule.AT_LEAST, float(f"{limit:.4g}"))
    replies = old[worst][-1].entry.answer, last.entry.answer
    return Reproduction((request,) * _TIMED_REQUESTS, (expectation,), *replies, rounds=rounds, boot=last.boot.number)


def _growth(finding: FindingRecord, boot: Boot) -> Reproduction | None:
    """A short request of each kind, cached and not, over and over.

    The finding's size is the growth in a thousand requests.
    A repeated request adds nothing to the server's prompt cache, so whatever still grows has leaked.
    """
    if "files" in finding.key:
        expectation = Expectation(DESCRIPTORS, Rule.AT_MOST, (finding.size or 0) / 2000)
    elif "memory" in finding.key and "growth" in finding.key:
        expectation = Expectation(MEMORY, Rule.AT_MOST, (finding.size or 0) / 2)  # MiB a thousand are KiB each
    else:
        return None
    shortest: dict[tuple[str, str], Request] = {}
    for entry in sorted(_that_matter(boot.entries), key=lambda entry: len(entry.request.body), reverse=True):
        generates = telling_apart.generated_text(fields_of(entry.answer)) if len(entry.request.body) < 4000 else ""
        if generates and _is_whole(entry) and is_repeatable(entry.request):
            shortest[entry.request.path, entry.content_type] = entry.request
    if not shortest or not finding.size:
        return None
    requests = list(shortest.values())
    # Some leaks come with each new shape of the compute graph, which a prompt from the cache never has.
    for request in shortest.values():
        uncached = json.loads(request.body) | {"cache_prompt": False}
        requests.append(dataclasses.replace(request, body=json.dumps(uncached)))
    rounds = _REQUESTS_FOR_GROWTH // len(requests)
    return Reproduction(tuple(requests), (expectation,), rounds=rounds, boot=boot.number)
