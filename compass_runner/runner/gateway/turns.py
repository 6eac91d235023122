"""Tells a gateway which turn is running, so that what happens in it is recorded with that turn."""

from ...agents.interface import Conversation, Outcome, Recorder, Turn


class TurnTracker:
    """Stands in for the agent's `conversation`, which is set once the agent has been launched."""

    conversation: Conversation

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.turn: Turn | None = None

    async def take_turn(self, turn: Turn) -> Outcome:
        self.turn = turn
        try:
            return await self.conversation.take_turn(turn)
        finally:
            self.turn = None

    def record_call(self, tool: str, error: str | None) -> None:
        """Record a finished call. It also shows that an agent which only waits has not stalled."""
        about = {"turn_id": self.turn and self.turn.id, "error": error and error[:2000]}
        fields = {name: value for name, value in about.items() if value}
        self.recorder.record("gateway_call", checkpoint=False, tool=tool, **fields)
