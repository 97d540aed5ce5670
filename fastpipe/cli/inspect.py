"""`fastpipe inspect STORE`: what a store holds, what it costs to read, and whether it is sound."""

import argparse
import json
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.discovery import find_array
from fastpipe.diagnosis.advise.storage import advice_on_column, advice_on_groups
from fastpipe.engine.advice import MANY_DECODINGS, describe_decoding, ways_to_decode_less
from fastpipe.engine.budget import Demand, plan_with_spare_memory
from fastpipe.engine.groups import one_group_per_column
from fastpipe.errors import FastpipeWarning
from fastpipe.formats import Source, StoredArray, open_sources
from fastpipe.formats.abilities import Describable, Storage
from fastpipe.formats.images.source import ImageSource
from fastpipe.formats.survey import Cost, sample_cost, seconds_to_read_decoded, verify_bands
from fastpipe.formats.zarr.written import ATTRIBUTE
from fastpipe.native import decoding_path
from fastpipe.support.cpus import usable_cores
from fastpipe.support.progress import progress_bar
from fastpipe.support.sizes import format_size, size_argument
from fastpipe.support.wording import aligned, duration, printable, printable_lines

_MOST_LISTED = 40
_REMOTE_THREADS = 32
_TYPICAL_BATCH = 64
_READ_ERRORS = (OSError, ValueError, ImportError)


class _Listing(NamedTuple):
    """One array of the first source that has it, with its rows counted over all sources."""

    path: str
    array: StoredArray | None
    rows: int = 0
    cost: Cost | None = None
    error: Exception | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", nargs="+", help="a file, folder, URL or glob; several are joined")
    parser.add_argument("--verify", action="store_true", help="decode every chunk; list bad ones")
    parser.add_argument("--keys", nargs="+", metavar="ARRAY", help="the arrays of a sample")
    parser.add_argument("--length-attribute", metavar="NAME", help="as ChunkDataset takes it")
    parser.add_argument(
        "--missing",
        choices=("fill", "raise"),
        default="fill",
        help="raise: an absent chunk counts as a bad one",
    )
    parser.add_argument("--storage-options", metavar="JSON", help="for a URL: '{\"anon\": true}'")


def run(arguments: argparse.Namespace) -> int:
    options = _parse_options(arguments.storage_options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FastpipeWarning)
        sources = open_sources(arguments.store, options)
        holders = _find_arrays(sources, arguments.keys)
        entries = [_entry(path, holders[path]) for path in list(holders)[:_MOST_LISTED]]
        more = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
        print(f"{printable(sources[0].name)}{more}\n")
        _print_table(entries)
        if len(holders) > len(entries):
            print(f"... and {len(holders) - len(entries):,} more arrays")
        print(f"\nDecoding path: {decoding_path()}")
        advice = [f"Cannot read {entry.error}" for entry in entries if entry.error]
        advice += advice_on_groups(sources[0], list(holders))
        if isinstance(sources[0], ImageSource):
            advice.append(
                f"These are image files, in {len(sources[0].classes):,} class(es). The figures are "
                "for their bytes, which MultiCameraPipeline decodes. fastpipe.ImageFiles(folder, "
                "resize=...) gives pixels, which `memory` and decoded_dir= keep."
            )
        try:
            dataset = ChunkDataset(
                arguments.store,
                arguments.keys,
                length_attribute=arguments.length_attribute,
                storage_options=options,
            )
            advice += _report_samples(dataset, entries)
        except _READ_ERRORS as error:
            advice.append(f"ChunkDataset does not open it as it is: {error}")
        advice += dict.fromkeys(str(w.message) for w in caught if w.category is FastpipeWarning)
        if advice:
            print("\nAdvice", *map(_bullet, advice), sep="\n")
        return _verify(holders, arguments.missing) if arguments.verify else 0


def _parse_options(text: str | None) -> dict[str, Any] | None:
    try:
        options = json.loads("{}" if text is None else text)
    except ValueError:
        options = None
    if not isinstance(options, dict):  # not quoted, since it may hold credentials
        raise ValueError("--storage-options must be a JSON object, such as '{\"anon\": true}'")
    return options or None


def _find_arrays(sources: Sequence[Source], keys: list[str] | None) -> dict[str, list[Source]]:
    holders: dict[str, list[Source]] = {}
    for source in sources:
        paths = [find_array(source, key) for key in keys] if keys else source.array_shapes()
        for path in paths:
            holders.setdefault(path, []).append(source)
    return holders


def _entry(path: str, sources: list[Source]) -> _Listing:
    array, rows = None, 0
    try:
        array = sources[0].open_array(path)
        rows = sum((source.open_array(path).shape or (1,))[0] for source in sources)
        return _Listing(path, array, rows, sample_cost(array))
    except _READ_ERRORS as error:
        return _Listing(path, array, rows, error=error)


def _print_table(entries: list[_Listing]) -> None:
    table = [["array", "shape", "type", "chunks", "codecs", "decoded", "stored", "per row", "path"]]
    for path, array, rows, cost, _ in entries:
        cells = ["unreadable"]
        if array is not None:
            layout = array.storage() if isinstance(array, Describable) else Storage("")
            shards = f" in {_shape(layout.shard_shape)}" if layout.shard_shape else ""
            cells = [
                _shape((rows, *array.shape[1:]) if array.shape else ()),
                "strings" if array.dtype.hasobject else str(array.dtype),
                _shape(array.chunk_shape) + shards,
                layout.encoding,
                format_size(rows * cost.decoded_bytes) if cost else "-",
                "~" + format_size(rows * cost.stored_bytes) if cost else "-",
                duration(cost.decode_seconds) if cost else "-",
                "native" if array.described() else "tuned" if layout.is_tuned else "fallback",
            ]
        table.append([path or "(array)", *cells, *[""] * (len(table[0]) - 1 - len(cells))])
    print(*aligned(table, left=len(table[0])), sep="\n")


def _report_samples(dataset: ChunkDataset, entries: list[_Listing]) -> list[str]:
    """Prints the figures, and returns advice."""
    lengths = np.diff(dataset.episode_ends, prepend=0)
    print(
        f"Samples: {len(dataset):,} in {len(lengths):,} episode(s) of {lengths.min():,} to "
        f"{lengths.max():,} rows (median {np.median(lengths):,.0f})"
    )
    measured = {entry.array.name: entry.cost for entry in entries if entry.array}
    costs = {
        column: measured.get(column.arrays[0].name) for column in dataset.table.columns.values()
    }
    if all(costs.values()):
        ours = sum(cost.decode_seconds for cost in costs.values() if cost)
        naive = sum(
            cost.decode_seconds * min(column.grid.longest_band, column.arrays[0].shape[0])
            for column, cost in costs.items()
            if cost
        )
        print(
            f"Decoding: {duration(ours)} a sample on one core; "
            f"{duration(naive)} if each sample decodes its own chunks, as array[i] does"
        )
        _report_decoded_dir([cost for cost in costs.values() if cost], int(lengths.sum()))
    groups = one_group_per_column(dataset.fields, dataset.index)
    demand, whole = Demand(groups, _TYPICAL_BATCH), sum(group.total_bytes for group in groups)
    budget, _ = plan_with_spare_memory(demand, None)
    print(
        f"With shuffle=True in {format_size(budget.memory)}: {describe_decoding(budget)}. "
        f'memory="{size_argument(whole)}" holds all the data.'
    )
    advice = []
    if ATTRIBUTE not in dataset.table.sources[0].attributes:  # else to_zarr has done what it can
        advice = [line for column, cost in costs.items() for line in advice_on_column(column, cost)]
    if budget.decodings > MANY_DECODINGS:
        advice.append(ways_to_decode_less(demand, budget))
    return advice


def _report_decoded_dir(costs: list[Cost], rows: int) -> None:
    row_bytes = sum(cost.decoded_bytes for cost in costs if cost.is_keepable)
    if not row_bytes:
        return
    rest = sum(cost.decode_seconds for cost in costs if not cost.is_keepable)
    gain = sum(cost.decode_seconds for cost in costs) / (rest + seconds_to_read_decoded(row_bytes))
    effect = (
        f"cut that about {gain:,.0f} times, if the disk keeps up" if gain >= 2 else "gain little"
    )
    print(f"With decoded_dir: {format_size(rows * row_bytes)} on disk, which would {effect}")


def _verify(holders: dict[str, list[Source]], missing: str) -> int:
    arrays, faults, present = [], dict[str, None](), Counter[bool]()
    for path, sources in holders.items():
        for source in sources:
            try:
                arrays.append(source.open_array(path, missing))
            except _READ_ERRORS as error:
                faults[str(error)] = None
    threads = _REMOTE_THREADS if any(array.is_remote for array in arrays) else usable_cores()
    with progress_bar(sum(array.band_count for array in arrays), "Verifying", "bands") as bar:
        for findings in verify_bands(arrays, threads):
            present.update(found for found in findings if isinstance(found, bool))
            faults.update({str(found): None for found in findings if isinstance(found, Exception)})
            bar.update(1)
    print(
        f"\nVerified: {present[True]:,} chunk(s) decode, {present[False]:,} are absent and read "
        f"as the fill value, {len(faults):,} bad",
        *map(_bullet, faults),
        sep="\n",
    )
    return 1 if faults else 0


def _bullet(text: str) -> str:
    return f"- {printable_lines(text)}"


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
