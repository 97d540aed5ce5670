"""How a frame meets `resize`: the `fit` argument, and its geometry. Sizes are (height, width)."""

from typing import Any, NamedTuple

from fastpipe.support.arguments import one_of, whole_number

FITS = ("stretch", "cover", "contain")


class Fitted(NamedTuple):
    """Scale the whole frame to `scaled`; then, in a black result, `result[place] = frame[kept]`."""

    scaled: tuple[int, int]
    kept: tuple[slice, slice]
    place: tuple[slice, slice]


def frame_size(value: Any, name: str, least: int = 1) -> tuple[int, int]:
    """An argument that is (height, width), or the side of a square."""
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise TypeError(f"{name} must be a side, or (height, width); got {value!r}")
    height, width = (whole_number(side, f"each side in {name}", least) for side in sides)
    return height, width


def check_fit(fit: Any, resize: object) -> str:
    """`fit`, which must be one of `FITS`, and means nothing without `resize`."""
    if one_of(fit, "fit", FITS) != "stretch" and resize is None:
        raise ValueError(f"fit={fit!r} says how a frame meets resize, so give resize too")
    return str(fit)


def fitted(stored: tuple[int, int], size: tuple[int, int], fit: str) -> Fitted:
    """How a frame of `stored` becomes one of `size`.

    "cover" rounds as torchvision's `Resize(n)` and `CenterCrop` do, and "contain" as Pillow's
    `ImageOps.pad` does.
    """
    (height, width), (rows, columns) = stored, size
    is_wider = width * rows > height * columns
    if fit == "cover" and is_wider:
        columns = rows * width // height
    elif fit == "cover":
        rows = columns * height // width
    elif fit == "contain" and is_wider:
        rows = max(1, round(height / width * columns))
    elif fit == "contain":
        columns = max(1, round(width / height * rows))
    kept = _middle(rows, size[0]), _middle(columns, size[1])
    return Fitted((rows, columns), kept, (_middle(size[0], rows), _middle(size[1], columns)))


def _middle(length: int, most: int) -> slice:
    start = max(0, round((length - most) / 2))
    return slice(start, start + min(length, most))
