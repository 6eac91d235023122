"""Tells runners when a config bundle or a secret has changed."""

import trio

from ..protocol.calls import Enroll
from ..protocol.commands import ConfigVersion, SecretsVersion
from ..store import supplies
from ..store.store import Store
from .router import Router


class Signals:
    """Remembers the versions that it has signalled, for each tenant."""

    def __init__(self, store: Store, router: Router) -> None:
        self._store = store
        self._router = router
        self._told: dict[str, tuple[int, int]] = {}
        self._telling = trio.Lock()

    async def send_due(self) -> None:
        """Signal every version that has changed since the last call."""
        async with self._telling:
            for tenant, now in (await self._store.read(supplies.versions)).items():
                config, secrets = self._told.get(tenant, (0, 0))
                live = []
                if now[1] != secrets:
                    live = await self._store.read(supplies.live_sessions, tenant)
                self._told[tenant] = now
                if now[0] != config:
                    self._config(tenant, now[0])
                for runner_id, session_id in live:
                    self._secrets(runner_id, session_id)

    def catch_up(self, hello: Enroll) -> None:
        """Repeat the secrets signals that a runner may have missed. It checks its own config."""
        for status in hello.sessions:
            self._secrets(hello.runner_id, status.session_id)

    def _config(self, tenant: str, version: int) -> None:
        for route in self._router:
            if (
                route.connected
                and route.connected.identity.tenant == tenant
                and "config" in route.features
            ):
                route.connected.link.signal(ConfigVersion(version))

    def _secrets(self, runner_id: str, session_id: str) -> None:
        route = self._router.linked(runner_id)
        if route and route.connected and "secrets" in route.features:
            _, version = self._told.get(route.connected.identity.tenant, (0, 0))
            if version:
                route.connected.link.signal(SecretsVersion(session_id, version))
