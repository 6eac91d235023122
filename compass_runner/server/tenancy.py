"""What clients do to their tenant as a whole: its config, its secrets, its old sessions."""

import time

from ..protocol import api, bundle
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Done
from ..store import plans, sessions, supplies
from ..store.store import Store
from .signals import Signals


class Tenancy:
    def __init__(self, store: Store, signals: Signals) -> None:
        self._store = store
        self._signals = signals

    async def handle(self, tenant: str, request: api.TenantRequest) -> object:
        result: object = Done()
        match request:
            case api.ListSecrets():
                found = await self._store.read(supplies.read_secrets, tenant)
                return api.SecretNames(tuple(found.secrets))
            case api.Prune():
                before, total = time.time() - request.older_than_seconds, 0
                while deleted := await self._store.write(sessions.prune_some, tenant, before):
                    total += deleted
                while await self._store.write(plans.prune_one, tenant, before):
                    pass
                return api.Pruned(total)
            case api.PushConfig():
                await self._store.run_blocking(
                    lambda: bundle.unpack(request.archive)
                )  # Only to check it.
                version = await self._store.write(supplies.push_config, tenant, request.archive)
                result = api.Versioned(version)
            case api.SetSecret(name, value):
                if not value.strip():
                    raise CompassError(Code.INVALID_ARGUMENT, f"the value for {name} is empty")
                result = api.Versioned(
                    await self._store.write(supplies.set_secret, tenant, name, value)
                )
            case api.RemoveSecret():
                await self._store.write(supplies.remove_secret, tenant, request.name)
        # Before the reply, so that the signal is ahead of the client's next command.
        await self._signals.send_due()
        return result
