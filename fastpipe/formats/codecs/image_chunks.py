"""Chunks stored as images, through imagecodecs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.step import Decoder, Size, as_bytes
from fastpipe.stores.failures import brief
from fastpipe.support.allocation import new_buffer
from fastpipe.support.extras import require

# Called directly, with the only settings that bear on decoding. Robot projects carry their own
# copies of the codec classes, whose other settings today's imagecodecs may not know.
_DECODING_SETTINGS = {"jpeg2k": ("planar",), "jpegxl": ("index", "keeporientation")}


def image_decoder(name: str, configuration: dict[str, Any]) -> Decoder:
    purpose = f"The codec {brief(name)}"
    kind = name.removeprefix("imagecodecs_")
    if kind in _DECODING_SETTINGS:
        library = require("imagecodecs", extra="images", purpose=purpose)
        settings = {key: configuration.get(key) for key in _DECODING_SETTINGS[kind]}
        # Our own threads already fill the cores.
        decode = partial(getattr(library, f"{kind}_decode"), numthreads=1, **settings)
        return partial(_decode, kind, decode)
    classes = vars(require("imagecodecs.numcodecs", extra="images", purpose=purpose)).values()
    for codec in classes:
        if isinstance(codec, type) and getattr(codec, "codec_id", None) == name:
            return partial(_decode, kind, codec(**configuration).decode)
    raise StoreError(f"the codec {brief(name)} is not known to the installed imagecodecs")


def _decode(
    kind: str, decode: Callable[..., Any], data: memoryview, size: Size, out: memoryview | None
) -> memoryview:
    # libjpeg would paint what is missing grey.
    if kind in ("jpeg", "jpeg8") and not bytes(data).rstrip(b"\0").endswith(b"\xff\xd9"):
        raise StoreError("it is truncated: the JPEG has no end marker")
    # Given room, imagecodecs refuses a larger image before it allocates any.
    return as_bytes(decode(data, out=new_buffer(size.most) if out is None else out))
