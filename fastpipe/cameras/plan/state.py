"""The pipeline's part of a saved state: its seed and settings. The loader keeps the position."""

from collections.abc import Mapping
from typing import Any

from fastpipe.cameras.plan.settings import SettingsTable
from fastpipe.support.arguments import whole_number
from fastpipe.support.versioned import VersionedFormat

_KEY = "augmentation"  # holds a list, outermost last, since pipelines may wrap one another
_FORMAT = VersionedFormat(None, 2, "a camera pipeline's", "Pass what state_dict() returned.")
_AUGMENTING = (
    *("resize", "padding", "crop", "resized_crop", "flip", "vflip", "rot90", "rotate"),
    *("jitter", "per_frame", "fit"),
)
# In version 1, `resized_crop` never cut from the originals. A run keeps the version it began with.
VERSION = _FORMAT.version


def entry(settings: SettingsTable, seed: int | None, train: bool, version: int) -> dict[str, Any]:
    """What must stay the same for a resumed run to repeat the augmentation."""
    return {"version": version, "seed": seed, "train": train, **settings.as_json(_AUGMENTING)}


def with_entry(state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The wrapped loader's state, with this pipeline's entry."""
    return {**state, _KEY: [*state.get(_KEY, []), own]}


def without_entry(
    state: dict[str, Any], own: dict[str, Any], *, strict: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The wrapped loader's state, and `own` with the saved version, and seed if it has none."""
    if not isinstance(state, Mapping) or _KEY not in state:
        return state, own  # saved by the loader alone, or for the loader to refuse
    entries = state[_KEY]
    if not (isinstance(entries, list) and entries):
        raise ValueError(f"this state is damaged: its {_KEY!r} is {entries!r}")
    *inner, saved = entries
    version = _FORMAT.check(saved, "This state's augmentation")
    if own["seed"] is None:
        own = {**own, "seed": whole_number(saved.get("seed"), "the augmentation's seed", None)}
    differences = [
        f"{name} was {saved.get(name)!r} and is {own.get(name)!r}"
        for name in ("seed", "train", *_AUGMENTING)
        if saved.get(name) != own.get(name)
    ]
    if strict and differences:
        raise ValueError(
            f"this state was saved with other augmentation: {'; '.join(differences)}. Restore "
            "those arguments, or pass strict=False to resume with the new ones."
        )
    own = {**own, "version": VERSION if differences else version}
    rest = {key: value for key, value in state.items() if key != _KEY}
    return {**rest, _KEY: inner} if inner else rest, own
