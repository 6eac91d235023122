"""Exchanges a client's token, or the code of a link, for a browser's cookie.

Both are stored as digests beside the id of their token. So every server of a database knows them,
they survive a restart, and revoking the token ends them.
"""

import secrets

from ..protocol.api import SignInCode
from ..protocol.errors import Code, CompassError
from ..store import sign_ins, tokens
from ..store.sign_ins import Kind
from ..store.store import Store
from ..store.tokens import Identity

CODE_SECONDS = 5 * 60
COOKIE_SECONDS = 7 * 24 * 3600


class SignIns:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def new_code(self, who: Identity) -> SignInCode:
        """Return a code that signs a browser in once, as this client."""
        if who.token_id is None:
            raise CompassError(Code.FAILED_PRECONDITION, "signing in needs a stored client token")
        return SignInCode(await self._add(Kind.CODE, who.token_id, CODE_SECONDS), CODE_SECONDS)

    async def with_code(self, code: str) -> str | None:
        """Use the code up and return a cookie's value, or return `None` if it is not valid."""
        # The read keeps guesses out of the queue of writes.
        if await self._store.read(sign_ins.identify, Kind.CODE, code) is None:
            return None
        return await self._cookie_for(await self._store.write(sign_ins.take, Kind.CODE, code))

    async def with_token(self, token: str) -> str | None:
        """Return a cookie's value, or `None` unless this is a client's token."""
        return await self._cookie_for(await self._store.read(tokens.identify, token))

    async def identify(self, cookie: str) -> Identity | None:
        """Return who has signed in with this cookie, or `None` if it is no longer valid."""
        return await self._store.read(sign_ins.identify, Kind.COOKIE, cookie)

    async def sign_out(self, cookie: str) -> None:
        await self._store.write(sign_ins.take, Kind.COOKIE, cookie)

    async def _cookie_for(self, who: Identity | None) -> str | None:
        if who is None or who.token_id is None or who.runner_id is not None:
            return None
        return await self._add(Kind.COOKIE, who.token_id, COOKIE_SECONDS)

    async def _add(self, kind: Kind, token_id: str, seconds: float) -> str:
        secret = secrets.token_hex(24)
        await self._store.write(sign_ins.add, kind, secret, token_id, seconds)
        return secret
