"""The trainer's checkpoint file."""

from pathlib import Path
from typing import Any

import torch

from fastpipe.support.files import replacing
from fastpipe.support.versioned import VersionedFormat

_FORMAT = VersionedFormat(
    name=None,
    version=1,
    description="a checkpoint of this trainer",
    advice="Choose another file.",
    version_key="fastpipe_checkpoint",
)


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """The previous checkpoint stays until this one is on the disk."""
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save({**_FORMAT.header(), **contents}, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only, so a checkpoint from elsewhere cannot run code."""
    with path.open("rb") as file:
        try:
            contents: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file raises almost any type
            raise _FORMAT.unrecognized(path) from error
    _FORMAT.check(contents, path)
    return contents
