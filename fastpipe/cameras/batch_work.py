"""The work of one pass: from a loader's batch to the batch that the model sees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastpipe.batches.nested import Path, leaves_with_paths, replace_leaves
from fastpipe.cameras.backends.followers import follow
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.input.layouts import (
    as_tensor_or_bytes,
    holds_bytes,
    infer_layout,
    read_frames,
)
from fastpipe.cameras.input.names import mask_path, name_of, put_stack, select_with_followers
from fastpipe.cameras.input.values import check_is_opaque, check_still_fractions, infer_white
from fastpipe.cameras.plan.jobs import Backend, CameraJob, JobPlanner, white_of
from fastpipe.cameras.plan.settings import Settings, SettingsTable
from fastpipe.device import Allocate
from fastpipe.device.transfer import Transfer
from fastpipe.loaders.stage import Mark


@dataclass(frozen=True)
class CameraPlan:
    """The pipeline's arguments, as they stand when a pass begins."""

    patterns: list[str]
    follow: dict[str, str]
    settings: SettingsTable
    seed: int | None  # None: nothing is random
    cuts_originals: bool  # see `plan_job`
    stack: str | None
    dtype: torch.dtype
    time_first: bool  # the loader collates windows of byte strings as [time][sample]
    grey_windows: list[Path]  # where the loader's dataset has windows of frames without channels


@dataclass
class LargestBatch:
    """The size of the largest batch so far, which the pipeline keeps from pass to pass."""

    pixels: int = 0  # see `CameraJob.pixels`


class BatchWork:
    """Called for each batch of one pass, on that pass's background thread."""

    def __init__(
        self,
        plan: CameraPlan,
        make_backend: Callable[[Transfer], Backend],
        empty_host: Allocate,
        largest: LargestBatch,
    ) -> None:
        self._largest = largest
        self._plan = plan
        self._make_backend = make_backend
        self._empty_host = empty_host
        self._backend: Backend | None = None
        self._paths: list[Path] | None = None
        self.cameras: dict[Path, Settings] = {}
        self._planners: dict[Path, JobPlanner] = {}
        self._followers: dict[Path, tuple[Path, str]] = {}  # each one's camera and layout
        # By camera and source, since the loaders of a Mix may differ.
        self._layouts: dict[tuple[Path, int], str] = {}
        self._whites: dict[Path, float | None] = {}  # of the cameras whose frames have been seen
        self._time_first: dict[Path, bool] = {}

    def __call__(self, mark: Mark, batch: Any, transfer: Transfer) -> Any:
        values = dict(leaves_with_paths(batch))
        if list(values) != self._paths:
            self._find_cameras(batch, list(values))
        jobs = [each.plan(self._read(path, values, mark)) for path, each in self._planners.items()]
        _require_equal("numbers of samples", {job.frames.camera: job.shape[0] for job in jobs})

        self._largest.pixels = max(self._largest.pixels, sum(job.pixels for job in jobs))

        stack = self._plan.stack
        if stack is None:
            results = [self._empty(job.shape, transfer.device) for job in jobs]
        else:
            _require_equal(
                "shapes, so they cannot be stacked (see resize, crop and channels)",
                {job.frames.camera: job.shape for job in jobs},
            )
            samples, *rest = jobs[0].shape
            stacked = self._empty((samples, len(jobs), *rest), transfer.device)
            results = list(stacked.unbind(1))
        self._run(jobs, results, transfer)

        done = dict(zip(self.cameras, results, strict=True))
        job_of = dict(zip(self.cameras, jobs, strict=True))
        for path, (camera, layout) in self._followers.items():
            done[path] = follow(name_of(path), values[path], layout, job_of[camera], transfer)
        moved = [done[path] if path in done else transfer.move(values[path]) for path in values]
        batch = replace_leaves(batch, moved)
        return batch if stack is None else put_stack(batch, list(self.cameras), stack, stacked)

    def _run(self, jobs: list[CameraJob], results: list[torch.Tensor], transfer: Transfer) -> None:
        if self._backend is None:
            self._backend = self._make_backend(transfer)
        self._backend.run(jobs, results)

    def _empty(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        if device.type == "cpu":
            return self._empty_host(shape, self._plan.dtype)
        return torch.empty(shape, dtype=self._plan.dtype, device=device)

    def _find_cameras(self, batch: Any, paths: list[Path]) -> None:
        chosen, leaders = select_with_followers(self._plan.patterns, self._plan.follow, paths)
        rows = type(batch) is list and all(type(row) is list and holds_bytes(row) for row in batch)
        if rows and len(chosen) < len(paths):
            raise ValueError(
                "The batch is a list of lists of bytes, which may be one camera's windows or "
                'several cameras. Make it a dict; for a Zarr store, with keys=["name"].'
            )
        settings = self._plan.settings.resolve([*map(name_of, chosen)], [*map(name_of, leaders)])
        self.cameras = {path: settings[name_of(path)] for path in chosen}
        self._planners = {
            path: JobPlanner(each, self._plan.seed, self._plan.cuts_originals)
            for path, each in self.cameras.items()
        }
        self._followers = {
            path: (camera, settings[name_of(path)].layout) for path, camera in leaders.items()
        }
        self._paths = paths

    def _read(self, path: Path, values: dict[Any, Any], mark: Mark) -> Frames:
        camera, settings = name_of(path), self.cameras[path]
        value = as_tensor_or_bytes(camera, values[path])
        if holds_bytes(value) and self._is_time_first(path, value, values):
            value = list(zip(*value, strict=True))
        is_pad = values.get(mask_path(path))
        # Inferred once, so that a batch of damaged or blank rows is never taken for pixels.
        origin = mark.source, *path
        form = origin, getattr(value, "ndim", 0)
        if form not in self._layouts:
            given = settings.layout
            if given == "auto" and path in self._plan.grey_windows and form[1] == 4:
                given = "HW"
            self._layouts[form] = infer_layout(camera, value, is_pad) if given == "auto" else given
        frames = read_frames(
            camera, value, self._layouts[form], mark, is_pad, settings.channels == 4
        )
        is_first, white = origin not in self._whites, self._whites.get(origin)
        pixels = frames.pixels
        if pixels is not None and pixels.is_floating_point() and settings.max_value is None:
            if white is None:
                white = infer_white(camera, pixels)
            elif white == 1 and pixels.is_cpu:  # to look at a GPU's values would wait for it
                check_still_fractions(camera, pixels[0])
        self._whites[origin], frames.white = white, white or 255
        if is_first and frames.fourth is not None and settings.channels is None:
            check_is_opaque(camera, frames.fourth, white_of(frames, settings))
        return frames

    def _is_time_first(self, path: Path, rows: Any, values: dict[Any, Any]) -> bool:
        """`default_collate` turns each sample's list of frames into a list of tuples of samples."""
        if isinstance(rows[0], bytes):
            return False
        if self._plan.time_first:
            return True
        lengths = {len(value) for value in values.values() if getattr(value, "ndim", 0)}
        if (len(rows) in lengths) != (len(rows[0]) in lengths):
            # Remembered, since a short last batch may have as many samples as frames.
            self._time_first[path] = len(rows[0]) in lengths
        return self._time_first.get(path, isinstance(rows, list) and isinstance(rows[0], tuple))


def _require_equal(what: str, by_camera: dict[str, Any]) -> None:
    if len(set(by_camera.values())) > 1:
        raise ValueError(f"The cameras have different {what}: {by_camera}")
