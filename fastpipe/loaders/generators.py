"""The random generators that a dataset may draw from: the global ones, and those that it holds."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fastpipe.plan.hashing import derive_key

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DEEPEST = 8  # a Subset, its dataset, a Compose, its list, a transform, and room to spare
_MOST_VISITED = 20_000
_LONGEST_SEARCHED = 1000  # a longer list holds samples or file names


class Generators:
    def __init__(self, dataset: Any) -> None:
        # Python's and numpy's modules have the methods of their generators.
        self._all: list[Any] = [random, np.random, torch.default_generator, *_held_by(dataset)]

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

    @contextmanager
    def put_back(self) -> Iterator[None]:
        states = self.states()
        try:
            yield
        finally:
            for generator, state in zip(self._all, states, strict=True):
                if isinstance(generator, np.random.Generator):
                    generator.bit_generator.state = state
                elif hasattr(generator, "set_state"):
                    generator.set_state(state)
                else:
                    generator.setstate(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _held_by(dataset: Any) -> list[Any]:
    found, seen, level = [], {id(torch.default_generator)}, [dataset]
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for value in level[:_MOST_VISITED]:
            kind = type(value)
            if id(value) in seen or issubclass(kind, type | ModuleType | random.SystemRandom):
                continue
            seen.add(id(value))
            if issubclass(kind, _KINDS):
                found.append(value)
            elif kind in (list, tuple, dict):
                if len(value) <= _LONGEST_SEARCHED:
                    below += value.values() if kind is dict else value
            elif kind.__dictoffset__ and not kind.__module__.startswith("fastpipe."):
                below += vars(value).values()
        level = below
    return found
