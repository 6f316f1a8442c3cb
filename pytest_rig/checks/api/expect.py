"""How a check of the API reports. Each fault gets a key, and the check goes on with whatever does not depend on it.

A check is made of parts, such as "streamed" and "unstreamed". `Checker.expect` records a fault and goes on. `require`
ends the part that it is in. Every finding shows the last request, its reply, and a command that sends it again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec

from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RequestFailed
from pytest_rig.judge.results import Result
from pytest_rig.llama.exchange import Exchange
from pytest_rig.runtime.server import Server

P = ParamSpec("P")

_LONGEST_INLINE_REQUEST = 1500
"""Bytes. A longer request goes into a file, which the curl command names."""


class Broken(Exception):
    """Ends one part of a check with a finding. With no cause, the part could not be judged."""

    def __init__(
        self, key: str, message: str, cause: Cause | None = Cause.API_BROKEN, *, may_be_the_model: bool = False
    ) -> None:
        super().__init__(message)
        self.key = key
        self.cause = cause
        self.may_be_the_model = may_be_the_model


def require(holds: object, key: str, otherwise: str, cause: Cause | None = Cause.API_BROKEN) -> None:
    """Ends the current part of the check unless `holds`. Use it only where the rest of the part depends on that."""
    if not holds:
        raise Broken(key, otherwise, cause)


def require_of_model(holds: object, key: str, otherwise: str) -> None:
    """Like `require`, for something that a model may be unable to do on any build. The part is then undecided."""
    if not holds:
        raise Broken(key, otherwise, None, may_be_the_model=True)


def is_unparsable_model_output(server: Server, error: Exception) -> bool:
    """Whether the error only says that the server could not parse the random text of a generated model."""
    return not server.launch.writes_language and "output that does not match the expected" in str(error)


class Checker:
    """Adds the findings of one check to its result. A finding's key is the check, its parts, and the expectation."""

    def __init__(self, server: Server, result: Result) -> None:
        self.result = result
        self._server = server
        self._parts: list[str] = []

    @contextlib.contextmanager
    def part(self, name: str = "", *, cuts_short: bool = False) -> Iterator[None]:
        """A fault that is raised inside ends only this block, and the check goes on after it.

        Pass `cuts_short` if such a fault also keeps something from being checked that does not depend on it.
        """
        self._parts.append(name)
        try:
            yield
        except Broken as broken:
            if broken.cause is Cause.CONTEXT_OVERFLOW and len(self._parts) > 1:
                raise  # the other parts would not fit either
            finding = self._finding(broken.cause, str(broken))
            finding = dataclasses.replace(finding, cut_short=cuts_short, may_be_the_model=broken.may_be_the_model)
            self._add(broken.key, finding)
        except RequestFailed as error:
            if error.finding.cause is not Cause.REQUEST_FAILED:
                raise  # the rig is at fault, as with a wrong API key
            self._add(error.finding.key or "request-failed", dataclasses.replace(error.finding, cut_short=cuts_short))
        finally:
            self._parts.pop()

    @contextlib.contextmanager
    def whole_check(self) -> Iterator[None]:
        """The outermost part. A fault that reaches it has cut the check short."""
        try:
            with self.part(cuts_short=True):
                yield
        except NotApplicable as reason:
            if not self.result.findings:
                raise
            # A skip would throw away what has been found, and a note would hide that the baseline may get further.
            self.fail("rest-skipped", f"the rest of this check does not apply: {reason}", None, lines=())

    def fail(
        self,
        key: str,
        message: str,
        cause: Cause | None = Cause.API_BROKEN,
        *,
        size: float | None = None,
        lines: Sequence[str] | None = None,
    ) -> None:
        """Records a fault. Without a `size`, its size is how often it occurs. `lines` replace the last request."""
        self._add(key, self._finding(cause, message, lines), size)

    def expect(
        self,
        holds: object,
        key: str,
        otherwise: str,
        cause: Cause | None = Cause.API_BROKEN,
        *,
        size: float | None = None,
    ) -> bool:
        """Records a fault unless `holds`, and returns whether it held."""
        if not holds:
            self.fail(key, otherwise, cause, size=size)
        return bool(holds)

    def expect_equal(self, what: str, found: object, wanted: object) -> bool:
        """Expects two values to be equal. `what` names the value, in the message and in the key."""
        return self.expect(found == wanted, what, _mismatch(what, found, wanted))

    def expect_word(self, what: str, found: object, wanted: str) -> None:
        """For one of a few fixed words, such as a finish reason. Each wrong word is a fault of its own."""
        self.expect(found == wanted, f"{what}={found!s:.30}", _mismatch(what, found, wanted))

    def expect_count(self, what: str, found: object, wanted: int) -> None:
        """For a number of things. The fault's size is how far off the number is."""
        message = _mismatch(what, found, wanted)
        if not isinstance(found, int):
            self.fail(f"{what}=missing", message)
        elif found != wanted:
            direction = "too-high" if found > wanted else "too-low"
            self.fail(f"{what}={direction}", message, size=abs(found - wanted))

    def expect_text(self, what: str, found: str, wanted: str) -> None:
        """For a text. One that is empty, too short, too long or otherwise wrong is each a fault of its own."""
        if found != wanted:
            self.fail(f"{what}={_how_text_differs(found, wanted)}", _mismatch(what, found, wanted))

    def expect_only_rounding(
        self, nats: float, tolerance: float, rounding: float, key: str, message: str, cause: Cause
    ) -> None:
        """A difference beyond `tolerance` passes, with a note, only if the server's own `rounding` covers the rest."""
        if nats <= tolerance:
            return
        if rounding:
            message += f"; on this launch, rounding alone moves such odds by {rounding:.3g}"
        if nats <= tolerance + rounding:
            self.result.notes.append(message)
        else:
            self.fail(key, message, cause, size=nats)

    def _finding(self, cause: Cause | None, message: str, lines: Sequence[str] | None = None) -> Finding:
        """A finding whose evidence is `lines`, or else the last request."""
        exchanges = self._server.test.exchanges
        if lines is None:
            lines = _evidence(self._server, exchanges[-1]) if exchanges else ()
        return Finding(cause, message, SERVER if cause else None, tuple(lines))

    def _add(self, expectation: str, finding: Finding, size: float | None = None) -> None:
        """Adds the finding under its full key. One with the same key is merged with it."""
        parts = [name for name in self._parts if name]
        key = "/".join([self.result.title, *parts, expectation])
        key = re.sub(r"\s+", "-", key).lower()
        message = f"{', '.join(parts)}: {finding.message}" if parts else finding.message
        finding = dataclasses.replace(finding, message=message, key=key, size=1.0 if size is None else size)

        findings = self.result.findings
        for index, earlier in enumerate(findings):
            if earlier.key == key:
                if size is None:
                    findings[index] = dataclasses.replace(earlier, size=earlier.size + 1)
                elif size > earlier.size:
                    findings[index] = finding
                return
        findings.append(finding)


def api_check(function: Callable[Concatenate[Server, Checker, P], None]) -> Callable[Concatenate[Server, P], Result]:
    """Turns `function(server, check, ...)` into a scenario, which takes no `check` and returns the result."""

    def run(server: Server, /, *args: P.args, **kwargs: P.kwargs) -> Result:
        title = function.__name__.replace("_", " ")
        server.test.say(title)
        check = Checker(server, Result(title.capitalize()))
        with check.whole_check():
            function(server, check, *args, **kwargs)
        return check.result

    # Not `functools.wraps`, which would show the `check` parameter in the scenario's signature.
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(run, name, getattr(function, name))
    return scenario(run)


def _mismatch(what: str, found: object, wanted: object) -> str:
    return f"the {what} is {str(found)[:300]!r}, and should be {str(wanted)[:300]!r}"


def _how_text_differs(found: str, wanted: str) -> str:
    """A word for the difference that stays the same whatever the model writes."""
    if not found:
        return "empty"
    if found in wanted:
        return "too-short"
    if wanted in found:
        return "too-long"
    return "different"


def _evidence(server: Server, exchange: Exchange) -> tuple[str, ...]:
    """The request, the reply, and a curl command that sends the request again."""
    file = None
    if len(exchange.request) > _LONGEST_INLINE_REQUEST:
        path = server.test.folder / f"00-request-{uuid.uuid4().hex[:8]}.json"
        with contextlib.suppress(OSError):  # on a full disk, the command holds the request itself
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(server.deployment.hosts.secrets.hide_bytes(exchange.request))
            file = str(path)
    return *exchange.lines(), exchange.curl(file)
