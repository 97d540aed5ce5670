"""`fastpipe bench [STORE]`: ChunkLoader beside the naive DataLoader."""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastpipe.batches.nested import leaves
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.image_files import ImageFiles
from fastpipe.formats.cache import CACHE
from fastpipe.formats.codecs.images import read_header
from fastpipe.formats.images.source import ImageSource
from fastpipe.loaders.chunked import ChunkLoader
from fastpipe.native import decoding_path
from fastpipe.selfcheck.timing.agreement import first_difference
from fastpipe.selfcheck.timing.measure import Result, measure
from fastpipe.selfcheck.timing.naive import (
    NaiveDataset,
    NaiveImages,
    library_of,
    loader_with_workers,
    worker_counts,
)
from fastpipe.support.cpus import usable_cores
from fastpipe.support.progress import progress_bar
from fastpipe.support.sizes import format_size
from fastpipe.support.wording import aligned, rate

_SYNTHETIC_FRAMES = 5000
_SYNTHETIC_MEMORY = "384MiB"  # under half the data, so that the loader has to stream
_SIDE = 256  # of image files, unless the first is smaller
_FIRST, _LATER = "ChunkLoader, first epoch", "ChunkLoader, later epochs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("store", nargs="?", help="data in any format; by default a four-camera store is made")
    add("--keys", nargs="+", metavar="NAME", help="arrays to load (default: all with frames)")
    add(
        "--window",
        type=_window,
        action="append",
        metavar="NAME=ROWS",
        help="read so many rows from the anchor on, as in action=50; may be repeated",
    )
    add("--batch-size", type=int, default=32)
    add("--memory", help="the loader's cap on decoded data (default: its own, for your store)")
    add("--seconds", type=_positive, default=5.0, help="time for each loader (default: 5)")
    add("--frames", type=int, default=_SYNTHETIC_FRAMES, help="size of the synthetic store")


def run(arguments: argparse.Namespace) -> int:
    if arguments.store is not None:
        return _compare(arguments.store, arguments)
    from fastpipe.reference.robot_store import make_robot_store

    arguments.memory = arguments.memory or _SYNTHETIC_MEMORY
    if not arguments.window and not arguments.keys:
        arguments.window = [("action", 50)]
    with tempfile.TemporaryDirectory(prefix="fastpipe-bench-") as folder:
        print(f"Writing a synthetic store of {arguments.frames:,} frames, four cameras.")
        path = Path(folder, "robot.zarr")
        make_robot_store(path, arguments.frames, codec="blosc-lz4", chunk_frames=40)
        return _compare(str(path), arguments)


def _compare(store: str, arguments: argparse.Namespace) -> int:
    windows = {name: range(rows) for name, rows in arguments.window or ()}
    dataset = ChunkDataset(store, arguments.keys, windows=windows)
    images = None
    if isinstance(dataset.table.sources[0], ImageSource):  # the work lies in decoding them
        side = min(*read_header(leaves(dataset[0])[0]).size, _SIDE)
        dataset = ImageFiles(store, resize=side, fit="cover")
        images = NaiveImages(dataset, side)
    ours = partial(
        ChunkLoader, dataset, arguments.batch_size, shuffle=True, memory=arguments.memory
    )
    loader = ours()
    print(loader)
    print(f"Decoding path: {decoding_path()}")
    baseline, label = (images, "Pillow DataLoader") if images else _baseline(dataset)
    with loader:
        difference = first_difference(loader, baseline)
    if difference:
        print(f"The loaders disagree on {difference}. Please report this.")
        return 1
    print("Both loaders give the same samples.")
    results = {}

    def run_one(name: str, make: Callable[[], Any], epochs: Any) -> None:
        CACHE.clear()  # what a ChunkDataset has decoded for earlier runs
        with progress_bar(100, name, "%") as bar:
            results[name] = measure(make, arguments.seconds, partial(_advance, bar), epochs)

    with warnings.catch_warnings():
        # Ours have been given above, and more workers than cores are tried on purpose.
        warnings.simplefilter("ignore", UserWarning)
        for workers in worker_counts():
            make = partial(
                loader_with_workers, baseline, loader.batch_size, True, workers, pins=False
            )
            run_one(f"{label}, {workers} workers", make, "one" if baseline is dataset else "all")
        run_one(_FIRST, ours, "first")
        if results[_FIRST].epochs >= 1:
            run_one(_LATER, ours, "later")
    _print_results(results)
    return 0


def _baseline(dataset: ChunkDataset) -> tuple[Any, str]:
    reason = "No general library reads this format"
    if (library := library_of(dataset)) is not None:
        try:
            NaiveDataset(dataset)[0]  # a copy, so that workers inherit no open file
        except Exception as error:  # libraries refuse many real stores, in many ways
            reason = f"{library} cannot serve as the baseline ({type(error).__name__}: {error})"
        else:
            return NaiveDataset(dataset), "Naive DataLoader"
    print(f"{reason}, so the baseline is fastpipe's own ChunkDataset in a DataLoader.")
    return dataset, "DataLoader"


def _print_results(results: dict[str, Result]) -> None:
    baselines = [item for item in results.items() if item[0] not in (_FIRST, _LATER)]
    best_name, best = max(baselines, key=lambda item: item[1].samples_per_second)
    table = [["Loader", "Samples/s", "CPU ms/sample", "Peak memory", "Epochs"]]
    table += (
        [
            name,
            rate(result.samples_per_second),
            f"{1000 * result.cpu_seconds_per_sample:.3f}",
            format_size(result.peak_bytes),
            f"{result.epochs:.2f}",
        ]
        for name, result in results.items()
    )
    print("", *aligned(table), "", sep="\n")
    first, later = (
        results[name].samples_per_second / best.samples_per_second if name in results else None
        for name in (_FIRST, _LATER)
    )
    print(
        f"On {usable_cores()} core(s), ChunkLoader's first epoch is {first:,.1f} x as fast as the "
        f"best baseline ({best_name})."
    )
    if later is None:
        print("Later epochs were not reached. Raise --seconds to time them too.")
    else:
        print(
            f"Later epochs, which find some or all of the data decoded, are {later:,.1f} x as fast."
        )


def _advance(bar: Any, share: float) -> None:
    bar.update(int(100 * share) - bar.n)


def _window(text: str) -> tuple[str, int]:
    name, _, rows = text.rpartition("=")
    if not name or not rows.isdecimal() or int(rows) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=ROWS, such as action=50")
    return name, int(rows)


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)
