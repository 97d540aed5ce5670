"""Batched torch operations on any device, with encoded frames decoded on a pool of threads."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fastpipe.cameras.decoding import decode_into
from fastpipe.cameras.jobs import Job
from fastpipe.cameras.resizing import resize
from fastpipe.device.transfer import Transfer
from fastpipe.stage import Allocate

# How much float data is worked on at once: on a CPU, what stays in cache between operations.
_HOST_PIECE_BYTES = 6 * 2**20
_DEVICE_PIECE_BYTES = 512 * 2**20
_TASKS_PER_THREAD = 4


class TorchBackend:
    """See `Backend`. `empty_host` gives the memory that frames are decoded into."""

    def __init__(self, transfer: Transfer, threads: int, empty_host: Allocate) -> None:
        self._transfer = transfer
        self._on_host = transfer.device.type == "cpu"
        self._threads = threads
        self._empty_host = empty_host
        self._scratch = torch.empty(0, dtype=torch.float32, device="cpu")

    def run(self, jobs: list[Job], outputs: list[torch.Tensor]) -> None:
        for job, pixels, output in zip(jobs, self._decode(jobs), outputs, strict=True):
            # `move` leaves tensors on MPS where they are, though this thread works on the host.
            self._transform(job, self._transfer.move(pixels).to(self._transfer.device), output)

    def _decode(self, jobs: list[Job]) -> list[torch.Tensor]:
        """Every camera's pixels."""
        pixels, tasks = [], []
        total = sum(len(job.frames.encoded) for job in jobs)
        step = math.ceil(total / (self._threads * _TASKS_PER_THREAD))
        for job in jobs:
            if job.frames.pixels is not None:
                pixels.append(job.frames.pixels)
                continue
            indices = range(len(job.frames.encoded))
            decoded = self._empty_host((len(indices), *job.size, 3), torch.uint8)
            pixels.append(decoded)
            tasks += [(job.frames, indices[i : i + step], decoded.numpy()) for i in indices[::step]]
        if tasks:
            # Threads cost microseconds to start, and these cannot outlive an abandoned pass.
            with ThreadPoolExecutor(self._threads, "fastpipe-decode") as pool:
                list(pool.map(decode_into, *zip(*tasks, strict=True)))
        return pixels

    def _transform(self, job: Job, pixels: torch.Tensor, output: torch.Tensor) -> None:
        steps = job.frames.steps
        frame_bytes = 4 * 3 * max(math.prod(job.frames.sizes[0]), math.prod(job.size))
        if self._on_host:
            count = _HOST_PIECE_BYTES // (4 * 3 * math.prod(job.crop) * steps)
        else:
            count = _DEVICE_PIECE_BYTES // (frame_bytes * steps)
        count = max(1, count)
        for start in range(0, job.frames.samples, count):
            part = slice(start * steps, (start + count) * steps)
            piece = pixels[part] if pixels.dtype == torch.uint8 else pixels[part].float()
            piece = self._crop(job, resize(piece, job.size), job.corner[part])
            piece = self._flip(piece, job.flip[part])
            self._colour(job, piece, part, output[start : start + count])

    def _crop(self, job: Job, pixels: torch.Tensor, corner: NDArray[np.int64]) -> torch.Tensor:
        if padding := job.settings.padding:
            pixels = functional.pad(pixels, (0, 0, padding, padding, padding, padding))
        height, width = job.crop
        if (corner == corner[0]).all():
            top, left = corner[0].tolist()
            return pixels[:, top : top + height, left : left + width]
        windows = pixels.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        index = np.vstack([np.arange(len(corner)), corner.T])
        if self._on_host:  # numpy copies whole rows, ten times as fast as torch's single bytes
            return torch.from_numpy(windows.numpy()[tuple(index)])
        return windows[tuple(self._transfer.move(index))]

    def _flip(self, pixels: torch.Tensor, flip: NDArray[np.bool_]) -> torch.Tensor:
        if not flip.any():
            return pixels
        mirrored = pixels.flip(2)
        if self._on_host:
            mirrored.numpy()[~flip] = pixels.numpy()[~flip]
            return mirrored
        return torch.where(self._transfer.move(flip).view(-1, 1, 1, 1), mirrored, pixels)

    def _colour(self, job: Job, pixels: torch.Tensor, part: slice, output: torch.Tensor) -> None:
        """The colour map and the normalisation as one map, so that clipping comes last."""
        scale, shift = 1 / job.std, -job.mean / job.std
        matrix, pivot, gain, offset = self._transfer.move(
            (job.matrix[part] * scale[:, None], job.pivot[part], scale, shift)
        )
        values, planes = self._mix(pixels, matrix)
        if job.pivot.any():
            grey = (values.sum(1).sum(1) * pivot).sum(1, keepdim=True) / math.prod(job.crop)
            offset = (offset + grey * gain).view(output.shape[:3])
        torch.add(planes.view(output.shape), offset[..., None, None], out=output)
        if job.jittered:
            for channel in range(job.channels):  # bounds given as tensors are ten times as slow
                black = float(shift[channel])
                output[:, :, channel].clamp_(black, black + 255 * float(scale[channel]))

    def _mix(self, pixels: torch.Tensor, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The pixels as floats, and `matrix` times each of them, channel first."""
        count, height, width, stored = pixels.shape
        channels = matrix.shape[1]
        if not self._on_host:  # where a matrix product might round to TF32
            values = pixels.float()
            sources = values.permute(3, 0, 1, 2)[:, :, None]
            weights = matrix.permute(2, 0, 1)[..., None, None]
            planes = values.new_empty(count, channels, height, width)
            torch.mul(sources[0], weights[0], out=planes)
            for channel in range(1, stored):
                planes.addcmul_(sources[channel], weights[channel])
            return values, planes

        sizes = [pixels.numel(), count * channels * height * width]
        if len(self._scratch) < sum(sizes):
            self._scratch = self._scratch.new_empty(sum(sizes))
        values, planes = self._scratch[: sum(sizes)].split(sizes)
        if pixels.stride(3) > pixels.stride(2):  # keep the stored order: copying is then quick
            values = values.view(count, stored, height, width).permute(0, 2, 3, 1)
        else:
            values = values.view(pixels.shape)
        columns = values.copy_(pixels).view(count, -1, stored).mT
        return values, torch.bmm(matrix, columns, out=planes.view(count, channels, -1))
