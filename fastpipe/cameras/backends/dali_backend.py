"""The backend that runs DALI: usually one run of one pipeline for all the cameras of a batch."""

import math
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from fastpipe.cameras.backends.dali_graph import (
    REGION_PARTS,
    Branch,
    decoder,
    define_pipeline,
    import_dali,
)
from fastpipe.cameras.backends.decoding import decode
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.cameras.plan.regions import fitted_regions
from fastpipe.device.transfer import Transfer
from fastpipe.formats.codecs.image_headers import PNG_MAGIC
from fastpipe.support.parallel import map_concurrently

Graphs = dict[tuple[Branch, ...], Any]


class KeptGraphs:
    """Built pipelines, kept from batch to batch and from pass to pass. A pickle holds none."""

    def __init__(self) -> None:
        # By process too: a forked child would hang in its parent's pipelines.
        self.idle: dict[tuple[int, torch.device], Graphs] = {}
        # Blanking padded frames and resizing stay in the graph once needed, to spare rebuilding it.
        self.has_seen_padding = self.has_resized = False

    def release(self) -> None:
        """End this process's pipelines, and their threads."""
        self.idle = {key: graphs for key, graphs in self.idle.items() if key[0] != os.getpid()}

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptGraphs, ()


@dataclass
class _BranchInput:
    """The input of one branch: one camera's frames, or those of several with one decoder."""

    branch: Branch
    frames: Any
    work: list[tuple[CameraJob, torch.Tensor]] = field(default_factory=list)

    def inputs(self, number: int) -> dict[str, Any]:
        inputs = {f"frames{number}": self.frames}
        for name in self.branch.parameters:
            values = np.concatenate([_parameter(job, name) for job, _ in self.work])
            inputs[f"{name}{number}"] = np.ascontiguousarray(values)
        return inputs


class DaliBackend:
    """See `Backend`. Uses DALI's GPU operators on a CUDA device, and its CPU operators elsewhere.

    DALI has streams and memory of its own, which `record_stream` cannot protect. So this thread
    synchronises before and after each run, and results are copied into memory that torch owns.
    """

    def __init__(self, transfer: Transfer, threads: int, kept: KeptGraphs) -> None:
        self._transfer = transfer
        self._device = transfer.device
        self._threads = threads
        self._kept = kept

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        by_length: dict[int, list[_BranchInput]] = {}  # a pipeline's inputs have one length
        for feed in self._feeds(jobs, outputs):
            by_length.setdefault(len(feed.frames), []).append(feed)
        # Taken out while in use, so that two passes never share one, and a failed one is dropped.
        owner, used = (os.getpid(), self._device), {}
        graphs = self._kept.idle.pop(owner, {})
        self._transfer.drain()  # frames on the GPU may still be on their way
        for length, feeds in by_length.items():
            branches = tuple(feed.branch for feed in feeds)
            if branches not in graphs or length > graphs[branches].max_batch_size:
                on_gpu = self._device.type == "cuda"
                device_id = self._device.index if on_gpu else None
                graphs[branches] = define_pipeline(
                    branches, length, self._threads, on_gpu, device_id
                )
            used[branches] = graphs[branches]
            self._run_feeds(graphs[branches], feeds)
        self._kept.idle[owner] = used

    def _run_feeds(self, pipeline: Any, feeds: list[_BranchInput]) -> None:
        inputs = {k: v for number, feed in enumerate(feeds) for k, v in feed.inputs(number).items()}
        try:
            results = pipeline.run(**inputs)  # given no stream, it returns once they are complete
        except RuntimeError as error:
            for job in (job for feed in feeds for job, _ in feed.work):
                _raise_for_damaged_frame(job.frames, self._files(job.frames), error)
            raise
        for feed, result in zip(feeds, results, strict=True):
            parts = self._as_torch(result).split([len(job.frames.sizes) for job, _ in feed.work])
            for (job, output), part in zip(feed.work, parts, strict=True):
                _copy_clipped(job, part.view(output.shape), output)
        self._transfer.drain()  # DALI takes its buffers back as soon as we drop them

    def _as_torch(self, result: Any) -> torch.Tensor:
        """Through the array interfaces, and not DLPack.

        When a DLPack tensor of DALI's is dropped, a thread synchronises the whole device, which
        breaks the capture of a CUDA graph.
        """
        if self._device.type == "cuda":
            return torch.as_tensor(result.as_tensor(), device=self._device)
        return torch.from_numpy(np.asarray(result.as_tensor()))

    def _feeds(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> list[_BranchInput]:
        self._kept.has_seen_padding |= any(job.frames.blank for job in jobs)
        self._kept.has_resized |= any(
            job.frames.encoded and job.geometry.regions is not None for job in jobs
        )
        feeds: dict[Branch | int, _BranchInput] = {}
        for number, (job, output) in enumerate(zip(jobs, outputs, strict=True)):
            pixels, source = self._raw_frames(job)
            branch = Branch.of(job, pixels, source, pixels is None and self._kept.has_resized)
            if pixels is None:
                if self._kept.has_seen_padding:
                    branch = branch._replace(mixes=True)
                # Each decoder has threads and buffers of its own, so cameras share one if they can.
                feed = feeds.setdefault(
                    branch._replace(resize=job.geometry.size), _BranchInput(branch, [])
                )
                feed.frames += [np.frombuffer(data, np.uint8) for data in self._files(job.frames)]
            else:
                # Given any torch tensor, DALI asks torch for its CUDA stream, which needs a GPU.
                feed = feeds[number] = _BranchInput(
                    branch, pixels.numpy() if pixels.is_cpu else pixels
                )
            feed.work.append((job, output))
        return list(feeds.values())

    def _files(self, frames: Frames) -> list[bytes]:
        """DALI gives Pillow's pixels for PNG and plain JPEG. Other files are decoded here."""
        files = list(frames.encoded)
        others = [
            index
            for index, header in enumerate(frames.headers)
            if header.jpeg_channels not in (1, 3) and not header.stored.startswith(PNG_MAGIC)
        ]
        decoded = map_concurrently(partial(_as_ppm, frames), others, most=self._threads)
        for index, data in zip(others, decoded, strict=True):
            files[index] = data
        return files

    def _raw_frames(self, job: CameraJob) -> tuple[torch.Tensor | None, str]:
        pixels = job.frames.pixels
        if pixels is None:
            return None, "encoded"
        source = "CHW" if pixels.stride(3) > pixels.stride(2) else "HWC"
        if source == "CHW":
            pixels = pixels.permute(0, 3, 1, 2)
        # DALI would copy host frames as if they were pageable, not knowing that torch pinned them.
        pixels = self._transfer.move(pixels) if self._device.type == "cuda" else pixels.cpu()
        return (pixels if pixels.dtype == torch.uint8 else pixels.float()).contiguous(), source


def _as_ppm(frames: Frames, index: int) -> bytes:
    """A frame as an uncompressed PPM file, which DALI decodes beside the batch's other files."""
    return b"P6 %d %d 255\n" % frames.sizes[index][::-1] + decode(frames, index).tobytes()


def _parameter(job: CameraJob, name: str) -> Any:
    """One of `Branch.parameters`, for each frame."""
    if name == "flip":
        return job.geometry.flip.astype(np.int32)
    if name == "corner":
        return (job.geometry.corner - job.settings.padding).astype(np.int32)
    if name == "warp":
        return job.geometry.matrix.astype(np.float32)
    if name in ("matrix", "pivot"):
        unmixed = np.tile(np.diagflat(job.scale[2]), (len(job.frames.sizes), 1, 1))
        matrix, pivot = job.mixing or (unmixed, None)
        if name == "matrix":
            return matrix
        return 0 * matrix if pivot is None else pivot * math.prod(job.geometry.crop)  # of the mean
    regions = job.geometry.regions
    if regions is None:
        regions = fitted_regions(job.frames.sizes, job.geometry.size, "stretch")
    part = regions[:, REGION_PARTS.index(name)] * (-1 if name == "shift" else 1)
    return part.astype(np.float32 if name == "scaled" else np.int32)


def _copy_clipped(job: CameraJob, source: torch.Tensor, place: torch.Tensor) -> None:
    """Clip during the copy, where it is free. DALI's CPU operators would take 20% longer."""
    black, white = job.scale[:2, ..., None]
    if place.is_cpu and place.dtype == source.dtype:
        # Not with torch, whose threads would go on spinning and take the cores from DALI's.
        if job.jittered:
            np.clip(source.numpy(), black, white, out=place.numpy())
        else:
            np.copyto(place.numpy(), source.numpy())
        return
    target = place if job.jittered and place.dtype == source.dtype else source
    for channel in range(job.channels if job.jittered else 0):
        least, most = black[channel].item(), white[channel].item()
        torch.clamp(source.select(-3, channel), least, most, out=target.select(-3, channel))
    if target is not place:
        place.copy_(source)


def _raise_for_damaged_frame(frames: Frames, files: list[bytes], error: RuntimeError) -> None:
    """DALI does not say which input failed, so decode the frames again, one by one."""
    dali = import_dali()
    probe = dali.Pipeline(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with probe:
        probe.set_outputs(decoder(dali, dali.fn.external_source(name="frame"), on_gpu=False))
    for index, data in enumerate(files):
        try:
            probe.run(frame=[np.frombuffer(data, np.uint8)])
        except RuntimeError:
            raise frames.undecodable(index, "it is damaged or cut short") from error
