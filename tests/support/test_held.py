import logging
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from fastpipe.support.held import objects_held_by


@dataclass(slots=True)
class Slotted:
    value: object


class Unreadable(list):
    def __getitem__(self, index):
        raise AssertionError("the dataset was read")

    __iter__ = __len__ = __getitem__


@pytest.mark.parametrize(
    "hold",
    [
        lambda it: SimpleNamespace(steps=[{"x": it}]),
        lambda it: defaultdict(list, x=it),
        namedtuple("Pair", "first"),
        Slotted,
        lambda it: Unreadable([it]),
        lambda it: map(str, [it]),
        lambda it: (item for item in [it]),
    ],
)
def test_an_object_is_found_once(hold):
    wanted = object()
    assert [*objects_held_by([hold(wanted), hold(wanted)])].count(wanted) == 1


def test_a_cycle_ends_and_neither_samples_nor_loggers_are_opened():
    dataset = SimpleNamespace(samples=[object()] * 1001, log=logging.getLogger(__name__))
    dataset.itself = dataset
    assert [*objects_held_by(dataset)] == [dataset, dataset.samples, dataset.log, 0]
