"""What Accelerate and Ray Train need from a loader. Neither is imported unless the user has."""

import gc
import sys
from contextlib import suppress
from typing import Any

from fastpipe.errors import warn

_SHOWN_TO_RAY = ("sampler", "dataset", "batch_size", "set_epoch", "state_dict", "load_state_dict")


def caller_module() -> str:
    """The module that called the function which calls this."""
    return str(sys._getframe(2).f_globals.get("__name__"))


def show_to_ray(loader: Any) -> None:
    """What `prepare_data_loader` returns has the loader's `__dict__`, but not its methods."""
    for name in _SHOWN_TO_RAY if "ray.train" in sys.modules else ():
        with suppress(AttributeError):
            vars(loader)[name] = getattr(loader, name)


def accelerate_processes() -> int:
    """How many processes an Accelerator runs, or 0 where there is none."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return 0 if state is None else int(state._shared_state.get("num_processes", 0))


class AcceleratedPass:
    """Tells Accelerate where an epoch ends, under the names that its own loaders use.

    It then steps the optimiser at the last batch, and `gather_for_metrics` drops repeated samples.
    """

    end_of_dataloader = False
    remainder = 0  # the samples to keep of all ranks' last batches; 0 keeps all

    def __init__(self) -> None:
        self._state = sys.modules["accelerate.state"].GradientState()
        self._state._add_dataloader(self)

    def close(self) -> None:
        self._state._remove_dataloader(self)


def warn_of_hurried_scheduler() -> None:
    """Only the user knows how the schedule's length was counted, so it cannot be mended here."""
    if (processes := accelerate_processes()) < 2:
        return
    kind = sys.modules["accelerate.scheduler"].AcceleratedScheduler
    prepared = (it for it in gc.get_referrers(kind) if type(it) is kind)
    if any(it.step_with_optimizer and not it.split_batches for it in prepared):
        warn(
            f"Accelerate advances a prepared scheduler {processes} times in each step, as it takes "
            "len(loader) to count the batches of all processes. A fastpipe loader counts those of "
            f"one, so a schedule made from it ends after 1/{processes} of the run. Leave the "
            "scheduler out of prepare(), and step it when accelerator.sync_gradients is true."
        )
