"""A visuomotor diffusion policy (after Chi et al. 2023, "Diffusion Policy")."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastpipe.reference.resnet import IMAGENET_MEAN, IMAGENET_STD, ResNet18
from fastpipe.reference.scene import CAMERAS, JOINTS
from fastpipe.reference.transformer import DiffusionTransformer
from fastpipe.support.arguments import list_choices, whole_number

Batch = Mapping[str, Any]


class DiTPolicy(nn.Module):
    """Predicts a chunk of actions from one frame of each camera and the robot's state.

    A batch holds `state` (B, state_size) and what the cameras show, in one of these forms:

    - by camera name, uint8 (B, H, W, 3), which is normalised here;
    - by camera name, float (B, 3, H, W), normalised already by `MultiCameraPipeline`;
    - `images`, either of those stacked as (B, cameras, ...);
    - `features`, from `cache_features`.

    For `loss` it also holds `action` (B, horizon, action_size), and may hold `action_is_pad`.
    `encoder_weights` is "imagenet" or the path of a ResNet18 weight file.
    """

    pixel_scale: Tensor
    pixel_shift: Tensor
    signal: Tensor
    noise: Tensor

    def __init__(
        self,
        *,
        cameras: Sequence[str] = CAMERAS,
        state_size: int = JOINTS,
        action_size: int = JOINTS,
        horizon: int = 50,
        diffusion_steps: int = 4,
        layers: int = 8,
        width: int = 512,
        heads: int = 8,
        camera_features: int = 128,
        encoder_width: int = 64,
        encoder_weights: str | os.PathLike[str] | None = None,
        freeze_encoder: bool = False,
    ) -> None:
        super().__init__()
        self.cameras = (cameras,) if isinstance(cameras, str) else tuple(cameras)
        whole_number(len(self.cameras), "the number of cameras", 1)
        if whole_number(width, "width", 1) % whole_number(heads, "heads", 1):
            raise ValueError(f"width={width} must be a multiple of heads={heads}")
        self.state_size = whole_number(state_size, "state_size", 1)
        self.horizon = whole_number(horizon, "horizon", 1)
        self.action_size = whole_number(action_size, "action_size", 1)
        self.diffusion_steps = whole_number(diffusion_steps, "diffusion_steps", 1)

        self.encoder = ResNet18(encoder_width)
        if encoder_weights is not None:
            self.encoder.load_weights(encoder_weights)
        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.encoder.requires_grad_(not freeze_encoder)
        self.frozen_encoder = freeze_encoder
        self.narrow = nn.Linear(self.encoder.out_features, camera_features)
        self.embed_observation = nn.Linear(len(self.cameras) * camera_features + state_size, width)
        self.embed_level = nn.Embedding(diffusion_steps, width)
        nn.init.normal_(self.embed_level.weight, std=0.02)
        self.transformer = DiffusionTransformer(action_size, horizon, width, layers, heads)

        mean, std = torch.tensor(IMAGENET_MEAN), torch.tensor(IMAGENET_STD)
        # A cosine schedule whose last level is pure noise, which is where sampling starts.
        angles = torch.linspace(0, math.pi / 2, diffusion_steps + 1)[1:].view(-1, 1, 1)
        self.register_buffer("pixel_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("pixel_shift", -mean / std, persistent=False)
        self.register_buffer("signal", angles.cos().clamp(min=0), persistent=False)
        self.register_buffer("noise", angles.sin(), persistent=False)
        self.train()

    def train(self, mode: bool = True) -> "DiTPolicy":
        """As in any module, except that a frozen encoder keeps its BatchNorm statistics."""
        super().train(mode)
        if self.frozen_encoder:
            self.encoder.eval()
        return self

    def forward(self, batch: Batch) -> Tensor:
        """The loss. Wrappers such as DistributedDataParallel and torch.compile call this."""
        return self.loss(batch)

    def loss(self, batch: Batch) -> Tensor:
        """Mean squared error of the actions recovered from a random level of noise."""
        action = _field(batch, "action", (self.horizon, self.action_size)).to(self.noise.dtype)
        is_pad = batch.get("action_is_pad")
        if is_pad is not None:
            # Blanked too, or attention would carry the padding into the real steps.
            action = action.masked_fill(is_pad.unsqueeze(-1), 0)
        level = torch.randint(self.diffusion_steps, action.shape[:1], device=action.device)
        noisy = self.signal[level] * action + self.noise[level] * torch.randn_like(action)
        predicted: Tensor = self.transformer(noisy, self._observe(batch) + self.embed_level(level))
        errors = (predicted.float() - action.float()).square().mean(-1)
        if is_pad is None:
            return errors.mean()
        real_steps: Tensor = (~is_pad).sum()
        return errors.masked_fill(is_pad, 0).sum() / real_steps.clamp(min=1)

    @torch.no_grad()
    def sample(self, batch: Batch, generator: torch.Generator | None = None) -> Tensor:
        """Actions (B, horizon, action_size), by DDIM (Song et al. 2021). Call `eval()` first."""
        observed = self._observe(batch)
        shape = (len(observed), self.horizon, self.action_size)
        noisy = torch.randn(
            shape, generator=generator, dtype=self.noise.dtype, device=observed.device
        )
        for level in reversed(range(self.diffusion_steps)):
            action: Tensor = self.transformer(noisy, observed + self.embed_level.weight[level])
            if level:
                noise = (noisy - self.signal[level] * action) / self.noise[level]
                noisy = self.signal[level - 1] * action + self.noise[level - 1] * noise
        return action.float()

    def cache_features(self, batch: Batch) -> dict[str, Any]:
        """The batch with `features` in place of its frames: a `transform` for `to_zarr`."""
        if self.encoder.training:
            raise RuntimeError(
                "An encoder in training mode gives features that depend on the rest of the batch. "
                "Make the policy with freeze_encoder=True before caching its features."
            )
        frames = {*self.cameras, "images"}
        rest = {name: value for name, value in batch.items() if name not in frames}
        return {"features": self._encode(batch), **rest}

    def _observe(self, batch: Batch) -> Tensor:
        if "features" in batch:
            features = _field(batch, "features", (len(self.cameras), self.encoder.out_features))
        else:
            features = self._encode(batch)
        seen = self.narrow(features.to(self.noise.dtype)).flatten(1)
        state = _field(batch, "state", (self.state_size,)).to(seen.dtype)
        observed: Tensor = self.embed_observation(torch.cat([seen, state], dim=1))
        return observed

    def _encode(self, batch: Batch) -> Tensor:
        """(B, cameras, features), from one call of the encoder."""
        if "images" in batch:
            frames = batch["images"]
        else:
            frames = torch.stack([_field(batch, name) for name in self.cameras], dim=1)
        is_raw = frames.dtype == torch.uint8
        channel_axis = 4 if is_raw else 2
        if (
            frames.ndim != 5
            or frames.shape[1] != len(self.cameras)
            or frames.shape[channel_axis] != 3
        ):
            raise ValueError(
                f"DiTPolicy takes one frame from each of {len(self.cameras)} cameras, as uint8 "
                "(B, H, W, 3) or normalised float (B, 3, H, W). Stacked on axis 1 they are "
                f"{frames.dtype} {tuple(frames.shape)}. MultiCameraPipeline converts other layouts."
            )
        images = frames.flatten(0, 1)
        if is_raw:
            images = self.pixel_shift.addcmul(images, self.pixel_scale).permute(0, 3, 1, 2)
        features: Tensor = self.encoder(images.to(self.noise.dtype))
        return features.view(*frames.shape[:2], -1)


def _field(batch: Batch, name: str, sample_shape: tuple[int, ...] | None = None) -> Tensor:
    if name not in batch:
        raise KeyError(f"The batch has no {name!r}. {list_choices(name, batch)}")
    value: Tensor = batch[name]
    if sample_shape is not None and value.shape[1:] != sample_shape:
        hint = f' Load it with windows={{"action": range({sample_shape[0]})}}.'
        raise ValueError(
            f"This DiTPolicy takes {name!r} as (B, {', '.join(map(str, sample_shape))}); got "
            f"{tuple(value.shape)}.{hint if name == 'action' else ''}"
        )
    return value
