"""Image files as an array of their bytes or of their pixels, and their labels as another."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Describable, FilePerRow, Storage, Verifiable
from fastpipe.formats.codecs.image_headers import JPEG_MAGIC
from fastpipe.formats.codecs.images import decode_image, most_reduction, pillow, read_header
from fastpipe.formats.images.file_list import FileList
from fastpipe.formats.protocol import StoredArray
from fastpipe.plan import Integers
from fastpipe.support.fitting import fitted

_LABEL_BAND_BYTES = 2**16


class EncodedImages(StoredArray, FilePerRow, Describable, Verifiable):
    band_rows = 1

    def __init__(self, name: str, files: FileList) -> None:
        self.name, self._files = name, files
        self.shape, self.dtype = (len(files),), np.dtype(object)

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        out[:] = self.read_files(np.array([band]))

    def read_files(self, rows: Integers) -> list[Any]:
        return self._files.read(rows)

    def stamps(self, rows: Integers) -> Integers:
        return self._files.stamps(rows)

    def storage(self) -> Storage:
        return Storage("image files")

    def stored_bytes(self, band: int) -> int:
        return int(self.stamps(np.array([band]))[0, 0])

    def verify(self, band: int) -> Iterator[bool | Exception]:
        try:
            decode_image(*self.read_files(np.array([band])))
        except (OSError, StoreError) as error:
            yield error
        else:
            yield True


class ImagePixels(EncodedImages):
    """uint8 (H, W, 3), scaled by Pillow's bilinear filter, as torchvision's `Resize` does."""

    def __init__(self, name: str, files: FileList, size: tuple[int, int], fit: str) -> None:
        super().__init__(f"{name} ({fit})", files)
        self.shape, self.dtype, self._fit = (len(files), *size, 3), np.dtype(np.uint8), fit

    def identity(self, band: int) -> str:
        return f"{self._files.digest} {self._fit} Pillow {pillow().__version__}"

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        (data,), size = self.read_files(np.array([band])), out.shape[1:3]
        if (header := read_header(data) if data.startswith(JPEG_MAGIC) else None) is None:
            pixels, reduction = decode_image(data), 1
            stored = pixels.shape[:2]
        else:
            stored = header.size
            wanted = fitted(stored, size, self._fit).scaled
            reduction = int(most_reduction(np.array([stored]), np.array(wanted))[0])
            pixels = decode_image(data, reduction, header=header)
        scaled, kept, place = fitted(stored, size, self._fit)
        if self._fit == "contain":
            out[:] = 0
        room = out[0][place]
        if scaled == stored:
            room[:] = pixels[kept]
            return
        (top, bottom), (left, right) = (
            [edge * side / length / reduction for edge in (part.start, part.stop)]
            for part, side, length in zip(kept, stored, scaled, strict=True)
        )
        image, bilinear = pillow().fromarray(pixels), pillow().Resampling.BILINEAR
        room[:] = image.resize(room.shape[1::-1], bilinear, (left, top, right, bottom))


class Labels(StoredArray, Verifiable):
    def __init__(self, name: str, values: NDArray[Any]) -> None:
        self.name, self.values, self.shape, self.dtype = name, values, values.shape, values.dtype
        self.band_rows = max(1, _LABEL_BAND_BYTES // max(1, values[:1].nbytes))

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        out[:] = self.values[band * self.band_rows :][: len(out)]

    def verify(self, band: int) -> Iterator[bool | Exception]:
        """They lie in memory, so there is no chunk to count."""
        return iter(())
