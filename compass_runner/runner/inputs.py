"""What the server supplies to a container before its agent starts: history, config, secrets."""

import json
import logging
from collections.abc import Mapping

import trio

from ..agents.history import History
from ..engines.interface import Container
from ..git.workspaces import Workspaces
from ..protocol import bundle
from ..protocol.bundle import File
from ..protocol.calls import FetchConfig, FetchSecrets, FetchTranscript, Secrets
from ..protocol.errors import CompassError
from .errors import CallFailed, TurnAlreadyTaken
from .sessions import Session
from .spool.disk import Disk
from .uplink import Uplink

logger = logging.getLogger(__name__)

_HISTORY, _CONFIG, _SECRETS, _INPUTS = "history.jsonl", "config", "secrets", "inputs"


class SessionInputs:
    """The caller of a method that writes into a container must hold that container's lock."""

    def __init__(self, uplink: Uplink, disk: Disk, workspaces: Workspaces) -> None:
        self._workspaces = workspaces
        self._uplink = uplink
        self._disk = disk
        self._config: dict[str, File] = {}
        self._fetching = trio.Lock()
        self.config_version = 0
        self.config_stale = True
        # The names of the containers that may have secrets in them.
        self.with_secrets: set[str] = set()

    async def put_history(self, session: Session, history: History, turn_id: str | None) -> None:
        """Write the transcript from its last checkpoint on, page by page, and fill `history`.

        Raises `TurnAlreadyTaken` if the transcript has the turn `turn_id`. To be sure of
        that, it then reads what came before the checkpoint too.
        """
        container, after, more = session.container, 0, True
        await container.put(_HISTORY, b"")
        while more:
            skips = not after and turn_id is None
            fetch = FetchTranscript(container.name, session.id, after, from_checkpoint=skips)
            page = await self._uplink.call(fetch, "restore the session's history")
            lines, more = list[str](), page.more
            if more and not page.entries:
                raise _bad_history("the server sent an empty page")
            for entry in page.entries:
                skips_ahead = entry.checkpoint and entry.entry_seq > after
                if entry.entry_seq != after + 1 and not skips_ahead:
                    raise _bad_history(f"entry {entry.entry_seq} follows entry {after}")
                after = entry.entry_seq
                if turn_id is not None:
                    if _is_prompt_of(entry.entry_json, turn_id):
                        raise TurnAlreadyTaken
                    if entry.checkpoint:
                        lines.clear()
                        await container.put(_HISTORY, b"")
                history.add(entry.entry_json, checkpoint=entry.checkpoint)
                # A raw line break in JSON can only be white space between values.
                lines.append(entry.entry_json.replace("\n", " ").replace("\r", " ") + "\n")
            await container.append(_HISTORY, "".join(lines).encode())
        session.runner_env["COMPASS_RESUME_SESSION_FILE"] = _path(container, _HISTORY)

    async def put_step_inputs(self, session: Session, texts: Mapping[str, str]) -> None:
        """Write what the steps before this one have said, as one file for each."""
        files = {name: File(text.encode()) for name, text in texts.items()}
        await session.container.put_tree(_INPUTS, files)
        session.runner_env["COMPASS_INPUTS"] = _path(session.container, _INPUTS)

    async def note_base_commit(self, session: Session) -> None:
        session.base_commit = await self._workspaces.base_of(session.container)

    async def fetch_config(self) -> None:
        """Get the newest bundle, if there has been a signal or an enroll since the last time."""
        async with self._fetching:
            if not self.config_stale or not await self._uplink.agreed("config"):
                return
            # This comes first, so that a signal during the fetch is not missed.
            self.config_stale = False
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
            session.runner_env["COMPASS_CONFIG_DIR"] = _path(session.container, _CONFIG)
        return version

    async def fetch_secrets(self, session: Session) -> Secrets | None:
        """Return the current secrets, or `None` if the server lacks that feature."""
        if not await self._uplink.agreed("secrets"):
            return None
        fetch = FetchSecrets(session.container.name, session.id)
        return await self._uplink.call(fetch, "fetch the session's secrets")

    async def put_secrets(self, session: Session, found: Secrets | None) -> dict[str, str]:
        """Write the secrets as files, and return the whole environment for the agent."""
        if found is None:
            return session.env | session.runner_env
        container = session.container
        session.masker.learn(found.secrets.values())  # No process can see them before this.
        await self.guard_secrets(session)
        if found.version or found.secrets or container.name in self.with_secrets:
            self.with_secrets.add(container.name)
            files = {name: File(value.encode()) for name, value in found.secrets.items()}
            await container.put_tree(_SECRETS, files)
        session.secrets_version = found.version
        session.runner_env["COMPASS_SECRETS_DIR"] = _path(container, _SECRETS)
        return found.secrets | session.env | session.runner_env

    async def guard_secrets(self, session: Session) -> None:
        """Keep what the session masks out of its container's commits, also after a restart."""
        await self._workspaces.note_secrets(session.container, session.masker.forms)

    async def delete_secrets(self, container: Container) -> None:
        """Delete the secrets' files, even if cancelled.

        An error is only logged, since a full disk must not fail a `stop`.
        """
        if container.name in self.with_secrets:
            with trio.move_on_after(5, shield=True):
                try:
                    await container.put_tree(_SECRETS, {})
                    self.with_secrets.discard(container.name)
                except (CompassError, OSError) as error:
                    logger.warning("secrets are left in %s: %s", container.name, error)


def _path(container: Container, name: str) -> str:
    return str(container.paths.files / name)


def _is_prompt_of(entry_json: str, turn_id: str) -> bool:
    try:
        entry = json.loads(entry_json) if '"prompt"' in entry_json else None
    except (ValueError, RecursionError):
        return False
    match entry:
        case {"type": "prompt", "turn_id": found}:
            return bool(found == turn_id)
    return False


def _bad_history(problem: str) -> CompassError:
    return CallFailed("restore the session's history", problem)
