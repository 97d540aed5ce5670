"""From whatever the user names to opened sources: paths, URLs, globs, objects and lists."""

import difflib
import errno
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from urllib.request import url2pathname

from fastpipe.formats.protocol import Source
from fastpipe.formats.recognition import Recogniser, is_zip_name
from fastpipe.stores.access import LIBRARIES, Access
from fastpipe.stores.concurrent import map_concurrently
from fastpipe.stores.folder import FolderStore
from fastpipe.stores.globs import is_pattern, match_files
from fastpipe.stores.redaction import without_credentials

_URL = re.compile(r"(?:\w+::)*([a-zA-Z][\w+.-]+)://")


def open_sources(source: Any, storage_options: Mapping[str, Any] | None = None) -> list[Source]:
    """Open them read-only, in the order of joining."""
    opener = _Opener(Access(storage_options))
    found = opener.open_each(source if isinstance(source, list | tuple) else [source])
    for item, sources in enumerate(found):
        for opened in sources:
            opened.item = item
    return _flat(found)


class _Opener:
    def __init__(self, access: Access) -> None:
        self._access, self._recogniser = access, Recogniser(access)

    def open_each(self, items: Sequence[Any]) -> list[Sequence[Source]]:
        if not items:
            raise ValueError("the list of sources is empty")
        if all(isinstance(item, str) and _URL.match(item) for item in items):
            return map_concurrently(self._open, items)
        return list(map(self._open, items))

    def _open(self, source: Any) -> Sequence[Source]:
        if isinstance(source, list | tuple):
            return _flat(self.open_each(source))
        if type(source).__module__.startswith(("upath", "cloudpathlib")):
            source = str(source)
        if not isinstance(source, str | os.PathLike):
            return self._recogniser.open_object(source)
        text = os.fsdecode(source)
        if text.startswith("file://"):
            return self._local(url2pathname(text.removeprefix("file://")))
        return self._url(text) if _URL.match(text) else self._local(text)

    def _local(self, text: str) -> Sequence[Source]:
        if not text:
            raise FileNotFoundError("the path of the store is empty")
        path = Path(text if os.path.lexists(text) else os.path.expanduser(text))
        if path.is_dir():
            return self._recogniser.open_folder(FolderStore(str(path)), "")
        for file in (path, *path.parents):
            if file.is_file():
                inner = "/".join(path.relative_to(file).parts)
                return self._recogniser.open_file(*_in_folder(file), inner)
        if not is_pattern(str(path)):
            raise _no_such_path(str(path))
        # The end of a glob may lie inside the files that its beginning matches.
        for outer in filter(lambda part: is_pattern(str(part)), (path, *path.parents)):
            matches = list(map(Path, match_files(str(outer))))
            files = [match for match in matches if match.is_file()]
            inner = "/".join(path.relative_to(outer).parts)
            # Beside folders and zips, any other file is a stray. A folder may be a lost episode.
            holders = [
                match
                for match in matches
                if (is_zip_name(match.name) if match.is_file() else not inner)
            ]
            if holders:
                return _flat([self._local(str(holder / inner)) for holder in holders])
            if found := self._recogniser.open_files(list(map(_in_folder, files)), inner):
                return found
        raise FileNotFoundError(f"no store matches {os.path.abspath(path)}")

    def _url(self, url: str) -> Sequence[Source]:
        protocol = url.partition("://")[0]
        is_http = protocol in ("http", "https")
        if protocol in LIBRARIES and not is_http and without_credentials(url) != url:
            raise ValueError(f"{without_credentials(url)}: put its credentials in storage_options")
        base, mark, query = url.partition("?") if is_http else (url, "", "")
        parts = base.rstrip("/").split("/")
        names = [unquote(part) for part in parts] if is_http else parts
        places = range(0 if "::" in url and not is_http else len(parts))[3:]

        def store_at(cut: int) -> Any:
            return self._access.remote("/".join(parts[:cut]) + mark + query)

        special = (at for at in places if is_pattern(parts[at]) or is_zip_name(parts[at]))
        cut = next(special, len(parts))
        try:
            return self._recogniser.open_remote(store_at(cut), "/".join(names[cut:]))
        except OSError as error:
            if error.errno in (errno.EIO, errno.ETIMEDOUT) or is_zip_name(names[cut - 1]):
                raise
            # Only asking tells a file from a folder. It may be the last part, or one with a suffix.
            for at in (at for at in places if at < cut and ("." in parts[at] or at == places[-1])):
                inner = "/".join(names[at + 1 :])
                if found := self._recogniser.probe_file(store_at(at), names[at], inner):
                    return found
            raise


def _flat(found: Sequence[Sequence[Source]]) -> list[Source]:
    return [source for sources in found for source in sources]


def _in_folder(file: Path) -> tuple[FolderStore, str]:
    folder, name = os.path.split(os.path.abspath(file))
    return FolderStore(folder), name


def _no_such_path(path: str) -> OSError:
    absent = Path(os.path.abspath(path))
    message = f"there is no store at {absent}: the path does not exist."
    while not absent.parent.exists() and absent.parent != absent:
        absent = absent.parent
    with suppress(OSError):
        for nearest in difflib.get_close_matches(absent.name, os.listdir(absent.parent), n=1):
            message += f" Did you mean {absent.parent / nearest}?"
    return FileNotFoundError(message)
