"""Advice on loading batches and copying them."""

import math
from collections.abc import Iterator

from fastpipe.diagnosis.advise.data_findings import data_findings, loader_name
from fastpipe.diagnosis.advise.finding import NON_BLOCKING_MOVE, WORTHWHILE, Finding
from fastpipe.diagnosis.advise.verdict import Part, gain_from_loader, gain_from_step
from fastpipe.diagnosis.measure.measurements import BatchValue, Measurements, Setting
from fastpipe.support.sizes import format_size
from fastpipe.support.wording import duration

_SMALLEST_IMAGE_SIDE = 16
_NOTABLE_WAIT = 0.15  # of a step
_HAND_OVER = 0.5e-3  # about what it costs the main process to receive a batch from a worker


def loader_findings(measured: Measurements, parts: dict[str, Part]) -> Iterator[Finding]:
    loader = parts.get("loader")
    slow = loader is not None and (_matters(loader) or _is_waited_for(measured, loader))
    yield from _too_many_workers(measured, loader if slow else None)
    if loader and slow:
        yield from data_findings(measured, loader)
        yield from _restarts(measured, loader)
        yield from _too_few_workers(measured, loader)
    if _matters(parts["copy"]):
        yield from _copies(measured, parts["copy"])
    yield from _float_images(measured, parts["copy"])


def _matters(part: Part) -> bool:
    return part.gain >= WORTHWHILE and part.seconds > part.noise


def _is_waited_for(measured: Measurements, loader: Part) -> bool:
    """The wait is timed directly, so it is reliable even when the step's time is noisy."""
    whole = (measured.real or measured.step).seconds
    return loader.gain >= WORTHWHILE and measured.waiting > _NOTABLE_WAIT * whole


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
        f"{loader_name(measured)}(..., num_workers={max(1, cores - 1)})",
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
    if gain < WORTHWHILE:
        return
    detail = f"A batch takes {duration(alone)} to load. Workers load while the step runs."
    if not workers:
        detail += " Let each open its own files, and seed any generator that the dataset holds."
    change = f"{loader_name(measured)}(..., num_workers={wanted})"
    if "samples" not in measured.setup.loader:
        detail += " Each repeats a whole IterableDataset that does not ask get_worker_info()."
        change = f"# once the dataset picks its share of the samples: {change}"
    title = f"The loader has {workers} workers on {cores} cores"
    yield Finding("too-few-workers", title, detail, change, gain)


def _restarts(measured: Measurements, loader: Part) -> Iterator[Finding]:
    gain = gain_from_loader(measured, min(measured.restart, loader.seconds))
    workers, _ = _workers_and_cores(measured)
    if workers and not measured.setup.loader.get("persistent_workers") and gain >= WORTHWHILE:
        yield Finding(
            "workers-restart",
            "Workers start anew in every epoch",
            f"Shared among the epoch's steps, that costs {duration(measured.restart)} each. "
            "Workers that stay do not see changes that you make to the dataset between epochs, so "
            "do not keep them if it has a set_epoch or the like.",
            f"{loader_name(measured)}(..., persistent_workers=True)",
            gain,
        )


def _copies(measured: Measurements, copy: Part) -> Iterator[Finding]:
    on_host = [leaf for leaf in measured.setup.batch if leaf.device == "cpu"]
    size = format_size(sum(leaf.bytes for leaf in on_host))
    if any(not leaf.pinned for leaf in on_host):
        yield Finding(
            "unpinned",
            f"Batches of {size} are copied from unpinned memory",
            "Such a copy is slower, and Python waits for it.",
            f"{loader_name(measured)}(..., pin_memory=True)\n{NON_BLOCKING_MOVE}",
            copy.gain,
        )
    if "GPUPrefetcher" in str(measured.setup.loader.get("kind")):
        return
    yield Finding(
        "copy-not-overlapped",
        f"Copying {size} takes {duration(copy.seconds)} of each step",
        "The next batch can be copied while the GPU works on this one.",
        "loader = fastpipe.GPUPrefetcher(loader)",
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
            "uint8, a quarter of that or less, and convert and normalise them in the step.",
            "assert images.dtype == torch.uint8  # once the Dataset no longer converts them\n"
            "images = images.to(device, non_blocking=True).float() / 255",
            gain if gain >= WORTHWHILE else None,
        )
