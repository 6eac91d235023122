"""How programs on a server's own machine find it: through files in the state folder.

A server holds a lock on its address file while it runs. A file left by a dead one is ignored, so
a token is never sent to whatever has since taken the port. Everything here blocks, so call it from
a thread.
"""

import json
import os
import secrets
from pathlib import Path
from types import ModuleType

import platformdirs
from attrs import frozen

from ..protocol.errors import Code, CompassError
from .address import parse_url

_VERSION = 1
CLIENT_TOKEN, RUNNER_TOKEN = "client.token", "runner.token"


def default_state_dir() -> Path:
    """Return `COMPASS_STATE_DIR`, or else this user's state folder for the program."""
    chosen = os.environ.get("COMPASS_STATE_DIR")
    return Path(chosen) if chosen else platformdirs.user_state_path("compass-runner")


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, with mode 0600 from the start."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)
    draft.replace(path)


def read_token(path: Path) -> str:
    """Return the token in a file. Raises `FAILED_PRECONDITION` if the file cannot be read."""
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise CompassError(
            Code.FAILED_PRECONDITION, f"cannot read the token in {path}: {error}"
        ) from None


@frozen
class LocalServer:
    """A server that is running on this machine."""

    url: str
    # This identifies its TLS certificate, which seldom names the address that is used locally.
    fingerprint: str | None = None


class AddressFile:
    """A running server's address file. Those of `serve` sort before those of `run`."""

    def __init__(
        self, state_dir: Path, url: str, *, is_local: bool, fingerprint: str | None = None
    ) -> None:
        fcntl = _import_fcntl()
        folder = state_dir / "servers"
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path = folder / f"{1 if is_local else 0}-{secrets.token_hex(6)}.json"
        draft = self._path.with_suffix(".draft")
        self._fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        record = {"version": _VERSION, "url": url, "fingerprint": fingerprint}
        os.write(self._fd, json.dumps(record).encode())
        draft.replace(self._path)

    def withdraw(self) -> None:
        """Delete the file and release its lock."""
        self._path.unlink(missing_ok=True)
        os.close(self._fd)


def running_servers(state_dir: Path, *, fleet_only: bool = False) -> list[str]:
    """Return the URLs of the servers that use this state folder now, the best first.

    With `fleet_only`, servers that belong to a `run` are left out.
    """
    return [server.url for server in _running(state_dir, fleet_only=fleet_only)]


def _running(state_dir: Path, *, fleet_only: bool = False) -> list[LocalServer]:
    fcntl = _import_fcntl()
    servers = []
    for path in sorted(state_dir.glob("servers/0-*.json" if fleet_only else "servers/*.json")):
        try:
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if (record := json.load(file))["version"] <= _VERSION:
                        servers.append(LocalServer(record["url"], record.get("fingerprint")))
                else:
                    path.unlink()
        except (OSError, ValueError):
            continue
    return servers


def _import_fcntl() -> ModuleType:
    """Import it only when needed, so that a client with a URL and a token runs on any system."""
    try:
        import fcntl
    except ImportError:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            "finding a server through the state folder needs file locks (fcntl), which this"
            " system lacks; give the server's URL and a token",
        ) from None
    return fcntl


def complete(
    state_dir: Path, url: str | None, token: str | None, token_file: str
) -> tuple[str, str, LocalServer | None]:
    """Fill in a missing URL or token from the state folder, or raise `CompassError`.

    The folder's token is given only for one of the folder's own servers.
    """
    servers = _running(state_dir)
    if url is None and not servers:
        raise CompassError(
            Code.UNAVAILABLE,
            f"no server is running in {state_dir}; start one with `compass-runner serve`,"
            " or give its URL",
        )
    url = url or servers[0].url
    local = next((each for each in servers if parse_url(each.url) == parse_url(url)), None)
    if not token and local is None:
        raise CompassError(
            Code.INVALID_ARGUMENT,
            f"no token for {url}: set COMPASS_TOKEN or pass --token-file, or in Python `token`"
            " (`compass-runner token create` makes one on the server's machine)",
        )
    return url, token or read_token(state_dir / token_file), local
