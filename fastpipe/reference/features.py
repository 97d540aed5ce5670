"""A frozen encoder's features, computed once."""

import hashlib
from pathlib import Path

import torch
from torch import distributed

from fastpipe.batches.tensors import tensors_in
from fastpipe.convert import to_zarr
from fastpipe.convert.stamp import stamp_of
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.loaders.ranks import has_process_group
from fastpipe.reference.policy import DiTPolicy

_HASHED_ROWS = 8


def cached_features(
    policy: DiTPolicy, dataset: ChunkDataset, folder: Path, device: torch.device
) -> ChunkDataset:
    """The dataset with features in place of frames, from a store in `folder` that rank 0 writes."""
    grouped, name = has_process_group(), [""]
    if not grouped or distributed.get_rank() == 0:
        name = [f"features-{_digest(policy, dataset, folder)}.zarr"]
        if not (folder / name[0]).exists():
            to_zarr(dataset, folder / name[0], transform=policy.cache_features, device=device)
    if grouped:  # another machine's copy of the data has other times, and would get another name
        distributed.broadcast_object_list(name, device=device if device.type == "cuda" else None)
    sampling = {key: dataset.sampling[key] for key in ("windows", "pad", "pad_mode", "masks")}
    return ChunkDataset(folder / name[0], **sampling)


def _digest(policy: DiTPolicy, dataset: ChunkDataset, folder: Path) -> str:
    """A hash of the encoder's weights and of the data. A few rows show how frames are decoded."""
    rows = dataset.unwindowed()
    samples = [rows[len(rows) * part // _HASHED_ROWS] for part in range(_HASHED_ROWS)]
    facts = policy.cameras, stamp_of(rows, folder.resolve() / "features-")
    digest = hashlib.sha256(repr(facts).encode())
    if dataset.index.chosen is not None:
        digest.update(dataset.index.anchors().rows.tobytes())
    statistics = dataset.stats(["state", "action"])  # a remote source has no stamp
    for tensor in tensors_in([policy.encoder.state_dict(), samples, statistics]):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
