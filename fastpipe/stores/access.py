"""Makes the stores of one `open_sources` call, which share connections and zip directories."""

import os
from collections.abc import Hashable, Mapping
from typing import Any

from fastpipe.stores.base import Store
from fastpipe.stores.failures import locating
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.remote.redaction import scrub, without_credentials
from fastpipe.stores.remote.store import Connection, RemoteStore, split_options
from fastpipe.stores.zip.directory import Directory
from fastpipe.stores.zip.store import ZipStore
from fastpipe.support.extras import require

LIBRARIES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


class Access:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options, self._retry_options = split_options(storage_options)
        self._zips: dict[Hashable, ZipStore] = {}
        self._connections: dict[Any, Connection] = {}

    def remote(
        self, url: str, options: Mapping[str, Any] = {}, spellings: Mapping[str, str] = {}
    ) -> RemoteStore:
        """`options` are those that came with the URL. The caller's `storage_options` win."""
        purpose, protocol = f"Reading {without_credentials(url)}", url.partition("://")[0]
        fsspec, options = (
            require("fsspec", extra="remote", purpose=purpose),
            {**options, **self._options},
        )
        # The user may have registered another library's file system for a bucket's protocol.
        if protocol in LIBRARIES and (
            protocol.startswith("http") or protocol not in fsspec.registry
        ):
            require(LIBRARIES[protocol], extra="remote", purpose=purpose)
        try:
            system, root = fsspec.core.url_to_fs(url, **options)
            return self.on_file_system(system, root, url, spellings)
        except ImportError:
            raise
        except Exception as error:
            cause = scrub(f"{type(error).__name__}: {error}", [url, options])
        raise ValueError(f"cannot open {without_credentials(url)}: {cause}")

    def on_file_system(
        self, system: Any, root: str, url: str, spellings: Mapping[str, str] = {}
    ) -> RemoteStore:
        name = (type(system), repr(system.storage_args), repr(system.storage_options))
        connection = self._connections.setdefault(name, Connection(system, self._retry_options))
        return RemoteStore(connection, root, url, spellings)

    def zip(self, container: Store, key: str, directory: Directory | None = None) -> ZipStore:
        address = container.address(key)
        if address not in self._zips:
            store = ZipStore(container, key, directory)
            with locating(store.name):
                store.children("")
            self._zips.setdefault(address, store)
        return self._zips[address]

    def local_zip(self, path: str, unfinished: Any = None) -> ZipStore:
        """`unfinished` is a ZipFile being written, whose directory is not on disk yet."""
        folder, name = os.path.split(os.path.abspath(path))
        return self.zip(FolderStore(folder), name, unfinished and Directory(unfinished.infolist()))
