"""One ACP session with one process: open it, take turns, and answer the agent's requests."""

import trio

from ...engines.interface import Process
from ...protocol.errors import Code, CompassError
from ..interface import MODEL_VARIABLE, AgentContext, Outcome, Turn
from ..retry_times import current_time
from . import gateway, models, policy
from .failures import Failure, FailureMonitor
from .rpc import METHOD_NOT_FOUND, Call, RpcEndpoint, RpcError
from .shapes import Json, as_object, as_text
from .updates import UpdateRecorder
from .wire import AgentPipes

VERSION = 1
RESTORE_SECONDS = 30
# An agent may go on replaying after it has answered `session/load`.
_QUIET_SECONDS = 0.25
# Codex ends its turn at a denial, and is then told to go on, this many times at most.
_MAX_CONTINUATIONS = 10
_CONTINUE = (
    "Your last request was denied by a fixed policy, and no person is here to allow it. Do not ask"
    " for it again. Finish the task without it, and say what you could not do."
)
_PREFACE = (
    "This conversation began earlier, and your own record of it is gone. Its transcript follows"
    "{cut}. It is context: do not repeat its work. The new request comes after it."
)


class Unrestorable(Exception):
    """Restoring the agent's own state hung or killed it, so this process cannot be used."""


class AcpConversation:
    """The `Conversation` with an agent that speaks ACP."""

    def __init__(
        self,
        context: AgentContext,
        process: Process,
        allow_commands: bool,
        login_hint: str,
        has_model: bool,
    ) -> None:
        self._context = context
        self._allow_commands = allow_commands
        self._login_hint = login_hint
        self._model = context.env.get(MODEL_VARIABLE)
        # This is true if the process was given its model in a variable that it reads.
        self._has_model = has_model
        self._cwd = str(context.container.paths.workspace)
        self.updates = UpdateRecorder(context.recorder)
        self._rpc = RpcEndpoint(self._on_notification, self.updates.log_stdout)
        self.pipes = AgentPipes(process, self._rpc, context.recorder, self._on_stderr)
        # The agent's own version, if it gives one.
        self.version = ""
        self._id = ""
        self._servers: list[Json] = []
        # The history goes with each prompt, until one that carried it has been answered.
        self._unsent_history: list[Json] = []
        # These three are about the newest prompt.
        self._cancelled = False
        self._denied = False
        self._monitor = FailureMonitor()

    async def open(self, unusable: str | None, auth_method: str | None) -> None:
        """Begin or restore the session. `unusable` says why not to try the agent's own state.

        Raises `ModelRefused` if it cannot run the session's model.
        """
        offers = {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
        initialized = await self._ask(
            "initialize", protocolVersion=VERSION, clientCapabilities=offers
        )
        if initialized.get("protocolVersion") != VERSION:
            theirs = self.updates.clip(initialized.get("protocolVersion"), 50)
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"the agent speaks version {theirs} of ACP; install one that speaks {VERSION}",
            )
        version = as_text(as_object(initialized.get("agentInfo")).get("version"))
        self.version = self.updates.clip(version, 50)
        if auth_method:
            await self._authenticate(auth_method)
        capabilities = as_object(initialized.get("agentCapabilities"))
        self._offer_gateway(capabilities)
        if (unusable := unusable or await self._restore(capabilities)) is None:
            return
        made = await self._ask("session/new", cwd=self._cwd, mcpServers=self._servers)
        self._id = as_text(made.get("sessionId"))
        if not 0 < len(self._id) <= 1024:
            raise CompassError(Code.FAILED_PRECONDITION, "the agent gave no usable session id")
        await self._select_model(made)
        history = self._context.history
        if not (text := history.text()):
            self.updates.record("agent_session", how="new")
            return
        block: Json = {"type": "text", "text": f"<transcript>\n{text}\n</transcript>"}
        if as_object(capabilities.get("promptCapabilities")).get("embeddedContext"):
            resource = {"uri": "compass://history", "mimeType": "text/plain", "text": text}
            block = {"type": "resource", "resource": resource}
        preface = _PREFACE.format(cut=", without its oldest part" if history.shortened else "")
        self._unsent_history = [{"type": "text", "text": preface}, block]
        size = {"characters": len(text), "shortened": history.shortened}
        self.updates.record("agent_session", how="history", reason=unusable, **size)

    def _offer_gateway(self, capabilities: Json) -> None:
        if not (server := gateway.as_mcp_server(self._context.env)):
            return
        if as_object(capabilities.get("mcpCapabilities")).get("http"):
            self._servers = [server]
        else:
            self.updates.record("notice", message=gateway.NOT_OFFERED)

    async def _authenticate(self, method: str) -> None:
        try:
            await self._ask("authenticate", methodId=method)
        except RpcError as error:
            # It may have another login. If not, it will refuse to open a session.
            said = self.updates.clip(str(error), 500)
            self.updates.record("notice", message=f"the agent did not log in by {method}: {said}")

    async def _restore(self, capabilities: Json) -> str | None:
        """Continue from the agent's own state, or return why that is not possible."""
        history = self._context.history
        if history.agent_session is None:
            return "the agent has no state of its own for this conversation"
        if history.cwd != self._cwd:
            return "the workspace has another path"
        if as_object(capabilities.get("sessionCapabilities")).get("resume") not in (None, False):
            how = "resume"
        elif capabilities.get("loadSession"):
            how = "load"
        else:
            return "the agent cannot restore sessions"
        self.updates.replaying, self.updates.total_cost = how == "load", history.cost
        try:
            with trio.fail_after(RESTORE_SECONDS):
                name = history.agent_session
                restored = await self._ask(
                    f"session/{how}", sessionId=name, cwd=self._cwd, mcpServers=self._servers
                )
                heard = -1
                while self.updates.replaying and heard != self.updates.replayed:
                    heard = self.updates.replayed
                    await trio.sleep(_QUIET_SECONDS)
        except RpcError as error:
            self.updates.replaying, self.updates.total_cost = False, 0.0
            return f"the agent refused session/{how}: {self.updates.clip(str(error), 500)}"
        except trio.TooSlowError:
            raise Unrestorable(f"session/{how} took over {RESTORE_SECONDS} s") from None
        except CompassError as error:
            raise Unrestorable(f"during session/{how}, {error.message}") from None
        if self._model and not (self._has_model or models.find_offer(restored)):
            self.updates.replaying, self.updates.total_cost = False, 0.0
            return f"the agent offers no choice of model after session/{how}"
        self._id = name
        await self._select_model(restored)
        self.updates.record("agent_session", how=how)
        return None

    async def _select_model(self, session: Json) -> None:
        offer = models.find_offer(session)
        if self._model and (offer or not self._has_model):
            await models.select(self._rpc, self._id, offer, self._model)

    async def _ask(self, method: str, **params: object) -> Json:
        return await self._rpc.call(method, params).answer()

    async def take_turn(self, turn: Turn) -> Outcome:
        """Send a prompt. If cancelled, ask the agent to stop, and wait up to the grace for that."""
        self.updates.begin(turn)
        try:
            answer = await self._prompt(turn.text)
            for _ in range(_MAX_CONTINUATIONS):
                if not (self._denied and answer == "cancelled"):
                    break
                self.updates.record("notice", message="the agent stopped at a denial, and goes on")
                answer = await self._prompt(_CONTINUE)
        finally:
            self.updates.end()
        if isinstance(answer, Failure):
            return self._failed(answer)
        return Outcome(self.updates.clip(answer, 64), extra=turn.extra)

    async def _prompt(self, text: str) -> str | Failure:
        """Send one prompt, and return the agent's stop reason or how it failed."""
        prompt = [*self._unsent_history, {"type": "text", "text": text}]
        call = self._rpc.call("session/prompt", {"sessionId": self._id, "prompt": prompt})
        self._cancelled = self._denied = False
        self._monitor = FailureMonitor()
        if not self._unsent_history:
            self._record_state()
        try:
            with self._monitor.retry_limit:
                await self._wait_or_cancel(call)
        except RpcError as error:
            return Failure.from_error(error)
        finally:
            self.updates.add_tokens(call.result)
        if self._monitor.retry_limit.cancelled_caught:
            return self._monitor.endless_retry()
        if self._unsent_history:
            self._unsent_history = []
            self._record_state()
        reason = as_text(call.result.get("stopReason"))
        return self._monitor.hidden_failure() or reason or Failure("the agent gave no stop reason")

    async def _wait_or_cancel(self, call: Call) -> None:
        try:
            await call.answer()
        except trio.Cancelled:
            # Its own stop reason is ignored: Gemini calls an interrupted turn `end_turn`.
            await self._cancel(call)
            raise

    def _record_state(self) -> None:
        # Every turn records this, since a checkpoint hides the entries before it.
        self.updates.record("agent_state", id=self._id, cwd=self._cwd)

    def _failed(self, failure: Failure) -> Outcome:
        # An agent gives a time of day in its own zone, which in an image is UTC.
        in_image = self._cwd != str(self._context.container.workspace)
        refusal = self._monitor.explain(failure, current_time(in_utc=in_image))
        message = self.updates.clip(failure.text, 2000)
        if refusal and refusal.cause == "auth" and self._login_hint:
            message = f"{message.rstrip('.')}; {self._login_hint}"
        return Outcome("error", None, message, refusal.as_fields() if refusal else {})

    def _on_notification(self, method: str, params: Json) -> None:
        self._monitor.read_update(as_object(params.get("update")))
        self.updates.notification(method, params)

    def _on_stderr(self, text: str) -> None:
        self._monitor.read_log(text)

    async def _cancel(self, call: Call) -> None:
        self._cancelled = True
        if call.done.is_set():
            return
        self._rpc.send(method="session/cancel", params={"sessionId": self._id})
        grace = self._context.grace
        self.pipes.ignore_full_spool(True)
        with trio.move_on_after(grace, shield=True):
            await call.done.wait()
        self.pipes.ignore_full_spool(False)
        if not call.done.is_set():
            problem = f"the agent ignored a cancel for {grace:g} s and was ended"
            self._rpc.fail(CompassError(Code.INTERNAL, f"{problem}; reload the session"))

    async def watch(self) -> None:
        """Wait until the agent has exited or failed, and raise why, unless it is being stopped."""
        await self._rpc.failed.wait()
        if self._rpc.failure is not None and not self._context.stopping:
            raise self._rpc.failure

    async def answer_requests(self) -> None:
        """Answer the agent's requests one at a time, until cancelled."""
        while True:
            request = await self._rpc.next_request()
            if request["method"] == "session/request_permission":
                outcome = await self._decide(as_object(request.get("params")))
                self._rpc.send(id=request["id"], result={"outcome": outcome})
            else:
                error = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
                self._rpc.send(id=request["id"], error=error)

    async def _decide(self, params: Json) -> Json:
        tool = self.updates.tool(as_object(params.get("toolCall")))
        if self._allow_commands:
            reason, kinds = None, ["allow_once", "allow_always"]
        elif self._servers and gateway.is_its_tool(params, tool):
            reason, kinds = None, ["allow_once"]
        else:
            # After `allow_always` it would not ask about the next path.
            reason = await policy.objection(tool, self._context.container)
            kinds = ["allow_once"]
        if self._cancelled:
            self.updates.decision(tool, "cancelled", None)
            return {"outcome": "cancelled"}
        option = None if reason else policy.choose(params.get("options"), kinds)
        if option is not None:
            self.updates.decision(tool, "allowed", None)
        else:
            self._denied = True
            self.updates.decision(tool, "denied", reason or "it offered no way to allow it once")
            option = policy.choose(params.get("options"), ["reject_once", "reject_always"])
        if option is None:
            return {"outcome": "cancelled"}
        return {"outcome": "selected", "optionId": option}
