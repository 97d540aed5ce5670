"""Checks that the ranks' shares of one of our loaders fit together."""

from collections.abc import Mapping
from typing import Any

from fastpipe.loaders import ranks
from fastpipe.loaders.dropin import OrderSettings
from fastpipe.loaders.samplers import takes_every_sample
from fastpipe.plan.sampled import COMPARED_AT, SampledSchedule
from fastpipe.plan.schedule import Schedule


class ShareCheck:
    def __init__(self, settings: OrderSettings) -> None:
        self._settings, self._epochs = settings, ranks.EpochComparison()
        self._attendance: ranks.Attendance | None = None
        self._has_compared_shares = False
        self._attend()

    def compare(
        self,
        seed: int | None,
        facts: Mapping[str, Any],
        schedule: Schedule | SampledSchedule,
        count: int,
    ) -> None:
        """Called once the user has `count` batches. `seed` is None where the order needs none."""
        settings, start = self._settings, schedule.start
        self._attend()
        if self._attendance is not None:
            self._attendance.warn_if_alone()
        if count > COMPARED_AT:
            return
        share: object = ranks.group_rank() if settings.rank is None else settings.rank
        fix = "Give each its own number in the whole group as rank=, or leave that out."
        if isinstance(schedule, Schedule):
            epoch = 0 if seed is None else start.order_epoch
            own = {"seed": seed, "position": start.batches, "order": schedule.recipe, **facts}
            self._epochs.require_same(settings.owner, epoch, own)
        elif settings.shares_sampler:
            own = {"position": start.batches, "sampler's order": schedule.first_crc}
            self._epochs.require_same(settings.owner, start.epoch, own)
        elif hasattr(settings.sampler, "num_replicas"):  # ranks of one model may share its batches
            return
        else:
            share = "all" if takes_every_sample(settings.sampler) else schedule.first_crc
            fix = (
                f"Its sampler does not share them out. Pass world_size={ranks.group_size()} as "
                "well, and the loader deals the sampler's batches to the ranks. If each rank has "
                "its own data, or should see it all, pass world_size=1."
            )
        if not self._has_compared_shares:
            ranks.require_different(settings.owner, [share], fix)
            self._has_compared_shares = True

    def _attend(self) -> None:
        """As soon as there is a group."""
        settings, size = self._settings, ranks.group_size()
        shards = settings.batches is None or settings.shares_sampler
        if self._attendance is None and shards and 1 < size == (settings.world_size or size):
            self._attendance = ranks.Attendance(settings.owner)
