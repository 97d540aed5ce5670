"""Advice on loading batches and copying them."""

import math
from collections.abc import Iterator

from fastpipe.diagnosis.finding import WORTHWHILE, Finding
from fastpipe.diagnosis.measurements import BatchValue, Measurements, Setting
from fastpipe.diagnosis.verdict import Part, gain_from_loader, gain_from_step
from fastpipe.diagnosis.wording import duration
from fastpipe.support.sizes import format_size

_WASTEFUL_DECODING = 4  # bytes decoded for each byte used
_PRELOAD_SHARE = 0.25  # of free memory
_SMALLEST_IMAGE_SIDE = 16
# The samplers that our loaders can stand in for, and whether each shuffles.
_SHUFFLES = {"SequentialSampler": False, "RandomSampler": True, "DistributedSampler": True}
_SHARE_OUT = (
    " Each repeats a whole IterableDataset, unless it picks its share with get_worker_info()."
)
_HAND_OVER = 0.5e-3  # about what it costs the main process to receive a batch from a worker


def loader_findings(measured: Measurements, parts: dict[str, Part]) -> Iterator[Finding]:
    loader = parts.get("loader")
    slow = loader is not None and _matters(loader)
    yield from _too_many_workers(measured, loader if slow else None)
    if loader and slow:
        specific = [
            *_zarr(measured, loader),
            *_preload(measured, loader),
            *_restarts(measured, loader),
            *_too_few_workers(measured, loader),
        ]
        yield from specific or [_slow_loader(measured, loader)]
    if _matters(parts["copy"]):
        yield from _copies(measured, parts["copy"])
    yield from _float_images(measured, parts["copy"])


def _matters(part: Part) -> bool:
    return part.gain >= WORTHWHILE and part.seconds > part.noise


def _number(settings: dict[str, Setting], name: str) -> int | None:
    value = settings.get(name)
    return value if isinstance(value, int) else None


def _workers_and_cores(measured: Measurements) -> tuple[int | None, int]:
    setup = measured.setup
    return _number(setup.loader, "num_workers"), _number(setup.machine, "cores") or 1


def _too_many_workers(measured: Measurements, slow: Part | None) -> Iterator[Finding]:
    workers, cores = _workers_and_cores(measured)
    if workers is None or workers <= cores:
        return
    gain = None
    if slow and measured.contended:
        contention = measured.contended.seconds - measured.step.seconds
        gain = gain_from_loader(measured, min(slow.seconds, contention))
    yield Finding(
        "too-many-workers",
        f"{workers} workers share {cores} cores with the training loop",
        "Workers that compute take turns with the process that runs the step. More workers than "
        "cores help only if they mostly wait, on a network for instance.",
        f"DataLoader(..., num_workers={max(1, cores - 1)})",
        gain,
    )


def _too_few_workers(measured: Measurements, loader: Part) -> Iterator[Finding]:
    workers, cores = _workers_and_cores(measured)
    if workers is None or cores == 1 or measured.real is None:
        return
    alone = measured.loader_alone.seconds if measured.loader_alone else loader.seconds
    work, step = alone * max(1, workers), measured.host_replay.seconds + _HAND_OVER
    wanted = min(cores - 1, math.ceil(2 * work / step))  # twice as many as would just keep up
    if workers >= wanted:
        return
    best = max(work / wanted, step)
    gain = gain_from_loader(measured, measured.real.seconds - best)
    if gain >= WORTHWHILE:
        yield Finding(
            "too-few-workers",
            f"The loader has {workers} workers on {cores} cores",
            f"A batch takes {duration(alone)} to load. Workers load while the step runs."
            + ("" if "samples" in measured.setup.loader else _SHARE_OUT),
            f"DataLoader(..., num_workers={wanted}, persistent_workers=True)",
            gain,
        )


def _restarts(measured: Measurements, loader: Part) -> Iterator[Finding]:
    gain = gain_from_loader(measured, min(measured.restart, loader.seconds))
    workers, _ = _workers_and_cores(measured)
    if workers and not measured.setup.loader.get("persistent_workers") and gain >= WORTHWHILE:
        yield Finding(
            "workers-restart",
            "Workers start anew in every epoch",
            f"Shared among the epoch's steps, that costs {duration(measured.restart)} each.",
            "DataLoader(..., persistent_workers=True)",
            gain,
        )


def _sampler(measured: Measurements) -> str:
    return str(measured.setup.loader.get("sampler", "RandomSampler"))


def _zarr(measured: Measurements, loader: Part) -> Iterator[Finding]:
    waste = measured.zarr_decoded_per_used
    if waste is None or waste < _WASTEFUL_DECODING:
        return
    ours = measured.setup.loader.get("dataset") == "ZarrDataset"
    sampler = _sampler(measured)
    yield Finding(
        "zarr-decoding",
        f"The Zarr dataset decodes about {waste:.0f} times what it uses",
        "Each sample decodes whole chunks and keeps a few rows. ZarrChunkLoader decodes a chunk "
        "about once an epoch, from the same store."
        + ("" if ours else " Other work in __getitem__ moves to its transform.")
        + ("" if sampler in _SHUFFLES else f" Its shuffle would replace the {sampler}."),
        f"loader = fastpipe.ZarrChunkLoader({'dataset' if ours else 'path'}, "
        f"batch_size={measured.batch_size or 64}, shuffle={_SHUFFLES.get(sampler, True)})",
        loader.gain,
    )


def _preload(measured: Measurements, loader: Part) -> Iterator[Finding]:
    settings = measured.setup.loader
    samples = _number(settings, "samples")
    batch_bytes = sum(leaf.bytes for leaf in measured.setup.batch)
    # Our own loaders hold small data in memory already.
    if "num_workers" not in settings or not (samples and batch_bytes and measured.batch_size):
        return
    shuffle = _SHUFFLES.get(_sampler(measured))
    if shuffle is None or settings.get("collate_fn", "default_collate") != "default_collate":
        return  # the batches would no longer be the same
    size = samples * batch_bytes / measured.batch_size
    if size <= _PRELOAD_SHARE * (measured.free_memory or 0):
        yield Finding(
            "preload",
            f"The dataset, about {format_size(size)}, is small enough to preload",
            f"Loaded once onto {measured.device}, a batch costs one indexing operation. Random "
            "augmentation in __getitem__ would be frozen: move it to the loader's transform.",
            f"loader = fastpipe.PreloadedLoader(dataset, batch_size={measured.batch_size}, "
            f"shuffle={shuffle})",
            loader.gain,
        )


def _slow_loader(measured: Measurements, loader: Part) -> Finding:
    workers, _ = _workers_and_cores(measured)
    takes_turns = measured.setup.loader.get("kind") in ("DataLoader", "list") and not workers
    if measured.waiting < loader.seconds / 2 and not takes_turns:
        return Finding(
            "loader-contention",
            "The step runs slower while the loader works",
            "They compete for cores, or for the GIL if the loader uses threads. Do less work per "
            "sample in Python, or store its result.",
            'dataset = fastpipe.to_zarr(dataset, "prepared.zarr")',
            loader.gain,
        )
    return Finding(
        "slow-loader",
        f"The loop waits {duration(measured.waiting)} a step for its batch",
        "Profile the code that makes a batch. Work that is the same in every epoch can be done "
        "once and stored. If it waits on a disk or a network, more workers or threads help.",
        "py-spy record --subprocesses -- python train.py",
        loader.gain,
    )


def _copies(measured: Measurements, copy: Part) -> Iterator[Finding]:
    on_host = [leaf for leaf in measured.setup.batch if leaf.device == "cpu"]
    size = format_size(sum(leaf.bytes for leaf in on_host))
    if any(not leaf.pinned for leaf in on_host):
        yield Finding(
            "unpinned",
            f"Batches of {size} are copied from unpinned memory",
            "Such a copy is slower, and the host waits for it.",
            "DataLoader(..., pin_memory=True), then batch.to(device, non_blocking=True)",
            copy.gain,
        )
    yield Finding(
        "copy-not-overlapped",
        f"Copying {size} takes {duration(copy.seconds)} of each step",
        "On a stream of its own, the next batch's copy overlaps this batch's step.",
        "for batch in fastpipe.GPUPrefetcher(loader):",
        copy.gain,
    )


def _is_float_image(leaf: BatchValue) -> bool:
    if leaf.dtype not in ("float32", "float64") or leaf.device != "cpu" or len(leaf.shape) < 4:
        return False
    first, middle, last = leaf.shape[-3:]
    return any(
        channels in (1, 3, 4) and min(middle, side) >= _SMALLEST_IMAGE_SIDE
        for channels, side in ((first, last), (last, first))
    )


def _float_images(measured: Measurements, copy: Part) -> Iterator[Finding]:
    images = [leaf for leaf in measured.setup.batch if _is_float_image(leaf)]
    # Without a copy to the device or between processes, the conversion would only move.
    if not images or (measured.on_cpu and not _workers_and_cores(measured)[0]):
        return
    size = sum(leaf.bytes for leaf in images)
    saved = copy.seconds * 0.75 * size / sum(leaf.bytes for leaf in measured.setup.batch)
    gain = gain_from_step(measured, saved)
    starved = measured.real and measured.waiting > (WORTHWHILE - 1) * measured.real.seconds
    if gain >= WORTHWHILE or starved:
        yield Finding(
            "float-images",
            f"Images travel as {images[0].dtype}: {', '.join(leaf.name for leaf in images)}",
            f"They are {format_size(size)} a batch. If they began as 8-bit pixels, load them as "
            "uint8, a quarter of that or less, and convert them in the step.",
            "images = images.to(device, non_blocking=True).float() / 255",
            gain if gain >= WORTHWHILE else None,
        )
