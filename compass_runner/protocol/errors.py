"""The one error that crosses the wire."""

import enum
import errno
import logging
import re

log = logging.getLogger(__name__)

_EXHAUSTED = {
    errno.ENOSPC: "the disk is full; free some space",
    errno.EDQUOT: "the disk quota is used up; free some space",
    errno.EFBIG: "the disk will not let a file grow; raise `ulimit -f`",
    errno.EMFILE: "too many files are open; raise `ulimit -n`",
    errno.ENFILE: "too many files are open on this machine; raise `fs.file-max` and `ulimit -n`",
    errno.EAGAIN: "too many processes are running; raise `ulimit -u`",
    errno.ENOMEM: "memory has run out",
}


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
    # Only a request that has `holds` gets this.
    WORK_MISSING = "WORK_MISSING"

    @property
    def transient(self) -> bool:
        """Whether the same request, sent again later, may succeed."""
        return self in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED)


class CompassError(Exception):
    """A request was refused. `code` is for programs, and `message` gives the cause and the fix."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def copy(self) -> "CompassError":
        """Return the same refusal as a new object, with no traceback."""
        return CompassError(self.code, self.message)


def first_of(error: BaseException) -> BaseException:
    """Return a group's first exception, however deeply nested, or else the error itself."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _errno(error: BaseException) -> int:
    """Return the number of an `OSError`, or else 0."""
    return (error.errno or 0) if isinstance(error, OSError) else 0


def lacks_descriptors(error: BaseException) -> bool:
    """Return whether this error only means that no file descriptor was free at that moment."""
    return _errno(error) in (errno.EMFILE, errno.ENFILE)


def code_of_failure(output: str) -> Code:
    """Return the code for a program that failed with this output, such as git or Podman.

    A program that reaches its own `ulimit -n` would do so again, so that is not transient.
    """
    passing = re.search("no space left on device|too many open files in system", output, re.I)
    return Code.RESOURCE_EXHAUSTED if passing else Code.FAILED_PRECONDITION


def as_refusal(error: BaseException, doing: str) -> CompassError:
    """Turn any exception into an error that can be sent. One that points to a bug is logged.

    `doing` names the work that failed. The result is always a new object, with no traceback to keep
    stack frames alive.
    """
    cause = first_of(error)
    if isinstance(cause, CompassError):
        return cause.copy()
    if shortage := _EXHAUSTED.get(_errno(cause)):
        # Which file found no descriptor is chance, and would make each retry look like news.
        detail = "" if lacks_descriptors(cause) else f" ({cause!s:.500})"
        return CompassError(Code.RESOURCE_EXHAUSTED, f"{doing}: {shortage}{detail}")
    if not isinstance(cause, OSError):
        log.error("%s failed", doing, exc_info=error)
    return CompassError(Code.INTERNAL, f"{doing} failed: {type(cause).__name__}: {cause}")
