"""Requests to S3.

A request through botocore's client costs milliseconds of CPU. So that client, which s3fs sets up,
makes only the first request to each bucket, to find the address, the region and the credentials.
Later requests copy that one with another key, and are signed here and sent by aiohttp.
"""

import asyncio
import os
import re
import ssl
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote

from fastpipe.stores import network
from fastpipe.stores.base import Reply, Wanted
from fastpipe.stores.remote import sigv4 as signing
from fastpipe.stores.remote.http import CONNECTIONS, client_timeout, open_session, proxy_for
from fastpipe.stores.remote.replies import HttpError, range_header, read_reply
from fastpipe.stores.remote.transports import Transport

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/([^/,]+)/s3/aws4_request,")
# Any other setting may change how a request travels, so with one the client makes them all.
_PLAIN_SETTINGS = {
    *("max_pool_connections", "retries", "region_name", "signature_version", "s3"),
    *("user_agent", "user_agent_extra", "user_agent_appid", "tcp_keepalive"),
    *("request_checksum_calculation", "response_checksum_validation"),
    *("use_dualstack_endpoint", "use_fips_endpoint"),
}
_NOT_REPEATED = {
    *("range", "authorization", "x-amz-date", "x-amz-content-sha256", "x-amz-security-token"),
    *("x-amz-checksum-mode", "amz-sdk-invocation-id", "amz-sdk-request"),
}
_SIGNED: ContextVar[list[tuple[Any, Any]]] = ContextVar("signed")  # requests, with their signers


class _Route(NamedTuple):
    """How the client reached a bucket."""

    prefix: Any  # of each key's URL, as yarl parsed it
    headers: dict[str, str]
    region: str | None  # None where requests go unsigned
    signer: Any
    proxy: str | None


class S3Transport(Transport):
    """s3fs's `cat_file` asks for the size first, and takes a missing bucket for a missing key."""

    replies_have_stamps = True

    async def get(self, path: str, wanted: Wanted) -> Reply | None:
        system = await self._opened()
        routes: _Routes = system.fastpipe_routes
        bucket, key, _ = system.split_path(path)
        try:
            if reply := await routes.get(bucket, key, wanted):
                return reply
            request = self._get_by_client(system, bucket, key, wanted)
            return await asyncio.wait_for(request, 30 * self.timeout)
        except HttpError as refusal:
            return refusal.as_reply(wanted)
        except OSError as error:
            if (refused := _http_error_in(error)) is None:
                raise
            return refused.as_reply(wanted)

    async def list(self, path: str) -> list[str]:
        try:
            return await super().list(path)
        except OSError as error:
            raise _http_error_in(error) or error from None

    async def _open(self) -> Any:
        settings = self.options.get("config_kwargs") or {}
        config = {
            "max_pool_connections": CONNECTIONS,  # botocore's default is 10
            "connect_timeout": self.timeout,
            "read_timeout": self.timeout,
            "retries": {"total_max_attempts": 1},  # three layers of retries would multiply
            **settings,
        }
        system = self._make(config_kwargs=config, loop=asyncio.get_running_loop())
        system.retries, system.close_session = 1, network.close_soon
        await system.set_session()
        is_plain = settings.keys() <= _PLAIN_SETTINGS and not self.options.get("session")
        # Stored on the file system object, so that each process has its own of both.
        system.fastpipe_routes = _Routes(_verification(system) if is_plain else None, self.timeout)
        return system

    async def _get_by_client(self, system: Any, bucket: str, key: str, wanted: Wanted) -> Reply:
        client, signed = await system.get_s3(bucket), list[tuple[Any, Any]]()
        client.meta.events.register("before-sign.s3.GetObject", _note_signing, "fastpipe")
        _SIGNED.set(signed)
        options = {"Bucket": bucket, "Key": key, **system.req_kw, **range_header(wanted)}
        response = await system._call_s3("get_object", **options)
        try:
            about = response["ResponseMetadata"]
            if signed:
                await system.fastpipe_routes.learn(bucket, key, *signed[-1])
            status, headers = about["HTTPStatusCode"], about["HTTPHeaders"]
            return await read_reply(status, headers, response["Body"].read, wanted)
        finally:
            response["Body"].close()


class _Routes:
    """The buckets that can be reached without the client."""

    def __init__(self, verify: bool | str | None, timeout: float) -> None:
        """`verify` is a file of certificates, or False. None leaves every request to the client."""
        self._verify, self._timeout = verify, timeout
        self._routes: dict[str, _Route] = {}
        self._session: Any = None

    async def learn(self, bucket: str, key: str, request: Any, signer: Any) -> None:
        """Remember how a successful request of the client's reached the bucket."""
        from yarl import URL

        path, authorization = _quoted(key), request.headers.get("Authorization")
        scope = _SCOPE.match(authorization or "")
        is_usual = request.url.endswith(f"/{path}") and (scope or not authorization)
        if self._verify is None or not is_usual or "?" in request.url:
            return
        if self._session is None:
            self._session = await self._open_session()
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in _NOT_REPEATED
        }
        prefix, region = request.url.removesuffix(path), scope[1] if scope else None
        url = URL(prefix, encoded=True)
        headers["host"] = url.raw_authority.removesuffix(":443" if url.scheme == "https" else ":80")
        self._routes[bucket] = _Route(url, headers, region, signer, proxy_for(prefix))

    async def get(self, bucket: str, key: str, wanted: Wanted) -> Reply | None:
        """None where the client must make the request."""
        route = self._routes.get(bucket)
        if route is None:
            return None
        path, headers = route.prefix.raw_path + _quoted(key), route.headers
        if route.region:
            # This renews credentials that are about to expire.
            auth = await route.signer.get_auth_instance("s3", route.region, "s3v4")
            headers = signing.signed(path, headers, route.region, auth.credentials)
        url, headers = route.prefix.with_path(path, encoded=True), headers | range_header(wanted)
        async with self._session.get(
            url, headers=headers, proxy=route.proxy, allow_redirects=False
        ) as response:
            if response.status in (200, 206):
                read = response.content.read
                return await read_reply(response.status, response.headers, read, wanted)
            refusal = await HttpError.of(response)
        if refusal.status >= 400 and refusal.reason != "AuthorizationHeaderMalformed":
            raise refusal
        self._routes.pop(bucket, None)  # it has moved, and the client knows how to follow
        return None

    async def _open_session(self) -> Any:
        import aiohttp

        context: Any = False
        if isinstance(self._verify, str):
            place = "capath" if os.path.isdir(self._verify) else "cafile"
            context = ssl.create_default_context(**{place: self._verify})  # type: ignore[arg-type]
        session = await open_session(
            connector=aiohttp.TCPConnector(limit=CONNECTIONS, ssl=context),
            timeout=client_timeout(self._timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,  # as the client does: the stored bytes are what is meant
            headers={"Accept-Encoding": "identity"},
        )
        weakref.finalize(self, network.close_soon, asyncio.get_running_loop(), session)
        return session


def _note_signing(request: Any, request_signer: Any, **_: Any) -> None:
    _SIGNED.get([]).append((request, request_signer))


def _quoted(key: str) -> str:
    return quote(key, safe="/~")


def _verification(system: Any) -> bool | str:
    """The certificates that the client trusts, found as botocore finds them."""
    from botocore.httpsession import get_cert_path

    verify = system.client_kwargs.get("verify")
    if verify is None:
        verify = system.session.get_config_variable("ca_bundle")
    if verify is None:
        verify = os.environ.get("REQUESTS_CA_BUNDLE", True)
    return os.fspath(get_cert_path(verify)) if verify else False


def _http_error_in(error: OSError) -> HttpError | None:
    """The reply that s3fs turned into `error`, without its text, which may quote credentials."""
    answer = getattr(error.__cause__, "response", None)
    if not isinstance(answer, dict):
        return None
    code = str(answer.get("Error", {}).get("Code"))
    return HttpError(answer["ResponseMetadata"]["HTTPStatusCode"], code)
