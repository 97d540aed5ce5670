import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import MutableMapping
from types import MappingProxyType

import numpy as np
import pytest
import torch

from fastpipe.batches.nested import leaves, leaves_with_paths, map_leaves, path_name, replace_leaves
from fastpipe.batches.tensors import as_tensor, tensors_in

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: int
    y: int = dataclasses.field(init=False, default=2)


class AttributeDict(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class HandWritten(MutableMapping):
    def __init__(self, x, y):
        self._items = {"x": x, "y": y}

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize(
    "batch",
    [
        [1, 2],
        (1, 2),
        Point(1, 2),
        Frozen(1),
        {"x": 1, "y": {"z": [2], "empty": []}},
        OrderedDict(x=1, y=2),
        defaultdict(list, x=1, y=2),
        UserDict(x=1, y=2),
        AttributeDict(x=1, to=2),
        HandWritten(1, 2),
        MappingProxyType({"x": 1, "y": 2}),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_containers_keep_their_type_and_the_original_is_untouched(batch):
    mapped = map_leaves(lambda leaf: leaf * 10, batch)
    assert type(mapped) is type(batch)
    assert (leaves(mapped), leaves(batch)) == ([10, 20], [1, 2])
    assert replace_leaves(mapped, [1, 2]) == batch


def test_columns_of_text_are_leaves():
    batch = {"names": ["a", "b"], "frames": [[b"1", b"2"], [b"3", b"4"]], "mixed": ["a", 1]}
    paths = [path_name(path) for path, _ in leaves_with_paths(batch)]
    assert paths == ["batch['names']", "batch['frames']", "batch['mixed'][0]", "batch['mixed'][1]"]
    assert leaves([[b"1"], [b"2"]]) == [[b"1"], [b"2"]]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4, dtype=">u2"),
        np.arange(4)[::-1],
        np.arange(4, dtype=np.ulonglong),
        np.broadcast_to(np.float16(1), (2, 2)),
        np.array(True),
        np.ones(3, dtype="u1,f4")["f1"],
    ],
)
@pytest.mark.filterwarnings("error")
def test_awkward_arrays_become_tensors(array):
    assert as_tensor(array).tolist() == array.tolist()


def test_finds_the_buffers_of_sparse_tensors_and_of_objects_that_refer_to_themselves():
    class Loop:
        def to(self, device):
            return self

    loop = Loop()
    loop.me, loop.data = loop, {"x": (torch.ones(1),)}
    found = tensors_in([loop, torch.eye(2).to_sparse()])
    assert [tuple(tensor.shape) for tensor in found] == [(1,), (2, 2), (2,)]
