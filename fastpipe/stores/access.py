"""The stores of one opening, which share their connections and their zips' directories."""

import os
from collections.abc import Mapping
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.stores.base import Store
from fastpipe.stores.failures import located
from fastpipe.stores.folder import FolderStore
from fastpipe.stores.redaction import scrub, without_credentials
from fastpipe.stores.remote import Connection, RemoteStore, split_options
from fastpipe.stores.zip import ZipStore
from fastpipe.stores.zip_directory import Directory
from fastpipe.support.extras import require

LIBRARIES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


class Access:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options, self._patience = split_options(storage_options)
        self._zips: dict[str, ZipStore] = {}
        self._connections: dict[Any, Connection] = {}

    def remote(self, url: str) -> RemoteStore:
        purpose = f"Reading {without_credentials(url)}"
        fsspec = require("fsspec", extra="remote", purpose=purpose)
        if library := LIBRARIES.get(url.partition("://")[0]):
            require(library, extra="remote", purpose=purpose)
        try:
            system, root = fsspec.core.url_to_fs(url, **self._options)
            return self.on_file_system(system, root, url)
        except ImportError:
            raise
        except Exception as error:
            cause = scrub(f"{type(error).__name__}: {error}", [url, self._options])
        raise ValueError(f"cannot open {without_credentials(url)}: {cause}")

    def on_file_system(self, system: Any, root: str, url: str) -> RemoteStore:
        name = (type(system), repr(system.storage_args), repr(system.storage_options))
        connection = self._connections.setdefault(name, Connection(system, self._patience))
        return RemoteStore(connection, root, url)

    def zip(self, container: Store, key: str, directory: Directory | None = None) -> ZipStore:
        store = ZipStore(container, key, directory)
        if store.name not in self._zips:
            try:
                store.children("")
            except (OSError, StoreError) as error:
                raise located(error, store.name) from error
            self._zips[store.name] = store
        return self._zips[store.name]

    def local_zip(self, path: str, unfinished: Any = None) -> ZipStore:
        """`unfinished` is a ZipFile being written, whose directory is not on disk yet."""
        folder, name = os.path.split(os.path.abspath(path))
        return self.zip(FolderStore(folder), name, unfinished and Directory(unfinished.infolist()))
