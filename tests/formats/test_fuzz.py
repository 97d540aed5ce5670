"""Mutated metadata, shard indexes and headers. FASTPIPE_FUZZ_ROUNDS=100000 searches further."""

import json
import math
import os
import random

import numcodecs
import numpy as np
import pytest

from fastpipe import StoreError
from fastpipe.formats import open_sources
from tests.formats.helpers import (
    BIG,
    BYTES,
    CRC32C,
    GZIP,
    ZSTD,
    read_all,
    sharding,
    snapshot,
    values,
    write_v2,
    write_v3,
)

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDS = int(os.environ.get("FASTPIPE_FUZZ_ROUNDS", "2000"))
DATA = values((6, 40), "i2", most=4)
TRANSPOSE = {"name": "transpose", "configuration": {"order": [1, 0]}}
ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 3, 1.5, 2**31, 2**63, 10**30, math.nan, math.inf),
    *(
        "",
        "F",
        "NaN",
        "0x",
        "0xffffffffff",
        "%s",
        "\0",
        "|O",
        "<U0",
        "|S3",
        ">c8",
        "|b1",
        "<f16",
        "<M8[x]",
    ),
    *(
        "string",
        "bytes",
        "r16",
        "complex64",
        "zstd",
        "lzma",
        "vlen-utf8",
        "numcodecs.delta",
        "packbits",
    ),
    *(
        "numcodecs.packbits",
        "shuffle",
        "categorize",
        "imagecodecs_png",
        "imagecodecs_jpeg2k",
        "start",
    ),
    *([], [[]], [0], [1, 1], [2, 40], [True, False], [2**40, 2**40], ["a", None], {}, {"a": {}}),
    *(
        BYTES,
        ZSTD,
        CRC32C,
        TRANSPOSE,
        sharding([1, 1]),
        {"id": "astype", "encode_dtype": "O", "decode_dtype": "i2"},
    ),
]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Each as a mapping from key to bytes."""
    root = tmp_path_factory.mktemp("fuzz")
    for codec in (
        numcodecs.Blosc(),
        numcodecs.Blosc("zstd"),
        numcodecs.Zstd(),
        numcodecs.LZ4(),
        numcodecs.LZMA(preset=0),
    ):
        write_v2(
            root / "a" / (codec.codec_id + getattr(codec, "cname", "")),
            DATA,
            (4, 40),
            codec,
            [numcodecs.Delta("i2")],
        )
    write_v2(
        root / "a/b",
        np.array([b"ab", b"c"], object),
        (2,),
        numcodecs.Zstd(),
        [numcodecs.VLenBytes()],
    )
    write_v2(root / "a/c", np.array([b"ab", b"c"], object), (2,), None, [numcodecs.VLenBytes()])
    write_v2(root / "a/d", np.tile(DATA, 60), (4, 2400), numcodecs.Blosc(blocksize=256))
    inner = sharding((10, 1), [BYTES, GZIP], [BYTES], "start")
    write_v3(root / "a/e", DATA, (4, 40), [TRANSPOSE, sharding((20, 2), [inner], [BYTES])])
    write_v3(root / "a/f", DATA, (4, 40), [sharding((2, 40), [BYTES, ZSTD], [BIG])])
    folders = sorted(root.glob("*/*"), key=lambda folder: folder.name)
    return [
        {p.relative_to(f).as_posix(): data for p, data in sorted(snapshot(f).items()) if data}
        for f in folders
    ]


def survives(files):
    """Whether it reads. Any exception but a StoreError fails the test, and so does a crash."""
    try:
        [source] = open_sources(files)
        source.array_shapes(), source.dimension_names(""), source.attributes
        array = source.open_array("")
        if max(math.prod(array.shape), math.prod(array.chunks.shape), *array.shape) < 10**5:
            read_all(array)
    except StoreError:
        return False
    return True


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def test_metadata(stores):
    chance, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        files = dict(chance.choice(stores))
        key = "zarr.json" if "zarr.json" in files else ".zarray"
        document = json.loads(files[key])
        for _ in range(chance.randint(1, 3)):
            node, slot = chance.choice(list(slots(document)))
            if chance.random() < 0.2:
                del node[slot]
            else:
                node[slot] = json.loads(json.dumps(chance.choice(ODD_VALUES)))
        files[key] = json.dumps(document).encode()
        try:
            outcomes.add(survives(files))
        except Exception as error:
            raise AssertionError(files[key]) from error
    assert outcomes == {True, False}


def test_headers_and_indexes(stores):
    chance, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        files = dict(chance.choice(stores))
        key = chance.choice([key for key in files if key[-1].isdigit()])
        data = bytearray(files[key])
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(-40, 40) % len(data)
            new = chance.choice(
                [b"\0", b"\xff", b"\x80", b"\xff" * 8, b"\xff\xff\xff\x7f", chance.randbytes(1)]
            )
            data[place : place + len(new)] = new
        files[key] = bytes(data[: chance.choice([None, None, None, chance.randrange(len(data))])])
        outcomes.add(survives(files))
    assert outcomes == {True, False}
