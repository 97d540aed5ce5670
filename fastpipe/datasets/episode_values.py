"""`episode_keys`: one value for each episode, such as its task."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import EpisodeValues, fits_a_batch
from fastpipe.errors import StoreError
from fastpipe.formats.protocol import Source, StoredArray, ask_each
from fastpipe.plan import Integers
from fastpipe.plan.samples import Episodes
from fastpipe.support.arguments import list_choices

_Open = Callable[[Source, str], StoredArray]  # the array that a user means by a name


def episode_arrays(episode_keys: Any) -> list[str]:
    """The arrays that the argument names."""
    specs = _checked(episode_keys).values()
    return [spec for spec in specs if isinstance(spec, str) and not spec.startswith("@")]


def read_episode_values(
    episode_keys: Any,
    sources: Sequence[Source],
    counts: Integers | None,
    episodes: Episodes,
    open_array: _Open,
) -> dict[str, EpisodeValues]:
    """`counts` has each source's number of episodes, or is None if an episode spans two."""
    found = {}
    for name, spec in _checked(episode_keys).items():
        where, values = f"episode_keys[{name!r}]", spec
        if isinstance(spec, str):
            if counts is None:
                raise ValueError(
                    f"{where} is read from each source, but an episode runs across two of them. "
                    "Leave episodes= out, or give the values as a list."
                )
            own = dict(zip(sources, counts.tolist(), strict=True))
            parts = ask_each(sources, partial(_stored, spec, own, open_array))
            values = [value for part in parts for value in part]
        if not hasattr(values, "__len__") or len(values) != len(episodes.numbers):
            raise ValueError(
                f"{where} needs a value for each of the {len(episodes.numbers)} episodes, the "
                f'path of an array of those, or "@attribute"; got {values!r:.60}'
            )
        found[name] = EpisodeValues(episodes.numbers, _as_array(values, where))
    return found


def _checked(episode_keys: Any) -> Mapping[str, Any]:
    if episode_keys is not None and not isinstance(episode_keys, Mapping):
        raise TypeError(
            f'episode_keys must be a dict such as {{"task": "@task"}}; got {episode_keys!r:.80}'
        )
    return episode_keys or {}


def _stored(
    spec: str, counts: Mapping[Source, int], open_array: _Open, source: Source
) -> list[Any]:
    count = counts[source]
    if spec.startswith("@"):
        if spec[1:] not in source.attributes:
            raise StoreError(
                f"{source.name} has no attribute {spec[1:]!r} for episode_keys. "
                + list_choices(spec[1:], source.attributes)
            )
        return [source.attributes[spec[1:]]] * count
    array = open_array(source, spec)
    if array.shape and array.shape[0] != count:
        raise StoreError(
            f"{array.name} has {array.shape[0]} rows, and episode_keys needs one for each of that "
            f"source's {count} episode(s). An array with a row for each frame goes in keys=."
        )
    return list(array.read_all()) if array.shape else [array.read_all()[()]] * count


def _as_array(values: Any, where: str) -> NDArray[Any]:
    """A copy. Text is kept as objects, since numpy's string types drop trailing zero bytes."""
    try:
        array = np.array(np.asarray(values))
        if array.dtype.kind not in "OSU" and fits_a_batch(array.dtype):
            return array.astype(array.dtype.newbyteorder("="))
        items = np.array(values, object)
        for kind in (str, bytes):
            if all(isinstance(item, kind) for item in items.flat):
                return np.asarray(np.frompyfunc(kind, 1, 1)(items))
    except ValueError:  # of unlike shapes
        pass
    raise ValueError(
        f"{where} must be all text, or all numbers of one shape; got {values!r:.80}. Work the "
        "values out yourself, and pass them as a list."
    )
