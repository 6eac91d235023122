"""Work that belongs to the server, not to whoever asked for it."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

import trio
from attrs import Factory, define

from ..protocol.errors import Code, CompassError, as_refusal
from ..protocol.limits import MAX_UNANSWERED

T = TypeVar("T")
_REMEMBERED = 1024


@define
class _Flight:
    subject: object
    remember: bool
    landed: trio.Event = Factory(trio.Event)
    outcome: Any = None


class Flights:
    """Callers with one key share one run, and a caller that gives up leaves it running."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._flights: dict[Hashable, _Flight] = {}
        self._landed: dict[Hashable, _Flight] = {}

    async def join(
        self,
        key: Hashable,
        subject: object,
        work: Callable[[], Awaitable[T]],
        *,
        remember: bool = False,
    ) -> T:
        """`subject` says what the work is, so that one key cannot stand for two things.

        With `remember`, a success is also shared with callers that come after it.
        """
        if (flight := self._flights.get(key) or self._landed.get(key)) is None:
            if len(self._flights) >= MAX_UNANSWERED:
                raise CompassError(Code.RESOURCE_EXHAUSTED, "the server is too busy; retry later")
            flight = self._flights[key] = _Flight(subject, remember)
            self._nursery.start_soon(self._fly, key, flight, work)
        elif flight.subject != subject:
            raise CompassError(Code.INVALID_ARGUMENT, "this id is in use for another request")
        await flight.landed.wait()
        if isinstance(flight.outcome, CompassError):
            raise CompassError(flight.outcome.code, flight.outcome.message)
        result: T = flight.outcome
        return result

    def under_way(self, key: Hashable) -> trio.Event | None:
        """If work with this key is running, an event that is set when it ends."""
        return flight.landed if (flight := self._flights.get(key)) else None

    async def _fly(self, key: Hashable, flight: _Flight, work: Callable[[], Awaitable[T]]) -> None:
        flight.outcome = CompassError(Code.UNAVAILABLE, "the server is shutting down")
        try:
            flight.outcome = await work()
            if flight.remember:
                self._landed[key] = flight
                if len(self._landed) > _REMEMBERED:
                    del self._landed[next(iter(self._landed))]
        except Exception as error:
            flight.outcome = as_refusal(error, "a request")
        finally:
            del self._flights[key]
            flight.landed.set()
