"""Finds the image files that a folder, a glob or a list names, and puts them in order."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

from fastpipe.errors import StoreError, warn
from fastpipe.formats.codecs.images import image_suffixes
from fastpipe.stores.globs import is_pattern, match_files

# What archivers, file servers and systems leave in a folder, hidden without a leading dot.
_HIDDEN = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_LISTED_CHECKED = 32


class FoundImages(NamedTuple):
    name: str  # for messages
    root: str
    names: list[str]  # relative to `root`, or absolute
    folder: str | None = None  # if that is what was named
    class_sizes: dict[str, int] | None = None  # in order
    listed: list[bool] | None = None  # for each path of the user's list, whether it was kept


def find_images(source: Any, has_labels: bool = False) -> FoundImages:
    if not isinstance(source, str | os.PathLike):
        return _in_list(source)
    text = os.fsdecode(source)
    if "://" in text:
        raise ValueError("ImageFiles reads local files. Download or mount these first.")
    path = text if os.path.lexists(text) else os.path.expanduser(text)
    if os.path.isdir(path):
        return _in_folder(os.path.abspath(path), has_labels)
    if os.path.isfile(path):
        return _in_list([path])
    if not is_pattern(path):
        raise FileNotFoundError(f"there are no images at {path}: the path does not exist")
    matches = [match.removeprefix(f".{os.sep}") for match in match_files(path, order=None)]
    if not (names := list(compress(matches, _are_images(matches)))):
        raise FileNotFoundError(
            f"no image file matches {os.path.abspath(path)}. For a folder with a subfolder for "
            "each class, name the folder itself."
        )
    return FoundImages(os.path.abspath(path), os.getcwd(), names)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _HIDDEN


def _in_folder(folder: str, has_labels: bool) -> FoundImages:
    root, suffixes = os.path.realpath(folder), image_suffixes()
    loose, classes = _children(root, suffixes)
    names, sizes = list[str](), {}
    for name in classes:
        before = len(names)
        for inner, files in sorted(_walk(root, name, suffixes, (root,))):
            names += map(f"{inner}{os.sep}".__add__, files)
        sizes[name] = len(names) - before
    if not names:
        if not loose:
            raise FileNotFoundError(f"{folder} holds no file that is named as an image")
        return FoundImages(folder, root, loose, folder)
    if loose:
        both = f"{folder} has {len(loose):,} image(s), such as {loose[0]}, beside subfolders"
        if has_labels or len(loose) >= len(names):
            raise ValueError(
                f"{both} with {len(names):,}, so it is not clear which are meant. Give a glob, "
                f'such as "{os.path.join(folder, "*")}", or a list of paths.'
            )
        warn(f"{both}. Having no class, they are left out.")
    if not has_labels and (empty := [name for name, size in sizes.items() if not size]):
        warn(f"In {folder}, these folders hold no image, and still count as classes: {empty}")
    return FoundImages(folder, root, names, folder, sizes)


def _children(folder: str, suffixes: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The names of the images and of the subfolders, sorted. A broken link counts as a file."""
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(suffixes):
                files.append(entry.name)
    return sorted(files), sorted(folders)


def _walk(
    root: str, inner: str, suffixes: tuple[str, ...], above: tuple[str, ...]
) -> Iterator[tuple[str, list[str]]]:
    path = os.path.join(root, inner)
    if (real := os.path.realpath(path)) in above:
        raise StoreError(f"{path} is a link to a folder that holds it. Remove the link.")
    files, folders = _children(path, suffixes)
    yield inner, files
    for name in folders:
        yield from _walk(root, os.path.join(inner, name), suffixes, (*above, real))


def _in_list(paths: Iterable[Any]) -> FoundImages:
    try:
        if isinstance(paths, set | frozenset | dict):
            raise TypeError(f"a {type(paths).__name__} is not a list")
        names = list(map(os.fsdecode, paths))
    except TypeError as error:
        raise TypeError(f"source must be a folder, a glob or a list of paths ({error})") from None
    if not names:
        raise ValueError("the list of image files is empty")
    names = [os.path.expanduser(name) if name[:1] == "~" else name for name in names]
    if not any(kept := _are_images(names)):  # as in a dump of files without suffixes
        kept = [True] * len(names)
    if not all(kept):
        warn(
            f"{kept.count(False):,} listed path(s), such as {names[kept.index(False)]}, are hidden "
            "or not named as images. They are left out, and so are their labels."
        )
    names = list(compress(names, kept))
    for name in names[:: -(-len(names) // _LISTED_CHECKED)]:
        if not os.path.isfile(name):
            raise FileNotFoundError(
                f"{os.path.abspath(name)} is not a file. A list must hold the files' own paths, "
                "absolute or from the current folder."
            )
    return FoundImages(os.path.abspath(names[0]), os.getcwd(), names, listed=kept)


def _are_images(paths: Sequence[str]) -> list[bool]:
    suffixes = image_suffixes()
    return [
        parts[-1].lower().endswith(suffixes) and parts[-1][0] != "." and _HIDDEN.isdisjoint(parts)
        for parts in (path.replace(os.sep, "/").split("/") for path in paths)
    ]
