"""Plans many epochs of a small dataset at once, since planning costs mostly per call."""

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.exact import shuffled_laps
from fastpipe.plan.recipe import Population
from fastpipe.plan.schedule import SPAN_SAMPLES, Progress, Schedule, Span

_MOST_EPOCHS = 128


def has_short_epochs(population: Population, schedule: Schedule) -> bool:
    """Whether each epoch is one span, of one lap, so that only the lap's shuffle differs."""
    (source, *others), recipe = population.sources, schedule.recipe
    is_one_lap = not others and source[:3] == (0, source.draws, source.draws)
    is_plain = recipe.kind != "chunks" and not (recipe.lead and recipe.shares > 1)
    return is_one_lap and is_plain and len(population) <= SPAN_SAMPLES and not schedule.is_last(0)


class ShortEpochs:
    """Gives what `Schedule` would for any whole epoch, from the schedule of one."""

    def __init__(self, first: Schedule, size: int, seed: int) -> None:
        ((self._places, self._cuts),) = first.places()
        self._first, self._size, self._seed = first, size, seed
        self._count = min(_MOST_EPOCHS, SPAN_SAMPLES // size)
        self._planned: dict[int, Integers] = {}

    def schedule(self, start: Progress) -> Schedule:
        samples = self._places
        if self._first.recipe.kind == "exact":
            group, row = divmod(start.order_epoch, self._count)
            if (planned := self._planned.get(group)) is None:
                epochs = range(group * self._count, (group + 1) * self._count)
                planned = shuffled_laps(self._size, self._seed, epochs)[:, self._places]
                self._planned = {**dict(list(self._planned.items())[-1:]), group: planned}
            samples = planned[row]
        return self._first.with_samples(start, Span(np.array(samples), self._cuts))
