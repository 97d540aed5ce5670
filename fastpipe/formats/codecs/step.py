"""One codec that takes bytes and gives bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.stores import limits
from fastpipe.support.allocation import new_buffer


class Size(NamedTuple):
    """How many bytes a chunk has between two codecs."""

    most: int
    is_exact: bool

    def check(self, count: int) -> None:
        if count > self.most or (self.is_exact and count < self.most):
            wanted = f"{self.most:,}" if self.is_exact else f"at most {self.most:,}"
            fault = "long" if count > self.most else "short"
            raise StoreError(f"it is too {fault}: it holds {count:,} bytes, not {wanted}")

    def buffer(self, count: int, out: memoryview | None) -> memoryview:
        """Room for the `count` bytes that a header declares, if that is a right size."""
        self.check(count)
        return new_buffer(count) if out is None else out

    def compressed(self) -> "Size":
        return Size(limits.stored_bytes(self.most), False)

    def loosely(self) -> "Size":
        """The size after a codec whose worst case is not known."""
        return Size(2 * self.most + 2**20, False)


# Takes the data, its decoded size, and a buffer of that size or None; gives the decoded bytes. If
# it fills the buffer, it returns that same object. The caller checks the result's size.
Decoder = Callable[[memoryview, Size, memoryview | None], memoryview]


class CodecStep(NamedTuple):
    name: str
    decode: Decoder
    decoded: Size
    encoded: Size
    is_tuned: bool = True  # False where the work is handed to a codec that we know little of

    def run(self, data: memoryview, out: memoryview | None = None) -> memoryview:
        try:
            data = self.decode(data, self.decoded, out)
        except StoreError:
            raise
        except Exception as error:  # every codec has exceptions of its own
            raise StoreError(f"{self.name} could not decode it ({error})") from error
        self.decoded.check(len(data))
        return data


def as_bytes(values: Any) -> memoryview:
    """A codec's result, whatever it came in, as flat bytes in memory order."""
    if isinstance(values, np.ndarray):
        return values.ravel(order="A").view(np.uint8).data
    return memoryview(values).cast("B")
