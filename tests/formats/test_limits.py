"""Past a limit comes a refusal, and no allocation."""

import bz2
import gzip
import json
import lzma
import os
import struct
import subprocess
import sys
import zipfile

import imagecodecs
import numcodecs
import numpy as np
import pytest

from fastpipe import StoreError
from fastpipe.formats import open_sources
from tests.formats.helpers import (
    BYTES,
    CRC32C,
    ZSTD,
    edit_json,
    sharding,
    values,
    write_group,
    write_v2,
    write_v3,
)

DATA = values((64,))
MIB = bytes(2**20)


def zstd_run(header):
    """A gibibyte of zeros in 32 KiB."""
    block = lambda is_last: (2**17 << 3 | 2 | is_last).to_bytes(3, "little") + b"\0"  # noqa: E731
    return b"\x28\xb5\x2f\xfd" + header + block(0) * 8191 + block(1)


def write_bombs(root):
    """Stores that would take a gibibyte or more, each with the words that refuse it."""
    blosc = bytearray(numcodecs.Blosc().encode(DATA))
    blosc[4:8] = (2**30).to_bytes(4, "little")
    deflated = gzip.compress(MIB * 16, 9)
    image = bytearray(imagecodecs.jpeg2k_encode(DATA.reshape(8, 8), codecformat="j2k"))
    struct.pack_into(">6I", image, 8, 40000, 40000, 0, 0, 40000, 40000)
    for name, codec, stored, message in [
        ("blosc", "blosc", blosc, "too long"),
        ("lz4", "lz4", (2**30).to_bytes(4, "little") + b"\0", "too long"),
        ("zstd", "zstd", zstd_run(b"\x80\x58" + (2**30).to_bytes(4, "little")), "inflates past"),
        ("zstd of no size", "zstd", zstd_run(b"\x00\x58"), "zstd"),
        ("gzip", "gzip", deflated * 3, "inflates past"),
        ("bz2", "bz2", bz2.compress(MIB) * 1024, "inflates past"),
        ("lzma", "lzma", lzma.compress(MIB, preset=0) * 200, "inflates past"),
        ("jpeg2k", "imagecodecs_jpeg2k", image, "image"),
    ]:
        edit_json(write_v2(root / name, DATA, (64,)) / ".zarray", compressor={"id": codec})
        (root / name / "0").write_bytes(stored)
        yield name, message
    os.truncate(write_v2(root / "stored", DATA, (64,), numcodecs.Zstd()) / "0", 2**32)
    yield "stored", "too long"
    write_v2(root / "strings", np.array([b"a"], object), (1,), None, [numcodecs.VLenBytes()])
    os.truncate(root / "strings/0", 2**32)
    yield "strings", "too long"
    os.truncate(write_v2(root / "metadata", DATA, (64,)) / ".zarray", 2**30)
    yield "metadata", "too long"
    with zipfile.ZipFile(root / "zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(root / "gzip/.zarray", ".zarray")
        archive.writestr("0", MIB)
        archive.getinfo("0").file_size = 2**30
    yield "zip", "too long"
    index = np.array([0, 2**40], "<u8").tobytes()
    write_v3(root / "index", DATA, (64,), [sharding((64,), [BYTES, ZSTD], [BYTES], "start")])
    (root / "index/c/0").write_bytes(b"\x10" + index[1:])
    yield "index", "too long"


def write_boasts(root):
    """Metadata past each limit."""
    nested = BYTES
    for _ in range(9):
        nested = sharding((1,), [nested])
    for name, shape, chunks, codecs, message in [
        ("chunk", [2**40], [2**40], [BYTES, ZSTD], "past the limit"),
        ("shard", [2**40], [2**40], [sharding((1,))], "a shard holds"),
        ("band", [1, 2**40], [1, 1], [BYTES], "a row spans"),
        ("nesting", [1], [1], [nested], "nest deeper"),
        ("axes", [1] * 33, [1] * 33, [BYTES], "33 axes"),
        ("codecs", [1], [1], [BYTES] + [CRC32C] * 16, "17 codecs"),
    ]:
        grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
        edit_json(
            write_v3(root / name, DATA, (64,)) / "zarr.json",
            shape=shape,
            chunk_grid=grid,
            codecs=codecs,
        )
        yield name, message


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_refusals_under_a_memory_cap(tmp_path):
    expected = dict([*write_bombs(tmp_path), *write_boasts(tmp_path)])
    command = [sys.executable, "-m", "tests.formats.under_a_cap", tmp_path]
    outcomes = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert outcomes.keys() == expected.keys()
    for name, outcome in outcomes.items():
        assert outcome.startswith("StoreError") and "MemoryError" not in outcome, outcome
        assert expected[name] in outcome.rpartition(name + ",")[2], outcome


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_groups_that_link_back(tmp_path):
    (write_group(tmp_path) / "again").symlink_to(tmp_path)
    with pytest.raises(StoreError, match="nest deeper"):
        open_sources(tmp_path)[0].array_shapes()
