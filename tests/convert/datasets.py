import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from fastpipe.batches.nested import leaves_with_paths


class Pictures(Dataset):
    """(image, label), with a count of reads and an index that cannot be read."""

    def __init__(self, length=100, seed=0, fail_at=None, error=OSError):
        self.images = np.random.default_rng(seed).integers(0, 256, (length, 6, 5, 3), np.uint8)
        self.fail_at, self.error, self.reads = fail_at, error, []

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if index == self.fail_at:
            raise self.error("unreadable")
        self.reads.append(index)
        return self.images[index], index % 7


def assert_same_samples(actual, expected):
    assert len(actual) == len(expected)
    found, wanted = (
        leaves_with_paths(default_collate([dataset[index] for index in range(len(dataset))]))
        for dataset in (actual, expected)
    )
    assert [path for path, _ in found] == [path for path, _ in wanted]
    for (_, one), (_, other) in zip(found, wanted, strict=True):
        if torch.is_tensor(other):
            torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
        else:
            assert list(one) == list(other)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
