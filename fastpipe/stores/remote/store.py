"""A store across a network: time-outs, retries, and errors free of credentials."""

import asyncio
import errno
import hashlib
import math
import random
import re
import time
import uuid
from asyncio import sleep
from collections.abc import Awaitable, Callable, Hashable, Mapping
from io import UnsupportedOperation
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.stores.base import Reply, Store, Wanted, join, too_long
from fastpipe.stores.remote.http import HttpTransport, as_sent, url_of
from fastpipe.stores.remote.redaction import scrub, without_credentials
from fastpipe.stores.remote.replies import HttpError, is_transient_status
from fastpipe.stores.remote.s3 import S3Transport
from fastpipe.stores.remote.transports import Transport
from fastpipe.support.arguments import whole_number
from fastpipe.support.parallel import Result

TIMEOUT_SECONDS = 20.0
RETRIES = 6
FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 10.0
_ARRAY_FILES = (".zarray", "zarr.json")
_STAMPED = (*_ARRAY_FILES, ".zip")
_TRUSTED_SECONDS = 1.0  # so that a sparse array does not cost two requests for each absent chunk
_JITTER = random.SystemRandom()  # the global generator is the user's, and ranks seed it alike
_TRANSPORTS = {"fsspec.implementations.http": HttpTransport, "s3fs.core": S3Transport}
# The query parameters of AWS, Google and Azure signed URLs, which change from run to run.
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eprstv]|spr|srt|sip|sk[a-z]+)=.*",
    re.IGNORECASE,
)
# S3 and Google send these with the status 400.
_BAD_TOKEN_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
# By name, since each comes from a library that may not be installed.
_TRANSIENT_FAULTS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "ConnectionError",
    "IncompleteReadError",
    "ClientResponseError",
}


class Connection:
    """An fsspec file system, with its time-out and retries. Many stores may share one."""

    def __init__(self, system: Any, retry_options: Mapping[str, float]) -> None:
        # Chosen by class, since other libraries and wrappers register the same protocols.
        modules = {base.__module__ for base in type(system).__mro__}
        kind = next((_TRANSPORTS[name] for name in modules & _TRANSPORTS.keys()), Transport)
        timeout = retry_options.get("timeout", TIMEOUT_SECONDS)
        self.transport = kind(type(system), system.storage_args, system.storage_options, timeout)
        self.retries = int(retry_options.get("retries", RETRIES))


def split_options(options: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, float]]:
    """The storage options that are fsspec's, and those that are ours."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
    theirs, ours = dict(options or {}), dict[str, float]()
    if "retries" in theirs:
        ours["retries"] = whole_number(theirs.pop("retries"), "retries in storage_options")
    if isinstance(theirs.get("timeout"), int | float):  # aiohttp's own kind passes through
        ours["timeout"] = theirs.pop("timeout")
        if not 0 < ours["timeout"] < math.inf:
            raise ValueError(f"timeout in storage_options must be above 0; got {ours['timeout']}")
    return theirs, ours


class RemoteStore(Store):
    is_remote = True

    def __init__(
        self, connection: Connection, root: str, url: str, spellings: Mapping[str, str] = {}
    ) -> None:
        """`root` is `url` as fsspec gives it. `spellings` has names as the user quoted them."""
        self._transport: Transport = connection.transport
        self._retries = connection.retries
        self._is_http = isinstance(self._transport, HttpTransport)
        self._root = as_sent(root) if self._is_http else root
        self._spellings, self.name = spellings, without_credentials(url).rstrip("/")
        self._stamps: dict[str, str] = {}  # of the metadata read so far; "" if the server gave none
        self._opened_at = time.time()
        self._confirmed: dict[str, float] = {}  # when each array was last seen to exist

    async def get(self, key: str, wanted: Wanted) -> Reply | None:
        reply = await self._retrying(self._transport.get, self._path(key), wanted)
        if reply is None:
            if key[-1:].isdigit():
                await self._check_array_remains(key)
        elif len(reply.data) > wanted.length:
            raise too_long(wanted.length)
        elif key.endswith(_STAMPED):
            self._stamps[key] = reply.stamp or self._stamps.get(key, "")
        return reply

    async def stamp(self, key: str, since: float) -> str | None:
        return await self._retrying(self._transport.stamp, self._path(key), since)

    def children(self, path: str) -> list[str]:
        return self.wait(self._retrying(self._transport.list, self._path(path)))

    def address(self, key: str) -> Hashable:
        return self._transport, self._path(key)

    def identity(self, key: str) -> str:
        if not self._stamps.get(key):  # with no stamp, nothing would show a later change
            self._stamps[key] = self.wait(self.stamp(key, self._opened_at)) or uuid.uuid4().hex
        options = self._transport.options
        endpoint = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get(
            "endpoint_url"
        )
        identity = f"{without_credentials(str(endpoint))} {self.name} {self._stamps[key]}"
        query = self._root.partition("?")[2].split("&")
        if choosing := [part for part in query if part and not _SIGNING.fullmatch(part)]:
            identity += f" {hashlib.sha256(repr(choosing).encode()).hexdigest()}"
        return identity

    def _path(self, key: str) -> str:
        if self._is_http:
            return url_of(self._root, key, self._spellings)
        return join(self._root.rstrip("/") or self._root, key)

    async def _check_array_remains(self, chunk_key: str) -> None:
        """Raise if the chunk's array is gone, whose chunks would otherwise read as fill values."""
        parts = chunk_key.split("/")
        folders = ("/".join(parts[:depth]) for depth in reversed(range(len(parts))))
        nearest = (join(folder, name) for folder in folders for name in _ARRAY_FILES)
        if (key := next((key for key in nearest if key in self._stamps), None)) is None:
            return
        async with self.lock("presence", key):
            if abs(time.time() - self._confirmed.get(key, 0)) >= _TRUSTED_SECONDS:
                if await self.get(key, Wanted(0, 1)) is None:
                    raise OSError(errno.ENOENT, "the array has been deleted or moved")
                self._confirmed[key] = time.time()

    async def _retrying(self, attempt: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        tries = 0
        while True:
            tries += 1
            try:
                return await attempt(*arguments)
            except (StoreError, MemoryError, ImportError):
                raise
            except Exception as error:
                if tries > self._retries or not _is_transient(error):
                    failure = self._failure(error, tries)
                    break
                wait = FIRST_WAIT_SECONDS * 2 ** min(tries - 1, 10) * _JITTER.uniform(0.5, 1)
                wait = max(wait, getattr(error, "retry_after", 0))
            await sleep(min(wait, _LONGEST_WAIT_SECONDS))
        raise failure  # outside `except`, or it would chain to an error that quotes credentials

    def _failure(self, error: Exception, tries: int) -> OSError:
        is_ours = isinstance(error, HttpError | UnsupportedOperation)
        text = str(error) if is_ours else f"{type(error).__name__}: {error}"
        url = self._root if "://" in self._root else ""  # a bucket's path is no secret
        text = scrub(text, [url, self._transport.options]).rstrip(": ")
        if tries > 1:
            text += f" (tried {tries} times)"
        if _is_denial(error):
            return PermissionError(
                errno.EACCES, f"{text}; check the credentials in storage_options"
            )
        if (
            isinstance(error, TimeoutError | asyncio.TimeoutError)
            or "Timeout" in type(error).__name__
        ):
            return TimeoutError(errno.ETIMEDOUT, f"timed out: {text}")
        if isinstance(error, HttpError) and error.status == 404:
            return FileNotFoundError(errno.ENOENT, text)
        return OSError(
            errno.ENOTSUP if isinstance(error, UnsupportedOperation) else errno.EIO, text
        )


def _status(error: BaseException) -> int:
    """The HTTP status in an error, wherever its library keeps it; or 0."""
    holders = (error, getattr(error, "response", None))
    names = ("status", "status_code", "code")
    found = (getattr(holder, name, None) for holder in holders for name in names)
    return next((status for status in found if isinstance(status, int)), 0)


def _is_denial(error: Exception) -> bool:
    if isinstance(error, HttpError) and error.reason in _BAD_TOKEN_CODES:
        return True
    is_from_gcsfs = str(error).startswith("Forbidden")
    is_denied = isinstance(error, PermissionError) or _status(error) in (401, 403) or is_from_gcsfs
    return is_denied and not _is_transient(error)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, HttpError):
        return error.is_transient
    if is_transient_status(_status(error)):
        return True
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & {"ClientSSLError", "SSLError"}:  # a retry will not fix a certificate
        return False
    if names & _TRANSIENT_FAULTS or isinstance(error, TimeoutError | asyncio.TimeoutError):
        return True
    return error.__cause__ is not None and _is_transient(error.__cause__)
