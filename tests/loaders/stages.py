import warnings

import torch

import fastpipe

STAGES = ["kept", "streamed", "preloaded", "prefetched", "cameras", "whole stack", "own", "mix"]


class Rows:
    def __init__(self, store):
        self.root = fastpipe.open_arrays(store)

    def __len__(self):
        return len(self.root["number"])

    def __getitem__(self, row):
        return {name: array[row] for name, array in self.root.items()}


class WithReplay(fastpipe.GPUPrefetcher):
    """A Mix that looks like its first loader. The second's numbers move to a key of their own."""

    def __init__(self, loader, replay):
        super().__init__(fastpipe.Mix([loader, replay]), "cpu", transform=set_replay_apart)

    @property
    def batch_size(self):
        return self.loader.loaders[0].batch_size


def set_replay_apart(batch):
    is_replay = batch.pop("source_index") == 1
    own = {name: values[~is_replay] for name, values in batch.items()}
    return {**own, "replayed": batch["number"][is_replay]}


def make_stage(kind, store, batch_size, shuffle, **arguments):
    seed = arguments.setdefault("seed", 0)
    if kind == "own":  # on threads, since forking for each of these passes would take a minute
        arguments = {"memory": 12_000, "threads": 2, **arguments}
        return fastpipe.DataLoader(Rows(store), batch_size, shuffle, **arguments)
    dataset = fastpipe.ChunkDataset(store)
    if kind in ("preloaded", "cameras"):
        loader = fastpipe.PreloadedLoader(dataset, batch_size, shuffle, device="cpu", **arguments)
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*too few to mix well")
            memory = "1MiB" if kind == "kept" else 6000
            loader = fastpipe.ChunkLoader(dataset, batch_size, shuffle, memory=memory, **arguments)
    if kind == "mix":
        ranks = {name: arguments.get(name) for name in ("rank", "world_size")}
        return WithReplay(loader, fastpipe.ChunkLoader(dataset, 7, True, seed=seed, **ranks))
    if kind in ("cameras", "whole stack"):
        loader = fastpipe.MultiCameraPipeline(
            loader, "image", crop=4, jitter=0.4, flip=True, backend="torch", device="cpu", seed=seed
        )
    if kind in ("prefetched", "whole stack"):
        loader = fastpipe.GPUPrefetcher(loader, "cpu")
    return fastpipe.watch(loader, log=None) if kind == "whole stack" else loader


def numbers(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


def assert_same(batches, expected):
    assert len(batches) == len(expected)
    for batch, other in zip(batches, expected, strict=True):
        assert batch.keys() == other.keys()
        assert all(torch.equal(batch[name], other[name]) for name in batch)
