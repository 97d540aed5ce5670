"""What h5py says of a group or an array, as plain values that outlive its handle.

These use h5py's low-level calls, which cost a third of its classes: a file may have 100,000 nodes.
"""

import math
from itertools import chain
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5r, h5s, h5t

from fastpipe.errors import StoreError
from fastpipe.formats.cf import ATTRIBUTES

# How netCDF-4 and dimension scales refer to one another. None of these is the user's.
_BOOKKEEPING = {"DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}
_BOOKKEEPING |= {"_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"}
_NETCDF_MARKS = ("_FillValue", "_Netcdf4Coordinates", "_Netcdf4Dimid")
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"

_types: dict[bytes, tuple[np.dtype[Any], bool]] = {}


class Link(NamedTuple):
    """A soft link, or with `file` an external one."""

    path: str
    file: str | None = None


class GroupNode(NamedTuple):
    links: dict[str, Link | None]  # None for an ordinary member
    address: tuple[int, int]  # identifies it within its file, by whichever link it is reached
    has_attributes: bool


class Filter(NamedTuple):
    number: int
    settings: tuple[int, ...]
    name: str


class ArrayNode(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # as h5py gives it
    is_plain: bool  # whether the stored bytes are values of that type as they stand
    # "contiguous", "chunked", "unlistable" (chunks), "compact", "unwritten", "virtual", "external";
    # or "short", where the shape goes on past the stored rows
    layout: str
    start: int = 0  # if contiguous
    chunks: tuple[int, ...] = ()
    filters: tuple[Filter, ...] = ()
    dimension_names: tuple[str | None, ...] | None = None
    # By name. Those that every dataset asks for are read while the array is open; others are None.
    attributes: dict[str, Any] | None = None
    is_bare_dimension: bool = False  # netCDF's placeholder for an axis that has no coordinates
    has_scales: bool = False  # as netCDF's variables have
    unlimited: str | None = None  # the path of its first dimension, if it may be shorter than that

    @property
    def grid(self) -> tuple[int, ...]:
        """How many chunks lie along each axis."""
        return tuple(-(-n // side) for n, side in zip(self.shape, self.chunks, strict=True))


def encoded(path: str) -> bytes:
    return b"/" + path.encode(errors="surrogateescape")


class NeedsPathError(StoreError):
    """HDF5 would look for an array's other files, which crashes it if it reads a file object."""


def describe(file: Any, path: str, has_path: bool = False) -> GroupNode | ArrayNode | None:
    """None for a named datatype, and for an empty dataset, which has no shape."""
    name = encoded(path)
    about = h5g.get_objinfo(file, name)
    if about.type == h5g.GROUP:
        return _group(h5g.open(file, name) if path else file, about.objno)
    return _array(h5d.open(file, name), path, has_path) if about.type == h5g.DATASET else None


def dimension_length(scale: Any) -> int:
    """netCDF records no length for an unlimited dimension. It is that of the longest variable."""
    lengths = [len(scale)]
    for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
        lengths.append(h5r.dereference(reference, scale.id).shape[axis])
    return max(lengths)


def attribute_names(stored: Any) -> list[str]:
    """The user's own attributes of an h5py group or dataset."""
    names = list(stored.attrs)
    is_scale = "CLASS" in names and isinstance(stored, h5py.Dataset) and stored.is_scale
    hidden = _BOOKKEEPING | {"CLASS", "NAME"} if is_scale else _BOOKKEEPING
    return [name for name in names if name not in hidden]


def plain_value(value: Any) -> Any:
    """An attribute as JSON would hold it. netCDF stores even one number as a list."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.shape == (1,) else value.tolist()
    return _with_text(value)


def _with_text(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return [_with_text(plain_value(v) if isinstance(v, np.generic) else v) for v in value]
    if isinstance(value, bytes):
        return _text(value)
    return None if isinstance(value, h5py.Empty | h5py.Reference) else value


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _group(group: Any, address: tuple[int, int]) -> GroupNode:
    kinds: dict[bytes, int] = {}
    group.links.iterate(lambda name, info: kinds.__setitem__(name, info.type), info=True)
    links: dict[str, Link | None] = {}
    for name, kind in kinds.items():
        if kind == h5l.TYPE_HARD:
            links[_text(name)] = None
        elif kind == h5l.TYPE_SOFT:
            links[_text(name)] = Link(_text(group.links.get_val(name)))
        elif kind == h5l.TYPE_EXTERNAL:
            links[_text(name)] = Link(*map(_text, group.links.get_val(name)[::-1]))
    return GroupNode(links, address, h5a.get_num_attrs(group) > 0)


def _array(array: Any, path: str, has_path: bool) -> ArrayNode | None:
    start = array.get_offset()
    settings = array.get_create_plist() if start is None else None
    if settings and not has_path and _grows_with_its_sources(settings):
        raise NeedsPathError("its storage is virtual, which can be read only from a local folder")
    space = array.get_space()
    if (shape := space.get_simple_extent_dims()) is None:
        return None
    dtype, is_plain = _type(array.get_type())
    node = ArrayNode(shape + dtype.shape, dtype.base, is_plain, "contiguous", start or 0)
    if h5a.get_num_attrs(array):
        node = _with_attributes(node, h5py.Dataset(array, readonly=True), path)
    # After a userblock, even an array that was never written has an offset.
    if start is not None and array.get_storage_size() >= math.prod(shape) * dtype.itemsize:
        return node
    settings = settings or array.get_create_plist()
    layout = settings.get_layout()
    if layout == h5d.CHUNKED:
        listed = map(settings.get_filter, range(settings.get_nfilters()))
        filters = tuple(Filter(number, values, _text(name)) for number, _, values, name in listed)
        chunks = settings.get_chunk() + dtype.shape
        # HDF5 (2.0 still) may list chunks at wrong positions if only a later axis can grow.
        most = space.get_simple_extent_dims(maxdims=True)
        is_listable = most.count(h5s.UNLIMITED) != 1 or most[0] == h5s.UNLIMITED
        kind = "chunked" if is_listable else "unlistable"
        return node._replace(layout=kind, chunks=chunks, filters=filters)
    if layout == h5d.CONTIGUOUS and settings.get_external_count():
        return node._replace(layout="external")
    names = {h5d.COMPACT: "compact", h5d.VIRTUAL: "virtual", h5d.CONTIGUOUS: "unwritten"}
    return node._replace(layout=names[layout], is_plain=False)


def _grows_with_its_sources(settings: Any) -> bool:
    count = settings.get_virtual_count() if settings.get_layout() == h5d.VIRTUAL else 0
    return any(
        h5s.UNLIMITED in chain(*space.get_regular_hyperslab())
        for space in map(settings.get_virtual_vspace, range(count))
        if space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    )


def _type(stored: Any) -> tuple[np.dtype[Any], bool]:
    key = stored.encode()
    if key not in _types:
        dtype = stored.dtype
        # HDF5 would convert a 12-bit integer, say, or text that is padded with spaces.
        _types[key] = dtype, dtype.kind in "biufcS" and stored == h5t.py_create(dtype, logical=True)
    return _types[key]


def _with_attributes(node: ArrayNode, array: Any, path: str) -> ArrayNode:
    attributes = array.attrs
    own = {
        name: attributes[name] if name in ATTRIBUTES else None for name in attribute_names(array)
    }
    node = node._replace(attributes=own)
    scales: list[str | None] = []
    if "DIMENSION_LIST" in attributes:
        listed = attributes["DIMENSION_LIST"]
        found = (h5r.get_name(axis[0], array.id) if len(axis) else None for axis in listed)
        scales = [scale and _text(scale).lstrip("/") for scale in found]
    elif "DIMENSION_LABELS" in attributes:
        return node._replace(dimension_names=tuple(axis.label or None for axis in array.dims))
    elif "CLASS" in attributes and array.is_scale and node.shape:
        scales = [path, *[None] * (len(node.shape) - 1)]
        is_bare = not own and str(plain_value(attributes.get("NAME"))).startswith(_BARE_DIMENSION)
        node = node._replace(is_bare_dimension=is_bare)
    if not scales:
        return node
    # Elsewhere than in netCDF, rows that were never written might pass for real integers.
    marks_gaps = node.dtype.kind == "f" or any(name in attributes for name in _NETCDF_MARKS)
    return node._replace(
        dimension_names=tuple(scale and scale.rpartition("/")[2] for scale in scales),
        has_scales=True,
        unlimited=scales[0] if marks_gaps and array.maxshape[0] is None else None,
    )
