"""HTTP range requests and the checks of their replies, for web servers and S3."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.stores.base import END, NO_BYTES, Reply, Wanted, too_long
from fastpipe.support.allocation import new_buffer

MOST_UNRANGED = 2**30  # the largest value that is fetched whole for the sake of one range
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_ERROR_CODE = re.compile(rb"<Code>(\w{1,64})</Code>")
# Error codes that are worth a retry. S3-compatible servers send them with 400, 403 or 503.
_TRANSIENT_CODES = {
    *("SlowDown", "Throttling", "ThrottlingException", "ThrottledException", "RequestThrottled"),
    *("RequestThrottledException", "TooManyRequests", "TooManyRequestsException"),
    *("RequestLimitExceeded", "LimitExceededException", "BandwidthLimitExceeded"),
    *("ProvisionedThroughputExceededException", "PriorRequestNotComplete"),
    *("RequestTimeout", "RequestTimeoutException"),
}


class HttpError(Exception):
    """The server answered with an error."""

    def __init__(self, status: int, reason: str, retry_after: str = "") -> None:
        super().__init__(f"the server answered {status} {reason}".strip())
        self.status, self.reason = status, reason
        self.retry_after = int(retry_after) if retry_after.isdecimal() else 0

    @property
    def is_transient(self) -> bool:
        return is_transient_status(self.status) or self.reason in _TRANSIENT_CODES

    def as_reply(self, wanted: Wanted) -> Reply | None:
        """None for "not found", and no bytes for a range past the end. Any other is raised."""
        if self.status == 404 and self.reason not in ("NoSuchBucket", "ContainerNotFound"):
            return None
        if self.status == 416 and wanted.start is not None:  # the value ends before that
            return Reply(NO_BYTES)
        raise self from None

    @classmethod
    async def of(cls, response: Any) -> "HttpError":
        """From aiohttp's response. An object store gives its code in the body."""
        body = b""
        with suppress(Exception):  # the status says enough
            while len(body) < 4096 and (piece := await response.content.read(4096)):
                body += piece
        code = _ERROR_CODE.search(body)
        reason = code[1].decode() if code else response.reason or ""
        return cls(response.status, reason, response.headers.get("Retry-After", ""))


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or (500 <= status < 600 and status != 501)


def range_header(wanted: Wanted) -> dict[str, str]:
    start, length = wanted.start, max(1, wanted.length)
    if start is None:
        return {}
    return {"Range": f"bytes=-{length}" if start == END else f"bytes={start}-{start + length - 1}"}


async def read_reply(
    status: int, headers: Mapping[str, str], read: Any, wanted: Wanted, is_decoded: bool = False
) -> Reply:
    """Read a successful reply, which must be all that was asked for and no more.

    `is_decoded` says that `read` undoes a Content-Encoding, so the headers' lengths do not apply.
    """
    stamp = f"{headers.get('etag', '')} {headers.get('last-modified', '')}"
    stamp = stamp if stamp.strip() else ""
    declared = headers.get("content-length", "")
    length = int(declared) if declared.isdecimal() and not is_decoded else None
    if wanted.start is None:
        if status != 200:
            raise HttpError(status, "where the whole value was asked for")
        data = await _read_body(read, length, wanted.length)
        return Reply(data, len(data), stamp)
    if status == 200:  # the server ignores ranges, so all of it comes
        if not wanted.length:
            return Reply(NO_BYTES, length, stamp)
        if (length or 0) > MOST_UNRANGED:
            raise StoreError(
                f"the server ignores Range requests, and would send all {length:,} bytes for each "
                "part: use a server that heeds them, or download the file"
            )
        data = await _read_body(read, length, MOST_UNRANGED)
        return Reply(memoryview(bytes(wanted.cut_from(data))), len(data), stamp)
    match = _RANGE.fullmatch(headers.get("content-range", "").strip())
    if match is None:
        raise HttpError(status, "without saying which bytes it sent")
    first, last = int(match[1]), int(match[2])
    size = None if match[3] == "*" else int(match[3])
    sent = wanted._replace(length=max(1, wanted.length))
    data = await _read_body(read, length, sent.length)
    expected = sent.within(last + 1 if size is None else size)
    if not (first, last + 1 - first) == (first, len(data)) == expected:
        raise ConnectionError(
            f"the server sent {len(data):,} bytes as {match[0]}, which is not what was asked for"
        )
    return Reply(data[: wanted.length], size, stamp)


async def _read_body(read: Any, length: int | None, limit: int) -> memoryview:
    if length is not None and length > limit:
        raise too_long(limit)
    pieces, count, buffer = [], 0, None
    while piece := await read(2**22):
        if count + len(piece) > (limit if length is None else length):
            raise too_long(limit)
        if length is None or len(piece) == length:
            pieces.append(piece)
        else:
            buffer = buffer or new_buffer(length)
            buffer[count : count + len(piece)] = piece
        count += len(piece)
    if length is not None and count < length:
        raise ConnectionError(f"the reply ended after {count:,} of {length:,} bytes")
    return buffer or memoryview(b"".join(pieces))
