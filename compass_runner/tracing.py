"""Records when each command arrived, waited, ran and was answered.

    with tracing.record() as trace:
        with tracing.command("stop web"):
            with tracing.waiting("lock"):
                await lock.acquire()
    print(timeline.draw(trace.spans))

Nothing here is async, so tracing adds no checkpoint and cannot change a schedule. Outside
`record`, each call is one look at a context variable.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Literal

import trio
from attrs import Factory, define

__all__ = ["Span", "Trace", "Wait", "command", "now", "record", "request", "waiting"]

Outcome = Literal["answered", "failed", "cancelled", "unfinished"]


@define
class Wait:
    """One wait of a command. `ended` is `None` while it lasts."""

    reason: str
    began: float
    ended: float | None = None


@define
class Span:
    """One command. Times are those of `trio.current_time()`."""

    label: str
    arrived: float
    began: float
    ended: float | None = None
    outcome: Outcome = "unfinished"
    waits: list[Wait] = Factory(list)


# Called as a span, or one of its waits, begins, and again once its `ended` is set.
Listener = Callable[[Span, Wait | None], None]


@define
class Trace:
    """The commands that `record` has seen, in the order in which they began."""

    spans: list[Span] = Factory(list)
    _listener: Listener | None = None
    _over: bool = False

    def _notify(self, span: Span, wait: Wait | None = None) -> None:
        if self._listener is not None:
            self._listener(span, wait)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
_span: ContextVar[Span | None] = ContextVar("span", default=None)
_OFF = nullcontext()


@contextmanager
def record(listener: Listener | None = None) -> Iterator[Trace]:
    """Trace the block, and the tasks started in it. With a `listener`, no span is kept."""
    trace = Trace(listener=listener)
    token = _trace.set(trace)
    try:
        yield trace
    finally:
        _trace.reset(token)
        trace._over = True
        with suppress(RuntimeError):  # Around `trio.run` there is no clock, and nothing running.
            for span in trace.spans:
                if span.ended is None:
                    span.ended = trio.current_time()


def now() -> float | None:
    """Return the time to pass to `command` as `arrived`, or `None` if nothing is recorded."""
    return None if _trace.get() is None else trio.current_time()


def command(label: str, arrived: float | None = None) -> AbstractContextManager[None]:
    """Trace the block as one command, which has been queued since `arrived`."""
    trace = _trace.get()
    return _OFF if trace is None or trace._over else _command(trace, label, arrived)


def request(body: object, arrived: float | None) -> AbstractContextManager[None]:
    """Trace the block as one command, labelled with a message's kind and target but no text."""
    if _trace.get() is None:
        return _OFF
    names = (getattr(body, field, None) for field in ("kind", "container_name", "session_id"))
    return command(" ".join([name for name in names if name][:2]), arrived)


def waiting(reason: str) -> AbstractContextManager[None]:
    """Trace the block as a wait of the current command, such as for a "lock" or a "slot"."""
    trace, span = _trace.get(), _span.get()
    # A task that a command started inherits its span, and may outlive it.
    if trace is None or span is None or span.ended is not None:
        return _OFF
    return _waiting(trace, span, reason)


@contextmanager
def _command(trace: Trace, label: str, arrived: float | None) -> Iterator[None]:
    began = trio.current_time()
    span = Span(label, began if arrived is None else arrived, began)
    if trace._listener is None:
        trace.spans.append(span)
    trace._notify(span)
    token = _span.set(span)
    outcome: Outcome = "answered"
    try:
        yield
    except BaseException as error:
        outcome = "cancelled" if _only_cancelled(error) else "failed"
        raise
    finally:
        _span.reset(token)
        if not trace._over:
            span.ended, span.outcome = trio.current_time(), outcome
            trace._notify(span)


@contextmanager
def _waiting(trace: Trace, span: Span, reason: str) -> Iterator[None]:
    wait = Wait(reason, trio.current_time())
    span.waits.append(wait)
    trace._notify(span, wait)
    try:
        yield
    finally:
        if span.ended is None and not trace._over:
            wait.ended = trio.current_time()
            trace._notify(span, wait)


def _only_cancelled(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_cancelled, error.exceptions))
    return isinstance(error, trio.Cancelled)
