"""Requests to a web server, on the session of fsspec's HTTP file system."""

import html
import re
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from fastpipe.stores import limits
from fastpipe.stores.transports import (
    CONNECTIONS,
    Refusal,
    Reply,
    Transport,
    Wanted,
    read_reply,
)

_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)""", re.IGNORECASE)


def url_of(root: str, key: str) -> str:
    """The query, which may hold a signature, goes with every key."""
    base, mark, query = root.partition("?")
    return f"{base.rstrip('/')}/{quote(key)}{mark}{query}"


class HttpTransport(Transport):
    """fsspec's own `cat_file` cannot tell a range from the whole value sent in its place."""

    def get(self, path: str, wanted: Wanted) -> Reply | None:
        reply: Reply | None = self._run(self._get, path, wanted)
        return reply

    def list(self, path: str) -> list[str]:
        """The links of the folder's index page, which is as much listing as HTTP has."""
        base, mark, query = path.partition("?")
        folder = base.rstrip("/") + "/"
        page = self.get(folder + mark + query, Wanted(None, limits.METADATA_BYTES))
        links = _LINK.findall(str(page.data, "utf-8", "replace")) if page else []
        paths = (unquote(urlsplit(urljoin(folder, html.unescape(link))).path) for link in links)
        parent = unquote(urlsplit(folder).path).rstrip("/")
        split = (link.rstrip("/").rpartition("/") for link in paths)
        names = [name for above, _, name in split if above == parent and name]
        if not names:
            raise OSError("the server gives no index page")
        return names

    def _make(self, **defaults: Any) -> Any:
        return super()._make(get_client=self.options.get("get_client", _open_session))

    async def _get(self, url: str, wanted: Wanted) -> Reply | None:
        import aiohttp

        system = self.file_system
        timeout = aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout)
        options = {"timeout": system.client_kwargs.get("timeout", timeout), **system.kwargs}
        plain = {"Accept-Encoding": "identity"}  # a range of a compressed reply is of no use
        options["headers"] = {**plain, **(options.get("headers") or {}), **wanted.headers()}
        options["raise_for_status"] = False
        session = await system.set_session()
        async with session.get(system.encode_url(url), **options) as reply:
            if reply.status in (200, 206):
                return await read_reply(reply.status, reply.headers, reply.content.read, wanted)
            if reply.status == 404:
                return None
            if reply.status == 416 and wanted.start is not None:  # the value ends before that
                return Reply(memoryview(b""))
            raise Refusal(reply.status, reply.reason or "", reply.headers.get("Retry-After"))


async def _open_session(**options: Any) -> Any:
    import aiohttp

    options.pop("loop", None)
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=CONNECTIONS)
    return aiohttp.ClientSession(**options)
