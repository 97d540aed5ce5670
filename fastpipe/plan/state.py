"""A loader's position as JSON, and back."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.recipe import ALGORITHM, Population, Recipe
from fastpipe.plan.schedule import Progress
from fastpipe.support.arguments import one_of, whole_number
from fastpipe.support.versioned import VersionedFormat

STATE = VersionedFormat(
    "fastpipe-loader-state",
    2,
    "a fastpipe loader's state",
    "Pass what state_dict() returned, or skip the state and call set_epoch().",
)
# With strict=False these may differ: the saved recipe and position fix the rest of the epoch.
_NEGOTIABLE = ("batch_size", "drop_last")
_LONGEST_FACT = 120
_MOST_RANKS = 2**20


def digest(*arrays: Integers) -> str:
    """Stands for arrays too long for a small state."""
    hasher = hashlib.blake2b(digest_size=8)
    for array in arrays:
        hasher.update(np.ascontiguousarray(array, "<i8").tobytes() + b"|")
    return hasher.hexdigest()


def write_state(progress: Progress, recipe: Recipe, facts: Mapping[str, Any]) -> dict[str, Any]:
    """`recipe` is that of an epoch which has not begun."""
    return {
        **STATE.header(),
        "epoch": progress.epoch,
        "batches": progress.batches,
        "taken": [list(pair) for pair in progress.taken],
        "recipe": (progress.recipe or recipe)._asdict(),
        "sampler_digest": list(progress.digest) if progress.digest else None,
        "sampler_epoch": progress.sampler_epoch,
        "sampler_draws": progress.sampler_draws,
        "fingerprint": {name: _brief(value) for name, value in facts.items()},
    }


def read_state(
    state: Any, facts: Mapping[str, Any], population: Population, strict: bool
) -> Progress:
    """`state` is of today's version."""
    with STATE.parsing("This loader state"):
        is_newer = state["recipe"].get("algorithm", ALGORITHM) > ALGORITHM
        differences = _differences(state["fingerprint"], facts, strict)
        progress = None if differences or is_newer else _parse(state, population)
    if is_newer:
        raise ValueError("This loader state has a newer release's order. Upgrade fastpipe.")
    if progress is None:
        advice = "Restore those, or skip the state and call set_epoch()."
        if set(differences) <= set(_NEGOTIABLE):
            advice = "Restore those, or pass strict=False to finish the epoch with the new ones."
        raise ValueError(
            f"This state was saved by a different loader. {' '.join(differences.values())} {advice}"
        )
    return progress


def _differences(saved: Any, facts: Mapping[str, Any], strict: bool) -> dict[str, str]:
    # Only what was saved is compared, so a later release may record more.
    return {
        name: f"{name}: saved {value!r}, now {_brief(facts.get(name))!r}."
        for name, value in saved.items()
        if value != _brief(facts.get(name)) and (strict or name not in _NEGOTIABLE)
    }


def _parse(state: Mapping[str, Any], population: Population) -> Progress:
    so_far = tuple(
        (whole_number(ranks, "a world size", least=1), whole_number(taken, "a position"))
        for ranks, taken in state["taken"]
    )
    if any(ranks > _MOST_RANKS for ranks, _ in so_far):
        raise ValueError(f"it has more than {_MOST_RANKS} ranks")
    if so_far and sum(ranks * taken for ranks, taken in so_far) >= len(population):
        raise ValueError("its position is past the end of the epoch")
    recipe = Recipe(**state["recipe"])
    one_of(recipe.kind, "kind", ("sequential", "exact", "chunks"))
    for name in ("lanes", "run_blocks", "workers", "turn", "shares", "algorithm"):
        whole_number(getattr(recipe, name), name, least=1)
    whole_number(recipe.gathered, "gathered")
    if recipe.kind == "chunks":
        one_of(recipe.lead, "lead", tuple(population.grids))
    elif recipe.lead and recipe.lead not in population.grids:
        raise ValueError(f"its ranks were dealt the chunks of {recipe.lead!r}")
    saved_digest, sampler_epoch = state["sampler_digest"], state.get("sampler_epoch")
    return Progress(
        whole_number(state["epoch"], "epoch"),
        whole_number(state["batches"], "batches"),
        so_far,
        recipe,
        (int(saved_digest[0]), int(saved_digest[1])) if saved_digest else None,
        None if sampler_epoch is None else whole_number(sampler_epoch, "sampler_epoch"),
        state.get("sampler_draws"),
    )


def _brief(value: Any) -> Any:
    """The value as JSON would give it back; a long one as its beginning and a hash."""
    text = json.dumps(value)
    if len(text) <= _LONGEST_FACT:
        return json.loads(text)
    return f"{text[:60]}... #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
