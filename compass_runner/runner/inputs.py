"""What the server supplies to a container before its agent starts: history, config, secrets."""

import logging

import trio

from ..agents.history import History
from ..engines.interface import Container
from ..protocol import bundle
from ..protocol.bundle import File
from ..protocol.calls import FetchConfig, FetchSecrets, FetchTranscript
from ..protocol.errors import Code, CompassError
from .sessions import Session
from .spool.disk import Disk
from .uplink import Uplink

logger = logging.getLogger(__name__)

_HISTORY, _CONFIG, _SECRETS = "history.jsonl", "config", "secrets"


class SessionInputs:
    def __init__(self, uplink: Uplink, disk: Disk) -> None:
        self._uplink = uplink
        self._disk = disk
        self._config: dict[str, File] = {}
        self._fetching = trio.Lock()
        self.config_version = 0
        self.config_stale = True
        # The containers that may have secrets in them, by name.
        self.with_secrets: set[str] = set()

    async def put_history(self, session: Session, history: History) -> None:
        """Write the transcript from its last checkpoint on, a page at a time, and digest it."""
        container, after, more = session.container, 0, True
        await container.put(_HISTORY, b"")
        while more:
            fetch = FetchTranscript(container.name, session.id, after, from_checkpoint=not after)
            page = await self._uplink.call(fetch, "restore the session's history")
            lines, more = [], page.more
            if more and not page.entries:
                raise _bad_history("the server sent an empty page")
            for entry in page.entries:
                skips_ahead = entry.checkpoint and entry.entry_seq > after
                if entry.entry_seq != after + 1 and not skips_ahead:
                    raise _bad_history(f"entry {entry.entry_seq} follows entry {after}")
                after = entry.entry_seq
                history.add(entry.entry_json, checkpoint=entry.checkpoint)
                # A raw line break in JSON can only be white space between values.
                lines.append(entry.entry_json.replace("\n", " ").replace("\r", " ") + "\n")
            await container.append(_HISTORY, "".join(lines).encode())
        session.given["COMPASS_RESUME_SESSION_FILE"] = _path(container, _HISTORY)

    async def fetch_config(self) -> None:
        """Get the newest bundle, if there has been a signal or an enroll since the last time."""
        async with self._fetching:
            if not self.config_stale or not await self._uplink.agreed("config"):
                return
            self.config_stale = False  # First, so that a signal during the fetch is not missed.
            try:
                config = await self._uplink.call(
                    FetchConfig(self.config_version), "fetch the config"
                )
                if (archive := config.archive) is not None:
                    self._config = await self._disk.run(lambda: bundle.unpack(archive))
                    self.config_version = config.version
            except BaseException:
                self.config_stale = True
                raise

    async def put_config(self, session: Session) -> int:
        """Switch the container to the newest bundle, and return its version."""
        await self.fetch_config()
        version = self.config_version
        if version:
            await session.container.put_tree(_CONFIG, self._config)
            session.given["COMPASS_CONFIG_DIR"] = _path(session.container, _CONFIG)
        return version

    async def put_secrets(self, session: Session) -> dict[str, str]:
        """Write the current secrets as files, and return the whole environment for the agent."""
        container, secrets = session.container, {}
        if await self._uplink.agreed("secrets"):
            fetch = FetchSecrets(container.name, session.id)
            found = await self._uplink.call(fetch, "fetch the session's secrets")
            secrets = found.secrets
            session.masker.learn(secrets.values())  # Before any process can see them.
            if found.version or secrets or container.name in self.with_secrets:
                self.with_secrets.add(container.name)
                files = {name: File(value.encode()) for name, value in secrets.items()}
                await container.put_tree(_SECRETS, files)
            session.secrets_version = found.version
            session.given["COMPASS_SECRETS_DIR"] = _path(container, _SECRETS)
        return secrets | session.env | session.given

    async def take_secrets_back(self, container: Container) -> None:
        """Never fails, since a full disk must not fail a `stop`; and finishes if cancelled."""
        if container.name in self.with_secrets:
            with trio.move_on_after(5, shield=True):
                try:
                    await container.put_tree(_SECRETS, {})
                    self.with_secrets.discard(container.name)
                except (CompassError, OSError) as error:
                    logger.warning("secrets are left in %s: %s", container.name, error)


def _path(container: Container, name: str) -> str:
    return str(container.paths.files / name)


def _bad_history(problem: str) -> CompassError:
    return CompassError(Code.INTERNAL, f"could not restore the session's history: {problem}")
