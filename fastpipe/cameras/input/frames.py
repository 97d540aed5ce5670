"""One camera's frames in a batch, in the form that every backend takes."""

from dataclasses import dataclass, field

import torch

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.image_headers import ImageHeader
from fastpipe.loaders.stage import Mark


@dataclass
class Frames:
    """`samples * steps` frames, sample by sample: either `pixels` or `encoded`."""

    camera: str
    mark: Mark
    lead: tuple[int, ...]  # (B,) or (B, T)
    sizes: list[tuple[int, int]]  # each frame's (height, width)
    pixels: torch.Tensor | None = None  # (N, H, W, C), with any strides
    fourth: torch.Tensor | None = None  # a channel that is left out of `pixels`
    white: float = 255  # where `max_value` is not given
    encoded: list[bytes] = field(default_factory=list)
    headers: list[ImageHeader] = field(default_factory=list)
    blank: list[int] = field(default_factory=list)  # empty padding frames, which come out black
    batches: int = 1  # for planning: `sizes` covers so many batches like this one, from `mark` on

    @property
    def samples(self) -> int:
        return self.lead[0]

    @property
    def steps(self) -> int:
        return self.lead[1] if len(self.lead) == 2 else 1

    @property
    def channels(self) -> int:
        return 3 if self.pixels is None else self.pixels.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.pixels is None else self.pixels.dtype

    def of_samples(self, samples: range) -> range:
        """The indices of these samples' frames."""
        return range(samples.start * self.steps, samples.stop * self.steps)

    def locate(self, index: int) -> str:
        """Where a frame is, in the user's terms."""
        sample, step = divmod(index, self.steps)
        frame = f", frame {step}" if len(self.lead) == 2 else ""
        epoch, rank, batch = self.mark[:3]
        return (
            f"camera {self.camera!r}, sample {sample}{frame} "
            f"(batch {batch} of epoch {epoch}, rank {rank})"
        )

    def undecodable(self, index: int, reason: object) -> StoreError:
        """The error for a damaged frame."""
        return StoreError(f"Cannot decode {self.locate(index)}: {reason}")
