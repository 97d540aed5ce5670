"""numpy's .npy files, alone or as a folder of arrays that share their rows."""

import io
import math
import re
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Storage
from fastpipe.formats.contiguous import ContiguousArray
from fastpipe.formats.protocol import Format, Shapes, Source
from fastpipe.native import calls
from fastpipe.stores.base import ByteRange, Store, join
from fastpipe.stores.failures import locating
from fastpipe.stores.foreign_files import refuse_pointer
from fastpipe.stores.globs import natural_order
from fastpipe.stores.local.files import below
from fastpipe.stores.stored_file import StoredFile
from fastpipe.support.parallel import map_concurrently, then

_MAGIC = b"\x93NUMPY"
# In a folder of arrays: a video, a subfolder's array, or one of a series of frames.
_STREAM = re.compile(
    r".*\.(mp4|mkv|avi|mov|webm|npy)|(.*/.*\d|.*\d{3}|\d+)\.(jpe?g|png|tiff?|webp|bmp)", re.I
)
_NAMES_TRIED = 8
# In Fortran order a band is a short run of bytes from every column. These set its length, on which
# shuffle orders depend.
_RUN_BYTES, _MOST_BAND_BYTES = 512, 4 * 2**20
_SHORT_COLUMN_BYTES = 4096  # up to this, reading whole columns beats a read for each


class NpyFormat(Format):
    def open_file(self, file: StoredFile, inner: str) -> list[Source] | None:
        if not file.head.startswith(_MAGIC):
            return None
        if inner:
            raise FileNotFoundError(f"{file.name} is one array, with no {inner!r} inside")
        return [NpySource(file.name, file.store, {"": file.key})]

    def open_folder(self, store: Store, path: str) -> list[Source] | None:
        try:
            names = sorted(set(store.children(path)), key=natural_order)
        except OSError:
            return None
        # By name, so that a damaged file is reported and not left out. macOS adds "._" files.
        files = {
            name[:-4]: join(path, name)
            for name in names
            if name.lower().endswith(".npy") and not name.startswith(".")
        }
        others = [join(path, n) for n in names if not n.lower().endswith(".npy") and n[:1] != "."]
        return [NpySource(join(store.name, path), store, files, others)] if files else None


class NpySource(Source):
    def __init__(
        self, name: str, store: Store, files: dict[str, str], others: Sequence[str] = ()
    ) -> None:
        """`others` are the keys of what else lies in the folder."""
        self.name, self._store, self._files, self._others = name, store, files, others
        self.is_array, self.is_remote = "" in files, store.is_remote
        self.local_path = store.local_path and below(store.local_path, files.get("", ""))
        self._arrays: dict[str, ContiguousArray] = {}

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        shapes = map_concurrently(self._shape, list(self._files), self.is_remote)
        return dict(zip(self._files, shapes, strict=True))

    def frame_shapes(self) -> Shapes:
        for key in self._others:
            names = [name := key.rpartition("/")[2]]
            if "." not in name:
                with suppress(OSError):  # it is no folder
                    names = [join(name, n) for n in islice(self._store.children(key), _NAMES_TRIED)]
            if stream := next(filter(_STREAM.fullmatch, names), None):
                raise StoreError(
                    f"{self.name} also holds {stream}, but only its own .npy files can be read. "
                    f"Pass keys={list(self._files)} to do without it, or keep your own Dataset, "
                    "and give that to fastpipe.DataLoader or to_zarr."
                )
        return super().frame_shapes()

    def short_name(self, name: str) -> str:
        return name.removesuffix(".npy") if self.is_array else name

    def has_array(self, path: str) -> bool:
        return path in self._files

    def open_array(self, path: str, missing: str = "fill") -> ContiguousArray:
        if path not in self._files:
            raise FileNotFoundError(f"{self.name} has no array {path!r}")
        if path not in self._arrays:
            key = self._files[path]
            with locating(f"array {join(self._store.name, key)}"):
                self._arrays[path] = _open(StoredFile.find(self._store, key))
        return self._arrays[path]

    def files_of(self, path: str) -> list[str]:
        root, key = self._store.local_path, self._files.get(path)
        return super().files_of(path) + ([below(root, key)] if root and key else [])

    def _shape(self, path: str) -> tuple[int, ...] | None:
        try:
            return self.open_array(path).shape
        except StoreError:
            return None


class FortranArray(ContiguousArray):
    """Each cell of a row has a column of its own in the file.

    The file is never mapped, since the process would die if it were then cut short.
    """

    order = "F"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        most = _MOST_BAND_BYTES // max(1, self._row_bytes)
        self.band_rows = max(self.band_rows, min(_RUN_BYTES // self.dtype.itemsize, most))
        # The same bytes, with a band for each column.
        flat = (math.prod(self.shape),)
        self._columns = ContiguousArray(self.name, self._file, self._start, flat, self.dtype)
        self._columns.band_rows = self.shape[0]

    def chunk_map(self) -> None:
        return None

    def fetch(self, bands: Sequence[int]) -> Future[list[Any]]:
        cells = range(count := math.prod(self.shape[1:]))
        runs = [run for band in bands for run in self._runs(self.rows_of(band), cells)]
        return then(
            self._file.fetch(runs),
            lambda found: [found[at * count : (at + 1) * count] for at in range(len(bands))],
        )

    def storage(self) -> Storage:
        return Storage("raw, Fortran order", is_tuned=False)

    def _runs(self, rows: range, cells: range) -> list[ByteRange]:
        width = self.dtype.itemsize
        first, height = self._start + rows.start * width, self.shape[0] * width
        return [(first + cell * height, len(rows) * width) for cell in cells]

    def _read(self, row: int, cell: int, out: NDArray[Any], fetched: Any) -> None:
        if fetched is None:
            rows, cells = range(row, row + len(out)), range(cell, cell + out[0].size)
            step = _MOST_BAND_BYTES // min(self.shape[0] * self.dtype.itemsize, _SHORT_COLUMN_BYTES)
            fetched = [self._gather(rows, cells[at:][:step]) for at in range(0, len(cells), step)]
        values = np.frombuffer(b"".join(fetched), self.dtype)
        out[...] = values.reshape(*out.shape[:0:-1], -1).T[: len(out)]

    def _gather(self, rows: range, cells: range) -> bytes:
        """These rows of these columns, in the file's order."""
        height = self.shape[0] * self.dtype.itemsize
        if height <= _SHORT_COLUMN_BYTES:
            [whole] = self._file.read([(self._start + cells.start * height, len(cells) * height)])
            columns = np.frombuffer(whole, self.dtype).reshape(len(cells), -1)
            return columns[:, rows.start : rows.stop].tobytes()
        if described := self._columns.described():
            out = np.empty(len(cells) * len(rows), self.dtype)
            runs = np.tile(np.array([0, cells.start, rows.start, len(rows), 0, 0]), (len(cells), 1))
            runs[:, [calls.BAND, calls.TO]] += np.arange(len(cells))[:, None] * (1, len(rows))
            if calls.read_runs(described, runs, out):
                return out.tobytes()
        return b"".join(self._file.read(self._runs(rows, cells)))


def _open(file: StoredFile | None) -> ContiguousArray:
    if file is None:
        raise FileNotFoundError("it is not a file")
    refuse_pointer(file.head)
    shape, is_fortran, dtype, start = _read_header(file)
    if dtype.hasobject:
        raise StoreError(
            "it holds Python objects, which are refused because unpickling them can run any code. "
            "If you trust the file, load it with numpy and save arrays of numbers or text"
        )
    if dtype.kind not in "biufcSUmM" or not dtype.itemsize:
        raise StoreError(f"its type {dtype} is not supported: save each field as a file of its own")
    times = dtype.newbyteorder("=") if dtype.kind in "mM" else None
    if times is not None:
        dtype = np.dtype("i8").newbyteorder(dtype.byteorder)
    size, needed = file.size(), start + math.prod(shape) * dtype.itemsize
    if size is not None and size < needed:
        raise StoreError(
            f"it is cut short: {shape} {dtype} needs {needed:,} bytes, and it has {size:,}. "
            "Copy or save it again"
        )
    kind = FortranArray if is_fortran and len(shape) > 1 else ContiguousArray
    array = kind(file.name, file, start, shape, dtype)
    array.times = times
    return array


def _read_header(file: StoredFile) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    head, npy = io.BytesIO(file.head), np.lib.format
    try:
        # Version 3 differs from 2 only in the names of fields, which are refused anyway.
        read = (
            npy.read_array_header_1_0 if npy.read_magic(head)[0] == 1 else npy.read_array_header_2_0
        )
        shape, is_fortran, dtype = read(head)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise StoreError(f"its header is cut short, damaged or not numpy's ({error})") from None
    return shape, is_fortran, dtype, head.tell()
