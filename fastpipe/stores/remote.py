"""A store across a network: time-outs, retries, and errors free of credentials."""

import asyncio
import errno
import math
import random
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fastpipe.errors import StoreError
from fastpipe.stores.base import Store, join, too_long
from fastpipe.stores.http import HttpTransport, url_of
from fastpipe.stores.redaction import scrub, without_credentials
from fastpipe.stores.s3 import S3Transport
from fastpipe.stores.transports import Refusal, Reply, Transport, Wanted
from fastpipe.support.arguments import whole_number

Result = TypeVar("Result")

TIMEOUT_SECONDS = 20.0
RETRIES = 6
FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 10.0
_ARRAY_FILES = (".zarray", "zarr.json")
_STAMPED = (*_ARRAY_FILES, ".zip")
_TRUSTED_SECONDS = 1.0  # so that a sparse array does not cost two requests for each absent chunk
_JITTER = random.SystemRandom()  # the global generator is the user's, and ranks seed it alike
# By name, since each comes from a library that may not be installed.
_PASSING_FAULTS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "ConnectionError",
    "IncompleteReadError",
    "ClientResponseError",
}


class Connection:
    """A file system and the patience to show it. Any number of stores may share one."""

    def __init__(self, system: Any, patience: Mapping[str, float]) -> None:
        protocols = {system.protocol} if isinstance(system.protocol, str) else {*system.protocol}
        kind = (
            HttpTransport
            if "http" in protocols
            else S3Transport
            if "s3" in protocols
            else Transport
        )
        timeout = patience.get("timeout", TIMEOUT_SECONDS)
        self.transport = kind(type(system), system.storage_args, system.storage_options, timeout)
        self.retries = int(patience.get("retries", RETRIES))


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

    def __init__(self, connection: Connection, root: str, url: str) -> None:
        """`root` is the file system's own spelling of `url`."""
        self._transport, self._retries = connection.transport, connection.retries
        self._root, self.name = root, without_credentials(url).rstrip("/")
        self._stamps: dict[str, str] = {}  # of the metadata read so far; "" if the server gave none
        self._confirmed: dict[str, float] = {}  # when that metadata last vouched for an absence

    def read(self, key: str, limit: int) -> memoryview | None:
        reply = self._get(key, Wanted(None, limit))
        if reply and len(reply.data) > limit:
            raise too_long(limit)
        return reply.data if reply else None

    def read_range(self, key: str, start: int, length: int) -> memoryview | None:
        reply = self._get(key, Wanted(start, max(1, length)))
        return reply.data[:length] if reply else None

    def read_end(self, key: str, length: int) -> tuple[memoryview, int | None] | None:
        reply = self._get(key, Wanted(-1, length))
        return (reply.data, reply.size) if reply else None

    def children(self, path: str) -> list[str]:
        return self._persist(lambda: self._transport.list(self._path(path)))

    def identity(self, key: str) -> str:
        if not self._stamps.get(key):
            self._stamps[key] = self._stamp(key)
        options = self._transport.options
        endpoint = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get(
            "endpoint_url"
        )
        return f"{without_credentials(str(endpoint))} {self.name} {self._stamps[key]}"

    def _stamp(self, key: str) -> str:
        if type(self._transport) is Transport:
            return str(self._persist(lambda: self._transport.file_system.ukey(self._path(key))))
        reply = self._get(key, Wanted(0, 1))
        return (reply and reply.stamp) or uuid.uuid4().hex  # nothing would show a later change

    def _path(self, key: str) -> str:
        if isinstance(self._transport, HttpTransport):
            return url_of(self._root, key)
        return join(self._root.rstrip("/") or self._root, key)

    def _get(self, key: str, wanted: Wanted) -> Reply | None:
        reply = self._persist(lambda: self._transport.get(self._path(key), wanted))
        if reply and key.endswith(_STAMPED):
            self._stamps[key] = reply.stamp or self._stamps.get(key, "")
        elif reply is None and key[-1:].isdigit():
            self._check_array_remains(key)
        return reply

    def _check_array_remains(self, chunk_key: str) -> None:
        """Every chunk of a deleted array is "not found" too."""
        parts = chunk_key.split("/")
        folders = ("/".join(parts[:depth]) for depth in reversed(range(len(parts))))
        nearest = (join(folder, name) for folder in folders for name in _ARRAY_FILES)
        key = next((key for key in nearest if key in self._stamps), None)
        if key is None or abs(time.time() - self._confirmed.get(key, 0)) < _TRUSTED_SECONDS:
            return
        if self._get(key, Wanted(0, 1)) is None:
            raise OSError(errno.ENOENT, "the array has been deleted or moved")
        self._confirmed[key] = time.time()

    def _persist(self, attempt: Callable[[], Result]) -> Result:
        tries = 0
        while True:
            tries += 1
            try:
                return attempt()
            except (StoreError, MemoryError, ImportError):
                raise
            except Exception as error:
                if tries > self._retries or not _may_pass(error):
                    failure = self._failure(error, tries)
                    break
                wait = FIRST_WAIT_SECONDS * 2 ** min(tries - 1, 10) * _JITTER.uniform(0.5, 1)
                wait = max(wait, getattr(error, "retry_after", 0))
            time.sleep(min(wait, _LONGEST_WAIT_SECONDS))
        raise failure  # out here, so that it is not chained to one that quotes credentials

    def _failure(self, error: Exception, tries: int) -> OSError:
        text = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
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
        if isinstance(error, Refusal) and error.status == 404:
            return FileNotFoundError(errno.ENOENT, text)
        return OSError(errno.EIO, text)


def _is_denial(error: Exception) -> bool:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    is_from_gcsfs = str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or status in (401, 403) or is_from_gcsfs


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, Refusal):
        return error.status in (408, 429) or (error.status >= 500 and error.status != 501)
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & {"ClientSSLError", "SSLError"}:  # a certificate will not mend by waiting
        return False
    if names & _PASSING_FAULTS or isinstance(error, TimeoutError | asyncio.TimeoutError):
        return True
    return error.__cause__ is not None and _may_pass(error.__cause__)
