"""Image files as a source of the arrays "image" and "label", and how a folder of them is known."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from fastpipe.formats.images.arrays import EncodedImages, ImagePixels, Labels
from fastpipe.formats.images.file_list import FileList
from fastpipe.formats.images.labels import pair_labels
from fastpipe.formats.images.listing import find_images, is_hidden
from fastpipe.formats.protocol import Format, Source, StoredArray
from fastpipe.stores.base import Store, join
from fastpipe.stores.local.folder import FolderStore

_NAMES_SEEN, _DEEPEST = 1000, 4
USUAL_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".ppm", ".pgm")
_OF_OTHER_FORMATS = (".npy", ".npz", ".h5", ".hdf5", ".nc", ".zarr", "zarr.json", ".zgroup")


class ImageFormat(Format):
    def open_folder(self, store: Store, path: str) -> list[Source] | None:
        """Over a quarter of the files must be images, since other datasets hold a few previews."""
        if not isinstance(store, FolderStore):
            return None
        folder = os.path.normpath(join(store.name, path))
        names = [name.lower() for name in islice(_names_below(folder, _DEEPEST), _NAMES_SEEN)]
        images = sum(name.endswith(USUAL_SUFFIXES) for name in names)
        if 4 * images <= len(names) or any(name.endswith(_OF_OTHER_FORMATS) for name in names):
            return None
        return [ImageSource(folder)]

    def open_object(self, value: Any) -> list[Source] | None:
        return [value] if isinstance(value, ImageSource) else None


class ImageSource(Source):
    def __init__(
        self,
        source: Any,
        labels: Any = None,
        size: tuple[int, int] | None = None,
        fit: str = "stretch",
    ) -> None:
        listing = find_images(source, has_labels=labels is not None)
        self.labels = pair_labels(listing, labels)
        self.classes = list(listing.class_sizes or ()) if labels is None else []
        self.files = files = FileList(listing.root, listing.names)
        self.name, self.local_path = listing.name, listing.folder and listing.root
        if listing.listed:  # `decoded_dir` goes by the name, and two lists may begin alike
            self.name += f" and {len(files) - 1:,} more (#{files.digest})"
        images = (
            ImagePixels(self.name, files, size, fit) if size else EncodedImages(self.name, files)
        )
        self._arrays: dict[str, StoredArray] = {"image": images}
        if self.labels is not None:
            self._arrays["label"] = Labels(f"the labels of {self.name}", self.labels)

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        return {path: array.shape for path, array in self._arrays.items()}

    def open_array(self, path: str, missing: str = "fill") -> StoredArray:
        if path not in self._arrays:
            raise FileNotFoundError(f"{self.name} has no array {path!r}")
        return self._arrays[path]

    def default_keys(self) -> Any:
        return "image" if self.labels is None else ("image", "label")


def _names_below(folder: str, depth: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_other = entry.name.endswith(_OF_OTHER_FORMATS)
            if is_other or not (is_hidden(entry.name) or entry.is_dir()):
                yield entry.name
            elif depth and not is_hidden(entry.name):
                yield from _names_below(entry.path, depth - 1)
