"""Diffusion Policy's layout, which most robot stores follow: `data/*` and `meta/episode_ends`."""

from abc import abstractmethod
from collections.abc import Sequence

from fastpipe.formats.episode_ends import read_ends
from fastpipe.formats.protocol import Shapes, Source, StoredEpisodes

EPISODE_ENDS = "meta/episode_ends"


def without_data(name: str) -> str:
    return name.removeprefix("data/")


class GroupSource(Source):
    """A tree of groups and arrays, in which `data/` may be left out of a name."""

    @abstractmethod
    def has_group(self, path: str) -> bool:
        """Answers from the group's own metadata, without listing the store."""

    def may_hold(self, names: Sequence[str]) -> Sequence[str]:
        """The names, less any that are known cheaply to be absent."""
        return names

    def episodes(self) -> StoredEpisodes | None:
        if not self.has_array(EPISODE_ENDS):
            return None
        return StoredEpisodes(read_ends(self.open_array(EPISODE_ENDS)))

    def frame_shapes(self) -> Shapes:
        if sum(map(self.has_group, self.may_hold(["data", "meta"]))) < 2:
            return super().frame_shapes()
        listed = self.array_shapes()
        return {
            path if without_data(path) in listed else without_data(path): (
                self.open_array(path).shape if shape is None else shape
            )
            for path, shape in listed.items()
            if not path.startswith("meta/")
        }

    def path_of(self, name: str) -> str | None:
        path = name.strip("/")
        return next(filter(self.has_array, (path, f"data/{path}")), None)

    def short_name(self, name: str) -> str:
        return without_data(name)
