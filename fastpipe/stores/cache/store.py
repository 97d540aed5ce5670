"""A remote store behind a disk cache."""

import asyncio
import struct
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from fastpipe.stores.base import NO_BYTES, ByteRange, Reply, Store, Wanted
from fastpipe.stores.cache.disk_cache import DiskCache

_HEADER = struct.Struct("<dqH")  # when it was fetched, the value's size, and its stamp's length
_UNKNOWN, _ABSENT = -1, -2  # in place of a size

_Part = ByteRange | str | None  # a range; None for the whole value; "now" for its current stamp
_Some = TypeVar("_Some", bound=_Part)
_Replies = list[Reply | None]


class _Kept(NamedTuple):
    fetched: float
    reply: Reply | None  # None where the value was absent


class CachedStore(Store):
    """Caches each range separately, since the next epoch will merge ranges differently.

    An entry holds its value's stamp. One from an earlier run is used only after the server has
    given the same stamp in this run. A cached "not found" is trusted only in the run that got it.
    """

    is_remote = True

    def __init__(self, inner: Store, cache: DiskCache, identity: str, is_one_file: bool) -> None:
        """With `is_one_file`, `identity` includes that file's stamp, so no entry needs a check."""
        self._inner, self._cache, self._identity, self.name = inner, cache, identity, inner.name
        self._is_one_file, self._started = is_one_file, time.time()

    async def get(self, key: str, wanted: Wanted) -> Reply | None:
        async def fetch(_: Sequence[_Part]) -> list[Reply | None]:
            return [await self._inner.get(key, wanted)]

        part = None if wanted.start is None else (wanted.start, wanted.length)
        return (await self._get_parts(key, [part], fetch))[0]

    async def get_ranges(self, key: str, spans: Sequence[ByteRange]) -> list[Reply | None]:
        return await self._get_parts(key, spans, lambda some: self._inner.get_ranges(key, some))

    def children(self, path: str) -> Iterable[str]:
        return self._inner.children(path)

    def forget(self, key: str, span: ByteRange | None) -> None:
        self._cache.discard(self._name(key, span))

    async def _get_parts(
        self, key: str, parts: Sequence[_Some], fetch: Callable[[list[_Some]], Awaitable[_Replies]]
    ) -> _Replies:
        kept = await asyncio.to_thread(lambda: [self._load(key, part) for part in parts])
        found: dict[_Part, Reply | None] = {}
        older = {}
        for part, entry in zip(parts, kept, strict=True):
            if entry and (entry.fetched >= self._started or (self._is_one_file and entry.reply)):
                found[part] = entry.reply
            elif entry and entry.reply:
                older[part] = entry.reply
        if older and (stamp := await self._stamp_now(key)):
            for part, reply in older.items():
                if reply.stamp == stamp:
                    found[part] = reply
        if lacking := [part for part in parts if part not in found]:
            for part, fresh in zip(lacking, await fetch(lacking), strict=True):
                if fresh and fresh.stamp is None:
                    fresh = fresh._replace(stamp=await self._stamp_now(key) or "")
                found[part] = fresh
            await asyncio.to_thread(self._save, key, {part: found[part] for part in lacking})
        return [found[part] for part in parts]

    async def _stamp_now(self, key: str) -> str | None:
        """Asked once a run. It is kept on disk, since a store may have millions of keys."""
        async with self.lock("stamp", key):
            entry = await asyncio.to_thread(self._load, key, "now")
            if entry and entry.fetched >= self._started:
                return entry.reply.stamp if entry.reply else None
            stamp = await self._inner.stamp(key, self._started)
            reply = None if stamp is None else Reply(NO_BYTES, None, stamp)
            await asyncio.to_thread(self._save, key, {"now": reply})
            return stamp

    def _load(self, key: str, part: _Part) -> _Kept | None:
        if (entry := self._cache.get(self._name(key, part))) is None:
            return None
        fetched, size, length = _HEADER.unpack_from(entry)
        stamp, data = entry[_HEADER.size :][:length], entry[_HEADER.size + length :]
        reply = Reply(data, None if size < 0 else size, str(stamp, "utf-8", "surrogatepass"))
        return _Kept(fetched, None if size == _ABSENT else reply)

    def _save(self, key: str, replies: dict[_Part, Reply | None]) -> None:
        for part, reply in replies.items():
            data, size, stamp = reply or (NO_BYTES, _ABSENT, "")
            text = (stamp or "").encode("utf-8", "surrogatepass")
            header = _HEADER.pack(time.time(), _UNKNOWN if size is None else size, len(text))
            self._cache.put(self._name(key, part), header + text, data)

    def _name(self, key: str, part: _Part) -> str:
        # Without the prefix, this would name the entries of 0.1.0, which have no header.
        return f"stamped\n{self._identity}\n{key}\n{part}"
