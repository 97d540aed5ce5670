"""The files of one dataset, wherever it is stored."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.plan import Integers, offsets_of
from fastpipe.stores.base import Store, join
from fastpipe.stores.failures import brief, locating
from fastpipe.stores.foreign_files import refuse_pointer
from fastpipe.stores.globs import natural_order
from fastpipe.stores.local.files import below
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.local.stamps import Stamp
from fastpipe.stores.stored_file import StoredFile
from fastpipe.support.extras import require

_MOST_METADATA_BYTES = 2**31
_BUFFER_BYTES = 2**18
_SPACE = re.compile(r"\s*")


def library(module: str) -> Any:
    return require(module, extra="lerobot", purpose="Reading a LeRobot dataset")


class DatasetFolder:
    """Keys are paths below the dataset's root."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self._path, self.name = store, path, join(store.name, path)
        self._found: dict[str, StoredFile] = {}

    def find(self, key: str) -> StoredFile:
        """The file. It is looked up once, so reading it raises after any later change."""
        if key not in self._found:
            if (path := self.path_of(key)) and not os.path.exists(path):
                hint = ": its link leads nowhere. Run `git annex get`, or download it again"
                raise StoreError(f"the file is missing{hint if os.path.islink(path) else ''}")
            file = StoredFile.find(self.store, join(self._path, key))
            if file is None:
                raise StoreError("the file is missing")
            refuse_pointer(file.head)
            self._found[key] = file._replace(head=b"")  # there may be 100,000 of them
        return self._found[key]

    def path_of(self, key: str) -> str | None:
        """Where a file lies or would lie, if the dataset is a local folder."""
        store = self.store
        return (
            below(store.local_path, join(self._path, key))
            if isinstance(store, FolderStore)
            else None
        )

    def identity(self, key: str) -> str | None:
        """Text that changes with the file; None if it cannot be read."""
        try:
            file = self.find(key)
            if (path := file.path or self.store.local_path) is None:
                return f"{file.name} {self.store.identity(file.key)}"
            return f"{path} {Stamp.of(path).version} {file.key}"
        except (OSError, StoreError):
            return None

    def parquet_below(self, top: str) -> list[str]:
        """The keys that match `top/*/*.parquet`."""
        keys = [f"{top}/{a}/{b}" for a in self._names(top) for b in self._names(f"{top}/{a}")]
        return [key for key in keys if key.endswith(".parquet")]

    def read_bytes(self, key: str) -> bytes | None:
        data = self.store.read(join(self._path, key), _MOST_METADATA_BYTES)
        if data is not None:
            refuse_pointer(data)
        return None if data is None else bytes(data)

    def read_json(self, key: str) -> list[Any] | None:
        """Each value of a .json or .jsonl file, or None if there is no such file."""
        with self.reading(key):
            data = self.read_bytes(key)
            if data is None:
                return None
            values, decoder = [], json.JSONDecoder()
            try:
                text, at = data.decode(json.detect_encoding(data)).strip(), 0
                while at < len(text):
                    value, at = decoder.raw_decode(text, at)
                    values.append(value)
                    at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
            except UnicodeError as error:
                raise StoreError(f"it is not UTF-8 ({error}): save it again as UTF-8") from None
            except (ValueError, RecursionError) as error:
                raise StoreError(f"it is not valid JSON ({error})") from None
            return values

    @contextmanager
    def parquet(self, key: str) -> Iterator[Any]:
        """A pyarrow ParquetFile. Read it with `use_threads=False`, which is safe after a fork."""
        file, arrow = self.find(key), library("pyarrow")
        try:
            with opened(file) as content:
                yield library("pyarrow.parquet").ParquetFile(
                    content, metadata=_footer(file)[0], buffer_size=_BUFFER_BYTES, pre_buffer=False
                )
        except (arrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None) is not None or isinstance(error, MemoryError):
                raise
            raise StoreError(
                f"it is damaged, or its recording was interrupted ({str(error).strip()})"
            ) from error

    def row_groups(self, key: str) -> Integers:
        """The first row of each row group of a parquet file, and then its count of rows."""
        return _footer(self.find(key))[1]

    def reading(self, key: str, about: str = "") -> AbstractContextManager[None]:
        """Errors inside say which file they concern."""
        return locating(f"{about}{join(self.name, key)}")

    def _names(self, path: str) -> list[str]:
        try:
            names = set(self.store.children(join(self._path, path)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted((name for name in names if not name.startswith(".")), key=natural_order)


def inside(key: str, what: str) -> str:
    """A path from the dataset's own metadata, as a key."""
    parts = [part for part in re.split(r"[/\\]", key) if part not in ("", ".")]
    if not parts or ".." in parts or key[0] in "/\\" or ":" in parts[0] or "\0" in key:
        raise StoreError(f"{what} gives {brief(key)}, which is not a path inside the dataset")
    return "/".join(parts)


@contextmanager
def opened(file: StoredFile) -> Iterator[Any]:
    """What pyarrow and PyAV can read: a path if there is one, since they then need no GIL."""
    if file.path is None:
        yield io.BufferedReader(file.seekable(), _BUFFER_BYTES)
    else:
        with file.opened():  # refuses a file that has changed
            yield file.path


@lru_cache(maxsize=16)
def _footer(file: StoredFile) -> tuple[Any, Integers]:
    """Cached, since parsing a footer with a thousand row groups costs more than reading rows."""
    with opened(file) as content:
        footer = library("pyarrow.parquet").read_metadata(content)
    rows = [footer.row_group(at).num_rows for at in range(footer.num_row_groups)]
    return footer, offsets_of(np.array(rows, np.int64))
