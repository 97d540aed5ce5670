"""Files that people mistake for a source, known by their first bytes."""

from fastpipe.errors import StoreError

POINTER_BYTES = 64  # enough to recognise a pointer file
SELF_SIZED_BYTES = 128  # a file of this size is as long as the Git LFS pointer to it
OTHER_FORMATS = (
    "For another format, load it with its own library, and pass a Dataset of it to "
    "fastpipe.DataLoader or fastpipe.to_zarr"
)

_POINTERS = {
    b"version https://git-lfs": (
        "it is a Git LFS pointer, not the file itself: run `git lfs pull` in the clone, or use the "
        "host's download link"
    ),
    b"/annex/objects/": "it is a git-annex pointer, not the file itself: run `git annex get`",
}
_NETCDF_3 = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
# A signature, its offset, what it shows, and the fix.
_LOOKALIKES = (
    (_NETCDF_3, 0, "a netCDF-3 file", "Convert it to netCDF-4 with `nccopy -k nc4`"),
    (b"\x0e\x03\x13\x01", 0, "an HDF4 file", "Convert it to HDF5 with `h4toh5`"),
    (b"MATLAB 5.0", 0, "a MATLAB 5 file", "Save it again with -v7.3, which is HDF5"),
    (b"PAR1", 0, "a Parquet file", f"If it is LeRobot's, name its dataset. {OTHER_FORMATS}"),
    ((b"\xff\xd8\xff", b"\x89PNG"), 0, "an image", "Name its folder, or use fastpipe.ImageFiles"),
    (b"ustar", 257, "a tar archive", "Unpack it, and name what it holds"),
    (b"\x1f\x8b\x08", 0, "a gzip file", "Unpack it, and name what it holds"),
)


def is_pointer(head: bytes) -> bool:
    return head.startswith(tuple(_POINTERS))


def refuse_pointer(head: bytes | memoryview) -> None:
    """Raise if these first bytes are those of a placeholder for a file never downloaded."""
    start = bytes(head[:POINTER_BYTES])
    for signature, message in _POINTERS.items():
        if start.startswith(signature):
            raise StoreError(message) from None


def refuse_lookalike(head: bytes) -> None:
    """Raise if a file that none of our formats knows is a pointer, or is often taken for ours."""
    refuse_pointer(head)
    for signature, offset, kind, advice in _LOOKALIKES:
        if head.startswith(signature, offset):
            raise StoreError(f"it is {kind}, which fastpipe does not read as a source. {advice}")
