"""The random generators that a dataset may draw from: the global ones, and those that it holds."""

import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastpipe.plan.hashing import derive_key
from fastpipe.support.held import DEEPEST, objects_held_by

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Generators:
    def __init__(self, dataset: Any, depth: int = DEEPEST) -> None:
        # Python's and numpy's modules have the methods of their generators.
        self._all: list[Any] = [random, np.random, torch.default_generator]
        self._all += (
            value
            for value in objects_held_by(dataset, depth)
            if issubclass(type(value), _KINDS)
            and type(value) is not random.SystemRandom  # which has no state
            and value is not torch.default_generator
        )

    def seed(self, key: int) -> None:
        for number, generator in enumerate(self._all):
            own = derive_key(key, number)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif hasattr(generator, "get_state"):
                generator.seed(divmod(own, 2**32))
            else:
                generator.seed(own)

    def states(self) -> list[Any]:
        return [*map(_state_of, self._all)]

    def as_json(self) -> dict[str, str]:
        """The states, under names that the same generators have in another process."""
        return {
            f"{number} {type(generator).__name__}": json.dumps(
                _state_of(generator), default=lambda array: array.tolist()
            )
            for number, generator in enumerate(self._all)
        }

    def load_json(self, states: Mapping[str, str]) -> None:
        for generator, name in zip(self._all, self.as_json(), strict=True):
            if name in states:
                _set_state(generator, json.loads(states[name]))

    @contextmanager
    def put_back(self) -> Iterator[None]:
        states = self.states()
        try:
            yield
        finally:
            for generator, state in zip(self._all, states, strict=True):
                _set_state(generator, state)


def _set_state(generator: Any, state: Any) -> None:
    """Lists may stand for the state's tuples and arrays."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.as_tensor(state, dtype=torch.uint8, device="cpu"))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()
