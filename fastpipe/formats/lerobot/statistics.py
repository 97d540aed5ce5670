"""The statistics that a dataset stores, checked against its values and measured where false."""

import math
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.features import FeatureArray, TableFeature
from fastpipe.formats.lerobot.metadata import Catalogue, depth_scale
from fastpipe.plan.hashing import permute

StoredFigures = dict[str, NDArray[Any]]
_WHOLE, _BY_EPISODE = "meta/stats.json", "meta/episodes_stats.jsonl"
_TABLE_BANDS, _FRAMES, _PIXELS_A_SIDE = 200, 64, 64  # in a sample
_MOST_KEPT = 2**23  # of a sample's values, for quantiles
_ROUNDING, _LOSSY = 1e-3, 0.1  # of the range of values: the slack for tables, and for cameras


def stored_statistics(catalogue: Catalogue, depth_unit: str) -> dict[str, StoredFigures]:
    """By feature, over the listed episodes; empty if there are none."""
    folder = catalogue.folder
    # Converting v2.0 to v2.1 could leave the older file behind.
    is_v21 = "2.1" in str(catalogue.info["codebase_version"])
    for key in (_BY_EPISODE, _WHOLE) if is_v21 else (_WHOLE, _BY_EPISODE):
        if parts := folder.read_json(key):
            break
    else:
        return {}
    with folder.reading(key):
        try:
            if key == _BY_EPISODE:
                lines = {line["episode_index"]: line["stats"] for line in parts}
                parts = [lines[number] for number in catalogue.numbers.tolist() if number in lines]
            names = [name for part in parts[:1] for name in part if name in catalogue.features]
            stats = {name: _pooled([p[name] for p in parts if name in p]) for name in names}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise StoreError(f"its statistics are damaged ({error!r})") from None
    for name in stats:
        scale = depth_scale(catalogue.features[name], depth_unit)
        stats[name] = {n: v if n == "count" else v * scale for n, v in stats[name].items()}
    return stats


def checked(
    stored: StoredFigures, array: FeatureArray, is_action: bool, distrusts: bool
) -> StoredFigures:
    """The stored figures if a sample bears them out, or else those of the episodes at hand.

    `array` has channel-first frames. With `distrusts`, the figures are always measured.
    """
    is_table, row = isinstance(array, TableFeature), array.shape[1:] or (1,)
    # LeRobot gives a matrix a figure for each column, and earlier gave one for each element.
    sizes = [math.prod(row[axis:]) for axis in range(len(row))] if is_table else row[:1]
    shapes = {values.shape for name, values in stored.items() if name != "count"}
    is_sound = len(shapes) == 1 and math.prod(min(shapes)) in sizes
    shape = min(shapes) if is_sound else row if is_table else (row[0], 1, 1)
    if array.dtype.kind not in "biuf" or not (sample := _Sample(array, shape)).bands:
        return stored
    has_true_quantiles = False
    if is_sound := is_sound and not distrusts:
        is_within, is_near = sample.lies_within(stored), sample.is_near(stored)
        if is_action and not is_within and not is_near:
            raise ValueError(
                f"The stored statistics of {array.name} do not describe its values. If they are "
                "meant for others, such as relative actions, pass trust_stats=True to "
                "LeRobotDataset. To measure them instead, pass trust_stats=False."
            )
        has_true_quantiles = sample.has_quantiles(stored)
        is_sound = is_near
        if is_table:  # the few episodes of a partial download need not be like the whole
            is_sound = is_within and (has_true_quantiles if sample.is_partial else is_near)
            is_sound &= bool(np.all(stored.get("count", array.shape[0]) == array.shape[0]))
        is_sound &= _is_possible(stored, sample.slack)
    quantiles = {name: np.quantile(sample.values, at, 0) for name, at in _levels(stored).items()}
    if is_sound and not (is_table and sample.bands == array.band_count):
        return stored if has_true_quantiles else stored | quantiles
    measured = sample.moments_of_all() | quantiles
    return {name: measured[name] for name in stored if name in measured}


class _Sample:
    """Some readable bands of a table's column, or some frames, in a fixed random order."""

    def __init__(self, array: FeatureArray, shape: tuple[int, ...]) -> None:
        self._array, self._shape, self._is_table = array, shape, isinstance(array, TableFeature)
        self._moments: list[StoredFigures] = []
        self._unreadable, self._rest = 0, self._read()
        most = min(array.band_count, _TABLE_BANDS if self._is_table else _FRAMES)
        kept = [
            rows[:: 1 + rows.size * most // _MOST_KEPT].copy() for rows in islice(self._rest, most)
        ]
        self.bands, self.is_partial = len(kept), self._unreadable > len(kept)
        if kept:
            self.values, self._found = np.concatenate(kept), _pooled(self._moments)
            span = self._found["max"] - self._found["min"]
            self.slack = span * (_ROUNDING if self._is_table else _LOSSY)
            self.slack += 1e-5 * np.abs(self._found["mean"]) + 1e-9

    def moments_of_all(self) -> StoredFigures:
        """For a camera, the sample stands for all, as it does in LeRobot."""
        deque(self._rest if self._is_table else (), maxlen=0)
        return _pooled(self._moments)

    def lies_within(self, stored: StoredFigures) -> bool:
        low, high = _bounds(stored, self.slack)
        return not ((self._found["min"] < low) | (self._found["max"] > high)).any()

    def is_near(self, stored: StoredFigures) -> bool:
        found, limit = self._found, np.maximum(self._found["std"] / 2, self.slack / 10)
        names = stored.keys() & {"mean", "std"}
        return not any((np.abs(stored[name] - found[name]) > limit).any() for name in names)

    def has_quantiles(self, stored: StoredFigures) -> bool:
        """LeRobot pools those of the episodes, by their mean or their extreme. Neither is right."""
        for name, level in _levels(stored).items():
            value, spread = stored[name], math.sqrt(level * (1 - level))
            # Cantelli's inequality limits how far a quantile lies from the mean.
            above = value - stored.get("mean", value)
            reach = np.maximum(above * (1 - level), -above * level)
            is_true = reach <= spread * stored.get("std", np.inf) + self.slack
            if not self.is_partial:
                error = 4 * spread / math.sqrt(self.bands)
                is_true &= (self.values < value - self.slack).mean(0) <= level + error
                is_true &= (self.values > value + self.slack).mean(0) <= 1 - level + error
            if not is_true.all():
                return False
        return True

    def _read(self) -> Iterator[NDArray[np.float64]]:
        """The finite values of each band, whose moments are noted."""
        total = self._array.band_count
        for band in permute(np.arange(total), total, 0):
            try:
                rows = self._array.new_band(band) if self._is_table else self._pixels(band)
            except StoreError:
                self._unreadable += 1
                continue
            values = rows.astype(np.float64).reshape(-1, *self._shape)
            if len(values := values[np.isfinite(values).reshape(len(values), -1).all(1)]):
                moments = {n: getattr(values, n)(0) for n in ("min", "max", "mean", "std")}
                self._moments.append(moments | {"count": np.array([len(rows)])})
                yield values

    def _pixels(self, band: int) -> NDArray[Any]:
        camera, rows = self._array, len(self._array.rows_of(band))
        places = np.arange(0, rows, -(-rows * camera.band_count // _FRAMES))
        frames = np.empty((len(places), *camera.shape[1:]), camera.dtype)
        camera.read_rows(band, places, frames, np.arange(len(places)))
        step = max(1, min(camera.shape[2:]) // _PIXELS_A_SIDE)
        pixels = np.moveaxis(frames[..., ::step, ::step], 1, -1)
        return pixels / 255 if camera.dtype == np.uint8 else pixels


def _levels(figures: StoredFigures) -> dict[str, float]:
    """The share of values below each quantile."""
    return {name: int(name[1:]) / 100 for name in figures if re.fullmatch(r"q\d\d", name)}


def _bounds(stored: StoredFigures, slack: NDArray[Any]) -> tuple[Any, Any]:
    return stored.get("min", -np.inf) - slack, stored.get("max", np.inf) + slack


def _is_possible(stored: StoredFigures, slack: NDArray[Any]) -> bool:
    """Whether any values could have this range, mean and std. NaN fails every comparison."""
    low, high = _bounds(stored, slack)
    mean, std = stored.get("mean", np.clip(0, low, high)), stored.get("std", 0)
    is_inside = ((low <= mean) & (mean <= high) & (std >= 0)).all()
    return bool(is_inside and not (std**2 > (high - mean) * (mean - low)).any())


def _pooled(parts: list[dict[str, Any]]) -> StoredFigures:
    names = [name for name in parts[0] if all(name in part for part in parts)]
    stacked = {name: np.array([part[name] for part in parts], np.float64) for name in names}
    if len(parts) == 1:
        return {name: values[0] for name, values in stacked.items()}
    means, counts = stacked["mean"], stacked["count"].reshape(-1)
    mean = np.average(means, axis=0, weights=counts)
    variance = np.average(stacked["std"] ** 2 + (means - mean) ** 2, axis=0, weights=counts)
    pooled = {"mean": mean, "std": np.sqrt(variance), "count": counts.sum(keepdims=True)}
    # Quantiles cannot be pooled. Like LeRobot, take the outermost of the episodes'.
    for name, level in ({"min": 0, "max": 1} | _levels(stacked)).items():
        if name in stacked:
            pooled[name] = stacked[name].min(axis=0) if level <= 0.5 else stacked[name].max(axis=0)
    return pooled
