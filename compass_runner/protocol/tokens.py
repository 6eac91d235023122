"""The shape of tokens. A runner's token carries its id, so `connect` needs no flag for it."""

import secrets

from .fields import NAME


def new_token(runner_id: str | None) -> str:
    """Return a random token for this runner, or for a client if `runner_id` is `None`."""
    return f"{'client' if runner_id is None else f'runner.{runner_id}'}.{secrets.token_hex(24)}"


def runner_id_in(token: str) -> str | None:
    """Return the runner id in a token, if any.

    It is only a hint. What a token may do depends on what the server has stored for it.
    """
    kind, _, runner_id = token.rpartition(".")[0].partition(".")
    return runner_id if kind == "runner" and NAME.allows(runner_id) else None
