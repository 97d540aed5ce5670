"""An object that is made on first use, and made again after a fork or unpickling."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class PerProcess(Generic[_T]):
    def __init__(self) -> None:
        self._made: tuple[int, _T] | None = None

    def get(self, make: Callable[[], _T]) -> _T:
        made = self._made
        if made is None or made[0] != os.getpid():
            made = self._made = os.getpid(), make()
        return made[1]

    def clear(self) -> None:
        self._made = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()
