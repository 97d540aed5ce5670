"""Advice that changes how the data is read. Each line must leave the samples as they are."""

from collections.abc import Iterator

from fastpipe.diagnosis.advise.finding import WORTHWHILE, Finding
from fastpipe.diagnosis.advise.verdict import Part, gain_from_loader
from fastpipe.diagnosis.measure.measurements import Measurements, SampleFacts
from fastpipe.support.sizes import format_size

_WASTEFUL_DECODING = 4  # bytes decoded for each byte used
_PRELOAD_SHARE = 0.25  # of free memory
_DISK_SECONDS_PER_BYTE = 1 / 400e6  # decoding that is faster gains little from a disk
# The samplers that our own orders can stand in for, and whether each shuffles.
_SHUFFLES = {"SequentialSampler": False, "RandomSampler": True}
_OPENERS = {"zarr": "zarr.open", "h5py": "h5py.File"}
_UNSTUDIED = SampleFacts(varies=True, alike=False)
_LEROBOT_AUGMENTATION = (
    "augment = fastpipe.per_sample(lambda sample: sample | "
    "{key: old.image_transforms(sample[key]) for key in dataset.meta.camera_keys})"
)


def data_findings(measured: Measurements, loader: Part) -> Iterator[Finding]:
    samples = measured.samples or _UNSTUDIED
    yield from _wasted_decoding(measured, samples, loader)
    yield from _lerobot(measured, samples)
    yield from _decoded_dir(measured, samples)
    yield from _preload(measured, samples, loader)


def can_be_stored(measured: Measurements) -> bool:
    """Whether batches made from one stored reading of each sample would be the same batches."""
    samples, settings = measured.samples or _UNSTUDIED, measured.setup.loader
    is_repeatable = not (samples.varies or settings.get("transform"))
    # Neither preloading nor to_zarr calls it, and the dataset may open its files there.
    needs_setup = settings.get("worker_init_fn") and settings.get("num_workers")
    return is_repeatable and samples.alike and not (needs_setup or _has_own_collate(measured))


def storing_lines(measured: Measurements, path: str, transform: str = "") -> str:
    """A DataLoader's shuffle would decode a chunk of the new store for each sample."""
    arguments = ["loader.dataset", f'"{path}"', *_workers_to_read_once(measured)]
    if transform:
        arguments.append(f"transform={transform}")
        arguments += [f"device={measured.device!r}"] * (not measured.on_cpu)
    line = loader_line(measured, "ChunkLoader", "dataset")
    return f"dataset = fastpipe.to_zarr({', '.join(arguments)})\n" + (
        line or "# then make your loader again, on this dataset"
    )


def loader_line(measured: Measurements, kind: str, dataset: str, *more: str) -> str | None:
    """One of our loaders with the settings of torch's. None if the user has any other loader."""
    settings = measured.setup.loader
    if _innermost(measured) != "DataLoader" or settings.get("batched") is False:
        return None
    arguments = [dataset]
    if settings.get("own_batch_sampler"):
        arguments.append("batch_sampler=loader.batch_sampler")
    else:
        shuffle = _SHUFFLES.get(_sampler(measured))
        arguments += [
            f"batch_size={settings.get('batch_size', measured.batch_size)}",
            "sampler=loader.batch_sampler.sampler" if shuffle is None else f"shuffle={shuffle}",
        ]
    kept = ["drop_last"] + ["pin_memory"] * (kind != "PreloadedLoader")
    if kind == "DataLoader":
        kept += ["num_workers", "persistent_workers"]
        arguments += ["collate_fn=loader.collate_fn"] * _has_own_collate(measured)
        objects = ("worker_init_fn", "multiprocessing_context")
        arguments += [f"{name}=loader.{name}" for name in objects if name in settings]
    arguments += [f"{name}={settings[name]}" for name in kept if settings.get(name)]
    line = f"loader = fastpipe.{kind}({', '.join([*arguments, *more])})"
    return line + "  # inside what wraps it now" * (" around " in str(settings.get("kind")))


def loader_name(measured: Measurements) -> str:
    """For a line that changes one argument of the user's loader."""
    name = _innermost(measured)
    if name in ("ChunkLoader", "PreloadedLoader"):
        return f"fastpipe.{name}"
    return name if name == "fastpipe.DataLoader" else "DataLoader"


def dataset_bytes(measured: Measurements) -> float:
    samples = measured.setup.loader.get("samples")
    if not isinstance(samples, int) or not measured.batch_size:
        return 0
    return samples * sum(leaf.bytes for leaf in measured.setup.batch) / measured.batch_size


def _innermost(measured: Measurements) -> str:
    return str(measured.setup.loader.get("kind", "DataLoader")).rpartition(" around ")[2]


def _sampler(measured: Measurements) -> str:
    return str(measured.setup.loader.get("sampler", "RandomSampler"))


def _has_own_collate(measured: Measurements) -> bool:
    return measured.setup.loader.get("collate_fn", "default_collate") != "default_collate"


def _workers_to_read_once(measured: Measurements) -> list[str]:
    """The loader's, unless they must be started in a way of their own."""
    settings = measured.setup.loader
    workers = 0 if "multiprocessing_context" in settings else settings.get("num_workers")
    return [f"num_workers={workers}"] if workers else []


def _order_caveat(measured: Measurements) -> str:
    if (sampler := _sampler(measured)) in (*_SHUFFLES, "DistributedSampler"):
        return ""
    return f" Your {sampler} keeps its order, so this helps only as far as memory= allows."


def _wasted_decoding(
    measured: Measurements, samples: SampleFacts, loader: Part
) -> Iterator[Finding]:
    waste = measured.zarr_decoded_per_used
    if waste is None or waste < _WASTEFUL_DECODING:
        return
    detail = "To give a few rows, a whole compressed chunk is decoded, and most is thrown away. "
    if samples.through:
        detail += (
            f"It reads through {samples.through}, which may scale or mask the stored values, so "
            "fastpipe.open_arrays cannot simply take its place. ChunkLoader decodes each chunk "
            "about once an epoch, and with decode_cf=True scales values as xarray does. Compare "
            "a few samples if you change to it."
        )
        lines = ["# for rows or windows of arrays: fastpipe.ChunkLoader(path, ..., decode_cf=True)"]
    elif opener := _OPENERS.get(samples.reader):
        detail += (
            f"Change the line of your Dataset that calls {opener}, and make the dataset again. "
            "The rest of it stays as it is, and each chunk is decoded about once an epoch."
        )
        lines = [f"root = fastpipe.open_arrays(path)  # in place of {opener}(path)"]
        lines += filter(None, [loader_line(measured, "DataLoader", "dataset")])
    else:
        whole = samples.reader == "ChunkDataset" and not _has_own_collate(measured)
        detail += "This loader gives the same samples, and decodes a chunk about once an epoch."
        line = loader_line(measured, "ChunkLoader" if whole else "DataLoader", "loader.dataset")
        if line is None:
            return
        lines = [line]
    # Only the decoding goes. The dataset's other work, such as augmentation, stays.
    alone = measured.loader_alone.seconds if measured.loader_alone else loader.seconds
    saved = alone * samples.decoding_share * (1 - 1 / waste)
    gain: float | None = gain_from_loader(measured, min(saved, loader.seconds))
    if gain is not None and gain < WORTHWHILE:
        return
    if caveat := _order_caveat(measured):
        detail, gain = detail + caveat, None
    yield Finding(
        "hdf5-decoding" if samples.reader == "h5py" else "zarr-decoding",
        f"The dataset decodes about {waste:.0f} times as much as it uses",
        detail,
        "\n".join(lines),
        gain,
    )


def _lerobot(measured: Measurements, samples: SampleFacts) -> Iterator[Finding]:
    if samples.reader != "lerobot":
        return
    augments = bool(measured.setup.loader.get("image_transforms"))
    if augments and _has_own_collate(measured):  # it would come before the augmentation
        return
    kind = "DataLoader" if _has_own_collate(measured) else "ChunkLoader"
    if line := loader_line(measured, kind, "dataset", *["transform=augment"] * augments):
        lines = [
            "old = loader.dataset",
            "dataset = fastpipe.LeRobotDataset(old.repo_id, old.root, old.episodes, "
            f"delta_timestamps=old.delta_timestamps{samples.lerobot_arguments})",
            *[_LEROBOT_AUGMENTATION] * augments,
            line,
        ]
        yield Finding(
            "lerobot-decoding",
            "LeRobot looks up and decodes each sample by itself",
            "fastpipe reads the same folder and gives the same samples, and it decodes each "
            "stretch of video about once an epoch." + _order_caveat(measured),
            "\n".join(lines),
        )


def _decoded_dir(measured: Measurements, samples: SampleFacts) -> Iterator[Finding]:
    settings = measured.setup.loader
    memory = settings.get("memory")
    if _innermost(measured) != "ChunkLoader" or settings.get("decoded_dir"):
        return
    is_streamed = isinstance(memory, int) and samples.decoded_bytes > memory
    if is_streamed and samples.seconds_per_byte > _DISK_SECONDS_PER_BYTE:
        yield Finding(
            "decoded-dir",
            "The data is slow to decode, and is decoded again in every epoch",
            f"Decoded, it is about {format_size(samples.decoded_bytes)}, which is more than "
            "memory= holds. A folder on a fast local disk can keep it, up to cache_size=, for "
            "later epochs and runs. The batches stay the same.",
            'fastpipe.ChunkLoader(..., decoded_dir="decoded")',
        )


def _preload(measured: Measurements, samples: SampleFacts, loader: Part) -> Iterator[Finding]:
    size = dataset_bytes(measured)
    if not 0 < size <= _PRELOAD_SHARE * (measured.free_memory or 0):
        return
    if not can_be_stored(measured) or _sampler(measured) not in (*_SHUFFLES, "DistributedSampler"):
        return
    device = "cpu" if measured.batch_refused_on_device else measured.device
    if "WORLD_SIZE" in measured.setup.environment:  # with no number, each rank takes its own GPU
        device = device.partition(":")[0]
    more = *_workers_to_read_once(measured), f"device={device!r}"
    if line := loader_line(measured, "PreloadedLoader", "loader.dataset", *more):
        yield Finding(
            "preload",
            f"The dataset, about {format_size(size)}, is small enough to keep in memory",
            f"The samples that were read twice came out the same, so one reading onto {device} "
            "can serve every epoch.",
            line,
            loader.gain,
        )
