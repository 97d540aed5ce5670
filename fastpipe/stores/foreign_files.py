"""Healthy files that are not what was expected, known by their first bytes."""

from collections.abc import Collection

import google_crc32c

from fastpipe.errors import StoreError

POINTER_BYTES = 64  # enough to know one by
SELF_SIZED_BYTES = 128  # a file of this size is as long as the Git LFS pointer to it

_POINTERS = {
    b"version https://git-lfs": (
        "it is a Git LFS pointer, not the file itself: run `git lfs pull` in the clone, or use the "
        "host's download link"
    ),
    b"/annex/objects/": "it is a git-annex pointer, not the file itself: run `git annex get`",
}
_CONVERT = "Load it with {}, and pass a Dataset of it to fastpipe.DataLoader or fastpipe.to_zarr"
_UNPACK = "Unpack it, and name what it holds"
_VIDEO = (
    "Videos are read as the cameras of a LeRobot folder, so name that folder. Otherwise, "
    "pass a Dataset of its frames to fastpipe.DataLoader or fastpipe.to_zarr"
)
_IMAGE = "Pass a Dataset of the images to fastpipe.DataLoader or fastpipe.to_zarr"
# What it is, the way forward, and the bytes that show it, by their offset.
_FORMATS: tuple[tuple[str, str, int, tuple[bytes, ...]], ...] = (
    (
        "a Parquet file",
        f"If it is part of a LeRobot dataset, name that folder. {_CONVERT.format('pyarrow')}",
        0,
        (b"PAR1", b"PARE"),
    ),
    ("an Arrow file", _CONVERT.format("pyarrow"), 0, (b"ARROW1", b"FEA1", b"\xff\xff\xff\xff")),
    (
        "a netCDF-3 file",
        "Convert it to netCDF-4 with `nccopy -k nc4`, or to Zarr with xarray",
        0,
        (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    ),
    ("an HDF4 file", "Convert it to HDF5 with `h4toh5`", 0, (b"\x0e\x03\x13\x01",)),
    ("a GRIB file", "Convert it to Zarr with xarray and cfgrib", 0, (b"GRIB",)),
    ("a MATLAB 5 file", "Save it again with -v7.3, which is HDF5", 0, (b"MATLAB 5.0",)),
    ("a FITS file", _CONVERT.format("astropy"), 0, (b"SIMPLE  =",)),
    ("a NIfTI file", _CONVERT.format("nibabel"), 344, (b"n+1\0",)),
    ("a DICOM file", _CONVERT.format("pydicom"), 128, (b"DICM",)),
    ("an SQLite database", _CONVERT.format("sqlite3"), 0, (b"SQLite format 3",)),
    ("an LMDB database", _CONVERT.format("lmdb"), 16, (b"\xde\xc0\xef\xbe",)),
    ("an MCAP recording", _CONVERT.format("mcap"), 0, (b"\x89MCAP",)),
    ("a ROS bag", _CONVERT.format("rosbags"), 0, (b"#ROSBAG",)),
    ("a safetensors file", _CONVERT.format("safetensors"), 4, (b'\0\0\0\0{"',)),
    (
        "a pickle",
        _CONVERT.format("pickle or torch.load, if you trust it"),
        0,
        (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95"),
    ),
    ("a tar archive", _UNPACK, 257, (b"ustar",)),
    ("a gzip file", _UNPACK, 0, (b"\x1f\x8b\x08",)),
    ("a bzip2 file", _UNPACK, 4, (b"1AY&SY",)),
    ("an xz file", _UNPACK, 0, (b"\xfd7zXZ\0",)),
    ("a zstd file", _UNPACK, 0, (b"\x28\xb5\x2f\xfd",)),
    ("a 7z archive", _UNPACK, 0, (b"7z\xbc\xaf\x27\x1c",)),
    ("a RAR archive", _UNPACK, 0, (b"Rar!\x1a\x07",)),
    ("an MP4 or QuickTime video", _VIDEO, 4, (b"ftyp",)),
    ("a Matroska or WebM video", _VIDEO, 0, (b"\x1a\x45\xdf\xa3",)),
    ("an AVI video", _VIDEO, 8, (b"AVI LIST",)),
    ("a JPEG image", _IMAGE, 0, (b"\xff\xd8\xff",)),
    ("a PNG image", _IMAGE, 0, (b"\x89PNG",)),
    ("a TIFF image", _IMAGE, 0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    (
        "a web page",
        "It may have been saved or served in place of a download: use the file's direct link",
        0,
        (b"<!DOCTYPE html", b"<!doctype html", b"<html"),
    ),
)
_FOLDERS = (
    (
        "a file from torch.save",
        _CONVERT.format("torch.load"),
        {"data.pkl", "version"},
    ),
    (
        "an Icechunk repository",
        "Open a session with icechunk, and pass its `store`",
        {"snapshots", "manifests"},
    ),
    ("an N5 container", _CONVERT.format("tensorstore"), {"attributes.json"}),
    ("a Lance dataset", _CONVERT.format("lance"), {"_versions", "data"}),
)


def is_pointer(head: bytes) -> bool:
    return head.startswith(tuple(_POINTERS))


def refuse_pointer(head: bytes | memoryview) -> None:
    """Raise if a file that begins so only stands in for one that was never downloaded."""
    start = bytes(head[:POINTER_BYTES])
    for signature, message in _POINTERS.items():
        if start.startswith(signature):
            raise StoreError(message) from None


def refuse_other_format(head: bytes) -> None:
    """For a file that no format of ours knows: raise if it can be said what it is instead."""
    refuse_pointer(head)
    for kind, advice, offset, signatures in _FORMATS:
        if head.startswith(signatures, offset):
            raise _not_read(kind, advice)
    if _is_tfrecord(head):
        raise _not_read("a TFRecord file", _CONVERT.format("tensorflow_datasets"))
    if is_text(head):
        raise _not_read("a text file", _CONVERT.format("pandas or json"))


def refuse_other_folder(names: Collection[str]) -> None:
    """`refuse_other_format` for a folder or a zip, by the names in it."""
    for kind, advice, marks in _FOLDERS:
        if marks <= {*names}:
            raise _not_read(kind, advice)


def is_text(head: bytes) -> bool:
    return bool(head) and not head.translate(None, bytes([9, 10, 13, *range(32, 256)]))


def unknown_format() -> StoreError:
    return StoreError(
        "it is not a zip, a .npy file or HDF5, and fastpipe does not know its format. "
        + _CONVERT.format("its own library")
    )


def _not_read(kind: str, advice: str) -> StoreError:
    return StoreError(f"it is {kind}, which fastpipe does not read as a source. {advice}")


def _is_tfrecord(head: bytes) -> bool:
    """It has no signature, but begins with a length and that length's masked checksum."""
    crc = google_crc32c.value(head[:8])
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    return bool(head[8:12] == masked.to_bytes(4, "little"))
