"""Where a file's episodes are: in numbered groups, as robomimic and ManiSkill keep them."""

import fnmatch
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.hdf5.nodes import ArrayNode, plain_value
from fastpipe.formats.hdf5.source import Hdf5Source
from fastpipe.formats.hdf5.tree import Hdf5File, LazyAttributes, TreeEntry
from fastpipe.formats.protocol import Source
from fastpipe.formats.zarr.conventions import EPISODE_ENDS
from fastpipe.stores.base import join
from fastpipe.stores.globs import is_pattern, natural_order
from fastpipe.stores.stored_file import StoredFile
from fastpipe.support.arguments import list_choices
from fastpipe.support.cached import cached_property

_NUMBERED = re.compile(r"(.*?)[-_ ]?\d+")
# Numbered groups named by the first pattern are always episodes, and by the second never.
_EPISODE_WORD = re.compile(r"(.*[-_ ])?(demo(nstration)?|traj(ectory)?|ep(isode)?|rollout)", re.I)
_DEVICE_WORD = re.compile(r"(.*[-_ ])?(cam(era)?|view|sensor|robot|arm|agent|channel)", re.I)
_SUBSETS = "mask"
# By the start of an episode's name: what has one row more than "actions", in ManiSkill and Minari.
_ONE_ROW_LONGER = {"traj": ("obs", "env_states"), "episode": ("observations", "infos")}


def sources_in(stored: StoredFile, inner: str) -> list[Source]:
    """`inner` is a path or a glob inside the file, or ""."""
    whole = _WholeFile(Hdf5File(stored))
    sources: list[Source] = []
    for path, entry in whole.matches(inner):
        named = GroupOfFile(whole, path, entry)
        episodes = [GroupOfFile(whole, join(path, p), e, named) for p, e in _episodes(entry)]
        if episodes:
            episodes[0].episode_names = {episode.name.rpartition("/")[2] for episode in episodes}
        sources += episodes or [named]
    return sources


def place_of(value: Any) -> tuple[str, str] | None:
    """The file of an h5py object, and its path inside."""
    if not isinstance(value, h5py.Group | h5py.Dataset):
        return None
    if not value:
        raise ValueError("the h5py file has been closed: pass its path instead")
    file = value.file
    if file.driver in ("core", "fileobj") or value.name is None:
        raise ValueError(
            f"{value!r} has no path on disk. Pass the path or URL of its file, or for data in "
            "memory use PreloadedLoader"
        )
    path = os.path.abspath(file.filename)
    # The name is as the user gave it, perhaps before a change of folder.
    is_same = os.path.exists(path) and (
        file.driver != "sec2"
        or os.name != "posix"
        or os.path.samestat(os.stat(path), os.fstat(file.id.get_vfd_handle()))
    )
    if not is_same:
        raise FileNotFoundError(f"{value!r} is no longer at {path}: pass its file's full path")
    return path, value.name.strip("/")


class _WholeFile:
    """What the sources of one file share."""

    def __init__(self, file: Hdf5File) -> None:
        self.name, self.root = file.name, file.root

    def matches(self, inner: str) -> list[tuple[str, TreeEntry]]:
        found = [("", self.root)]
        for part in filter(None, inner.split("/")):
            above, found = found, [each for at in found for each in _members(*at, part)]
            if not found:
                choices = list_choices(part, sorted(above[0][1].names, key=natural_order))
                raise FileNotFoundError(f"{self.name} has nothing at {inner!r}. {choices}".strip())
        return found

    @cached_property
    def subsets(self) -> dict[str, frozenset[str]]:
        """robomimic's lists of episode names."""
        group = self.root.find(_SUBSETS)
        if group is None or not group.is_group:
            return {}
        lists, found = Hdf5Source(join(self.name, _SUBSETS), group), {}
        for name in filter(lists.has_array, group.names):
            array = lists.open_array(name)
            if len(array.shape) == 1 and (array.dtype.kind in "SO" or not array.shape[0]):
                found[name] = frozenset(map(plain_value, array.read_all().tolist()))
        return found


class GroupOfFile(Hdf5Source):
    """The group or array that the user named, or one of the episode groups inside it."""

    episode_names: set[str] | None = None  # on the first of the episodes that were found by name

    def __init__(
        self, whole: _WholeFile, path: str, entry: TreeEntry, named: Hdf5Source | None = None
    ) -> None:
        super().__init__(join(whole.name, path), entry)
        self._whole, self._path, self._named = whole, path, named
        self._longer = _ONE_ROW_LONGER.get(path.rpartition("/")[2].partition("_")[0], ())

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        """Its own, and those of the groups above: LIBERO keeps the instruction on `data`."""
        parts = self._path.split("/") if self._path and not self.is_array else []
        above = (self._whole.root.find("/".join(parts[:at])) for at in reversed(range(len(parts))))
        maps: list[Any] = [LazyAttributes(entry, False) for entry in (self._entry, *above) if entry]
        return ChainMap(*maps)

    def as_stored(self) -> Hdf5Source:
        return super().as_stored() if self._named is None else self._named.as_stored()

    def default_keys(self) -> Any:
        if self.episode_names is not None:
            self._refuse_other_episodes(self.episode_names)
        return super().default_keys()

    def subsets(self) -> Mapping[str, NDArray[np.bool_]]:
        name = self._path.rpartition("/")[2]
        if not re.search(r"\d", name):
            return {}
        return {key: np.array([name in names]) for key, names in self._whole.subsets.items()}

    def _refuse_other_episodes(self, known: set[str]) -> None:
        """A group such as demo_3_aug may be an episode to train on, or one that was set aside."""
        path, _, own = self._path.rpartition("/")
        holder = self._whole.root.find(path)
        assert holder is not None
        for name in sorted(holder.names.keys() - known, key=natural_order):
            other = holder.find(name)
            if other is None or not other.names.keys() & self._entry.names.keys():
                continue
            ours, theirs = _row_shapes(self), _row_shapes(Hdf5Source(name, other))
            if 2 * len(ours & theirs) > len(ours):
                where = join(self._whole.name, path)
                glob = join(where, own.rstrip("0123456789") + "*")
                raise StoreError(
                    f"In {where}, {name!r} has the arrays of an episode, but is not named as "
                    f'{own!r} is. Choose the episodes with a list, or a glob such as "{glob}", or '
                    f'"{glob}[0-9]" for the names that end in a number.'
                )

    def _find_array(self, path: str) -> ArrayNode | None:
        """Without the observation after the last action, which no sample has."""
        node = super()._find_array(path)
        if self._longer and node and node.shape and path.partition("/")[0] in self._longer:
            actions = super()._find_array("actions") or super()._find_array("rewards")
            if actions and actions.shape[:1] == (node.shape[0] - 1,):
                return node._replace(shape=(node.shape[0] - 1, *node.shape[1:]))
        return node


def _row_shapes(group: Hdf5Source) -> set[tuple[str, tuple[int, ...]]]:
    return {(path, shape[1:]) for path, shape in group.array_shapes().items() if shape}


def _members(path: str, group: TreeEntry, part: str) -> Iterator[tuple[str, TreeEntry]]:
    names: Sequence[str] = [part]
    if is_pattern(part) and part not in group.names:
        names = sorted((n for n in group.names if fnmatch.fnmatchcase(n, part)), key=natural_order)
    for name in names:
        if (entry := group.find(name)) and entry.node is not None:
            yield join(path, name), entry


def _episodes(top: TreeEntry) -> list[tuple[str, TreeEntry]]:
    if top.find(EPISODE_ENDS):
        return []
    for path in ("data", ""):
        holder = top.find(path)
        if holder is not None and (found := _numbered_groups(holder)):
            return [(join(path, name), found[name]) for name in sorted(found, key=natural_order)]
    return []


def _numbered_groups(holder: TreeEntry) -> dict[str, TreeEntry]:
    stems = {name: match[1] for name in holder.names if (match := _NUMBERED.fullmatch(name))}
    names = [name for name, stem in stems.items() if _EPISODE_WORD.fullmatch(stem)]
    if not names:
        kinds = set(stems.values())
        if len(stems) < 2 or len(kinds) > 1 or _DEVICE_WORD.fullmatch(kinds.pop()):
            return {}
        # If arrays lie beside the numbered groups, those are parts of one episode.
        others = filter(None, map(holder.find, holder.names.keys() - stems.keys()))
        if any(isinstance(other.node, ArrayNode) and other.node.shape for other in others):
            return {}
    entries = {name: holder.find(name) for name in names or stems}
    return {name: entry for name, entry in entries.items() if entry and entry.is_group}
