"""The DALI graph: a stateless transform of one batch, with every random parameter fed to it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.cameras.plan.settings import FrameSize
from fastpipe.support.extras import require

# The parts of `Regions`. The shift is minus the offset.
REGION_PARTS = ("start", "extent", "scaled", "shift")


def import_dali() -> Any:
    """`nvidia.dali`, or an error with the command that installs the build for this torch."""
    cuda = int((torch.version.cuda or "12").partition(".")[0])
    extra = "dali-cuda13" if cuda >= 13 else "dali-cuda12"
    return require("nvidia.dali", extra=extra, purpose='backend="dali" (Linux only)')


class Branch(NamedTuple):
    """All that decides which operators one input goes through. It is the key of a built graph."""

    source: str  # "encoded", "HWC" or "CHW"
    source_device: str  # "cpu" or "gpu"
    stored_dtype: torch.dtype  # DALI refuses an input that changes its type between runs
    resize: FrameSize | None
    regions: bool  # each frame has a region of its own; otherwise all are stretched
    crop: FrameSize | None
    warp: FrameSize | None  # the result's size, if one affine warp crops, flips and rotates
    fill: float | None  # the warp's value outside the frame; None repeats the edge
    mixes: bool  # a colour matrix is applied
    pivots: bool  # contrast is jittered, which needs each frame's mean
    black: tuple[float, ...]  # see `CameraJob.scale`
    gain: tuple[float, ...]

    @classmethod
    def of(
        cls, job: CameraJob, pixels: torch.Tensor | None, source: str, resizes: bool = False
    ) -> "Branch":
        """The branch that does `job` to `pixels`, which is None for encoded frames.

        With `resizes`, it has that step even if this job does not need it.
        """
        settings, geometry = job.settings, job.geometry
        warps = geometry.pose is not None
        resizes |= geometry.regions is not None
        black, _, gain = job.scale[..., 0].tolist()
        return cls(
            source=source,
            source_device="gpu" if pixels is not None and pixels.is_cuda else "cpu",
            stored_dtype=torch.uint8 if pixels is None else pixels.dtype,
            resize=geometry.size if resizes else None,
            regions=resizes and not geometry.stretches,
            crop=geometry.crop if geometry.crops and not warps else None,
            warp=geometry.crop if warps else None,
            fill=0.0 if geometry.reaches_outside else None,
            mixes=job.mixing is not None,
            pivots=job.jittered and settings.jitter is not None and settings.jitter.contrast > 0,
            black=tuple(black),
            gain=tuple(gain),
        )

    @property
    def parameters(self) -> list[str]:
        """The inputs that the chain takes beside its frames."""
        wanted = {"flip": not self.warp, "corner": self.crop, "warp": self.warp}
        wanted |= {"matrix": self.mixes, "pivot": self.pivots}
        wanted |= dict.fromkeys(REGION_PARTS, self.regions)
        return [name for name, used in wanted.items() if used]


def define_pipeline(
    branches: Sequence[Branch], batch_size: int, threads: int, on_gpu: bool, device_id: int | None
) -> Any:
    """A pipeline, not yet built, with one float32 CHW output for each branch, not clipped.

    Branch `i` has the inputs `frames{i}` and, for each of its parameters, `{name}{i}`.
    """
    dali = import_dali()
    # Only the dynamic executor can bring a GPU result back as another operator's argument.
    pipeline = dali.Pipeline(
        batch_size=batch_size,
        num_threads=threads,
        device_id=device_id,
        exec_dynamic=True,
        prefetch_queue_depth=1,
        seed=0,
    )
    with pipeline:
        pipeline.set_outputs(
            *(_chain(dali, branch, number, on_gpu) for number, branch in enumerate(branches))
        )
    return pipeline


def decoder(dali: Any, encoded: Any, on_gpu: bool) -> Any:
    """RGB as Pillow gives it: EXIF orientation ignored, chroma interpolated."""
    gpu = {"device": "mixed", "jpeg_fancy_upsampling": True, "affine": False} if on_gpu else {}
    return dali.fn.decoders.image(encoded, adjust_orientation=False, **gpu)


def _chain(dali: Any, branch: Branch, number: int, on_gpu: bool) -> Any:
    fn, types = dali.fn, dali.types
    given = {name: fn.external_source(name=f"{name}{number}") for name in branch.parameters}
    images = fn.external_source(
        name=f"frames{number}",
        device=branch.source_device,
        layout=None if branch.source == "encoded" else branch.source,
        no_copy=True,
    )
    if branch.source == "encoded":
        images = decoder(dali, images, on_gpu)
    elif on_gpu:
        images = images.gpu()
    if branch.source == "CHW":
        images = fn.transpose(images, perm=[1, 2, 0])
    cut = partial(fn.slice, axes=[0, 1], out_of_bounds_policy="pad")
    resize = partial(fn.resize, interp_type=types.INTERP_LINEAR, antialias=True)
    if branch.resize and branch.regions:
        images = cut(images, start=given["start"], shape=given["extent"])
        images = resize(images, size=given["scaled"])
        images = cut(images, start=given["shift"], shape=list(branch.resize))
    elif branch.resize:
        images = resize(images, size=list(branch.resize))
    if branch.crop:
        images = cut(images, start=given["corner"], shape=list(branch.crop))
    if branch.warp:
        images = fn.warp_affine(
            images,
            matrix=given["warp"],
            size=list(branch.warp),
            fill_value=branch.fill,
            dtype=types.FLOAT,
        )
    if branch.mixes:
        offset = {}
        if branch.pivots:
            mean = fn.reductions.mean(images, axes=[0, 1], keep_dims=True, dtype=types.FLOAT)
            offset["T"] = fn.reshape(fn.coord_transform(mean.cpu(), M=given["pivot"]), shape=[-1])
        images = fn.coord_transform(images, M=given["matrix"], dtype=types.FLOAT, **offset)
    gain = np.ones(len(branch.gain)) if branch.mixes else np.array(branch.gain)
    return fn.crop_mirror_normalize(
        images,
        mirror=given.get("flip", 0),
        mean=(-np.array(branch.black) / gain).tolist(),
        std=(1 / gain).tolist(),
        output_layout="CHW",
        dtype=types.FLOAT,
    )
