"""What reading needs of zarr-python, in its versions 2 and 3: its objects, stores and codecs."""

import sys
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.stores.base import END, Reply, Store, Wanted
from fastpipe.stores.remote.forks import refuse_after_fork
from fastpipe.stores.remote.redaction import without_credentials
from fastpipe.support.extras import is_from

_V2_METADATA = (".zarray", ".zgroup", ".zattrs")


class Unwrapped(NamedTuple):
    """What lies behind an object: a local path, an fsspec file system with a path, or a store."""

    backing: str | tuple[Any, str] | Store
    path: str = ""
    version: int | None = None
    open_zip: Any = None  # a ZipFile being written, whose directory is not on disk yet


def unwrap(source: Any) -> Unwrapped | None:
    """None if `source` is not a group, an array or a store."""
    zarr = sys.modules.get("zarr")  # if it was never imported, this is none of its objects
    if zarr is not None and _is_version_3(zarr):
        if isinstance(source, zarr.Group | zarr.Array | zarr.AsyncGroup | zarr.AsyncArray):
            found = _unwrap_v3_store(zarr, source.store)
            return found._replace(path=source.path, version=source.metadata.zarr_format)
        if isinstance(source, zarr.storage.StorePath):
            return _unwrap_v3_store(zarr, source.store)._replace(path=source.path)
        if isinstance(source, zarr.abc.store.Store):
            return _unwrap_v3_store(zarr, source)
    elif zarr is not None:
        if isinstance(source, zarr.Group | zarr.Array):
            if getattr(source, "is_view", False):
                raise TypeError("a view of a zarr array cannot be read: pass the array itself")
            store, chunks = source.store, source.chunk_store
            if store is chunks or isinstance(store, zarr.storage.ConsolidatedMetadataStore):
                return _unwrap_v2_store(zarr, chunks)._replace(path=source.path)
            return Unwrapped(_MappingStore(chunks, store), source.path)
        if isinstance(source, zarr.storage.BaseStore):
            return _unwrap_v2_store(zarr, source)
    return _unwrap_mapping(source)


def _is_version_3(zarr: Any) -> bool:
    return hasattr(zarr, "AsyncArray")


# Stores are matched by exact type, since a subclass may read in a way of its own.
def _unwrap_v3_store(zarr: Any, store: Any) -> Unwrapped:
    if type(store) is zarr.storage.LocalStore:
        return Unwrapped(str(store.root))
    if isinstance(store, zarr.storage.ZipStore):
        if store.path is None:  # on a file object
            return Unwrapped(_AsyncStore(store, False, store))
        return _unwrap_zip(store.path, getattr(store, "_zf", None))
    if type(store) is zarr.storage.FsspecStore:
        return Unwrapped((getattr(store.fs, "sync_fs", store.fs), store.path))
    inner = store
    while isinstance(inner, zarr.storage.WrapperStore):
        inner = inner._store
    if isinstance(inner, zarr.storage.ZipStore):  # unpickling one may erase the zip
        return _unwrap_v3_store(zarr, inner)
    return Unwrapped(_AsyncStore(store, type(store) is not zarr.storage.MemoryStore, inner))


def _unwrap_v2_store(zarr: Any, store: Any) -> Unwrapped:
    if type(store) is zarr.storage.LRUStoreCache:
        return _unwrap_v2_store(zarr, store._store)
    if type(store) is zarr.storage.KVStore:
        return _unwrap_mapping(store._mutable_mapping) or Unwrapped(_MappingStore(store))
    if type(store) is zarr.storage.DirectoryStore:
        return Unwrapped(store.path)
    if isinstance(store, zarr.storage.ZipStore):
        return _unwrap_zip(store.path, store.zf)
    if type(store) is zarr.storage.FSStore:  # bypassed, as it reports I/O errors as absent keys
        return Unwrapped((store.fs, store.path))
    return Unwrapped(_MappingStore(store))


def _unwrap_mapping(source: Any) -> Unwrapped | None:
    if type(source).__name__ == "FSMap":
        return Unwrapped((source.fs, source.root))
    if isinstance(source, Mapping) and any(key in source for key in ("zarr.json", *_V2_METADATA)):
        return Unwrapped(_MappingStore(source))
    return None


def _unwrap_zip(path: Any, archive: Any) -> Unwrapped:
    if archive is None or archive.fp is None or archive.mode == "r":
        return Unwrapped(str(path))
    archive.fp.flush()
    return Unwrapped(str(path), open_zip=archive)


class _ObjectStore(Store):
    """A store object, read through its own methods."""

    def __init__(self, store: Any) -> None:
        self._store, self.name = store, f"<{type(store).__name__}>"  # its repr may hold secrets
        self._identity = uuid.uuid4().hex  # so cached chunks are never reused by a later run

    def identity(self, key: str) -> str:
        return self._identity


class _MappingStore(_ObjectStore):
    def __init__(self, chunks: Any, metadata: Any = None) -> None:
        super().__init__(chunks)
        self._metadata = chunks if metadata is None else metadata

    async def get(self, key: str, wanted: Wanted) -> Reply | None:
        try:
            value = (self._metadata if key.endswith(_V2_METADATA) else self._store)[key]
        except KeyError:
            return None
        data = memoryview(value.as_numpy_array() if hasattr(value, "as_numpy_array") else value)
        is_flat = data.c_contiguous and data.nbytes
        data = data.cast("B") if is_flat else memoryview(data.tobytes("A"))
        return Reply(wanted.cut_from(data), len(data))

    def children(self, path: str) -> Iterable[str]:
        prefix = f"{path}/" if path else ""
        for store in (self._metadata, self._store)[self._metadata is self._store :]:
            if hasattr(store, "listdir"):
                yield from store.listdir(path)
            else:
                yield from (k[len(prefix) :].split("/")[0] for k in store if k.startswith(prefix))


class _AsyncStore(_ObjectStore):
    def __init__(self, store: Any, is_remote: bool, innermost: Any) -> None:
        super().__init__(store)
        self.is_remote = is_remote
        self._backend = type(getattr(innermost, "store", None))  # obstore's, for an ObjectStore

    async def get(self, key: str, wanted: Wanted) -> Reply | None:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest

        start, length = wanted
        if start is None:
            data = await self._get(key, None)
            return None if data is None else Reply(wanted.cut_from(data), len(data))
        if start == END:
            try:
                data = await self._get(key, SuffixByteRequest(length))
                return None if data is None else Reply(data)
            except OSError:  # Azure has no suffix ranges
                start, length = wanted.within(await self._ask(self._store.getsize, key))
        data = await self._get(key, RangeByteRequest(start, start + max(1, length)))
        return None if data is None else Reply(data[:length])

    def children(self, path: str) -> list[str]:
        async def collect() -> list[str]:
            return [name async for name in self._store.list_dir(path)]

        if not self._store.supports_listing:
            raise OSError("this kind of store cannot list")
        return list(self.wait(self._ask(collect)))

    async def _get(self, key: str, byte_range: Any) -> memoryview | None:
        from zarr.core.buffer.cpu import buffer_prototype

        found = await self._ask(self._store.get, key, buffer_prototype, byte_range)
        return (
            None if found is None else np.ascontiguousarray(found.as_numpy_array()).view("B").data
        )

    async def _ask(self, request: Any, *arguments: Any) -> Any:
        refuse_after_fork(self._backend)
        try:
            if is_from(self._backend, "obstore"):
                return await request(*arguments)
            # Any other store may be bound to zarr's own event loop.
            return await self.run_blocking(lambda: _wait(request(*arguments)))
        except (OSError, MemoryError):
            raise
        except Exception as error:  # obstore, for one, has exceptions of its own
            text = without_credentials(f"{type(error).__name__}: {error}")
        raise OSError(text)


def _wait(request: Any) -> Any:
    from zarr.core.sync import sync

    return sync(request)


class ZarrCodec:
    """A v3 codec that some package has registered with zarr 3."""

    def __init__(self, name: str, codec: Any, spec: Any) -> None:
        self._name, self._codec, self._spec = name, codec, spec

    def encoded(self) -> tuple[tuple[int, ...], np.dtype[Any], NDArray[Any]]:
        """The shape, type and fill value that a values-to-values codec stores."""
        try:
            spec = self._codec.resolve_metadata(self._spec)
            shape, dtype = _layout(spec)
            return shape, dtype, np.asarray(spec.fill_value).astype(dtype)
        except Exception as error:
            raise StoreError(f"{self._name} cannot encode the fill value ({error})") from error

    def to_bytes(self, data: memoryview) -> memoryview:
        return memoryview(self._decode(self._spec.prototype.buffer.from_bytes(data)).to_bytes())

    def to_values(self, data: memoryview | NDArray[Any]) -> NDArray[Any]:
        buffers = self._spec.prototype
        if isinstance(data, memoryview):
            decoded = self._decode(buffers.buffer.from_bytes(data))
        else:
            decoded = self._decode(buffers.nd_buffer.from_numpy_array(data))
        values: NDArray[Any] = decoded.as_numpy_array()
        if (values.shape, values.dtype.newbyteorder("=")) != _layout(self._spec):
            raise StoreError(f"{self._name} decoded it to {values.shape} {values.dtype}")
        return values

    def _decode(self, buffer: Any) -> Any:
        try:
            [decoded] = _wait(self._codec.decode([(buffer, self._spec)]))
        except Exception as error:
            raise StoreError(f"{self._name} could not decode it ({error})") from error
        return decoded


def find_zarr_codec(
    name: str,
    configuration: dict[str, Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    fill: NDArray[Any] | None,
    kind: str,
) -> ZarrCodec | None:
    """`kind` is "values" (to values), "serializer" (values to bytes) or "bytes" (to bytes)."""
    import zarr

    if not _is_version_3(zarr):
        return None
    from zarr.abc import codec as bases
    from zarr.core.array_spec import ArrayConfig, ArraySpec
    from zarr.core.buffer.cpu import buffer_prototype

    base = {
        "values": bases.ArrayArrayCodec,
        "serializer": bases.ArrayBytesCodec,
        "bytes": bases.BytesBytesCodec,
    }[kind]
    try:
        codec_class = zarr.registry.get_codec_class(name)
    except (KeyError, ValueError):
        return None
    if not issubclass(codec_class, base):
        return None
    try:
        typed = dtype  # zarr 3.0 uses numpy's types
        if hasattr(zarr.core, "dtype"):
            typed = zarr.core.dtype.get_data_type_from_native_dtype(dtype)
        value = (np.zeros((), dtype) if fill is None else fill)[()]
        spec = ArraySpec(shape, typed, value, ArrayConfig.from_dict({}), buffer_prototype)
        codec = codec_class.from_dict({"name": name, "configuration": configuration})
        return ZarrCodec(name, codec.evolve_from_array_spec(spec), spec)
    except Exception as error:
        raise StoreError(f"the codec {name!r} has settings that are not valid ({error})") from error


def _layout(spec: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    dtype = spec.dtype if isinstance(spec.dtype, np.dtype) else spec.dtype.to_native_dtype()
    return tuple(spec.shape), dtype.newbyteorder("=")
