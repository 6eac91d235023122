"""The commands that make and end containers and sessions."""

import logging

import click

from ...client import Client
from ...protocol.errors import Code, CompassError
from .. import options, values
from ..output import print_line
from ..target import Target

log = logging.getLogger(__name__)


@click.command()
@click.argument("name", type=values.name)
@click.option("--runner", type=values.name, metavar="ID", help="By default, any runner.")
@click.option(
    "--label",
    "labels",
    type=values.label,
    multiple=True,
    metavar="LABEL",
    help="Only on a runner that has this label. Repeatable.",
)
@click.option("--agent", type=values.name, metavar="NAME", help="Only on a runner that offers it.")
@options.target
def provision(
    target: Target, name: str, runner: str | None, labels: tuple[str, ...], agent: str | None
) -> None:
    """Make the container NAME, unless it exists, and wait until it is ready.

    \b
    Example:
      compass-runner provision web
    """
    target.ask(lambda client: client.provision(name, runner=runner, labels=labels, agent=agent))


@click.command()
@options.container
@click.option(
    "--agent",
    type=values.name,
    default="shell",
    show_default=True,
    metavar="NAME",
    help="What answers the prompts. `shell` runs each as a sh script.",
)
@options.peers
@options.env
@options.target
def start(target: Target, container: str, agent: str, env: dict[str, str], **limits: int) -> None:
    """Start a session in CONTAINER, and print its id.

    \b
    Example:
      session=$(compass-runner start web --env CI=1)
    """
    print_line(target.ask(lambda client: client.start(container, agent=agent, env=env, **limits)))


@click.command()
@options.session
@options.target
def cancel(target: Target, session: str) -> None:
    """End the running and the queued turns of SESSION, which stays live.

    \b
    Example:
      compass-runner cancel "$session"
    """
    target.ask(lambda client: client.cancel(session))


@click.command()
@options.session
@options.target
def stop(target: Target, session: str) -> None:
    """End the processes of SESSION. Its container and its transcript stay.

    \b
    Example:
      compass-runner stop "$session"
    """

    async def request(client: Client) -> None:
        await client.stop(session)
        # Stopping an unknown session succeeds, which would hide a mistake such as giving a
        # container's name.
        try:
            await client.status(session)
        except CompassError as error:
            if error.code == Code.NOT_FOUND:
                log.warning("nothing was stopped: %s", error.message)

    target.ask(request)


@click.command()
@options.session
@options.target
def reload(target: Target, session: str) -> None:
    """Restart the agent of SESSION in place, with its history.

    \b
    Example:
      compass-runner reload "$session"
    """
    target.ask(lambda client: client.reload(session))


@click.command()
@options.session
@click.option(
    "--container", type=values.name, metavar="NAME", help="By default, the one it was last in."
)
@options.target
def resume(target: Target, session: str, container: str | None) -> None:
    """Start a stopped SESSION again, with its history. A missing container is made again.

    \b
    Example:
      compass-runner resume "$session" --container web2
    """
    target.ask(lambda client: client.resume(session, container=container))


@click.command()
@options.container
@click.option("--force", is_flag=True, help="Abort a provision of it, instead of waiting for that.")
@options.target
def remove(target: Target, container: str, force: bool) -> None:
    """Stop the session in CONTAINER, and delete it with its files. Transcripts stay.

    \b
    Example:
      compass-runner remove web
    """
    target.ask(lambda client: client.remove(container, force=force))
