"""Passes a client's request, from a websocket or from HTTP, to its method of the server's API."""

from typing import Any, get_args

from ..protocol import api, artifacts, commands, fleet, overview, plans
from ..protocol.errors import Code, CompassError
from ..protocol.fields import Request
from ..store.tokens import Identity
from .api import ServerApi

_OVERVIEWS = get_args(overview.OverviewRequest)


async def answer(
    server: ServerApi, who: Identity, request: Request[Any], request_id: str
) -> object:
    """Return the reply to any request. No checkpoint comes before the call to the API."""
    match request:
        case api.NewContainer():
            return await server.provision(who, request, request_id)
        case commands.Remove():
            return await server.remove(who, request, request_id)
        case api.NewSession():
            return await server.start(who, request, request_id)
        case api.Resume():
            return await server.resume(who, request, request_id)
        case commands.Reload():
            return await server.reload(who, request, request_id)
        case commands.Prompt():
            return await server.prompt(who, request, request_id)
        case commands.Cancel():
            return await server.cancel(who, request, request_id)
        case commands.Stop():
            return await server.stop(who, request, request_id)
        case api.ListSessions():
            return await server.list_sessions(who, request)
        case api.ReadTranscript():
            return await server.read_transcript(who, request)
        case api.WaitTurn():
            return await server.wait_turn(who, request)
        case artifacts.ReadArtifacts():
            return await server.read_artifacts(who, request)
        case api.ListFeatures():
            return api.Features(api.SERVER_FEATURES)
        case api.Prune():
            return await server.prune(who, request, request_id)
        case api.PushConfig():
            return await server.push_config(who, request, request_id)
        case api.SetSecret():
            return await server.set_secret(who, request, request_id)
        case api.RemoveSecret():
            return await server.remove_secret(who, request, request_id)
        case api.ListSecrets():
            return await server.list_secrets(who)
        case fleet.ListRunners():
            return await server.list_runners(who)
        case fleet.DrainRunner():
            return await server.drain_runner(who, request)
        case plans.SubmitPlan():
            return await server.submit_plan(who, request, request_id)
        case plans.ListPlans():
            return await server.list_plans(who, request)
        case plans.ReadSteps():
            return await server.read_steps(who, request)
        case plans.ReadEvents():
            return await server.read_events(who, request)
        case plans.ReadContinuation():
            return await server.read_continuation(who, request)
        case api.NewSignInCode():
            return await server.new_sign_in_code(who, request_id)
        case overview.FindWork():
            return await server.read_diff(who, request)
        case _ if isinstance(request, _OVERVIEWS):
            return await server.read_overview(who, request)
        case _ if isinstance(request, plans.Decision | overview.ContinuePlan):
            return await server.decide(who, request, request_id)
    raise CompassError(Code.UNIMPLEMENTED, f"no handler for {request.kind}")
