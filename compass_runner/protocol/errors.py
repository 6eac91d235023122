"""The one error that crosses the wire."""

import enum


class Code(enum.StrEnum):
    """Why a command or call was refused."""

    ALREADY_RUNNING = "ALREADY_RUNNING"
    NOT_FOUND = "NOT_FOUND"
    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    FAILED_PRECONDITION = "FAILED_PRECONDITION"
    RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    UNAVAILABLE = "UNAVAILABLE"
    ABORTED = "ABORTED"
    UNIMPLEMENTED = "UNIMPLEMENTED"
    INTERNAL = "INTERNAL"

    @property
    def transient(self) -> bool:
        """Whether the same request, sent again later, may succeed."""
        return self in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED)


class CompassError(Exception):
    """A refusal: a `code` for programs, and a `message` that gives people the cause and fix."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
