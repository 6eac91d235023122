"""`run`."""

from functools import partial
from pathlib import Path

import click
import trio

from ..client import Client
from ..link.calls import new_id
from ..protocol.errors import CompassError
from ..runner.options import RunnerOptions
from . import equipment, options, rendering, values
from .failures import Failed, Interrupted
from .output import STDERR, STDOUT, Console
from .signals import Signals, run_command


@click.command()
@click.option(
    "-p",
    "--prompt",
    "prompts",
    type=values.text,
    multiple=True,
    required=True,
    metavar="TEXT",
    help="A prompt. Repeatable.",
)
@click.option(
    "--agent", type=values.name, required=True, help="Who runs them; `shell` for commands."
)
@click.option(
    "--max-parallel",
    type=click.IntRange(min=1),
    default=4,
    show_default=True,
    metavar="N",
    help="How many run at once.",
)
@options.env
@options.state_dir
@options.runner
@options.verbose
def run(
    prompts: tuple[str, ...],
    agent: str,
    max_parallel: int,
    env: dict[str, str],
    state_dir: Path,
    engine: str,
    setup: str | None,
    stop_grace: float,
) -> None:
    """Run each prompt at the same time, in its own container, and show the output live."""
    from ..local import open_local

    agents = equipment.agents()
    if agent not in agents:
        raise click.BadParameter(f"choose from {', '.join(agents)}", param_hint="--agent")
    console, failed, names = Console(), [], set()

    async def one(client: Client, slots: trio.CapacityLimiter, number: int, text: str) -> None:
        name = f"run-{new_id()[:12]}"
        label = f"[{number}] " if len(prompts) > 1 else ""
        lines = {fd: rendering.LabelledLines(label) for fd in (STDOUT, STDERR)}
        async with slots:
            names.add(name)
            try:
                await client.provision(name)
                session = await client.start(name, agent=agent, env=env)
                turn = await client.prompt(session, text)
                async for entry in client.transcript(session, follow=True, turn=turn):
                    fd, output = rendering.output_of(entry)
                    await console.write(fd, lines[fd].feed(output) if label else output)
                for fd, rest in lines.items():
                    await console.write(fd, rest.finish())
                if not (end := await client.wait(session, turn)).ok:
                    failed.append(f"prompt {number}: {rendering.ending(end)}")
            except CompassError as error:
                failed.append(f"prompt {number}: {error.message}")
            await client.remove(name)
            names.remove(name)

    async def command(signals: Signals) -> None:
        settings = RunnerOptions(setup=setup, stop_grace=stop_grace)
        async with open_local(
            state_dir, settings, equipment.engine_factory(engine), agents
        ) as local:
            slots = trio.CapacityLimiter(max_parallel)
            with signals.until_first():
                async with trio.open_nursery() as nursery:
                    for number, text in enumerate(prompts, 1):
                        nursery.start_soon(one, local.client, slots, number, text)
            async with trio.open_nursery() as nursery:
                for name in names:
                    nursery.start_soon(partial(local.client.remove, name, force=True))
        if signals.first is not None:
            raise Interrupted
        if failed:
            raise Failed("; ".join(failed))

    equipment.raise_open_files_limit()
    run_command(command)
