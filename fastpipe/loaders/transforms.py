"""Checks a `transform=`, and catches the wrong use of torchvision's transforms on a batch.

Those accept a batch, but make one random draw for all of it, and take the last two axes for height
and width. They are usually hidden in a lambda, which may also use them correctly, so a forward
hook watches the first call to see what they are given.
"""

import re
import sys
import threading
from collections import Counter
from typing import Any

import torch

from fastpipe.batches.nested import Transform, leaves
from fastpipe.errors import add_note, warn
from fastpipe.loaders.stored_transform import StoredTransform

_SPATIAL = re.compile("Flip|Crop|Resize|Rotation|Affine|Perspective|Pad|Blur|Erasing|Elastic|Zoom")
_RANDOM = re.compile("^Rand|Jitter|Augment|AugMix|Elastic")
_MOST_CHANNELS = 4
_PER_SAMPLE_ADVICE = (
    "Pass transform=fastpipe.per_sample(f), where f takes one sample and gives its image to "
    "torchvision; or use MultiCameraPipeline, which is faster."
)


def checked_transform(transform: Transform | None, *, once: bool = False) -> Transform | None:
    """The transform, checked on its first call. `once` refuses results that are not repeatable."""
    if transform is None:
        return None
    if not callable(transform):
        raise TypeError(f"transform must map a batch to a batch; got {transform!r}")
    watched = _WatchedTransform(transform, not once) if "torchvision" in sys.modules else transform
    return StoredTransform(watched, transform) if once else watched


class _WatchedTransform:
    def __init__(self, transform: Transform, may_warn: bool) -> None:
        self._transform, self._may_warn, self._has_passed = transform, may_warn, False

    def __call__(self, batch: Any) -> Any:
        if self._has_passed:
            return self._transform(batch)
        size, thread = max(map(len, _tensors(batch, 1)), default=0), threading.get_ident()
        calls: Counter[torch.nn.Module] = Counter()
        random: dict[str, bool] = {}  # by name: whether it was given many images at once

        def watch(module: torch.nn.Module, given: Any) -> None:
            if torch.compiler.is_compiling() or threading.get_ident() != thread:
                return
            if name := _torchvision_name(module):
                calls[module] += 1
                images = _tensors(given, 3)
                _refuse_channel_last(name, images)
                if _RANDOM.search(name) and not _suits_a_batch(name, module):
                    random[name] = any(image.ndim > 3 or len(image) == size for image in images)

        with torch.nn.modules.module.register_module_forward_pre_hook(watch):
            try:
                result = self._transform(batch)
            except TypeError as error:
                if calls:
                    add_note(error, _PER_SAMPLE_ADVICE)
                raise
        self._has_passed = True
        if self._may_warn and any(random.values()) and max(calls.values()) < size:
            warn(
                f"transform gave a whole batch to torchvision's {', '.join(random)}, which makes "
                f"one draw for all of its samples. {_PER_SAMPLE_ADVICE}"
            )
        return result


def _tensors(batch: Any, least_axes: int) -> list[torch.Tensor]:
    return [x for x in leaves(batch) if isinstance(x, torch.Tensor) and x.ndim >= least_axes]


def _torchvision_name(module: torch.nn.Module) -> str | None:
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torchvision.transforms"):
            return kind.__name__
    return None


def _suits_a_batch(name: str, module: torch.nn.Module) -> bool:
    """Whether it leaves nothing to chance, or only chooses among ways to mix a batch."""
    chance, parts = getattr(module, "p", None), getattr(module, "transforms", ())
    mixes = len(parts) > 0 and all(_torchvision_name(it) in ("MixUp", "CutMix") for it in parts)
    return mixes or chance == 0 or (chance == 1 and "Flip" in name)


def _refuse_channel_last(name: str, images: list[torch.Tensor]) -> None:
    for image in images if _SPATIAL.search(name) else ():
        if image.shape[-1] <= _MOST_CHANNELS < min(image.shape[-3:-1]):
            raise ValueError(
                f"transform gave torchvision's {name} images of shape {tuple(image.shape)}, whose "
                "colours come last. It would take that axis for the width: a flip swaps red and "
                "blue. Give it image.movedim(-1, -3), inside fastpipe.per_sample if it is random; "
                "or use MultiCameraPipeline, which takes either layout."
            )
