"""The `prompt` command."""

import logging

import click
import trio

from ...client import Client
from ...display.entries import describe_end
from ...link.calls import new_id
from ...protocol.limits import MAX_PROMPT_BYTES
from ...protocol.plans import STEP_CONTAINER
from .. import options, values
from ..failures import Failed
from ..output import Console, print_line
from ..signals import ShutdownSignals, run_command
from ..target import Target
from ..views import transcript

log = logging.getLogger(__name__)

_CANCEL_TIMEOUT = 30
# A stopped session is described at once. Only a live one's runner is asked, and may be slow.
_STATUS_TIMEOUT = 1


@click.command()
@options.session
@click.argument("text", type=values.text)
@click.option("--no-wait", is_flag=True, help="Print the turn's id once it is queued, and exit.")
@click.option("--checkpoint", is_flag=True, help="Give a later resume no history from before this.")
@options.target
def prompt(target: Target, session: str, text: str, no_wait: bool, checkpoint: bool) -> None:
    """Give SESSION a turn and show its output. A TEXT of - is read from standard input.

    Exits 0 only if the turn ends well. A stopped session is resumed first. Ctrl-C cancels the
    turn, and with it any others that the session has running or queued. A prompt that steers a
    plan's step stays queued instead.

    \b
    Examples:
      compass-runner prompt "$session" 'make test'
      compass-runner prompt "$session" - < script.sh
    """
    if text == "-":
        text = values.read_stdin(MAX_PROMPT_BYTES)
    request_id = new_id()

    async def submit(client: Client) -> str:
        return await client.prompt(session, text, checkpoint=checkpoint, request_id=request_id)

    async def warn_and_submit(client: Client) -> str:
        await _check_for_step(client, session)
        return await submit(client)

    async def follow_turn(signals: ShutdownSignals) -> None:
        console = Console()
        async with target.open() as client:
            steers = await _check_for_step(client, session)
            with signals.until_first():
                turn = await submit(client)
                async for entry in client.transcript(session, follow=True, turn=turn):
                    await console.write(*transcript.output_of(entry))
                if not (end := await client.wait(session, turn)).ok:
                    raise Failed(f"the turn did not end well: {describe_end(end)}")
                return
            with trio.move_on_after(_CANCEL_TIMEOUT):
                # The cancel must not overtake a prompt still on its way. Sent again with the same
                # request id, the prompt waits for that one and does not run twice.
                await submit(client)
                if steers:
                    raise Failed(
                        "interrupted, but the prompt still runs, since a cancel would end the"
                        " step's own turn too; to stop the step, use `compass-runner plan kill`"
                    )
                await client.cancel(session)
                raise Failed("interrupted; the turn was cancelled")
            raise Failed(f"interrupted, but the turn may still run; try `cancel {session}`")

    if no_wait:
        print_line(target.ask(warn_and_submit))
    else:
        run_command(follow_turn)


async def _check_for_step(client: Client, session: str) -> bool:
    """Return whether this is the session of a step that is in a turn. Warn if its turn is over."""
    with trio.move_on_after(_STATUS_TIMEOUT):
        for found in await client.status(session):
            if not found.container_name.startswith(STEP_CONTAINER):
                continue
            if found.state != "STOPPED":
                return True
            log.warning(
                "this is the session of a plan's step that is not in a turn, so nothing that this"
                " prompt does will land. To change its work, use"
                " `compass-runner plan revise STEP TEXT`"
            )
    return False
