"""Normalize: a batch transform made from a dataset's statistics."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fastpipe.batches.nested import map_with_paths
from fastpipe.errors import warn
from fastpipe.support.arguments import list_choices, one_of
from fastpipe.support.files import replacing
from fastpipe.support.versioned import VersionedFormat

# Version 1 lacks "least_spread", and only in version 3 may it be None.
_FORMAT = VersionedFormat(
    "fastpipe-normalize", 3, "a set of saved statistics", "Pass what Normalize wrote."
)
_FIGURES = {"meanstd": ("mean", "std"), "minmax": ("min", "max"), "quantile": ("q01", "q99")}
_LEAST_SPREAD = 1e-7  # below this a dimension counts as constant, and is only centred
_WILDEST_VALUE = 1000  # after scaling
_IDLE_SPREAD = 1e-3  # a spread below this, beside far larger values, is the noise of rest
_ROUNDING_STEPS = 4  # a spread of at most so many float epsilons is only rounding noise

Name = str | int


class Normalize:
    """Scales the named values of a batch, on whatever device they are.

    Args:
        stats: As from `ChunkDataset.stats`. A name is a key in the batch, a path such as
            "obs/state", or a position in a tuple.
        mode: "meanstd" for mean 0 and std 1; "minmax" maps min and max to -1 and 1; "quantile"
            does so for q01 and q99. Or a dict of these by name, with "meanstd" for the rest.
        least_spread: A dimension whose std, or half range, is no more than this is only centred.
            None is 1e-7, and also keeps a nearly idle dimension from being blown up.
    """

    least_spread: float | None = _LEAST_SPREAD  # older pickles rely on this

    def __init__(
        self,
        stats: Mapping[Any, Mapping[str, Any]],
        mode: str | Mapping[Any, str] = "meanstd",
        *,
        least_spread: float | None = None,
    ) -> None:
        if least_spread is not None and not 0 <= least_spread < math.inf:
            raise ValueError(f"least_spread must be a number, 0 or more; got {least_spread!r}")
        self.least_spread = None if least_spread is None else float(least_spread)
        modes = dict(mode) if isinstance(mode, Mapping) else dict.fromkeys(stats, mode)
        for name in modes:
            if name not in stats:
                raise ValueError(
                    f"mode names {name!r}, but stats does not. {list_choices(name, stats)}"
                )
        if not stats:
            raise ValueError("stats is empty: pass dataset.stats([...]) with one or more names")
        self.modes = {n: one_of(modes.get(n, "meanstd"), "mode", tuple(_FIGURES)) for n in stats}
        self.stats = {
            name: {figure: _as_floats(value) for figure, value in figures.items()}
            for name, figures in stats.items()
        }
        self._affine = {
            name: _centre_and_scale(name, self.stats[name], self.modes[name], self.least_spread)
            for name in stats
        }
        self._placed: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._has_warned = False

    def __call__(self, batch: Any) -> Any:
        result, absent = self._apply(batch, inverse=False)
        if absent and not self._has_warned:
            self._has_warned = True
            warn(f"Normalize has statistics for {absent}, which the batch does not hold")
        return result

    def inverse(self, batch: Any) -> Any:
        """Back to stored units. The batch may hold just some names: `{"action": predicted}`."""
        return self._apply(batch, inverse=True)[0]

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, to keep in a checkpoint."""
        entries = [
            {
                "name": name,
                "mode": self.modes[name],
                "dtype": str(self._affine[name][0].dtype).removeprefix("torch."),
                "figures": {figure: value.tolist() for figure, value in figures.items()},
            }
            for name, figures in self.stats.items()
        ]
        return {**_FORMAT.header(), "entries": entries, "least_spread": self.least_spread}

    @classmethod
    def from_state_dict(cls, state: Any) -> "Normalize":
        version = _FORMAT.check(state, "This state")
        with _FORMAT.parsing("This state"):
            stats, modes = {}, {}
            least = state["least_spread"] if version > 1 else _LEAST_SPREAD
            least = None if least is None else float(least)
            for entry in state["entries"]:
                dtype = {"float32": torch.float32, "float64": torch.float64}[entry["dtype"]]
                modes[entry["name"]] = entry["mode"]
                stats[entry["name"]] = {
                    figure: torch.tensor(value, dtype=dtype, device="cpu")
                    for figure, value in entry["figures"].items()
                }
        return cls(stats, modes, least_spread=least)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file."""
        with replacing(path) as draft:
            draft.write_text(json.dumps(self.state_dict()) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Normalize":
        return cls.from_state_dict(_FORMAT.load(Path(path).expanduser(), most_bytes=None))

    def __repr__(self) -> str:
        return f"Normalize({self.modes})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_placed": {}}  # a pickle must open without the device

    def _apply(self, batch: Any, inverse: bool) -> tuple[Any, list[Name]]:
        seen: list[Any] = []
        used = set()

        def visit(path: tuple[Any, ...], value: Any) -> Any:
            name = self._name_for(path)
            seen.append(path[-1] if path else "a lone tensor")
            if name is None:
                return value
            used.add(name)
            return self._scale(name, torch.as_tensor(value), inverse)

        result = map_with_paths(visit, batch)
        if not used:
            raise ValueError(
                f"Normalize has statistics for {list(self.stats)}, but the batch holds {seen}. "
                "Key them by the batch's own names, or by position for a tuple."
            )
        return result, [name for name in self.stats if name not in used]

    def _name_for(self, path: tuple[Any, ...]) -> Name | None:
        if not path:
            return next(iter(self.stats)) if len(self.stats) == 1 else None
        names: tuple[Name, ...] = ("/".join(map(str, path)), path[-1])
        if len(path) > 1 and not isinstance(path[-1], str):
            names = names[:1]  # a bare number names a position in the outermost tuple only
        return next((name for name in names if name in self.stats), None)

    def _scale(self, name: Name, value: torch.Tensor, inverse: bool) -> torch.Tensor:
        own = self._affine[name][0]
        tail = value.shape[value.ndim - own.ndim :]
        if value.ndim < own.ndim or any(
            n not in (1, m) for n, m in zip(own.shape, tail, strict=True)
        ):
            raise ValueError(
                f"{name!r} has shape {tuple(value.shape)}, which does not end in the shape of its "
                f"statistics, {tuple(own.shape)}"
            )
        # Stored units can need more digits than half precision has, and integers more than 32 bits.
        dtype = torch.promote_types(value.dtype, torch.float32)
        result_dtype = value.dtype if value.is_floating_point() and not inverse else dtype
        if not value.is_floating_point() and value.device.type != "mps":
            dtype = own.dtype
        key = name, value.device, dtype
        if key not in self._placed:
            with torch.inference_mode(False):  # they may later take part in a backward pass
                centre, scale = (part.to(dtype).to(value.device) for part in self._affine[name])
            self._placed[key] = centre, scale
        centre, scale = self._placed[key]
        value = value.to(dtype)
        return (value * scale + centre if inverse else (value - centre) / scale).to(result_dtype)


def _as_floats(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(value).detach().cpu()
    return tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32, copy=True)


def _centre_and_scale(
    name: Name, figures: Mapping[str, torch.Tensor], mode: str, least_spread: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    for figure in _FIGURES[mode]:
        value = figures.get(figure)
        # NaN in some elements only, such as land in a map of the sea, stays NaN.
        if value is None or value.isinf().any() or value.isnan().all():
            raise ValueError(
                f"Mode {mode!r} needs a finite {figure!r} for {name!r}. If the data holds "
                "infinity, or only NaN, clean it or supply that figure yourself."
            )
    first, second = torch.broadcast_tensors(*(figures[figure] for figure in _FIGURES[mode]))
    centre, scale = first, second
    if mode != "meanstd":
        centre, scale = first / 2 + second / 2, second / 2 - first / 2
    if least_spread is not None:
        return centre, scale.masked_fill(scale <= least_spread, 1)
    noise = _ROUNDING_STEPS * torch.finfo(scale.dtype).eps * centre.abs()
    is_constant = scale <= noise.clamp(min=_LEAST_SPREAD)
    reach = torch.zeros_like(scale)  # from the centre to the farthest value
    for extreme in (figures[end] for end in ("min", "max") if end in figures):
        if extreme.shape == centre.shape:
            reach = torch.maximum(reach, (extreme - centre).abs().to(scale.dtype))
    is_wild = ~is_constant & (reach > _WILDEST_VALUE * scale)
    if (is_unclear := is_wild & (scale >= _IDLE_SPREAD)).any():
        widest = float(scale[is_unclear].max())
        raise ValueError(
            f"Mode {mode!r} would scale some values of {name!r} to more than {_WILDEST_VALUE}. "
            'If their dimensions mostly rest, use mode "minmax", or only centre them with '
            f"least_spread={2 * widest:.1g}. If they are outliers, pass least_spread=0."
        )
    return centre, torch.where(is_wild, reach, scale.masked_fill(is_constant, 1))
