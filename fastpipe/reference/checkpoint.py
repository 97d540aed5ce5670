"""The trainer's checkpoint file."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

_VERSION = 1


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """The previous checkpoint stays until this one is on the disk."""
    draft = path.with_name(f"{path.name}.partial")
    with draft.open("wb") as file:
        torch.save({"fastpipe_checkpoint": _VERSION, **contents}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only, so a checkpoint from elsewhere cannot run code."""
    foreign = f"{path} is not a checkpoint of this trainer, or is damaged. Choose another file."
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(foreign) from error
    if not isinstance(contents, dict) or not isinstance(contents.get("fastpipe_checkpoint"), int):
        raise ValueError(foreign)
    if contents["fastpipe_checkpoint"] > _VERSION:
        raise ValueError(f"{path} was saved by a newer fastpipe. Upgrade fastpipe to resume it.")
    return contents
