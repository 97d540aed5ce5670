"""Advice on how the data is read.

The dataset is never run by itself, so this offers the manual's remedies, and says whom each suits.
"""

from collections.abc import Iterator

from fastpipe.diagnosis.advise.finding import WORTHWHILE, Finding
from fastpipe.diagnosis.advise.verdict import Part, gain_from_loader
from fastpipe.diagnosis.measure.measurements import Measurements
from fastpipe.support.sizes import format_size
from fastpipe.support.wording import duration

_PRELOAD_SHARE = 0.25  # of free memory
_OUR_BATCH_LOADERS = ("ChunkLoader", "PreloadedLoader")
_PROFILER = "py-spy record --subprocesses -- python train.py"
_REMEDY_FOR_EACH_KIND_OF_DATA = """\
# Your own Dataset on Zarr or HDF5; open_arrays replaces zarr.open or h5py.File:
loader = fastpipe.DataLoader(MyDataset(fastpipe.open_arrays(path)), ...)
# LeRobot:
loader = fastpipe.ChunkLoader(fastpipe.LeRobotDataset(repo_id), ...)
# Image files:
loader = fastpipe.ChunkLoader(fastpipe.ImageFiles(folder), ...)
# Other slow samples, stored once without random augmentation:
loader = fastpipe.ChunkLoader(fastpipe.to_zarr(dataset, "prepared.zarr"), ...)
# Augmentation of images, a whole batch at a time:
loader = fastpipe.MultiCameraPipeline(loader, cameras, flip=True)"""
_IMAGE_FILES = """\
dataset = fastpipe.ImageFiles(folder)  # or ImageFiles(paths, labels)
loader = fastpipe.ChunkLoader(dataset, ...)
# With your own augmentation; this is RandomResizedCrop(224) and RandomHorizontalFlip():
loader = fastpipe.MultiCameraPipeline(loader, 0, resized_crop=(0.08, 1), crop=224, flip=True)"""


def data_findings(measured: Measurements, loader: Part) -> Iterator[Finding]:
    # None of these shortens the start of an epoch, which has a finding of its own.
    gain = gain_from_loader(measured, loader.seconds - measured.restart)
    if gain >= WORTHWHILE:
        yield from _image_files(measured, gain)
        yield from _preload(measured, loader)
        yield from _decoded_dir(measured)
        yield _slow_loader(measured, loader, gain)


def loader_name(measured: Measurements) -> str:
    """The user's loader, as a line that changes one of its arguments should name it."""
    name = _innermost(measured)
    if name in _OUR_BATCH_LOADERS:
        return f"fastpipe.{name}"
    return name if name == "fastpipe.DataLoader" else "DataLoader"


def _innermost(measured: Measurements) -> str:
    return str(measured.setup.loader.get("kind", "DataLoader")).rpartition(" around ")[2]


def _image_files(measured: Measurements, gain: float) -> Iterator[Finding]:
    if measured.setup.loader.get("image_files") and _innermost(measured) not in _OUR_BATCH_LOADERS:
        yield Finding(
            "image-files",
            "The dataset seems to open and transform image files one at a time",
            "ImageFiles reads them where they lie, and MultiCameraPipeline decodes and augments "
            "whole batches. If they may all be scaled to one size first, give ImageFiles resize=, "
            "and the loader decoded_dir=: each file is then decoded only once.",
            _IMAGE_FILES,
            gain,
        )


def _preload(measured: Measurements, loader: Part) -> Iterator[Finding]:
    samples = measured.setup.loader.get("samples")
    if _innermost(measured) in _OUR_BATCH_LOADERS or not isinstance(samples, int):
        return
    batch_bytes = sum(leaf.bytes for leaf in measured.setup.batch)
    size = samples * batch_bytes / measured.batch_size if measured.batch_size else 0
    if 0 < size <= _PRELOAD_SHARE * (measured.free_memory or 0):
        yield Finding(
            "preload",
            f"The dataset, about {format_size(size)}, is small enough to keep in memory",
            "One reading can serve every epoch. Take any random augmentation out of the dataset "
            "and give it to the loader, or one draw of it would be kept for ever.",
            "loader = fastpipe.PreloadedLoader(dataset, ...)  # without random augmentation\n"
            "# and to augment each sample, add: transform=fastpipe.per_sample(augment)",
            loader.gain,
        )


def _decoded_dir(measured: Measurements) -> Iterator[Finding]:
    if _innermost(measured) == "ChunkLoader" and not measured.setup.loader.get("decoded_dir"):
        yield Finding(
            "decoded-dir",
            "Data that exceeds memory= is decoded again in every epoch",
            "If yours is also slow to decode, as video is, a folder on a fast local disk can keep "
            "it decoded for later epochs and runs. The batches stay the same. ImageFiles needs "
            "resize= for that.",
            'fastpipe.ChunkLoader(..., decoded_dir="decoded")',
        )


def _slow_loader(measured: Measurements, loader: Part, gain: float) -> Finding:
    settings = measured.setup.loader
    takes_turns = settings.get("kind") in ("DataLoader", "list") and not settings.get("num_workers")
    name, title = "slow-loader", f"The loop waits {duration(measured.waiting)} a step for its batch"
    detail = "If the dataset waits on a disk or a network, more workers or threads help. "
    if measured.waiting < loader.seconds / 2 and not takes_turns:
        name, title = "loader-contention", "The step runs slower while the loader works"
        detail = "They compete for cores, and Python runs only one thread of a process at a time. "
    if _innermost(measured) in _OUR_BATCH_LOADERS:
        detail += "This command shows which lines take the time."
        return Finding(name, title, detail, _PROFILER, gain)
    detail += (
        "To load with less work, take the lines that fit your data. Leave random augmentation "
        "out of what you store, or one draw of it would be kept for ever. If none fits, "
        f"`{_PROFILER}` shows which lines take the time."
    )
    return Finding(name, title, detail, _REMEDY_FOR_EACH_KIND_OF_DATA, gain)
