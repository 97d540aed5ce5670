"""Writes the synthetic robot's recordings in Diffusion Policy's layout."""

import json
import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from fastpipe.formats.zarr.writing import CODECS, NEWEST_FORMAT, create_array, open_group
from fastpipe.reference.scene import CAMERAS, Scene
from fastpipe.support.arguments import one_of, whole_number
from fastpipe.support.cpus import usable_cores
from fastpipe.support.fitting import frame_size
from fastpipe.support.parallel import map_ahead
from fastpipe.support.progress import progress_bar

_OWN_MARK = {"made_by": "fastpipe.reference.make_robot_store"}
_BYTES_PER_TASK = 8 * 2**20
_MOST_THREADS = 16
_SMALL_ARRAY_CHUNK_ROWS = 1000


def make_robot_store(
    path: str | os.PathLike[str],
    frames: int = 2000,
    *,
    image_size: int | tuple[int, int] = 128,
    episode_frames: int = 200,
    seed: int = 0,
    zarr_format: int | None = None,
    codec: str = "blosc-lz4",
    chunk_frames: int = 100,
    shard_frames: int | None = None,
) -> Path:
    """Write `data/cam0`..`cam3`, `data/state`, `data/action` and `meta/episode_ends` to `path`.

    Episodes have about `episode_frames` frames each. `zarr_format=None` is the newest that the
    installed zarr writes. The values do not depend on the format, codec, chunks or shards.
    Only an empty folder, or a store that this function made, is replaced.
    """
    frames = whole_number(frames, "frames", 1)
    height, width = frame_size(image_size, "image_size", least=4)
    episode_frames = whole_number(episode_frames, "episode_frames", 1)
    chunk_frames = whole_number(chunk_frames, "chunk_frames", 1)
    one_of(codec, "codec", CODECS)
    zarr_format = NEWEST_FORMAT if zarr_format is None else zarr_format
    if zarr_format not in (2, 3):
        raise ValueError(f"zarr_format must be 2 or 3; got {zarr_format!r}")
    if shard_frames is not None and (
        whole_number(shard_frames, "shard_frames", 1) % chunk_frames or zarr_format == 2
    ):
        raise ValueError(
            f"shard_frames={shard_frames} needs zarr_format=3, and must be a multiple of "
            f"chunk_frames={chunk_frames}"
        )
    target = Path(path).expanduser().resolve()
    _check_replaceable(target)
    scene = Scene(frames, (height, width), episode_frames, whole_number(seed, "seed"))

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        draft = Path(scratch, "store")
        group = open_group(draft, zarr_format)
        _write_small_arrays(group, scene, codec)
        layout: dict[str, Any] = {"chunk_rows": chunk_frames, "shard_rows": shard_frames}
        shape = (frames, height, width, 3)
        cameras = [
            create_array(group, f"data/{name}", shape, np.uint8, codec=codec, **layout)
            for name in CAMERAS
        ]
        _write_cameras(cameras, scene, shard_frames or chunk_frames)
        group.attrs.update(_OWN_MARK)
        _check_replaceable(target)
        if target.exists():
            shutil.rmtree(target)
        draft.rename(target)
    return target


def _check_replaceable(path: Path) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    for file in (".zattrs", "zarr.json"):
        try:
            metadata = json.loads((path / file).read_bytes())
            if metadata.get("attributes", metadata) == _OWN_MARK:
                return
        except (OSError, ValueError, AttributeError):
            continue
    raise FileExistsError(
        f"{path} exists, and make_robot_store did not make it. Choose another path."
    )


def _write_small_arrays(group: Any, scene: Scene, codec: str) -> None:
    for name, values in (
        ("data/state", scene.state),
        ("data/action", scene.action),
        ("meta/episode_ends", scene.episode_ends),
    ):
        rows = min(len(values), _SMALL_ARRAY_CHUNK_ROWS)
        array = create_array(group, name, values.shape, values.dtype, chunk_rows=rows, codec=codec)
        array[:] = values


def _write_cameras(cameras: list[Any], scene: Scene, frames_per_file: int) -> None:
    frames, height, width, channels = cameras[0].shape
    file_bytes = frames_per_file * height * width * channels
    step = frames_per_file * max(1, _BYTES_PER_TASK // file_bytes)

    def write(start: int) -> int:
        stop = min(frames, start + step)
        for camera, array in enumerate(cameras):
            array[start:stop] = scene.render(camera, start, stop)
        return int(stop - start)

    threads = min(_MOST_THREADS, usable_cores())
    with (
        closing(map_ahead(write, range(0, frames, step), threads)) as counts,
        progress_bar(frames, "Writing the robot store", "frames") as bar,
    ):
        for written in counts:
            bar.update(written)
