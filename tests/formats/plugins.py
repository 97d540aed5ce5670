"""Codecs of each kind, such as another package might register with zarr 3."""

import json
from dataclasses import dataclass, replace

import numpy as np
from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec
from zarr.registry import register_codec


class Plugin:
    is_fixed_size = False

    def __init_subclass__(cls):
        register_codec(cls.__name__, cls)

    @classmethod
    def from_dict(cls, data):
        return cls()

    def to_dict(self):
        return {"name": type(self).__name__}

    def compute_encoded_size(self, input_byte_length, chunk_spec):
        raise NotImplementedError


@dataclass(frozen=True)
class Doubled(Plugin, ArrayArrayCodec):
    def resolve_metadata(self, spec):
        return replace(spec, shape=(2, *spec.shape))

    async def _encode_single(self, chunk, spec):
        return chunk.from_numpy_array(np.stack([chunk.as_numpy_array()] * 2))

    async def _decode_single(self, chunk, spec):
        return chunk[1]


@dataclass(frozen=True)
class Textual(Plugin, ArrayBytesCodec):
    async def _encode_single(self, chunk, spec):
        text = json.dumps(chunk.as_numpy_array().tolist())
        return spec.prototype.buffer.from_bytes(text.encode())

    async def _decode_single(self, data, spec):
        values = np.array(json.loads(data.to_bytes()), "i4")
        return spec.prototype.nd_buffer.from_numpy_array(values)


@dataclass(frozen=True)
class Backwards(Plugin, BytesBytesCodec):
    async def _encode_single(self, data, spec):
        return spec.prototype.buffer.from_bytes(data.to_bytes()[::-1])

    _decode_single = _encode_single
