"""The `token` commands. They open the database themselves, so they need no server or token."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ...protocol.tokens import new_token
from .. import options, values
from ..output import print_line
from ..signals import ShutdownSignals, run_command
from ..views import tables

T = TypeVar("T")


def _transact(state_dir: Path, db: str | None, query: Callable[..., T], *args: Any) -> T:
    """Open the database, run `query` in one transaction, and return its result."""
    from ...hosting import ServerOptions
    from ...store.store import open_store

    async def command(signals: ShutdownSignals) -> T:
        async with open_store(ServerOptions(state_dir=state_dir, db=db).database) as store:
            return await store.write(query, *args)

    return run_command(command)


@click.group()
def token() -> None:
    """Create, list and revoke tokens. Run it where the server's database is.

    \b
    Example:
      compass-runner token create --runner build-1
    """


@token.command()
@click.option("--runner", type=values.name, metavar="ID", help="For the runner with this id.")
@click.option("--client", is_flag=True, help="For a client.")
@click.option(
    "--tenant",
    type=values.name,
    default="default",
    metavar="NAME",
    help="Whose runners and sessions it sees.",
)
@click.option("--account", type=values.name, metavar="NAME", help="Who a client acts as.")
@options.state_dir
@options.db
@options.verbose
def create(
    runner: str | None,
    client: bool,
    tenant: str,
    account: str | None,
    state_dir: Path,
    db: str | None,
) -> None:
    """Print a new token. Only its digest is stored, so it cannot be shown again.

    \b
    Example:
      (umask 077; compass-runner token create --runner build-1 > runner.token)
    """
    if client == (runner is not None):
        raise click.UsageError("give exactly one of --runner ID and --client")
    if account and not client:
        raise click.UsageError("--account goes with --client: a runner serves its whole tenant")
    from ...store import tokens

    made = new_token(runner)
    identity = tokens.Identity(tenant, account or tokens.DEFAULT, runner)
    _transact(state_dir, db, tokens.create, made, identity)
    print_line(made)


@token.command("list")
@options.as_json
@options.state_dir
@options.db
@options.verbose
def list_(as_json: bool, state_dir: Path, db: str | None) -> None:
    """List the tokens, by id.

    \b
    Example:
      compass-runner token list
    """
    from ...store import tokens

    found = _transact(state_dir, db, tokens.list_all)
    print_line(tables.as_json(found) if as_json else tables.tokens(found))


@token.command()
@click.argument("token_id", type=values.text, metavar="ID")
@options.state_dir
@options.db
@options.verbose
def revoke(token_id: str, state_dir: Path, db: str | None) -> None:
    """Revoke the token with this ID, as `token list` shows it.

    \b
    Example:
      compass-runner token revoke 3f9a1c0b7d2e
    """
    from ...store import tokens

    _transact(state_dir, db, tokens.revoke, token_id)
