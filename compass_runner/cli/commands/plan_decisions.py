"""The `plan` commands with which a person decides about a step."""

import json
import logging
from collections.abc import Awaitable, Callable

import click
from attrs import evolve

from ...client import Client
from ...protocol.errors import Code, CompassError
from ...protocol.limits import MAX_SECRET_BYTES
from ...protocol.plans import FOR_A_PERSON, PlanInfo, Requeued
from ...protocol.text import abbreviate
from .. import options, values
from ..failures import Failed
from ..output import print_line
from ..signals import run_command
from ..target import Target
from ..views.hints import Hints
from . import plan_choice
from .plan_choice import find_plan, find_step, plan_where
from .plan_liveness import missing_process

log = logging.getLogger(__name__)

_WAITING_PLAN = "the plan in which STEP waits for you"
# For each verb, what the step must be waiting for if that is to choose the plan.
_ANSWERS = {"approve": ("approval",), "reject": FOR_A_PERSON, "answer": ("answer",)}
_DONE = {"approve": "approved", "reject": "rejected", "answer": "answered"}
_MAX_NAMES = 12


@click.command()
@plan_choice.step
@plan_choice.option(_WAITING_PLAN)
@options.as_json
@options.target_or_folder
def approve(target: Target, step: str, plan_id: str | None, as_json: bool) -> None:
    """Let STEP start, or land, if it waits for approval.

    \b
    Example:
      compass-runner plan approve deploy
    """
    _decide(target, plan_id, step, "approve", as_json, lambda c, plan: c.approve_step(plan, step))


@click.command()
@plan_choice.step
@click.argument("reason", type=values.text, default="")
@plan_choice.option(_WAITING_PLAN)
@options.as_json
@options.target_or_folder
def reject(target: Target, step: str, reason: str, plan_id: str | None, as_json: bool) -> None:
    """Fail STEP, which waits for approval or an answer. Its work is kept on a branch.

    \b
    Example:
      compass-runner plan reject deploy 'not on a Friday'
    """
    _decide(
        target, plan_id, step, "reject", as_json, lambda c, plan: c.reject_step(plan, step, reason)
    )


@click.command()
@plan_choice.step
@click.argument("text", type=values.text)
@plan_choice.option(_WAITING_PLAN)
@options.as_json
@options.target_or_folder
def answer(target: Target, step: str, text: str, plan_id: str | None, as_json: bool) -> None:
    """Answer the question that the agent of STEP has asked. A TEXT of - is read from stdin.

    \b
    Example:
      compass-runner plan answer schema 'Use PostgreSQL.'
    """
    if text == "-":
        text = values.read_stdin(MAX_SECRET_BYTES)
    _decide(
        target, plan_id, step, "answer", as_json, lambda c, plan: c.answer_step(plan, step, text)
    )


@click.command()
@plan_choice.step
@click.argument("text", type=values.text)
@plan_choice.option()
@options.as_json
@options.target_or_folder
def revise(target: Target, step: str, text: str, plan_id: str | None, as_json: bool) -> None:
    """Send feedback to the agent of STEP. A TEXT of - is read from standard input.

    The agent goes on in the same conversation, on the branch's tip. Its work is checked, and lands
    as a new commit. This does not wait for that.

    \b
    Example:
      compass-runner plan revise parser 'Reject empty input too.'
    """
    if text == "-":
        text = values.read_stdin(MAX_SECRET_BYTES)
    _decide(
        target, plan_id, step, "revise", as_json, lambda c, plan: c.revise_step(plan, step, text)
    )


@click.command()
@plan_choice.step
@click.option("--dependents", is_flag=True, help="Also run every step that depends on it again.")
@plan_choice.option()
@options.as_json
@options.target_or_folder
def redo(target: Target, step: str, dependents: bool, plan_id: str | None, as_json: bool) -> None:
    """Run STEP, which has ended, again on the branch's tip. This does not wait for that.

    \b
    Example:
      compass-runner plan redo generate --dependents
    """

    async def send(client: Client, plan: str) -> Requeued:
        return await client.redo_step(plan, step, dependents=dependents)

    _decide(target, plan_id, step, "redo", as_json, send)


def _decide(
    target: Target,
    plan_id: str | None,
    step: str,
    verb: str,
    as_json: bool,
    send: Callable[[Client, str], Awaitable[Requeued | None]],
) -> None:
    """Find the plan, `send` the decision, and say whether anything is carrying it out."""

    async def request(client: Client) -> tuple[PlanInfo, Requeued]:
        info = None
        if plan_id is None and verb in _ANSWERS:
            waits = _ANSWERS[verb]
            info = await plan_where(client, step, lambda s: s.waits_for in waits, "waiting")
        info = info or await find_plan(client, plan_id)
        await find_step(client, info, step)
        try:
            sent = await send(client, info.plan_id)
        except CompassError as error:
            if error.code == Code.UNIMPLEMENTED:
                raise Failed(f"the server is too old for `plan {verb}`; upgrade it") from None
            raise
        return info, sent or Requeued((step,), info.state == "running")

    target.require_history()
    info, sent = target.ask(request, embed=True)
    # The server that has answered may belong to another `run` than the plan does.
    gone = run_command(lambda _: missing_process(target, info.plan_id))
    sent = evolve(sent, running=sent.running and not gone)
    if as_json:
        found = {"plan_id": info.plan_id, "step": step, "steps": sent.steps}
        print_line(json.dumps({**found, "running": sent.running, "warnings": sent.warnings}))
        return
    hints, which = Hints.for_plan(info.plan_id), abbreviate(sent.steps, _MAX_NAMES)
    done = _DONE.get(verb, "sent back")
    print_line(f"{done} {which} in {info.name} ({info.plan_id})")
    for warning in sent.warnings:
        log.warning("%s", warning)
    if not sent.running:
        how = "start `serve` again" if gone == "serve" else hints.run_continue(info.name)
        print_line(f"This is only recorded. To carry it out: {how}")
    elif verb in ("revise", "redo"):
        if info.name != "prompts":
            print_line(
                f"It runs as it was when the plan was started or continued. If you have edited"
                f" {info.name} since: {hints.plan('cancel')}, then {hints.run_continue(info.name)}"
            )
        print_line(f"Follow it: {hints.plan('wait')}")
