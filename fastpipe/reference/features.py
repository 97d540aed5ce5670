"""A frozen encoder's features, computed once."""

import hashlib
from pathlib import Path

import torch
from torch import distributed

from fastpipe.batches.tensors import tensors_in
from fastpipe.convert import to_zarr
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.loaders.seeds import has_process_group
from fastpipe.reference.policy import DiTPolicy

_HASHED_ROWS = 8


def cached_features(
    policy: DiTPolicy, dataset: ChunkDataset, folder: Path, device: torch.device
) -> ChunkDataset:
    """The dataset with features in place of frames, from a store in `folder` that rank 0 writes."""
    path = folder / f"features-{_digest(policy, dataset)}.zarr"
    grouped = has_process_group()
    if not path.exists() and (not grouped or distributed.get_rank() == 0):
        to_zarr(dataset, path, transform=policy.cache_features, device=device)
    if grouped:
        distributed.barrier()
    sampling = {name: dataset.sampling[name] for name in ("windows", "pad", "pad_mode", "masks")}
    return ChunkDataset(path, **sampling)


def _digest(policy: DiTPolicy, dataset: ChunkDataset) -> str:
    """A hash of the encoder's weights and of the data. Only a few of the frames are hashed."""
    rows = dataset.unwindowed()
    samples = [rows[len(rows) * part // _HASHED_ROWS] for part in range(_HASHED_ROWS)]
    facts = policy.cameras, dataset.episode_numbers.tolist(), dataset.episode_ends.tolist()
    digest = hashlib.sha256(repr(facts).encode())
    if dataset.index.chosen is not None:
        digest.update(dataset.index.anchors().rows.tobytes())
    statistics = dataset.stats(["state", "action"])  # these notice an edit to any row
    for tensor in tensors_in([policy.encoder.state_dict(), samples, statistics]):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
