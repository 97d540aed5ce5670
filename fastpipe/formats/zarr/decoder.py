"""A list of codecs, made into a decoder for chunks of one shape."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numcodecs import VLenBytes, VLenUTF8
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.step import CodecStep, Size, as_bytes
from fastpipe.formats.zarr import registry
from fastpipe.formats.zarr.metadata import Document, Named
from fastpipe.formats.zarr.shard_layout import ABSENT, ShardLayout, check_index, parse_layout
from fastpipe.formats.zarr.zarr_python import ZarrCodec, find_zarr_codec
from fastpipe.stores import limits
from fastpipe.stores.failures import brief

_STRING_CODECS = {"vlen-bytes": VLenBytes(), "vlen-utf8": VLenUTF8()}
_STRUCTURAL = ("bytes", "endian", "transpose", "sharding_indexed")


class ChunkSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: NDArray[Any] | None = None  # None where a filter has left it unknown
    nesting: int = 0  # how many shards the chunk lies in
    may_lack: bool = True  # whether what a shard lacks is the fill value, or an error

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ChunkDecoder:
    """Undoes the bytes-to-bytes codecs, then the one from values to bytes, then the rest."""

    def __init__(self, codecs: Sequence[Named], spec: ChunkSpec) -> None:
        for codec in codecs:
            registry.refuse_pickle(codec)
        _check_size(spec)
        self.nbytes = spec.nbytes
        self.is_plain = False  # whether `steps` give the very bytes of the values
        self.is_tuned = True
        self._array_steps: list[Callable[[NDArray[Any]], NDArray[Any]]] = []
        rest = list(codecs)
        while rest and (inner := self._add_array_step(rest[0], spec)):
            spec, rest = inner, rest[1:]
        self._deserialize, self.stored = self._serializer(rest, spec)
        self.steps: list[CodecStep] = []  # in the order of decoding
        for codec in rest:
            self.steps.insert(0, _bytes_step(codec, spec, self.stored))
            self.stored = self.steps[0].encoded
            if self.stored.most > 4 * limits.CHUNK_BYTES:
                raise StoreError(f"its codecs may enlarge a chunk to {self.stored.most:,} bytes")
        self.is_tuned &= all(step.is_tuned for step in self.steps)

    def decode(self, data: memoryview) -> NDArray[Any]:
        return self.to_values(self.to_bytes(data))

    def to_bytes(self, data: memoryview, room: memoryview | None = None) -> memoryview:
        """Undoes `steps`. The result may be `room`, which has `nbytes` bytes."""
        self.stored.check(len(data))
        for step in self.steps:
            fits = step is self.steps[-1] and step.decoded == (self.nbytes, True)
            data = step.run(data, room if fits else None)
        return data

    def to_values(self, data: memoryview) -> NDArray[Any]:
        """The values, in any byte and axis order, perhaps as a view of `data`."""
        values = self._deserialize(data)
        for undo in self._array_steps:
            values = undo(values)
        return values

    def _add_array_step(self, codec: Named, spec: ChunkSpec) -> ChunkSpec | None:
        """What the codec makes of `spec`, or None if it does not map values to values."""
        if codec.name == "transpose":
            order = axis_order(codec.configuration, len(spec.shape))
            if list(order) != sorted(order):
                self._array_steps.insert(0, partial(np.transpose, axes=np.argsort(order).tolist()))
            return spec._replace(shape=tuple(spec.shape[axis] for axis in order))
        if registry.short_name(codec) == "bitround":
            return spec
        if spec.dtype.hasobject:
            return None
        if foreign := _through_zarr(codec, spec, "values"):
            self._array_steps.insert(0, foreign.to_values)
            self.is_tuned = False
            return ChunkSpec(*foreign.encoded(), spec.nesting, spec.may_lack)
        if registry.short_name(codec) not in registry.ARRAY_FILTERS:
            return None
        step = registry.make_step(codec, Size(spec.nbytes, True))
        dtype = registry.encoded_dtype(codec)
        count = step.encoded.most // dtype.itemsize
        self._array_steps.insert(0, partial(_unfilter, step, dtype, spec))
        self.is_tuned = False
        shape = spec.shape if count == math.prod(spec.shape) else (count,)
        return ChunkSpec(shape, dtype.newbyteorder("="), None, spec.nesting)

    def _serializer(
        self, codecs: list[Named], spec: ChunkSpec
    ) -> tuple[Callable[[memoryview], NDArray[Any]], Size]:
        """Takes the values-to-bytes codec off the front of `codecs`."""
        if not codecs:
            raise StoreError("its codecs lack one that turns values into bytes")
        name = codecs[0].name
        if name == "sharding_indexed":
            shard = _WholeShard(codecs.pop(0).configuration, spec)
            self.is_tuned = False
            return shard.decode, shard.stored
        if spec.dtype.hasobject:
            if name not in _STRING_CODECS:
                raise StoreError(
                    f"objects stored by the codec {brief(name)} are not supported, "
                    "only byte strings (vlen-bytes) and text (vlen-utf8)"
                )
            decode = partial(_strings, codecs.pop(0).name, spec.shape)
            return decode, Size(limits.VARIABLE_CHUNK_BYTES, False)
        if foreign := _through_zarr(codecs[0], spec, "serializer"):
            del codecs[0]
            self.is_tuned = False
            return foreign.to_values, Size(spec.nbytes, True).loosely()
        endian = "little"
        if name in ("bytes", "endian"):  # the second is from drafts of v3
            endian = codecs.pop(0).configuration.get("endian") or endian
            if endian not in ("little", "big"):
                raise StoreError(f'endian should be "little" or "big", not {brief(endian)}')
        # Otherwise the codec (zfp, or an image format) stays, and decodes to the values' bytes.
        dtype = spec.dtype.newbyteorder(">" if endian == "big" else "<")
        self.is_plain = dtype.isnative and not self._array_steps
        return partial(_numbers, dtype, spec.shape), Size(spec.nbytes, True)


_IN_USE: WeakValueDictionary[Hashable, ChunkDecoder] = WeakValueDictionary()


def shared_decoder(codecs: Sequence[Named], spec: ChunkSpec) -> ChunkDecoder:
    """One for all the arrays that are encoded alike. Joined stores may have 100,000 of them."""
    fill: Any = spec.fill
    if fill is not None:
        fill = fill[()] if spec.dtype.hasobject else fill.tobytes()
    key = repr([*map(tuple, codecs)]), spec.shape, spec.dtype, fill, spec.nesting, spec.may_lack
    if (decoder := _IN_USE.get(key)) is None:
        decoder = _IN_USE[key] = ChunkDecoder(codecs, spec)
    return decoder


class IndexDecoder:
    """A shard's index: for each inner chunk, its start and its length."""

    def __init__(self, layout: ShardLayout, nesting: int) -> None:
        if nesting > limits.SHARD_NESTING:
            raise StoreError(f"its shards nest deeper than the limit of {limits.SHARD_NESTING}")
        self._layout = layout
        spec = ChunkSpec((*layout.grid, 2), np.dtype(np.uint64), None, nesting)
        self._decoder = ChunkDecoder(layout.index_codecs, spec)
        if not self._decoder.stored.is_exact:
            raise StoreError("index_codecs must give a fixed size, so they may not compress")
        self.nbytes = self._decoder.stored.most

    def decode(self, data: memoryview, shard_bytes: int | None) -> NDArray[np.uint64]:
        try:
            index = np.array(self._decoder.decode(data), np.uint64, order="C")
            check_index(index, self._layout, self.nbytes, shard_bytes)
        except StoreError as error:
            raise StoreError(f"the shard's index is damaged: {error}") from error
        return index


class _WholeShard:
    """A shard that cannot be read in parts: one inside another, or inside a compressor."""

    def __init__(self, configuration: Document, spec: ChunkSpec) -> None:
        self._spec, self._layout = spec, parse_layout(configuration, spec.shape)
        inner = spec._replace(shape=self._layout.chunk_shape, nesting=spec.nesting + 1)
        self._index = IndexDecoder(self._layout, inner.nesting)
        self._inner = ChunkDecoder(self._layout.codecs, inner)
        most = math.prod(self._layout.grid) * self._inner.stored.most + self._index.nbytes
        # Writers may leave gaps between chunks.
        self.stored = Size(min(limits.stored_bytes(most), limits.CHUNK_BYTES), False)

    def decode(self, data: memoryview) -> NDArray[Any]:
        layout, count = self._layout, self._index.nbytes
        index = self._index.decode(
            data[-count:] if layout.index_is_last else data[:count], len(data)
        )
        values = np.empty(self._spec.shape, self._spec.dtype)
        for position in np.ndindex(*layout.grid):
            start, length = index[position].tolist()
            region = tuple(
                slice(i * n, i * n + n) for i, n in zip(position, layout.chunk_shape, strict=True)
            )
            if start != ABSENT:
                values[region] = self._inner.decode(data[start : start + length])
            elif self._spec.may_lack and self._spec.fill is not None:
                values[region] = self._spec.fill
            else:
                raise StoreError(f"its inner chunk {position} is absent")
        return values


def axis_order(configuration: Document, rank: int) -> tuple[int, ...]:
    """A transpose codec's permutation."""
    order, axes = configuration.get("order"), list(range(rank))
    if order in ("C", "F"):  # from drafts of v3
        return tuple(axes if order == "C" else axes[::-1])
    if isinstance(order, list | tuple) and len(order) == rank and all(a in order for a in axes):
        return tuple(map(int, order))
    raise StoreError(f"the transpose order {brief(order)} is not an order of {rank} axes")


def _through_zarr(codec: Named, spec: ChunkSpec, kind: str) -> ZarrCodec | None:
    """The fallback: a codec of that kind which only zarr-python's registry knows."""
    if codec.name in _STRUCTURAL or registry.is_registered(codec):
        return None
    return find_zarr_codec(*codec, spec.shape, spec.dtype, spec.fill, kind)


def _bytes_step(codec: Named, spec: ChunkSpec, decoded: Size) -> CodecStep:
    if codec.name in _STRUCTURAL:
        raise StoreError(f"the codec {codec.name!r} is out of place in its list")
    if foreign := _through_zarr(codec, spec, "bytes"):
        decode = foreign.to_bytes
        return CodecStep(
            codec.name, lambda data, *_: decode(data), decoded, decoded.loosely(), False
        )
    return registry.make_step(codec, decoded)


def _check_size(spec: ChunkSpec) -> None:
    if spec.nbytes > limits.CHUNK_BYTES:
        raise StoreError(
            f"a chunk of shape {spec.shape} decodes to {spec.nbytes:,} bytes, past the limit of "
            f"{limits.CHUNK_BYTES:,}: write the array again with smaller chunks"
        )


def _numbers(dtype: np.dtype[Any], shape: tuple[int, ...], data: memoryview) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(shape)


def _unfilter(
    step: CodecStep, stored: np.dtype[Any], spec: ChunkSpec, values: NDArray[Any]
) -> NDArray[Any]:
    data = as_bytes(np.ascontiguousarray(values, stored))
    return _numbers(spec.dtype, spec.shape, step.run(data))


def _strings(name: str, shape: tuple[int, ...], data: memoryview) -> NDArray[Any]:
    count, declared = math.prod(shape), int.from_bytes(data[:4], "little")
    if len(data) < 4 + 4 * count:
        raise StoreError(f"it is truncated: {len(data):,} bytes cannot hold {count:,} strings")
    if declared != count:
        raise StoreError(f"it holds {declared:,} strings, not {count:,}")
    try:
        items: NDArray[Any] = _STRING_CODECS[name].decode(data)
    except (ValueError, SystemError) as error:  # the second, for a length read as negative
        raise StoreError(f"{name} could not decode it ({error})") from error
    used = sum(map(len, items)) if name == "vlen-bytes" else len("".join(items).encode())
    Size(4 + 4 * count + used, True).check(len(data))
    return items.reshape(shape)
