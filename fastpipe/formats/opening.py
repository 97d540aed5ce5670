"""From whatever the user names to opened sources: paths, URLs, globs, objects and lists."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from urllib.request import url2pathname

from fastpipe.formats.protocol import Source
from fastpipe.formats.recognition import Recogniser, explain_file, folder_or_file, is_zip_name
from fastpipe.stores.access import LIBRARIES, Access
from fastpipe.stores.base import Store
from fastpipe.stores.globs import is_pattern, match_files
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.remote.http import quoted
from fastpipe.stores.remote.redaction import without_credentials
from fastpipe.support.extras import is_from
from fastpipe.support.parallel import map_concurrently

_URL = re.compile(r"(?:\w+::)*([a-zA-Z][\w+.-]+)://")
_AWS = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")  # boto3's default, for any region
_FIRST_NAME = 3  # of a URL's parts: after "s3:", "" and the bucket


def open_sources(source: Any, storage_options: Mapping[str, Any] | None = None) -> list[Source]:
    """Open them read-only, in the order of joining."""
    opener = _Opener(Access(storage_options))
    found = opener.open_each(source if isinstance(source, list | tuple) else [source])
    for item, sources in enumerate(found):
        for opened in sources:
            opened.item = item
    return _flat(found)


def options_of_path(value: Any) -> Mapping[str, Any] | None:
    """For a UPath or a cloudpathlib path, the options that go with `str(value)`. Else None."""
    if is_from(type(value), "cloudpathlib") and str(value).startswith("s3://"):
        return _s3_options(value.client)
    if is_from(type(value), "upath", "cloudpathlib"):
        return getattr(value, "storage_options", {})
    return None


def _s3_options(client: Any) -> dict[str, Any]:
    """The settings of cloudpathlib's S3Client, as s3fs takes them."""
    from botocore import UNSIGNED

    about, session = client.client.meta, client.sess
    options: dict[str, Any] = {
        "endpoint_url": None if _AWS.fullmatch(about.endpoint_url) else about.endpoint_url,
        "client_kwargs": {"region_name": about.region_name},
        "requester_pays": "RequestPayer" in client.boto3_dl_extra_args,
    }
    if about.config.signature_version is UNSIGNED:
        options["anon"] = True
    elif (keys := session.get_credentials()) and keys.method == "explicit":
        options |= {"key": keys.access_key, "secret": keys.secret_key, "token": keys.token}
    elif session.profile_name != "default":  # s3fs finds its keys too, and renews them
        options["profile"] = session.profile_name
    return options


class _Opener:
    def __init__(self, access: Access) -> None:
        self._access, self._recogniser = access, Recogniser(access)
        self._store_at = cache(partial(FolderStore, resolve=cache(os.path.realpath)))

    def open_each(self, items: Sequence[Any]) -> list[Sequence[Source]]:
        if not items:
            raise ValueError("the list of sources is empty")
        are_urls = all(isinstance(item, str) and _URL.match(item) for item in items)
        return map_concurrently(self._open, items, are_urls)

    def _open(self, source: Any) -> Sequence[Source]:
        if isinstance(source, list | tuple):
            return _flat(self.open_each(source))
        if (options := options_of_path(source)) is not None:
            source = str(source)
        if not isinstance(source, str | os.PathLike):
            return self._recogniser.open_object(source)
        text = os.fsdecode(source)
        if text.startswith("file://"):
            return self._local(url2pathname(text.removeprefix("file://")))
        return self._url(text, options or {}) if _URL.match(text) else self._local(text)

    def _local(self, text: str) -> Sequence[Source]:
        if not text:
            raise FileNotFoundError("the path of the store is empty")
        path = Path(text if os.path.lexists(text) else os.path.expanduser(text))
        if path.is_dir():
            return self._folder(str(path))
        for file in (path, *path.parents):
            if file.is_file():
                inner = "/".join(path.relative_to(file).parts)
                return self._recogniser.open_file(*self._in_folder(str(file)), inner)
        if not is_pattern(str(path)):
            raise _no_such_path(str(path))
        others = ""
        # The end of a glob may lie inside the files that its beginning matches.
        for outer in filter(lambda part: is_pattern(str(part)), (path, *path.parents)):
            matches = {match: os.path.isfile(match) for match in match_files(str(outer))}
            inner = "/".join(path.relative_to(outer).parts)
            # If folders or zips match, other files are skipped. No folder is, since one that does
            # not open may be a damaged episode.
            holders = [
                match
                for match, is_file in matches.items()
                if (is_zip_name(match) if is_file else not inner)
            ]
            if holders:
                return _flat([self._holder(holder, inner) for holder in holders])
            stored = [self._in_folder(match) for match, is_file in matches.items() if is_file]
            if found := self._recogniser.open_files(stored, inner):
                return found
            if stored and not others:
                others = f". It matches {explain_file(*stored[0])}"
        raise FileNotFoundError(f"no store matches {os.path.abspath(path)}{others}")

    def _holder(self, path: str, inner: str) -> Sequence[Source]:
        return self._folder(path) if os.path.isdir(path) else self._local(str(Path(path, inner)))

    def _folder(self, path: str) -> Sequence[Source]:
        return self._recogniser.open_folder(self._store_at(path), "")

    def _in_folder(self, file: str) -> tuple[FolderStore, str]:
        folder, name = os.path.split(os.path.abspath(file))
        return self._store_at(folder), name

    def _url(self, url: str, options: Mapping[str, Any]) -> Sequence[Source]:
        protocol = url.partition("://")[0]
        is_http = protocol in ("http", "https")
        if protocol in LIBRARIES and not is_http and without_credentials(url) != url:
            raise ValueError(f"{without_credentials(url)}: put its credentials in storage_options")
        base, mark, query = url.partition("?") if is_http else (url, "", "")
        parts = base.rstrip("/").split("/")
        names = [unquote(part) for part in parts] if is_http else parts
        # A signature may cover a file's name, just as it is written.
        written = zip(names[_FIRST_NAME:], map(quoted, parts[_FIRST_NAME:]), strict=True)
        spellings = {name: text for name, text in written if is_http and text != quote(name)}

        def store_at(cut: int) -> Store:
            return self._access.remote("/".join(parts[:cut]) + mark + query, options, spellings)

        def as_folder() -> Sequence[Source]:
            return self._recogniser.open_remote(store_at(cut), "/".join(names[cut:]))

        def as_file(at: int) -> Sequence[Source] | None:
            at += _FIRST_NAME
            return self._recogniser.probe_file(store_at(at), names[at], "/".join(names[at + 1 :]))

        is_chain = "::" in url and not is_http  # fsspec handles a chain's zips and globs
        places = range(_FIRST_NAME, 0 if is_chain else len(parts))
        special = (at for at in places if is_pattern(parts[at]) or is_zip_name(parts[at]))
        cut = next(special, len(parts))
        if is_chain and url.count("://") > 1:
            return as_folder()
        return folder_or_file(names[_FIRST_NAME:cut], as_folder, as_file)


def _flat(found: Sequence[Sequence[Source]]) -> list[Source]:
    return [source for sources in found for source in sources]


def _no_such_path(path: str) -> OSError:
    absent = Path(os.path.abspath(path))
    message = f"there is no store at {absent}: the path does not exist."
    while not absent.parent.exists() and absent.parent != absent:
        absent = absent.parent
    with suppress(OSError):
        for nearest in difflib.get_close_matches(absent.name, os.listdir(absent.parent), n=1):
            message += f" Did you mean {absent.parent / nearest}?"
    return FileNotFoundError(message)
