"""All cameras through one run of one DALI pipeline."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from fastpipe.cameras.dali_graph import Branch, decoder, define_pipeline, import_dali
from fastpipe.cameras.jobs import CameraJob
from fastpipe.device.transfer import Transfer


class DaliBackend:
    """See `Backend`. Uses DALI's GPU operators on a CUDA device, and its CPU operators elsewhere.

    DALI has streams and memory of its own, which `record_stream` cannot protect. So this thread
    waits at both borders, and the user only ever sees memory that torch owns.
    """

    def __init__(self, transfer: Transfer, threads: int) -> None:
        self._transfer = transfer
        self._device = transfer.device
        self._threads = threads
        self._pipeline: Any = None
        self._branches: list[Branch] = []
        self._padded: set[str] = set()  # cameras that have had blank frames

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        # A pipeline's inputs all have one length, and its decoder takes no sequences. So a camera
        # with more frames than the others is cut along time, into several branches.
        steps = math.gcd(*(job.frames.steps for job in jobs))
        branches: list[Branch] = []
        inputs: dict[str, Any] = {}
        places = []
        for job, output in zip(jobs, outputs, strict=True):
            for start in range(0, job.frames.steps, steps):
                branch, given = self._prepare(job, slice(start, start + steps))
                inputs.update({f"{name}{len(branches)}": value for name, value in given.items()})
                branches.append(branch)
                places.append((job, output[:, start : start + steps]))

        self._transfer.drain()  # frames on the GPU may still be on their way
        try:
            results = self._pipeline_for(branches, jobs[0].frames.samples * steps).run(**inputs)
        except RuntimeError as error:
            self._pipeline, self._branches = None, []  # it is of no use after a failure
            _raise_for_damaged_frame(jobs, error)
            raise
        # With no stream given, `run` returns only once its results are complete.
        tensors = [from_dlpack(result.as_tensor()) for result in results]
        for (job, place), tensor in zip(places, tensors, strict=True):
            _copy_clipped(job, tensor.view(place.shape), place)
        self._transfer.drain()  # DALI takes its buffers back as soon as we drop them

    def _pipeline_for(self, branches: list[Branch], count: int) -> Any:
        if branches != self._branches or count > self._pipeline.max_batch_size:
            on_gpu = self._device.type == "cuda"
            device_id = self._device.index if on_gpu else None
            self._pipeline = define_pipeline(branches, count, self._threads, on_gpu, device_id)
            self._branches = branches
        return self._pipeline

    def _prepare(self, job: CameraJob, steps: slice) -> tuple[Branch, dict[str, Any]]:
        """The branch for these frames of each sample of a job, and its inputs."""
        chosen = np.arange(len(job.frames.sizes)).reshape(job.frames.samples, -1)[:, steps].ravel()
        pixels, source = job.frames.pixels, "encoded"
        frames: Any
        if pixels is None:
            frames = [np.frombuffer(job.frames.encoded[i], np.uint8) for i in chosen.tolist()]
        else:
            source = "CHW" if pixels.stride(3) > pixels.stride(2) else "HWC"
            if source == "CHW":
                pixels = pixels.permute(0, 3, 1, 2)
            # Sliced and not indexed: not every device can index uint16.
            pixels = pixels.unflatten(0, (job.frames.samples, -1))[:, steps].flatten(0, 1)
            if pixels.dtype != torch.uint8:
                pixels = pixels.float()
            if not pixels.is_cpu:
                pixels = pixels.to(self._device)
            pixels = pixels.contiguous()
            # Given any torch tensor, DALI asks torch for its CUDA stream, which fails without one.
            frames = pixels.numpy() if pixels.is_cpu else pixels
        parameters = {
            "flip": job.flip.astype(np.int32),
            "corner": (job.corner - job.settings.padding).astype(np.int32),
            "matrix": job.matrix,
            "pivot": np.repeat(job.pivot[:, None], job.channels, axis=1),
        }
        branch = Branch.of(job, pixels, source)
        if job.frames.blank:
            self._padded.add(job.frames.camera)
        if job.frames.camera in self._padded:  # for good, or the graph would change to and fro
            branch = branch._replace(mixes=True)
        return branch, {"frames": frames, **{k: parameters[k][chosen] for k in branch.parameters}}


def _copy_clipped(job: CameraJob, source: torch.Tensor, place: torch.Tensor) -> None:
    """Clipping costs nothing during this copy. In DALI's CPU operators it adds a fifth."""
    if not job.jittered:
        place.copy_(source)
        return
    target = place if place.dtype == source.dtype else source
    bounds = np.hstack([job.normalised.black, job.normalised.white]).tolist()
    for channel, (black, white) in enumerate(bounds):
        torch.clamp(source[:, :, channel], black, white, out=target[:, :, channel])
    if target is not place:
        place.copy_(source)


def _raise_for_damaged_frame(jobs: list[CameraJob], error: RuntimeError) -> None:
    """DALI does not say which input failed, so decode the frames again, one by one."""
    dali = import_dali()
    probe = dali.Pipeline(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with probe:
        probe.set_outputs(decoder(dali, dali.fn.external_source(name="frame"), on_gpu=False))
    for job in jobs:
        for index, data in enumerate(job.frames.encoded):
            try:
                probe.run(frame=[np.frombuffer(data, np.uint8)])
            except RuntimeError:
                raise job.frames.undecodable(index, "it is damaged or cut short") from error
