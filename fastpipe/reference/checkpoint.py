"""The trainer's checkpoint file."""

from pathlib import Path
from typing import Any

import torch

from fastpipe.support.files import replacing

_VERSION = 1


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """The previous checkpoint stays until this one is on the disk."""
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save({"fastpipe_checkpoint": _VERSION, **contents}, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only, so a checkpoint from elsewhere cannot run code."""
    foreign = f"{path} is not a checkpoint of this trainer, or is damaged. Choose another file."
    with path.open("rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damage shows as almost any kind
            raise ValueError(foreign) from error
    if not isinstance(contents, dict) or not isinstance(contents.get("fastpipe_checkpoint"), int):
        raise ValueError(foreign)
    if contents["fastpipe_checkpoint"] > _VERSION:
        raise ValueError(f"{path} was saved by a newer fastpipe. Upgrade fastpipe to resume it.")
    return contents
