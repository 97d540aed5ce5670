"""Gives loaders the saved states that Lightning drops.

Lightning hands out a checkpoint's loader states only while it sets its loaders up. Reading
`trainer.estimated_stepping_batches` makes it do that before the checkpoint's loops are restored,
and a loader cannot tell. At an epoch's end it never hands them out, though they hold the seed and
the places of a Mix's loaders. So the entry points in pyproject.toml add a callback to each Trainer.
"""

from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from typing import Any

from fastpipe.loaders.stage import Stage


class _Restorer:
    def __init__(self, package: str) -> None:
        self._package = package
        self._states: list[Any] = []
        self._set_up_early = False

    def keep(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        is_resuming = trainer.state.fn == "fit"
        self._states = loop.get("state_dict", {}).get("combined_loader", []) if is_resuming else []

    def look(self, trainer: Any, module: Any) -> None:
        self._set_up_early = trainer.train_dataloader is not None

    def restore(self, trainer: Any, module: Any) -> None:
        states, self._states = self._states, []
        is_between_epochs = not trainer.fit_loop.restarting
        if states and (self._set_up_early or is_between_epochs):
            combine = import_module(f"{self._package}.utilities").CombinedLoader
            loaders = combine(trainer.train_dataloader).flattened
            savers = [
                it for it in loaders if hasattr(it, "state_dict") and hasattr(it, "load_state_dict")
            ]
            # Between two epochs, a run may go on with other loaders, as it may with torch's.
            with suppress(ValueError) if is_between_epochs else nullcontext():
                if any(isinstance(loader, Stage) for loader in savers):
                    for loader, state in zip(savers, states, strict=True):
                        if isinstance(loader, Stage):
                            loader.load_state_dict(state)


def _callback(package: str) -> Any:
    """Not a subclass, since each of Lightning's two packages has a Callback class of its own."""
    hooks = _Restorer(package)
    return import_module(f"{package}.callbacks").LambdaCallback(
        on_load_checkpoint=hooks.keep, on_fit_start=hooks.look, on_train_start=hooks.restore
    )


for_lightning = partial(_callback, "lightning.pytorch")
for_pytorch_lightning = partial(_callback, "pytorch_lightning")
