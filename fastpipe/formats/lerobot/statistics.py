"""The statistics that a dataset stores with its metadata."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.metadata import Catalogue, is_depth_in_metres

StoredFigures = dict[str, NDArray[Any]]
_WHOLE, _BY_EPISODE = "meta/stats.json", "meta/episodes_stats.jsonl"


def stored_statistics(catalogue: Catalogue) -> dict[str, StoredFigures]:
    """By feature, over all episodes; empty if there are none. Depth is in millimetres."""
    folder = catalogue.folder
    # Converting v2.0 to v2.1 could leave the older file behind.
    is_v21 = "2.1" in str(catalogue.info["codebase_version"])
    for key in (_BY_EPISODE, _WHOLE) if is_v21 else (_WHOLE, _BY_EPISODE):
        if values := folder.read_json(key):
            break
    else:
        return {}
    with folder.reading(key):
        try:
            parts = values if key == _WHOLE else [value["stats"] for value in values]
            stats = {name: _pooled([p[name] for p in parts if name in p]) for name in parts[0]}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise StoreError(f"its statistics are damaged ({error!r})") from None
    for name, feature in catalogue.features.items():
        if name in stats and is_depth_in_metres(feature):
            stats[name] = {n: v if n == "count" else v * 1000 for n, v in stats[name].items()}
    return stats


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
    for name, values in stacked.items():
        if name in ("min", "max") or (name[:1] == "q" and name[1:].isdigit()):
            is_low = name == "min" or (name != "max" and int(name[1:]) <= 50)
            pooled[name] = values.min(axis=0) if is_low else values.max(axis=0)
    return pooled
