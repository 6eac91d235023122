"""The flags of `run` that travel with a plan, as its `PlanOptions`."""

import functools
from typing import Any

import click

from ..protocol.limits import MAX_RETRIES, MAX_STEP_OUTPUT, MiB
from ..protocol.plans import DIALECTS, PlanOptions
from . import options, values
from .options import Command

MAX_PARALLEL = 1_000_000


def plan_flags(command: Command) -> Command:
    """Add those flags, passed on as `plan_options`. Its workspace is chosen later."""

    @click.option(
        "--agent",
        type=values.agents,
        metavar="NAME[,NAME]",
        help="The agent for the prompts, and the steps that name no agent; `shell` for commands."
        " With A,B, B takes over while A's provider refuses.",
    )
    @click.option(
        "--model",
        type=values.model,
        metavar="NAME",
        help="The first agent's model, for steps that name none.",
    )
    @click.option(
        "--check",
        type=values.command,
        metavar="CMD",
        help="The check for steps that have none; '' for no check.",
    )
    @click.option(
        "--retries",
        type=click.IntRange(0, MAX_RETRIES),
        default=0,
        metavar="N",
        help="How often a failed step is tried again, unless it says otherwise.",
    )
    @click.option(
        "--timeout",
        type=values.positive_seconds,
        metavar="TIME",
        help="The timeout for steps that have none, such as 10m.",
    )
    @click.option(
        "--dialect",
        type=click.Choice(DIALECTS),
        default="auto",
        show_default=True,
        help="How to read the plan, if another tool wrote it.",
    )
    @click.option(
        "--max-parallel",
        type=click.IntRange(1, MAX_PARALLEL),
        default=4,
        show_default=True,
        metavar="N",
        help="How many steps run at once.",
    )
    @click.option(
        "--deadline",
        type=values.positive_seconds,
        metavar="TIME",
        help="How long the whole plan may take, such as 90s or 2h.",
    )
    @click.option(
        "--spend-cap",
        type=values.amount,
        metavar="COST",
        help="Stop running turns, and pause the plan, once agents have reported this much cost.",
    )
    @click.option(
        "--wait-for-quota",
        type=values.seconds,
        default="15m",
        show_default=True,
        metavar="TIME",
        help="How long a step waits for a provider that refuses, before the plan pauses."
        " 0 pauses at once.",
    )
    @click.option(
        "--stall-timeout",
        type=values.positive_seconds,
        default="5m",
        show_default=True,
        metavar="TIME",
        help="How long an agent may be silent.",
    )
    @click.option(
        "--max-output",
        type=values.size,
        default=f"{MAX_STEP_OUTPUT // MiB}m",
        show_default=True,
        metavar="SIZE",
        help="How long the transcript of a step's turn, or of its check, may grow.",
    )
    @options.peers
    @click.option(
        "--allow-questions",
        is_flag=True,
        help="Let a step's agent ask you a question. The step then waits for `plan answer`.",
    )
    @options.env
    @click.option(
        "--label",
        "labels",
        type=values.label,
        multiple=True,
        metavar="LABEL",
        help="Use only those of a server's runners that have this label. Repeatable.",
    )
    @functools.wraps(command)
    def with_plan_options(
        agent: tuple[str, ...] | None,
        model: str | None,
        check: str | None,
        retries: int,
        timeout: float | None,
        dialect: str,
        max_parallel: int,
        deadline: float | None,
        spend_cap: float | None,
        wait_for_quota: float,
        stall_timeout: float,
        max_output: int,
        max_peers: int,
        peer_depth: int,
        allow_questions: bool,
        env: dict[str, str],
        labels: tuple[str, ...],
        **rest: Any,
    ) -> None:
        plan_options = PlanOptions(
            agent=agent[0] if agent else None,
            fallback_agents=agent[1:] if agent else (),
            wait_for_quota=wait_for_quota,
            env=env,
            max_parallel=max_parallel,
            stall_timeout=stall_timeout,
            max_output=max_output,
            max_peers=max_peers,
            peer_depth=peer_depth,
            allow_questions=allow_questions,
            deadline=deadline,
            spend_cap=spend_cap,
            labels=tuple(dict.fromkeys(labels)),
            dialect=dialect,
            model=model or None,
            check=check or None,
            retries=retries,
            timeout=timeout,
        )
        command(plan_options=plan_options, **rest)

    return with_plan_options
