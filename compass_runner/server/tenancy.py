"""What clients do to their tenant as a whole: its config, its secrets and its old sessions."""

import time
from functools import partial

from ..protocol import api, bundle
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..store import peers, plans, sessions, supplies
from ..store.store import Store
from .artifacts import delete_discarded
from .signals import Signals
from .slow_work import SlowWork


class Tenancy:
    """A change is signalled before its method returns, and so before the client's next command."""

    def __init__(self, store: Store, signals: Signals) -> None:
        self._store = store
        self._signals = signals
        self._unpacking = SlowWork(store.run_blocking)

    async def push_config(self, tenant: str, archive: str) -> api.Versioned:
        """Store a config bundle. Raises `INVALID_ARGUMENT` if a runner could not unpack it."""
        await self._unpacking.run(tenant, partial(bundle.unpack, archive))
        version = await self._store.write(supplies.push_config, tenant, archive)
        await self._signals.send_due()
        return api.Versioned(version)

    async def set_secret(self, tenant: str, name: str, value: str) -> api.Versioned:
        """Store a secret. Raises `INVALID_ARGUMENT` if its value is blank."""
        if not value.strip():
            raise CompassError(Code.INVALID_ARGUMENT, f"the value for {name} is empty")
        version = await self._store.write(supplies.set_secret, tenant, name, value)
        await self._signals.send_due()
        return api.Versioned(version)

    async def remove_secret(self, tenant: str, name: str) -> Done:
        """Delete a secret. Raises `NOT_FOUND` if there is none of that name."""
        await self._store.write(supplies.remove_secret, tenant, name)
        await self._signals.send_due()
        return Done()

    async def list_secrets(self, tenant: str) -> api.SecretNames:
        """Return the names of the secrets."""
        found = await self._store.read(supplies.read_secrets, tenant)
        return api.SecretNames(tuple(found.secrets))

    async def prune(self, tenant: str, older_than: float) -> api.Pruned:
        """Delete the sessions and plans that have been over for this many seconds."""
        before, total, plan_count = time.time() - older_than, 0, 0
        try:
            while deleted := await self._store.write(sessions.prune_some, tenant, before):
                total += deleted
            while await self._store.write(plans.prune_one, tenant, before):
                plan_count += 1
            await self._store.write(peers.forget_unlisted)
            await delete_discarded(self._store)
        except CompassError as error:
            partly = f"prune again to finish (so far, sessions: {total}, plans: {plan_count})"
            raise CompassError(error.code, f"{error.message}; {partly}") from None
        return api.Pruned(total, plan_count)
