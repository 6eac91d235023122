"""The server's API, called with no link."""

from typing import get_args, get_type_hints

from compass_runner.protocol import api, commands, fleet, plans
from compass_runner.server.api import ServerApi
from compass_runner.store.tokens import Identity

from ..store.support import refused
from .test_sessions import accept_prompt, accept_resume


def test_every_request_that_has_fields_has_a_method():
    methods = [each for name, each in vars(ServerApi).items() if not name.startswith("_")]
    hints = {get_type_hints(each).get("request") for each in methods} - {None}
    taken = {kind for hint in hints for kind in get_args(hint) or [hint]}
    asked = api.SessionRequest | api.ReadRequest | api.TenantRequest
    asked |= plans.PlanRequest | fleet.FleetRequest
    without_fields = {api.ListSecrets, api.ListFeatures, api.NewSignInCode, fleet.ListRunners}
    assert set(get_args(asked)) - taken == without_fields


async def test_a_prompts_id_makes_one_turn_and_survives_a_refusal(world, autojump_clock):
    runner, ask = await world.runner(), world.server.api.prompt
    session = await world.session(runner, stopped=True)
    first = await world.begin(ask, Identity(), commands.Prompt(session, "hi"), "id")
    await runner.refuse(await runner.expect("start"), "FAILED_PRECONDITION")
    with refused("FAILED_PRECONDITION"):
        await first()
    second = await world.begin(ask, Identity(), commands.Prompt(session, "hi"), "id")
    await accept_resume(runner, session)
    await accept_prompt(runner)
    assert await second() == await ask(Identity(), commands.Prompt(session, "other text"), "id")
    assert await runner.hears_nothing()
