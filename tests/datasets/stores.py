"""Small stores, and a plain-Python oracle of what their samples are."""

import json
import math
from itertools import product
from pathlib import Path

import numcodecs
import numpy as np
import torch

CODECS = {
    "none": None,
    "lz4": numcodecs.Blosc("lz4", 5),
    "blosc-zstd": numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE),
    "zstd": numcodecs.Zstd(1),
    "gzip": numcodecs.GZip(1),
}


def write_array(folder, values, chunks, codec="lz4"):
    """Zarr v2 by hand: many times quicker than zarr-python, and the same under any version."""
    folder, compressor = Path(folder), CODECS[codec]
    folder.mkdir(parents=True)
    chunks = (
        (chunks, *values.shape[1:])[: values.ndim] if isinstance(chunks, int) else tuple(chunks)
    )
    write_metadata(folder, values.shape, chunks, values.dtype, compressor)
    counts = [math.ceil(size / chunk) for size, chunk in zip(values.shape, chunks, strict=True)]
    for place in product(*map(range, counts)):
        part = values[tuple(slice(p * c, p * c + c) for p, c in zip(place, chunks, strict=True))]
        chunk = np.zeros(chunks, values.dtype)
        chunk[tuple(map(slice, part.shape))] = part
        stored = chunk.tobytes() if compressor is None else compressor.encode(chunk)
        (folder / (".".join(map(str, place)) or "0")).write_bytes(stored)


def write_metadata(folder, shape, chunks, dtype, compressor=None):
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunks,
        "dtype": np.dtype(dtype).str,
        "compressor": compressor and compressor.get_config(),
        "fill_value": None,
        "filters": None,
        "order": "C",
    }
    (folder / ".zarray").write_text(json.dumps(metadata))


def write_group(folder, attributes=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".zgroup").write_text('{"zarr_format": 2}')
    if attributes:
        (folder / ".zattrs").write_text(json.dumps(attributes))
    return folder


def write_store(path, arrays, chunks, ends=None, codec="lz4", attributes=None):
    """`chunks` is one length or shape for all arrays, or a dict of them."""
    data = write_group(Path(path), attributes)
    if ends is not None:
        data = write_group(path / "data")
        write_array(write_group(path / "meta") / "episode_ends", np.asarray(ends), 1000)
    for name, values in arrays.items():
        write_array(
            data / name, values, chunks[name] if isinstance(chunks, dict) else chunks, codec
        )
    return path


def write_named(path, **arrays):
    """Each is (axes, values, attributes), laid out as xarray does in Zarr 2."""
    write_store(path, {name: np.asarray(given[1]) for name, given in arrays.items()}, 3)
    for name, (axes, _, *attributes) in arrays.items():
        (path / name / ".zattrs").write_text(json.dumps(dict(*attributes, _ARRAY_DIMENSIONS=axes)))
    return path


def numbered(rows, width=64, first=0):
    """Each row is filled with its own number."""
    return np.repeat(np.arange(first, first + rows, dtype=np.int32)[:, None], width, axis=1)


def oracle(arrays, ends, windows, pad, pad_mode="edge"):
    """Every sample in order, straight from the definition."""
    offsets = [offset for name in arrays for offset in windows.get(name, [0])]
    low, high = min(offsets), max(offsets)
    samples = []
    for start, end in zip([0, *ends], ends, strict=False):
        n = end - start
        before, after = (0, 0) if isinstance(pad, bool) else pad
        anchors = range(n) if pad is True else range(-low - before, n - high + after)
        for t in anchors if n else ():
            sample = {}
            for name, values in arrays.items():
                steps = list(windows.get(name, [0]))
                rows = [_padded_row(t + step, n, steps, pad_mode) for step in steps]
                blank = np.zeros_like(values[0])
                picked = np.stack([blank if row is None else values[start + row] for row in rows])
                sample[name] = picked if name in windows else picked[0]
                if name in windows and pad is not False:
                    sample[f"{name}_is_pad"] = np.array([not 0 <= t + s < n for s in steps])
            samples.append(sample)
    return samples


def _padded_row(row, n, steps, pad_mode):
    if 0 <= row < n:
        return row
    if pad_mode == "zeros":
        return None
    stride = math.gcd(*(step - steps[0] for step in steps)) or abs(steps[0]) or 1
    on_grid = [r for r in range(n) if (r - row) % stride == 0] if pad_mode == "stride" else []
    return min(on_grid or range(n), key=lambda r: abs(r - row))


def assert_batch_is(batch, samples):
    assert list(batch) == list(samples[0])
    for name, value in batch.items():
        expected = np.stack([sample[name] for sample in samples])
        expected = torch.from_numpy(expected.astype(expected.dtype.newbyteorder("=")))
        assert (value.dtype, value.shape) == (expected.dtype, expected.shape), name
        assert np.array_equal(value.numpy(), expected.numpy()), name
