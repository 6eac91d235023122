"""A typed client for a server."""

import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import trio
from attrs import frozen

from ._nursery import open_service_nursery
from .config_folder import read_folder
from .link import discovery
from .link.calls import Calls
from .link.destination import Destination
from .link.errors import LinkError, TokenRefused
from .link.link import Link
from .link.redial import Dial, redial
from .link.transport import Transport
from .protocol import api, artifacts, bundle, codec, commands, fleet, plans
from .protocol.errors import Code, CompassError
from .protocol.fields import R, Request
from .protocol.frames import CLIENT_PATH
from .protocol.limits import MAX_ID_LENGTH

# Seconds for which requests wait for a server that has gone to come back.
_PATIENCE = 60


@frozen
class Entry:
    """One entry of a transcript. `data` is its JSON object, which has a `type`."""

    seq: int
    data: dict[str, Any]
    checkpoint: bool = False


class Client:
    """A connection to a server, made by `open_client`. Any number of tasks may use one at once.

    Every method raises `CompassError` for a refusal. Cancelling one stops the waiting, not the
    work. If the link breaks, the client dials again and repeats what was unanswered, and none of it
    runs twice.

    Requests for one session or container take effect in the order of the calls. `cancel`, `stop`
    and `remove` wait only half a second for earlier ones, though `remove` waits for a session
    that is moving out. An earlier request that they would undo then raises `ABORTED`, unless it
    has already reached the runner.
    """

    def __init__(self) -> None:
        self._calls = Calls(api.CLIENT)
        self._closed: CompassError | None = None

    async def _ask(self, request: Request[R], request_id: str | None = None) -> R:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed is not None:
            raise self._closed.copy()
        return await self._calls.submit(request, request_id).result()

    async def _read(self, request: Request[R]) -> R:
        """Ask for something that is safe to repeat, waiting for a database that is away."""
        for _ in range(_PATIENCE):
            try:
                return await self._ask(request)
            except CompassError as error:
                if error.code != Code.UNAVAILABLE or self._closed is not None:
                    raise
            await trio.sleep(1)
        return await self._ask(request)

    async def provision(
        self,
        container: str,
        *,
        runner: str | None = None,
        labels: Sequence[str] = (),
        agent: str | None = None,
    ) -> None:
        """Make a container, unless it exists, on a runner that has these labels and this agent."""
        await self._ask(api.NewContainer(container, runner, tuple(labels), agent))

    async def start(
        self,
        container: str,
        *,
        agent: str = "shell",
        env: Mapping[str, str] | None = None,
        max_peers: int = 0,
        peer_depth: int = 1,
    ) -> str:
        """Start a session in a container, and return its id.

        Its agent may have `max_peers` live peers, nested `peer_depth` deep.
        """
        if max_peers:
            await self._require_gateway()
        new = api.NewSession(container, agent, dict(env or {}), max_peers, peer_depth)
        return (await self._ask(new)).session_id

    async def prompt(
        self, session: str, text: str, *, checkpoint: bool = False, request_id: str | None = None
    ) -> str:
        """Queue a turn, waking the session if it is stopped, and return the turn's id.

        With `checkpoint`, a later resume gets no history from before this prompt. Calls with the
        same `request_id` make one turn, even from different processes. If that prompt was
        `ABORTED`, they all raise that, so use a new id.
        """
        if request_id is not None and not 1 <= len(request_id) <= MAX_ID_LENGTH:
            # A server cannot answer a frame whose id is unusable, so we would wait for ever.
            raise CompassError(
                Code.INVALID_ARGUMENT, f"request_id must be 1 to {MAX_ID_LENGTH} characters"
            )
        prompt = commands.Prompt(session, text, checkpoint=checkpoint)
        return (await self._ask(prompt, request_id)).turn_id

    async def wait(self, session: str, turn: str) -> api.TurnEnd:
        """Wait for a turn to end, and return how it ended."""
        while (end := (await self._read(api.WaitTurn(session, turn))).end) is None:
            pass
        return end

    async def cancel(self, session: str) -> None:
        """End the running and the queued turns. The session stays live."""
        await self._ask(commands.Cancel(session))

    async def stop(self, session: str) -> None:
        """End the session's processes. Its container and transcript stay."""
        await self._ask(commands.Stop(session))

    async def resume(self, session: str, *, container: str | None = None) -> None:
        """Start a stopped session again, with its history. A missing container is made anew."""
        await self._ask(api.Resume(session, container))

    async def reload(self, session: str) -> None:
        """Restart the session's agent in place, with its history."""
        await self._ask(commands.Reload(session))

    async def remove(self, container: str, *, force: bool = False) -> None:
        """Stop the container's session and delete the container. Transcripts stay.

        With `force`, a provision of it that is under way is aborted instead of waited for.
        """
        await self._ask(commands.Remove(container, force=force))

    async def status(
        self, session: str | None = None, *, recent: int = 50
    ) -> list[api.SessionInfo]:
        """Return one session, or else all live ones and the `recent` newest of the rest."""
        return list((await self._ask(api.ListSessions(session, recent))).statuses)

    async def transcript(
        self, session: str, *, after: int = 0, follow: bool = False, turn: str | None = None
    ) -> AsyncIterator[Entry]:
        """Yield the stored entries in order. With `follow`, continue until the session stops.

        With `turn`, yield only that turn's entries, and stop after its `turn_end`.
        """
        while True:
            page = await self._read(api.ReadTranscript(session, after, follow, turn))
            for stored in page.entries:
                after = stored.entry_seq
                entry = Entry(after, json.loads(stored.entry_json), stored.checkpoint)
                if turn is None or entry.data.get("turn_id") == turn:
                    yield entry
                    if turn is not None and entry.data["type"] == "turn_end":
                        return
            if not (page.more or (follow and page.live)):
                return

    async def prune(self, older_than: float) -> int:
        """Delete sessions and plans that have been over for this many seconds.

        Returns how many sessions that was.
        """
        return (await self.prune_counts(older_than))["sessions"]

    async def prune_counts(self, older_than: float) -> dict[str, int]:
        """Do as `prune`, and count the `sessions` and, unless the server is too old, `plans`."""
        return dict(codec.unstructure(await self._ask(api.Prune(int(older_than)))))

    async def push_config(self, folder: str | os.PathLike[str]) -> int:
        """Make a folder the config bundle, and return its version. Live sessions are reloaded."""
        archive = await trio.to_thread.run_sync(lambda: bundle.pack(read_folder(Path(folder))))
        return (await self._ask(api.PushConfig(archive))).version

    async def set_secret(self, name: str, value: str) -> None:
        """Add or replace a secret. Live sessions get the new value."""
        await self._ask(api.SetSecret(name, value))

    async def remove_secret(self, name: str) -> None:
        """Delete a secret. Raises `NOT_FOUND` if there is none of that name."""
        await self._ask(api.RemoveSecret(name))

    async def secret_names(self) -> list[str]:
        """Return the names of the secrets, sorted."""
        return list((await self._ask(api.ListSecrets())).names)

    async def sign_in_code(self) -> str:
        """Return a code with which one browser can sign in to the web page, within five minutes."""
        return (await self._ask(api.NewSignInCode())).code

    async def runners(self) -> list[fleet.RunnerInfo]:
        """Return the fleet's runners, sorted by id."""
        return list((await self._ask(fleet.ListRunners())).runners)

    async def drain(self, runner: str) -> None:
        """Place nothing more on a runner, and wait until it is empty.

        Steps and turns run to their end. Sessions are stopped, and wake on another runner.
        """
        while (await self._ask(fleet.DrainRunner(runner))).sessions:  # noqa: ASYNC110
            await trio.sleep(1)

    async def undrain(self, runner: str) -> None:
        """Let a drained runner take work again."""
        await self._ask(fleet.DrainRunner(runner, undo=True))

    async def submit_plan(
        self,
        name: str,
        *,
        markdown: str | None = None,
        prompts: Sequence[str] = (),
        options: plans.PlanOptions | None = None,
        origin: str | None = None,
        continued: bool = False,
        accept_branch: bool = False,
        plan: str | None = None,
    ) -> plans.PlanInfo:
        """Have the server run a Markdown plan, or prompts as parallel steps.

        `origin` tells plans apart, as a file's path does. With `continued`, the newest plan of that
        origin continues, and its finished steps are not repeated. With `accept_branch` too, it goes
        on even if their work is no longer on its branch. `plan` is the id of the one to continue.

        Raises `UNIMPLEMENTED`, and submits nothing, if the server is too old to read it as we do.
        """
        with _checking_arguments():
            request = plans.SubmitPlan(
                name=name,
                markdown=markdown,
                prompts=tuple(prompts),
                origin=origin,
                continued=continued,
                accept_branch=accept_branch,
                plan_id=plan,
                options=options or plans.PlanOptions(),
            )
        if request.options.max_peers or request.options.allow_questions:
            await self._require_gateway()
        elif "plans-2" not in await self._features():
            from .plans.compatibility import first_new_part

            if part := await trio.to_thread.run_sync(first_new_part, request):
                raise CompassError(
                    Code.UNIMPLEMENTED, f"the server is too old for {part}; upgrade it"
                )
        return await self._ask(request)

    async def _require_gateway(self) -> None:
        if "gateway" not in await self._features():
            raise CompassError(
                Code.UNIMPLEMENTED, "the server is too old for peers and questions; upgrade it"
            )

    async def _features(self) -> tuple[str, ...]:
        try:
            return (await self._ask(api.ListFeatures())).names
        except CompassError as error:
            if error.code != Code.UNIMPLEMENTED:
                raise
            return ()

    async def plan_continuation(
        self,
        plan: str | None = None,
        *,
        origins: Sequence[str] = (),
        markdown: str | None = None,
        name: str = "plan",
        options: plans.PlanOptions | None = None,
    ) -> plans.Continuation:
        """Return what a plan would go on with. Without an id, it is the newest of these origins.

        Given the plan's present `markdown`, the answer names the steps that would not run again.
        Raises `NOT_FOUND` if there is no such plan.
        """
        with _checking_arguments():
            request = plans.ReadContinuation(
                plan_id=plan,
                origins=tuple(origins),
                markdown=markdown,
                name=name,
                options=options or plans.PlanOptions(),
            )
        return await self._read(request)

    async def list_plans(
        self, plan: str | None = None, *, mine: bool = False
    ) -> list[plans.PlanInfo]:
        """Return one plan, or else the newest hundred, oldest first; with `mine`, your own."""
        return list((await self._read(plans.ListPlans(plan, mine))).plans)

    async def plan_steps(self, plan: str) -> list[plans.StepInfo]:
        """Return all of a plan's steps."""
        steps: list[plans.StepInfo] = []
        first: int | None = 0
        while first is not None:
            page = await self._read(plans.ReadSteps(plan, first))
            steps += page.steps
            first = page.next
        return steps

    async def plan_events(
        self, plan: str, *, after: int = 0, follow: bool = False
    ) -> AsyncGenerator[plans.PlanEvent, None]:
        """Yield the stored events in order. With `follow`, continue until the plan stops."""
        while True:
            page = await self._read(plans.ReadEvents(plan, after, follow))
            for event in page.events:
                after = event.seq
                yield event
            if not (page.more or (follow and page.running)):
                return

    async def cancel_plan(self, plan: str) -> None:
        """Begin no more steps, and have the running ones stopped. It does not wait for that."""
        await self._ask(plans.CancelPlan(plan))

    async def kill_step(self, plan: str, step: str) -> None:
        """Have one running step stopped. It fails, and is not tried again."""
        await self._ask(plans.KillStep(plan, step))

    async def approve_step(self, plan: str, step: str) -> None:
        """Let a step start, or land. Raises `FAILED_PRECONDITION` unless it waits for approval."""
        await self._ask(plans.ApproveStep(plan, step))

    async def reject_step(self, plan: str, step: str, reason: str = "") -> None:
        """Fail a step that waits for a person. Any work that it has done is kept on a branch."""
        await self._ask(plans.RejectStep(plan, step, reason))

    async def answer_step(self, plan: str, step: str, text: str) -> None:
        """Answer a step's question. Raises `FAILED_PRECONDITION` unless it waits for an answer."""
        with _checking_arguments():
            request = plans.AnswerStep(plan, step, text)
        await self._ask(request)

    async def revise_step(self, plan: str, step: str, text: str) -> plans.Requeued:
        """Send feedback to the conversation of a step that is done, or that waits to land.

        The result is checked, and lands as a new commit. It does not wait for that.
        """
        with _checking_arguments():
            request = plans.ReviseStep(plan, step, text)
        return await self._ask(request)

    async def redo_step(self, plan: str, step: str, *, dependents: bool = False) -> plans.Requeued:
        """Have a step that has ended run again on the branch's tip. It does not wait for that."""
        return await self._ask(plans.RedoStep(plan, step, dependents))

    async def fetch_artifacts(
        self, plan: str, step: str, folder: str | os.PathLike[str]
    ) -> list[str]:
        """Write a finished step's artifacts into a folder, and return their paths in it, sorted.

        The folder is made if it is missing, and files of the same names are replaced. If this
        raises or is cancelled, the files that were written stay.
        """
        from .artifacts.unpack import unpack

        archives: set[str] = set()

        async def fetch(seq: int) -> artifacts.Chunk:
            chunk = await self._read(artifacts.ReadArtifacts(plan, step, seq))
            archives.add(chunk.archive_id)
            if len(archives) > 1:  # A plan that is continued may give the id to another step.
                raise CompassError(Code.ABORTED, f"step {step} has changed meanwhile; try again")
            return chunk

        root = Path(await trio.to_thread.run_sync(os.path.realpath, folder))
        return sorted((await unpack(fetch, root)).paths)

    async def _stay_linked(self, dial: Dial, task_status: trio.TaskStatus[None]) -> None:
        """Keep a link open. The first dial must work, and later ones are retried for a while."""
        patience = trio.CancelScope()

        async def serve(transport: Transport) -> None:
            patience.deadline = float("inf")
            link = Link(transport, api.CLIENT)
            link.adopt(self._calls)
            try:
                await link.serve(_expect_nothing)
            finally:
                patience.relative_deadline = _PATIENCE

        began = False
        try:
            with patience:
                try:
                    async with dial() as transport:
                        began = True
                        task_status.started()
                        await serve(transport)
                except LinkError as error:
                    if not began or isinstance(error, TokenRefused):
                        raise
                await redial(dial, serve)
            self._close(
                CompassError(Code.UNAVAILABLE, f"the server has been gone for {_PATIENCE} s")
            )
        except LinkError as error:
            code = Code.PERMISSION_DENIED if isinstance(error, TokenRefused) else Code.UNAVAILABLE
            if not began:
                raise CompassError(code, str(error)) from None
            self._close(CompassError(code, str(error)))

    def _close(self, why: CompassError) -> None:
        self._closed = self._closed or why
        self._calls.fail_all(why)


@contextmanager
def _checking_arguments() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CompassError(Code.INVALID_ARGUMENT, str(error)) from None


async def _expect_nothing(arrival: object) -> None:
    raise AssertionError("the client's role has no requests or signals, so none is decoded")


@asynccontextmanager
async def client_over(dial: Dial) -> AsyncIterator[Client]:
    """Give a client whose links `dial` opens. Raises `CompassError` if the first dial fails."""
    client = Client()
    try:
        async with open_service_nursery() as nursery:
            await nursery.start(client._stay_linked, dial)
            yield client
    finally:
        client._close(CompassError(Code.UNAVAILABLE, "the client is closed"))


@asynccontextmanager
async def open_client(
    url: str | None = None,
    token: str | None = None,
    *,
    state_dir: str | os.PathLike[str] | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    allow_insecure: bool = False,
) -> AsyncIterator[Client]:
    """Connect to a server. On its machine, the state folder supplies the URL and a token.

    `ca_file` holds the authorities to trust instead of the system's. Plain ws:// beyond loopback
    is refused without `allow_insecure`.
    """
    server = Destination(
        url=url,
        token=token,
        state_dir=discovery.default_state_dir() if state_dir is None else Path(state_dir),
        token_file=discovery.CLIENT_TOKEN,
        ca_file=None if ca_file is None else Path(ca_file),
        allow_insecure=allow_insecure,
    )
    await trio.to_thread.run_sync(server.find)  # Bad settings are not a server that is away.
    async with client_over(partial(server.dial, CLIENT_PATH)) as client:
        yield client
