"""TLS for both ends. The functions that read files block."""

import hashlib
import re
import ssl
from functools import cache
from pathlib import Path
from typing import NoReturn

import trio
from attrs import frozen

from ..protocol.errors import Code, CompassError
from .errors import DialFailed

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_MAX_FILE_BYTES = 2**22
# These are OpenSSL's X509_V_ERR_ numbers.
_OUT_OF_DATE, _WRONG_NAME = (9, 10), (62, 64)


@frozen
class Certificate:
    """A server's certificate, as a context to serve with and the SHA-256 that identifies it."""

    context: ssl.SSLContext
    fingerprint: str


def load_certificate(chain: Path, key: Path | None) -> Certificate:
    """Load a server's certificate. With no `key`, the chain's file must hold the key too.

    Raises `INVALID_ARGUMENT`, with the fix, for files that cannot be used.
    """
    key = key or chain
    found = _CERTIFICATE.search(_read(chain, "--tls-cert"))
    if found is None:
        raise _bad(f"{chain} holds no PEM certificate; --tls-cert takes the chain, leaf first")
    if "PRIVATE KEY-----" not in _read(key, "--tls-key"):
        raise _bad(f"{key} holds no PEM private key; name the file that does with --tls-key")

    def refuse_to_prompt() -> NoReturn:
        raise _bad(f"the key in {key} has a passphrase; remove it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(chain, key, refuse_to_prompt)
        return Certificate(context, _fingerprint(ssl.PEM_cert_to_DER_cert(found[0])))
    except (OSError, ValueError) as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise _bad(
                f"the key in {key} does not belong to the first certificate in {chain};"
                " check --tls-key, and put the server's own certificate first"
            ) from None
        raise _bad(
            f"cannot use {chain} with {key} ({reason or 'damaged PEM'});"
            " check them with `openssl x509` and `openssl pkey`"
        ) from None


def trusting(ca_file: Path) -> ssl.SSLContext:
    """Return a client's context that trusts the authorities in this file, and no others.

    Raises `INVALID_ARGUMENT` if the file cannot be read or holds no certificate.
    """
    certificates = "\n".join(_CERTIFICATE.findall(_read(ca_file, "--ca-file")))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The file may hold an intermediate authority, or the server's own certificate.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError):
        raise _bad(
            f"{ca_file} holds no usable PEM certificate;"
            " --ca-file takes that of the authority that signed the server's"
        ) from None
    return context


async def start(
    stream: trio.abc.Stream, host: str | None, context: ssl.SSLContext | None = None
) -> trio.SSLStream[trio.abc.Stream]:
    """Do the TLS handshake as a client. By default, the system's authorities are trusted.

    Raises `trio.BrokenResourceError` if it fails. The caller sets the deadline.
    """
    context = context or await trio.to_thread.run_sync(_system_context, abandon_on_cancel=True)
    secured = trio.SSLStream(stream, context, server_hostname=host, https_compatible=True)
    await secured.do_handshake()
    return secured


async def start_pinned(stream: trio.abc.Stream, fingerprint: str) -> trio.abc.Stream:
    """Do the TLS handshake, and accept only this certificate, whatever its names and signer.

    Raises `DialFailed` if the server has another.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    secured = await start(stream, None, context)
    if _fingerprint(secured.getpeercert(binary_form=True) or b"") != fingerprint:
        raise DialFailed("its certificate is not that of the state folder's server")
    return secured


def explain_bad_certificate(error: ssl.SSLCertVerificationError) -> str:
    """Say why a certificate was refused, and what to do about it."""
    detail = error.verify_message.rstrip(".")
    if error.verify_code in _WRONG_NAME:
        return f"its certificate is for another name ({detail}); dial a name that it lists"
    if error.verify_code in _OUT_OF_DATE:
        return f"its {detail}; renew it, or check this machine's clock"
    return f"its certificate is not trusted ({detail}); name its authority with --ca-file"


@cache
def _system_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()


def _read(path: Path, flag: str) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_FILE_BYTES).decode("ascii", "ignore")
    except OSError as error:
        raise _bad(f"cannot read {path}: {error.strerror}; check {flag}") from None


def _bad(message: str) -> CompassError:
    return CompassError(Code.INVALID_ARGUMENT, message)
