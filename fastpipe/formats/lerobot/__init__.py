"""LeRobot datasets."""

from collections.abc import Sequence
from typing import Any

from fastpipe.formats.protocol import Format, Source


class LeRobotFormat(Format):
    """Recognises nothing yet."""


def with_resized_cameras(sources: Sequence[Source], resize: Any) -> Sequence[Source]:
    """The same sources, with cameras that scale their frames to `resize` as they decode them."""
    if resize is None:
        return sources
    raise ValueError(f"resize= scales a LeRobot dataset's cameras, and {sources[0].name} has none")
