"""Requests to a web server, on the session of fsspec's HTTP file system."""

import asyncio
import html
import re
import urllib.request
from collections.abc import Mapping
from io import UnsupportedOperation
from string import punctuation
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit, urlunsplit

from fastpipe.stores import limits, network
from fastpipe.stores.base import ABOUT, END, Reply, Wanted
from fastpipe.stores.remote.replies import MOST_UNRANGED, HttpError, range_header, read_reply
from fastpipe.stores.remote.transports import Transport

CONNECTIONS = 128
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)""", re.IGNORECASE)
_LONE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_NEEDS_QUOTING = re.compile(r"[^A-Za-z0-9_./~-]")
_LEGAL_IN_URL = "".join(set(punctuation) - set('"<>\\^`{|}'))
_CHEAP_TO_SKIP = 2**16


def quoted(text: str) -> str:
    """Quotes only what a URL may not hold. A signature covers the rest just as it is written."""
    return quote(_LONE_PERCENT.sub("%25", text), _LEGAL_IN_URL)


def as_sent(url: str) -> str:
    from yarl import URL

    parts = urlsplit(url)
    host = parts.netloc if parts.netloc.isascii() and "@" not in url else URL(url).raw_authority
    return urlunsplit((parts.scheme, host, quoted(parts.path), quoted(parts.query), ""))


def url_of(root: str, key: str, spellings: Mapping[str, str]) -> str:
    """The URL of a key. It keeps the root's query, which may hold a signature."""
    base, mark, query = root.partition("?")
    if spellings or _NEEDS_QUOTING.search(key):  # quoting is a tenth of a request's cost
        key = "/".join(spellings.get(name) or quote(name) for name in key.split("/"))
    return f"{base.rstrip('/')}/{key}{mark}{query}"


def proxy_for(url: str) -> str | None:
    """As the environment says. aiohttp's `trust_env` would take a thread for each request."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return proxy if proxy.startswith("http") else None  # aiohttp speaks no SOCKS


def client_timeout(silence: float) -> Any:
    import aiohttp

    # `total` stops a reply that is never silent for long, yet never ends.
    return aiohttp.ClientTimeout(total=30 * silence, sock_connect=silence, sock_read=silence)


async def open_session(**options: Any) -> Any:
    import aiohttp

    options.pop("loop", None)
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=CONNECTIONS)
    # A redirect may lead to a signed URL, which quoting it again would break.
    defaults: dict[str, Any] = {"requote_redirect_url": False, "read_bufsize": 2**20}
    return aiohttp.ClientSession(**{**defaults, **options})


class HttpTransport(Transport):
    """fsspec's own `cat_file` cannot tell a range from the whole value sent in its place."""

    replies_have_stamps = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._by_origin: dict[str, dict[str, Any]] = {}  # the options of a request
        self._has_suffixes: dict[str, bool] = {}  # Azure refuses or ignores "the last N bytes"

    async def get(self, path: str, wanted: Wanted) -> Reply | None:
        try:
            return await (self._get_end if wanted.start == END else self._get)(path, wanted)
        except HttpError as refusal:
            return refusal.as_reply(wanted)

    async def list(self, path: str) -> list[str]:
        """The names that the folder's index page links to. HTTP has no other listing."""
        base, mark, query = path.partition("?")
        folder = base.rstrip("/") + "/"
        page = await self.get(folder + mark + query, Wanted(None, limits.METADATA_BYTES))
        links = _LINK.findall(str(page.data, "utf-8", "replace")) if page else []
        paths = (unquote(urlsplit(urljoin(folder, html.unescape(link))).path) for link in links)
        parent = unquote(urlsplit(folder).path).rstrip("/")
        split = (link.rstrip("/").rpartition("/") for link in paths)
        names = [name for above, _, name in split if above == parent and name]
        if not names:
            raise UnsupportedOperation("the server gives no index page")
        return names

    async def _open(self) -> Any:
        get_client = self.options.get("get_client", open_session)
        system = self._make(get_client=get_client, loop=asyncio.get_running_loop())
        system.close_session = network.close_soon
        await system.set_session()
        return system

    async def _get_end(self, url: str, wanted: Wanted) -> Reply:
        origin = _origin(url)
        if self._has_suffixes.get(origin, True):
            try:
                return await self._get(url, wanted)
            except HttpError as refusal:
                is_known = self._has_suffixes.get(origin)
                if is_known or refusal.status not in (400, 416, 501):
                    raise
        size = (await self._get(url, ABOUT)).size
        if size is None:
            return await self._get_by_whole(url, wanted)
        self._has_suffixes.setdefault(origin, False)
        return await self._get(url, Wanted(*wanted.within(size)))

    async def _get_by_whole(self, url: str, wanted: Wanted) -> Reply:
        whole = await self._get(url, Wanted(None, MOST_UNRANGED))
        return whole._replace(data=memoryview(bytes(wanted.cut_from(whole.data))))

    async def _get(self, url: str, wanted: Wanted) -> Reply:
        from yarl import URL

        system, origin = await self._opened(), _origin(url)
        if origin not in self._by_origin:
            self._by_origin[origin] = self._request_options(system, url)
        options = self._by_origin[origin]
        if wanted.start is not None:
            options = {**options, "headers": {**options["headers"], **range_header(wanted)}}
        session = await system.set_session()
        async with session.get(URL(url, encoded=True), **options) as response:
            status, headers = response.status, response.headers
            if status not in (200, 206):
                raise await HttpError.of(response)
            if wanted.start == END and status == 206:
                self._has_suffixes[origin] = True
            elif wanted.start == END and (response.content_length or 0) > (
                wanted.length + _CHEAP_TO_SKIP
            ):
                self._has_suffixes[origin] = False
                raise HttpError(501, "by ignoring the range")
            is_decoded = headers.get("content-encoding", "identity") != "identity"
            if not (is_decoded and status == 206):
                return await read_reply(status, headers, response.content.read, wanted, is_decoded)
        # The server sent a range of the Content-Encoded bytes, which cannot be decoded alone.
        return await self._get_by_whole(url, wanted)

    def _request_options(self, system: Any, url: str) -> dict[str, Any]:
        timeout = system.client_kwargs.get("timeout", client_timeout(self.timeout))
        options = {"timeout": timeout, **system.kwargs, "raise_for_status": False}
        options["headers"] = {"Accept-Encoding": "identity", **(options.get("headers") or {})}
        is_chosen = {"proxy", "trust_env", "connector", "get_client"} & {
            *self.options,
            *system.client_kwargs,
        }
        return options if is_chosen else {**options, "proxy": proxy_for(url)}


def _origin(url: str) -> str:
    return url[: url.find("/", 8)]
