"""Every way in which a link can end badly, or fail to begin."""


class LinkError(Exception):
    """A link ended other than by a clean close, or could not be made."""


class DialFailed(LinkError):
    """The server was not reached, or did not upgrade. Trying again may help."""


class TokenRefused(LinkError):
    """The server itself, not a proxy, refused the token. Trying again will not help."""


class SendFailed(LinkError):
    """A send failed or made no progress, so the stream can no longer be trusted."""


class ConnectionLost(LinkError):
    """The connection broke, or was closed with a code other than 1000 or 1001."""


class PeerSilent(LinkError):
    """An answer that the link cannot do without, such as a pong, did not come in time."""


class Overloaded(LinkError):
    """The peer went past a limit on what it may have outstanding."""


class Replaced(LinkError):
    """Another process enrolled under this runner's id."""
