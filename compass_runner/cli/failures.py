"""Turns every error into one message and an exit code: 1 for failed work, 2 for bad input."""

import io
import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import click

from ..link.errors import LinkError, Replaced
from ..protocol.errors import Code, CompassError, first_of
from .log import format_line
from .output import STDERR, escape_controls, write

log = logging.getLogger(__name__)


class Failed(Exception):
    """The work did not succeed. The message says how."""


class Refused(click.ClickException):
    """The input is bad, in a way that printing the command's usage would not explain."""

    exit_code = 2


class Interrupted(Exception):
    """A signal stopped the work before it was done."""


@contextmanager
def reported(settings: Mapping[str, object]) -> Iterator[None]:
    """Print any error from the block to stderr, and raise `SystemExit` with its exit code."""
    try:
        yield
    except click.ClickException as error:
        error.show(shown := io.StringIO())
        with suppress(OSError):
            write(STDERR, escape_controls(shown.getvalue()))
        raise SystemExit(error.exit_code) from None
    except click.exceptions.Exit:
        raise
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        cause = first_of(error)
        with suppress(OSError):
            if log.isEnabledFor(logging.DEBUG):
                write(STDERR, "".join(traceback.format_exception(error)))
            if not isinstance(cause, BrokenPipeError):  # That is normal after `| head`.
                write(STDERR, format_line(settings, "Error", _explain(cause)))
        bad_input = isinstance(cause, CompassError) and cause.code == Code.INVALID_ARGUMENT
        raise SystemExit(2 if bad_input else 1) from None


def _explain(error: BaseException) -> str:
    match error:
        case CompassError():
            return error.message
        case Replaced():
            return f"{error}; give each runner an id and a token of its own"
        case Failed() | LinkError():
            return str(error)
        case Interrupted() | KeyboardInterrupt() | click.Abort():
            return "interrupted"
        case OSError(filename=None):
            return error.strerror or str(error)
        case OSError():
            return f"cannot use {error.filename}: {error.strerror}"
    return f"unexpected {error!r}; this is a bug, and -vv shows where"
