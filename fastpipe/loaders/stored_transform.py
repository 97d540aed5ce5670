"""Refuses a transform whose results are to be kept, if they would not be the same next time."""

import copy
import threading
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from fastpipe.batches.nested import Transform, leaves
from fastpipe.batches.tensors import as_tensor
from fastpipe.datasets.bulk.reader import IF_RANDOM, PROBES
from fastpipe.loaders.generators import Generators


class StoredTransform:
    """Watches the first call. Modules are often hidden in a method or a lambda."""

    def __init__(self, transform: Transform, given: Transform) -> None:
        """`transform` calls `given`, the user's own."""
        self._transform, self._given, self._has_passed = transform, given, False

    def __call__(self, batch: Any) -> Any:
        if self._has_passed:
            return self._transform(batch)
        thread = threading.get_ident()

        def watch(module: torch.nn.Module, _: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                _refuse_training_mode(module)

        if isinstance(self._given, torch.nn.Module):  # hooks see nothing of a compiled one
            self._given.apply(_refuse_training_mode)
        generators = Generators([self._given, *torch.cuda.default_generators])
        before, untouched = generators.as_json(), copy.deepcopy(batch)
        with torch.nn.modules.module.register_module_forward_pre_hook(watch):
            result = self._transform(batch)
        # A draw alone proves nothing: it may be another thread's, or have no effect.
        if generators.as_json() != before:
            result = copy.deepcopy(result)
            for _ in range(PROBES):
                again = self._transform(copy.deepcopy(untouched))
                if not all(map(_is_alike, leaves(result), leaves(again))):
                    raise ValueError(
                        "transform gives other results when it is called again, as under random "
                        f"augmentation, or with a module that needs .eval(). {IF_RANDOM}"
                    )
        self._has_passed = True
        return result


def _refuse_training_mode(module: torch.nn.Module) -> None:
    matters = module.p > 0 if isinstance(module, _DropoutNd) else isinstance(module, _BatchNorm)
    if matters and module.training:
        raise ValueError(
            f"transform runs a {type(module).__name__} in training mode, where dropout is random "
            "and BatchNorm mixes the rows of a batch. Call .eval() on the model first, or pass "
            "allow_random=True to keep those results."
        )


def _is_alike(one: Any, other: Any) -> bool:
    one, other = as_tensor(one), as_tensor(other)
    if not isinstance(one, torch.Tensor):
        return repr(one) == repr(other)
    return one.shape == other.shape and bool(((one == other) | one.isnan()).all())
