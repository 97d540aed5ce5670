"""ImageFiles: a dataset of image files, read where they lie."""

from collections.abc import Callable
from typing import Any

from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.formats.codecs.images import MOST_PIXELS
from fastpipe.formats.images.source import ImageSource
from fastpipe.plan import Integers
from fastpipe.plan.samples import SampleIndex
from fastpipe.support.fitting import check_fit, frame_size


class ImageFiles(ChunkDataset):
    """Samples of `(image, label)`, or of images where there are no labels.

    Args:
        source: A folder with a subfolder for each class, as torchvision's ImageFolder takes it; or
            a flat folder, a glob or a list of paths. Hidden files, and those that are not named
            as images, are passed over.
        labels: Numbers, arrays or text, in the order of a list of paths, or else of the sorted
            paths; or a dict of them by file name.
        resize: A side, or (height, width). An image is then uint8 (H, W, 3) RGB. Without this it
            is its file's bytes, which MultiCameraPipeline decodes.
        fit: How an image meets `resize`: "stretch"; "cover", which fills it and cuts the rest off
            evenly; or "contain", which pads with black.
    """

    def __init__(
        self,
        source: Any,
        labels: Any = None,
        *,
        resize: int | tuple[int, int] | None = None,
        fit: str = "stretch",
    ) -> None:
        size = None if resize is None else frame_size(resize, "resize")
        if size and size[0] * size[1] > MOST_PIXELS:
            raise ValueError(f"resize={resize!r} is past the limit of {MOST_PIXELS:,} pixels")
        self._source = ImageSource(source, labels, size, check_fit(fit, resize))
        self._lists: dict[str, tuple[SampleIndex, list[Any]]] = {}
        if self._source.classes:
            self.classes = self._source.classes
            self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        super().__init__(self._source)

    @property
    def paths(self) -> list[str]:
        """Each sample's file."""
        return self._listed("paths", self._source.files.paths)

    @property
    def targets(self) -> list[Any]:
        """Each sample's label."""
        if (labels := self._source.labels) is None:
            raise AttributeError("These images have no labels, and so no targets")
        return self._listed("targets", lambda rows: labels[rows].tolist())

    def split(self, ratio: float, seed: int | None = None) -> tuple[ChunkDataset, ChunkDataset]:
        """Training and validation sets, at random even without `seed`: files lie class by class."""
        return super().split(ratio, 0 if seed is None else seed)

    def _listed(self, name: str, of_rows: Callable[[Integers], list[Any]]) -> list[Any]:
        """Cached for each index, since a selection is a shallow copy of the whole dataset."""
        if name not in self._lists or self._lists[name][0] is not self.index:
            self._lists = self._lists | {name: (self.index, of_rows(self.index.anchors().rows))}
        return self._lists[name][1]
