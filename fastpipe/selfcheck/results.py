"""A selfcheck's results: as versioned JSON, and as a table."""

import json
import platform
import subprocess
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from fastpipe import __version__
from fastpipe.device import resolve_device
from fastpipe.native import decoding_path
from fastpipe.support.cpus import usable_cores
from fastpipe.support.files import replacing
from fastpipe.support.versioned import VersionedFormat

FORMAT = VersionedFormat(
    "fastpipe-selfcheck", 1, "a report of fastpipe selfcheck", "Choose another file."
)
_PACKAGES = ("numpy", "zarr", "pillow", "simplejpeg", "triton", "nvidia-dali")
_NAME_WIDTH = 35
Json = dict[str, Any]


def describe_machine(wanted: str | None) -> Json:
    device = resolve_device(wanted)
    on_cuda = device.type == "cuda"
    versions = {"fastpipe": __version__, "PyTorch": str(torch.__version__)}
    for package in metadata.distributions():
        if (package.name or "").lower().partition("-cuda")[0] in _PACKAGES:
            versions.setdefault(package.name, package.version)
    return {
        "device": str(device),
        "card": torch.cuda.get_device_name(device) if on_cuda else None,
        "card_bytes": torch.cuda.get_device_properties(device).total_memory if on_cuda else None,
        "driver": _driver() if on_cuda else None,
        "cuda": torch.version.cuda,
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "versions": versions,
        "decoding": decoding_path(),
    }


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0].strip()


def save(path: Path, machine: Json, rows: list[Json], *, complete: bool) -> None:
    report = {**FORMAT.header(), "complete": complete, "machine": machine}
    with replacing(path) as draft:
        draft.write_text(json.dumps({**report, "rows": rows}, indent=1) + "\n", encoding="utf-8")


def heading(machine: Json) -> str:
    where = machine["device"]
    if machine["card"]:
        where += f" ({machine['card']}, driver {machine['driver']}, CUDA {machine['cuda']})"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{versions}\non {where}; {machine['cores']} cores, {machine['system']}\n"
        f"Decoding: {machine['decoding']}"
    )


def last_line(rows: list[Json]) -> str:
    """The last row as text, with a title if it starts a group, and its speed against the first."""
    *earlier, row = rows
    detail = " ".join(row["detail"].split())
    if (rate := row["samples_per_second"]) is not None:
        first = next(it["samples_per_second"] for it in rows if it["group"] == row["group"])
        detail = f"{rate:11,.1f} samples/s" + (f" {rate / first:7.2f} x" if first else "")
    title = "" if earlier and earlier[-1]["group"] == row["group"] else f"\n{row['group']}\n"
    return f"{title}{row['outcome']:8} {row['name']:{_NAME_WIDTH}}  {detail}"


def summary(machine: Json, rows: list[Json]) -> str:
    counts = Counter(row["outcome"] for row in rows)
    text = f"\n{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped"
    if counts["timed"]:
        text += f", {counts['timed']} timed"
        if machine["device"] == "cpu":
            text += "\nThe workloads ran on the CPU at a small size, so their speeds mean little."
    if not machine["device"].startswith("cuda"):
        text += "\nNo CUDA device was used, so this says nothing of streams or pinned memory."
    return text
