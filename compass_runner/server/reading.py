"""Answers the reads of clients, with states from runners and transcripts from the store."""

import trio
from sqlalchemy import Connection

from ..protocol import api, commands
from ..protocol.errors import Code, CompassError
from ..store import archive, sessions, turns
from ..store.prepared import Row
from ..store.store import Store
from ..store.tokens import Identity
from .polling import long_poll
from .router import Router

_STATUS_TIMEOUT = 2


class Reading:
    def __init__(self, store: Store, router: Router) -> None:
        self._store = store
        self._router = router

    async def status(self, who: Identity, request: api.ListSessions) -> api.SessionList:
        """Return sessions. One whose runner does not answer in time is `UNREACHABLE`."""
        older = None
        if request.session_id is None:
            page = request.recent, request.before
            rows, older = await self._store.read(sessions.listed, who.tenant, *page)
        else:
            rows = [await self._store.read(sessions.get, who.tenant, request.session_id)]
        answers: dict[str, dict[str, str]] = {}

        async def ask(runner_id: str) -> None:
            try:
                found = await self._router.call(runner_id, commands.Status(request.session_id))
                answers[runner_id] = {each.session_id: each.state for each in found.statuses}
            except CompassError as error:
                if error.code == Code.NOT_FOUND:
                    answers[runner_id] = {}

        with trio.move_on_after(_STATUS_TIMEOUT):
            async with trio.open_nursery() as nursery:
                for runner_id in {row.runner_id for row in rows if row.held}:
                    if self._router.reachable(runner_id):
                        nursery.start_soon(ask, runner_id)
        return api.SessionList(tuple(_info(row, answers.get(row.runner_id)) for row in rows), older)

    async def transcript(self, who: Identity, request: api.ReadTranscript) -> api.TranscriptPage:
        """Return a page of entries. With `wait`, wait some seconds for one if there is none."""
        return await long_poll(
            self._store,
            f"session:{request.session_id}",
            lambda db: _page(db, who, request),
            until=lambda page: not request.wait or bool(page.entries) or not page.live,
        )

    async def excerpt(self, who: Identity, request: api.ReadExcerpt) -> api.Excerpt:
        """Return a part of a transcript or a turn. Raises `NOT_FOUND` for either."""
        return await self._store.read(_excerpt, who, request)

    async def turn(self, who: Identity, request: api.WaitTurn) -> api.TurnState:
        """Wait some seconds for a turn's end. Raises `NOT_FOUND` if there is no such turn."""
        _, turn = await long_poll(
            self._store,
            f"end:{request.session_id}",
            lambda db: _turn(db, who, request.session_id, request.turn_id),
            until=lambda rows: turns.outcome(rows[1]) is not None,
        )
        return api.TurnState(turns.outcome(turn))


def _info(row: Row, live: dict[str, str] | None) -> api.SessionInfo:
    if not row.held:
        state = "ERRORED" if row.errored else "STOPPED"
    elif live is None:
        state = "UNREACHABLE"
    else:
        state = live.get(row.id, "STOPPED" if row.last_seq else "STARTING")
    return api.SessionInfo(
        row.id, row.container_name, state, row.runner_id, row.agent, row.last_seq
    )


def _turn(db: Connection, who: Identity, session_id: str, turn_id: str) -> tuple[Row, Row]:
    session = sessions.get(db, who.tenant, session_id)
    if (turn := turns.find(db, session_id, turn_id)) is None:
        raise CompassError(Code.NOT_FOUND, f"session {session_id} has no turn {turn_id!r}")
    return session, turn


def _page(db: Connection, who: Identity, request: api.ReadTranscript) -> api.TranscriptPage:
    after = request.after_seq
    if request.turn_id is None:
        session = sessions.get(db, who.tenant, request.session_id)
    else:
        session, turn = _turn(db, who, request.session_id, request.turn_id)
        if turn.prompt_seq is None:
            return api.TranscriptPage((), False, live=session.held and turn.outcome is None)
        if turn.end_seq is not None and after >= turn.end_seq:
            return api.TranscriptPage((), False, live=False)
        after = max(after, turn.prompt_seq - 1)
        # The session is read again, so that its row is no older than the turn's.
        session = sessions.get(db, who.tenant, request.session_id)
    entries = archive.page(db, session.id, after, session.last_seq)
    more = bool(entries) and entries[-1].entry_seq < session.last_seq
    return api.TranscriptPage(tuple(entries), more, session.held)


def _excerpt(db: Connection, who: Identity, request: api.ReadExcerpt) -> api.Excerpt:
    if request.turn_id is None:
        session = sessions.get(db, who.tenant, request.session_id)
        first, last = 1, session.last_seq
    else:
        session, turn = _turn(db, who, request.session_id, request.turn_id)
        first, last = turn.prompt_seq or session.last_seq + 1, turn.end_seq or session.last_seq
    if request.after_seq is not None:
        found = archive.page(db, session.id, max(request.after_seq, first - 1), last)
    else:
        through = last if request.before_seq is None else min(request.before_seq - 1, last)
        found = archive.page_ending_at(db, session.id, through)[::-1]
    kept, size = [], 0
    for entry in found:
        if first <= entry.entry_seq <= last and size < request.size:
            kept.append(entry)
            size += len(entry.entry_json)
    return api.Excerpt(tuple(sorted(kept, key=lambda entry: entry.entry_seq)), first, last)
