"""Every way in which a link, the connection between two of our ends, can fail or fail to begin."""


class LinkError(Exception):
    """A link could not be made, or ended other than by a clean close.

    Catch this to handle all of the errors below. A runner or a client that reconnects by itself
    retries after each of them, apart from `TokenRefused` and `Replaced`.
    """


class DialFailed(LinkError):
    """The server could not be reached, or did not accept a websocket.

    The message names the step that failed: TCP, the proxy, TLS or the upgrade. Try again if the
    server may be starting or restarting. Otherwise check the URL and the certificate.
    """


class TokenRefused(LinkError):
    """The server refused the token when dialled, or revoked it while the link was open.

    Trying again will not help. Make a new token with `compass-runner token create`, and check that
    it is of the right kind, runner or client. A refusal by a proxy is a `DialFailed` instead.
    """


class SendFailed(LinkError):
    """A send broke, was cancelled halfway, was too large, or made no progress for too long.

    The peer may have received any part of it, so this link cannot be used again. Connect anew, and
    repeat unanswered requests with the same ids.
    """


class ConnectionLost(LinkError):
    """The connection broke, or was closed with a code other than 1000 or 1001.

    The message gives the close code and reason, if there were any. Connect again.
    """


class PeerSilent(LinkError):
    """The peer did not answer in time: nothing came after several pings, or a vital call timed out.

    Usually the network has dropped the connection without notice, or the peer is suspended or
    overloaded. Connect again.
    """


class Overloaded(LinkError):
    """The peer had too many requests unanswered at once, or left too many frames unread.

    The link is dropped to keep memory bounded. Connect again. If it recurs, make the peer read
    while it sends, and keep fewer requests outstanding.
    """


class Replaced(LinkError):
    """Another process has enrolled under this runner's id, and the server now uses that one.

    Do not connect again, or the two would keep displacing each other. Stop one of them, or give
    each runner an id and a token of its own.
    """
