"""The tool `ask_person`. It needs no link, since the question travels in the turn's `turn_end`."""

from typing import Annotated

from ...protocol.errors import Code, CompassError
from ...protocol.fields import Text
from ...protocol.peers import QUESTION_FIELD
from ...protocol.plans import MAX_OPTION_BYTES, MAX_OPTIONS, MAX_QUESTION_BYTES
from .mcp import Argument, Json, Tool
from .turns import TurnTracker

_Question = Annotated[str, Text(f"at most {MAX_QUESTION_BYTES} bytes", None, MAX_QUESTION_BYTES)]
_Option = Annotated[str, Text(f"at most {MAX_OPTION_BYTES} bytes", None, MAX_OPTION_BYTES)]


class Questions:
    """Takes one question in each turn."""

    def __init__(self, turns: TurnTracker) -> None:
        self._turns = turns

    def tools(self) -> list[Tool]:
        options = {"type": "array", "items": {"type": "string"}, "maxItems": MAX_OPTIONS}
        arguments = {
            "question": Argument(_Question, {"type": "string", "description": "Keep it short."}),
            "options": Argument(
                tuple[_Option, ...], options | {"description": "Answers to suggest."}, False
            ),
        }
        description = (
            "Ask the person who runs this plan, if you cannot go on without their decision. This"
            " returns at once, without the answer. Then end your turn. Your files are kept, and the"
            " answer comes as your next prompt, perhaps hours later. You may ask once in a turn."
        )
        return [Tool(self.ask_person, description, arguments)]

    async def ask_person(self, question: str, options: tuple[str, ...] = ()) -> Json:
        if not question.strip():
            raise CompassError(Code.INVALID_ARGUMENT, "the question is empty")
        if len(options) > MAX_OPTIONS:
            raise CompassError(Code.INVALID_ARGUMENT, f"give at most {MAX_OPTIONS} options")
        if (turn := self._turns.turn) is None:
            raise CompassError(Code.FAILED_PRECONDITION, "you can ask only during a turn")
        asked = {"text": question, "options": list(options)}
        if turn.extra.setdefault(QUESTION_FIELD, asked) != asked:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                "you have already asked a question, and this one is not sent; end your turn, and"
                " ask it once you have the first answer",
            )
        return {"next": "End your turn now. The answer will be in your next prompt."}
